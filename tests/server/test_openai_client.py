import pytest

from tests.support.scripted import say, user

openai = pytest.importorskip("openai")
# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
        yield api


def test_the_model_is_listed(api):
    assert [(model.id, model.max_model_len) for model in api.models.list()] == [("scripted", 1 << 16)]


def test_a_reply_is_valid_as_history(api):
    first = api.chat.completions.create(model="scripted", messages=user(say("Nile")), logprobs=True)
    openai.types.chat.ChatCompletion.model_validate(first.to_dict())
    message = first.choices[0].message
    assert (message.role, message.content) == ("assistant", "Nile")
    for reply in (message, message.model_dump()):
        second = api.chat.completions.create(model="scripted", messages=[*user("a"), reply, *user(say("Po"))])
        assert second.choices[0].message.content == "Po"


def test_the_clients_own_helper_assembles_a_stream(api):
    options = {"include_usage": True}
    with api.chat.completions.stream(
        model="scripted", messages=user(say("Nile")), stream_options=options
    ) as stream:
        final = stream.get_final_completion()
    message = final.choices[0].message
    assert (message.role, message.content, final.usage.completion_tokens) == ("assistant", "Nile", 5)


def test_completions_whole_and_streamed(api):
    whole = api.completions.create(model="scripted", prompt=say("Nile"), logprobs=1)
    openai.types.Completion.model_validate(whole.to_dict())
    stream = api.completions.create(model="scripted", prompt=say("Nile"), stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == whole.choices[0].text == "Nile"


def test_errors_become_the_clients_exceptions(api):
    with pytest.raises(openai.NotFoundError, match="ask for 'scripted'") as missing:
        api.completions.create(model="other", prompt="a")
    assert missing.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as refused:
        api.chat.completions.create(model="scripted", messages=user("a"), n=200)
    assert refused.value.param == "n"
