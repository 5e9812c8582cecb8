"""schemathesis, against the server's own description. `hypothesis`' profile seeds it."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings

from tests.support.protocols import CHAT, KEYS, MESSAGES, PROTOCOLS, SCRIPT, whole
from tests.support.scripted import say
from tests.support.serving import eventually

schemathesis = pytest.importorskip("schemathesis")

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 5))  # for each route, valid and invalid
STRAYS = [None, True, -1, "", [], [[]], {}, {"type": []}]


def test_no_request_gives_a_500_or_harms_a_stream_beside_it(agent, agent_server):
    description = agent.get("/openapi.json").json()
    for kind in description["components"]["schemas"].values():
        kind.setdefault("additionalProperties", False)  # or most of the time goes to fields that are skipped
    schema = schemathesis.openapi.from_dict(description)
    statuses, texts, leave = [], [], threading.Event()
    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(listen, agent, texts, leave)
        try:
            eventually(lambda: texts)
            for result in schema.get_all_operations():
                for mode in schemathesis.GenerationMode:
                    if mode.is_positive or result.ok().body:
                        fuzz(agent_server, result.ok().as_strategy(generation_mode=mode), statuses)
            heard = len(texts)
            eventually(lambda: len(texts) > heard + 10)
        finally:
            leave.set()
        beside.result()
    assert set(texts) == {"a"}
    assert {200, 400} <= set(statuses)


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)
def test_no_stray_value_in_a_tool_loop_gives_a_500(agent, protocol):
    """Generated bodies are mostly refused at their first fault. These have one, however deep."""
    body = protocol.body(say(SCRIPT))
    protocol.add_turn(body, whole(agent, protocol, body), say(), "note")
    body["tool_choice"] = {"type": "any"} if protocol is MESSAGES else "required"
    spoilt = [each | protocol.ceiling(1) for each in with_one_stray(body)]
    assert {agent.post(protocol.path, json=each).status_code for each in spoilt} == {200, 400}


def with_one_stray(value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: other} for other in (*STRAYS, *with_one_stray(inner)))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in (*STRAYS, *with_one_stray(inner)))


def listen(client, texts, leave):
    with client.stream("POST", CHAT.path, json=CHAT.body("forever;", stream=True)) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data:"))
        while not leave.is_set():
            texts.append(json.loads(next(lines).removeprefix("data:"))["choices"][0]["delta"]["content"])


def fuzz(server, cases, statuses):
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(case=cases)
    def run(case):
        if isinstance(case.body, dict):  # or nearly every request would be a 404, or run without end
            case.body.pop("model", None)
            case.body.update(max_tokens=2, max_output_tokens=2)
        response = case.call(base_url=server.url, headers={"x-api-key": KEYS[0]})
        statuses.append(response.status_code)
        assert response.status_code < 500

    run()
