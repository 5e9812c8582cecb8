"""Later requests name what the Responses store holds."""

import json

import pytest

from tests.support.protocols import KEYS, RESPONSES, SCRIPT, told, whole
from tests.support.scripted import say
from tests.support.serving import eventually

OTHER = {"authorization": f"Bearer {KEYS[1]}"}


def results(answer, text):
    calls = [item for item in answer["output"] if "call_id" in item]
    return [{"type": "function_call_output", "call_id": call["call_id"], "output": text} for call in calls]


def ways_to_name(answer):
    """Each as (method, path, body, the status if it is not there)."""
    reference = {"type": "item_reference", "id": answer["output"][0]["id"]}
    return [
        ("POST", RESPONSES.path, {"input": say(), "previous_response_id": answer["id"]}, 400),
        ("POST", RESPONSES.path, {"input": [reference, {"role": "user", "content": say()}]}, 404),
        ("GET", f"{RESPONSES.path}/{answer['id']}", None, 404),
        ("DELETE", f"{RESPONSES.path}/{answer['id']}", None, 404),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_references_and_previous_responses_make_the_prompt_of_the_whole_conversation(agent, stream):
    send = RESPONSES.streamed if stream else lambda client, body: whole(client, RESPONSES, body)
    body = RESPONSES.body(say(SCRIPT))
    first = send(agent, body)
    second = send(agent, body | {"input": results(first, "1"), "previous_response_id": first["id"]})
    assert second["previous_response_id"] == first["id"]
    items = [*body["input"], *first["output"], *results(first, "1"), *second["output"]]
    last = results(second, "tell;")

    def prompt(**fields):
        return told(agent, RESPONSES, body | fields)["prompt"]

    expected = prompt(input=items + last)
    assert prompt(input=last, previous_response_id=second["id"]) == expected
    for kind in ({"type": "item_reference"}, {}):
        references = [kind | {"id": item["id"]} if "id" in item else item for item in items]
        assert prompt(input=references + last) == expected
    assert "Rules." not in prompt(input=last, previous_response_id=second["id"], instructions=None)


def test_a_response_is_private_to_its_key_until_it_is_deleted(agent):
    answer = whole(agent, RESPONSES, RESPONSES.body(say("secret")))
    ways = ways_to_name(answer)
    strangers = [agent.request(method, path, json=body, headers=OTHER) for method, path, body, _ in ways]
    *_, got, deleted = owners = [agent.request(method, path, json=body) for method, path, body, _ in ways]
    assert [each.status_code for each in owners] == [200] * 4
    assert (answer["store"], got.json(), deleted.json()["deleted"]) == (True, answer, True)
    for stranger, (method, path, body, status) in zip(strangers, ways, strict=True):
        gone = agent.request(method, path, json=body)
        assert (stranger.status_code, gone.status_code, stranger.json()) == (status, status, gone.json())
    assert strangers[0].json()["error"]["code"] == "previous_response_not_found"


def test_nothing_is_kept_if_store_is_false(agent):
    answer = whole(agent, RESPONSES, RESPONSES.body(say("secret"), store=False))
    assert answer["store"] is False
    for method, path, body, status in ways_to_name(answer):
        assert agent.request(method, path, json=body).status_code == status


def test_references_cannot_multiply_a_request_without_limit(agent):
    (item,) = whole(agent, RESPONSES, RESPONSES.body("forever;", max_output_tokens=2000))["output"]
    refused = agent.post(RESPONSES.path, json={"input": [{"id": item["id"]}] * 10_000})
    assert (refused.status_code, "over 16.0" in refused.text) == (400, True)


def test_a_message_that_the_client_stopped_can_be_referred_to(agent):
    with agent.stream("POST", RESPONSES.path, json=RESPONSES.body("hold;", stream=True)) as response:
        line = next(line for line in response.iter_lines() if '"delta":' in line)
    reference = {"id": json.loads(line.removeprefix("data:"))["item_id"]}
    body = {"input": [{"role": "user", "content": "Go."}, reference, {"role": "user", "content": "tell;"}]}
    eventually(lambda: agent.post(RESPONSES.path, json=body).status_code == 200)
    assert "[assistant]a;;" in told(agent, RESPONSES, body)["prompt"]
