import pytest
from pydantic import TypeAdapter

from rimuru.server.protocols.messages_request import MessagesRequest
from tests.support.families import ARGUMENTS
from tests.support.protocols import KEYS, MESSAGES, SCRIPT
from tests.support.scripted import named_events, say

anthropic = pytest.importorskip("anthropic")


@pytest.fixture
def api(agent_server):
    with anthropic.Anthropic(base_url=agent_server.url, api_key=KEYS[0], max_retries=0) as api:
        yield api


def test_a_tool_round_trip_whole_and_streamed(api):
    body = MESSAGES.body(say(SCRIPT), model="scripted")
    counted = api.messages.count_tokens(**body).input_tokens
    with api.messages.stream(**body, max_tokens=1000) as stream:
        streamed = stream.get_final_message()
    for message in (api.messages.create(**body, max_tokens=1000), streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, [call.input for call in calls]) == ("hm", "Adding.", ARGUMENTS)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": say("3")} for call in calls]
        turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        last = api.messages.create(**body | {"messages": body["messages"] + turns}, max_tokens=9)
        assert (last.content[0].text, last.stop_reason) == ("3", "end_turn")


def test_replies_and_events_fit_the_published_types(agent):
    body = MESSAGES.body(say(SCRIPT))
    anthropic.types.Message.model_validate(agent.post(MESSAGES.path, json=body).json(), strict=True)
    events = named_events(agent.post(MESSAGES.path, json=body | {"stream": True}))
    adapter = TypeAdapter(list[anthropic.types.RawMessageStreamEvent])
    adapter.validate_python([event for event in events if event["type"] != "ping"], strict=True)


def test_errors_become_the_clients_exceptions(api):
    body = MESSAGES.body("a", model="scripted", max_tokens=1)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        api.messages.create(**body | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].name"):
        api.messages.create(
            **body | {"messages": [{"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]}]}
        )
    with pytest.raises(anthropic.AuthenticationError):
        api.with_options(api_key="wrong").messages.create(**body)


def test_every_published_field_is_served_or_knowingly_skipped():
    fields = set(anthropic.types.message_create_params.MessageCreateParamsBase.__annotations__)
    skipped = {"container", "diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id"}
    assert (
        fields - {*MessagesRequest.model_fields, *MessagesRequest.LABELS, *MessagesRequest.NEUTRAL} == skipped
    )
