"""Keys, the queue's limit, and clients that leave from behind the guard."""

import functools
from contextlib import ExitStack

import httpx
import pytest

from tests.support import serving
from tests.support.protocols import KEYS, MESSAGES, ORIGIN, PROTOCOLS, QUEUE
from tests.support.scripted import client_of, say
from tests.support.serving import eventually

held = functools.partial(serving.held, key=KEYS[0])
open_request = functools.partial(serving.open_request, key=KEYS[1])


def test_every_route_but_health_and_the_empty_page_needs_a_key(agent, agent_server):
    paths = agent.get("/openapi.json").json()["paths"]
    assert len(paths) > 10
    with client_of(agent_server) as stranger:
        for path, methods in {**paths, "/openapi.json": ["get"], "/health/": ["get"]}.items():
            for method in methods:
                status = stranger.request(method, path).status_code
                assert status == (200 if path in ("/health", "/live", "/") else 401)
        assert stranger.post(MESSAGES.path).json()["error"]["type"] == "authentication_error"
        assert stranger.get("/v1/models").json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": f"bearer {KEYS[1]}"}, 200),
        ({"x-api-key": KEYS[0]}, 200),
        ({"x-api-key": "other", "authorization": f"Bearer {KEYS[0]}"}, 200),
        ({"authorization": KEYS[0]}, 401),
        ({"authorization": f"Bearer {KEYS[0][:-1]}"}, 401),
        ({"authorization": b"Bearer \xff"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_any_of_the_keys_opens_in_either_header(agent_server, headers, status):
    assert httpx.get(f"{agent_server.url}/version", headers=headers, trust_env=False).status_code == status
    assert not any(key in agent_server.log for key in KEYS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("order", ["queue;", "prefill;", "forever;"])
@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)
def test_a_client_that_leaves_takes_all_its_choices_out_of_the_engine(agent_server, protocol, order, stream):
    choices = {"n": 2} if "chat" in protocol.path else {}
    with open_request(agent_server, protocol.path, protocol.body(order, stream=stream, **choices)):
        eventually(lambda: held(agent_server) == choices.get("n", 1))
    eventually(lambda: held(agent_server) == 0)


def test_only_a_listed_origin_may_call_from_a_browser(agent_server, client):
    def allowed(client, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
        preflight = client.options(MESSAGES.path, headers={"origin": origin, **asking})
        refusal = client.post(MESSAGES.path, headers={"origin": origin})
        return preflight.status_code, refusal.headers.get("access-control-allow-origin")

    with client_of(agent_server) as stranger:
        assert allowed(stranger, ORIGIN) == (200, ORIGIN)
        assert allowed(stranger, "https://other.example.com") == (400, None)
    assert allowed(client, ORIGIN) == (405, None)


def test_a_full_queue_asks_those_who_filled_it_to_come_back(agent, agent_server):
    path = "/v1/completions"
    with ExitStack() as stack:
        for _ in range(QUEUE - 1):
            stack.enter_context(open_request(agent_server, path, {"prompt": "queue;"}, key=KEYS[0]))
        eventually(lambda: held(agent_server) == QUEUE - 1)
        assert agent.post(path, json={"prompt": say("a"), "n": 2}).status_code == 429
        assert agent.post(path, json={"prompt": say("a")}).status_code == 200
        stack.enter_context(open_request(agent_server, path, {"prompt": "queue;"}, key=KEYS[0]))
        eventually(lambda: held(agent_server) == QUEUE)
        for protocol in PROTOCOLS:
            response = agent.post(protocol.path, json=protocol.body(say("a"), stream=True))
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert response.json()["error"]["type"] == "rate_limit_error"
        body = {"prompt": say("a")}
        assert agent.post(path, json=body, headers={"authorization": f"Bearer {KEYS[1]}"}).status_code == 200
        for named in ({"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}):
            assert agent.post(path, json=body | named).status_code == 200
    eventually(lambda: held(agent_server) == 0)
    with open_request(agent_server, path, {"prompt": ["queue;"] * QUEUE}, key=KEYS[0]):
        eventually(lambda: held(agent_server) == QUEUE)
        assert agent.post(path, json=body).status_code == 200
        assert agent.post(path, json={"prompt": ["a"] * QUEUE}).status_code == 429
    eventually(lambda: held(agent_server) == 0)
    assert agent.post(path, json={"prompt": ["a"] * (QUEUE + 1)}).status_code == 400
