"""schemathesis, against the server's own description. `hypothesis`' profile seeds it."""

import os

import pytest
from hypothesis import HealthCheck, given, settings

from tests.support.protocols import CHAT, KEYS

schemathesis = pytest.importorskip("schemathesis")

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 15))  # for each route, valid and invalid


def test_no_request_gives_a_500_or_harms_a_stream_beside_it(agent, agent_server):
    schema = schemathesis.openapi.from_dict(agent.get("/openapi.json").json())
    statuses = []
    with agent.stream("POST", CHAT.path, json=CHAT.body("forever;", stream=True)) as beside:
        lines = (line for line in beside.iter_lines() if line.startswith("data:"))
        for result in schema.get_all_operations():
            for mode in schemathesis.GenerationMode:
                if mode.is_positive or result.ok().body:
                    fuzz(agent_server, result.ok().as_strategy(generation_mode=mode), statuses, lines)
    assert {200, 400} <= set(statuses)


def fuzz(server, cases, statuses, lines):
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(case=cases)
    def run(case):
        if isinstance(case.body, dict):  # or nearly every request would be a 404, or run without end
            case.body.pop("model", None)
            case.body.update(max_tokens=2, max_output_tokens=2)
        response = case.call(base_url=server.url, headers={"x-api-key": KEYS[0]})
        statuses.append(response.status_code)
        assert response.status_code < 500
        assert '"content":"a"' in next(lines)

    run()
