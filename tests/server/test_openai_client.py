import json
import operator

import pytest
from pydantic import TypeAdapter

from rimuru.server.protocols.chat_request import ChatRequest
from rimuru.server.protocols.completion_request import CompletionRequest
from rimuru.server.protocols.responses_request import ResponsesRequest
from tests.support.families import ARGUMENTS
from tests.support.protocols import CHAT, KEYS, RESPONSES, SCRIPT
from tests.support.scripted import events, named_events, say, user

openai = pytest.importorskip("openai")
# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
        yield api


def test_the_model_is_listed(api):
    assert [(model.id, model.max_model_len) for model in api.models.list()] == [("scripted", 1 << 16)]
    assert api.models.retrieve("scripted").id == "scripted"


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


@pytest.fixture
def agent_api(agent_server):
    with openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key=KEYS[0], max_retries=0) as api:
        yield api


def test_a_chats_tool_round_trip_whole_and_streamed(agent_api):
    body = CHAT.body(say(SCRIPT), model="scripted")
    with agent_api.chat.completions.stream(**body) as stream:
        streamed = stream.get_final_completion()
    for answer in (agent_api.chat.completions.create(**body), streamed):
        message = answer.choices[0].message
        assert (message.reasoning, message.reasoning_content, message.content) == ("hm", "hm", "Adding.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": say("3")} for call in message.tool_calls
        ]
        last = agent_api.chat.completions.create(
            **body | {"messages": [*body["messages"], message, *results]}
        )
        assert last.choices[0].message.content == "3"


def test_a_responses_tool_round_trip_whole_and_streamed(agent_api):
    body = RESPONSES.body(say(SCRIPT), model="scripted")
    with agent_api.responses.stream(**body) as stream:
        streamed = stream.get_final_response()
    for answer in (agent_api.responses.create(**body), streamed):
        reasoning, _, *calls = answer.output
        assert (reasoning.content[0].text, answer.output_text) == ("hm", "Adding.")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": say("3")} for call in calls
        ]
        last = agent_api.responses.create(**body | {"input": [*body["input"], *answer.output, *results]})
        assert last.output_text == "3"


@pytest.mark.parametrize("ceiling", [None, 20])
def test_replies_and_events_fit_the_published_types(agent, ceiling):
    def check(kind, value):
        TypeAdapter(kind).validate_python(value, strict=True)

    types = openai.types
    body = CHAT.body(say(SCRIPT), max_tokens=ceiling, logprobs=True, top_logprobs=2, n=2)
    check(types.chat.ChatCompletion, agent.post(CHAT.path, json=body).json())
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    check(list[types.chat.ChatCompletionChunk], events(agent.post(CHAT.path, json=body)))

    custom = '<tool_call>{"name": "patch", "arguments": {"input": "x"}}</tool_call>'
    body = RESPONSES.body(say(SCRIPT, custom), max_output_tokens=ceiling)
    body["tools"].append({"type": "custom", "name": "patch"})
    check(types.responses.Response, agent.post(RESPONSES.path, json=body).json())
    for each in (body, RESPONSES.body("fault;")):
        stream = named_events(agent.post(RESPONSES.path, json=each | {"stream": True}))
        check(list[types.responses.ResponseStreamEvent], stream)


@pytest.mark.parametrize(
    ("kind", "published", "skipped"),
    [
        (CompletionRequest, "completion_create_params.CompletionCreateParamsBase", set()),
        (
            ChatRequest,
            "chat.completion_create_params.CompletionCreateParamsBase",
            {"moderation", "prediction", "verbosity", "web_search_options"},
        ),
        (
            ResponsesRequest,
            "responses.response_create_params.ResponseCreateParamsBase",
            {
                "access_programs",
                "background_options",
                "context_management",
                "image",
                "moderation",
                "storage_routing",
            },
        ),
    ],
)
def test_every_published_field_is_served_refused_or_knowingly_skipped(kind, published, skipped):
    fields = set(operator.attrgetter(published)(openai.types).__annotations__)
    assert fields - {*kind.model_fields, *kind.LABELS, *kind.NEUTRAL} == skipped
