import socket

import pytest

from rimuru.errors import StartupError
from rimuru.server.listener import listen, url_of
from tests.support.scripted import say
from tests.support.serving import eventually, held, metric, open_request

PATH = "/v1/completions"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("order", ["queue;", "prefill;", "forever;"])
def test_a_client_that_leaves_takes_all_its_prompts_out_of_the_engine(server, order, stream):
    with open_request(server, PATH, {"prompt": [order, order], "stream": stream, "max_tokens": 10**9}):
        eventually(lambda: held(server) == 2)
    eventually(lambda: held(server) == 0)


@pytest.mark.parametrize(
    "prompt", ["forever;", ["prefill;", "refuse;"]], ids=["stop string", "sibling refused"]
)
def test_a_request_that_the_server_ends_leaves_the_engine(server, client, prompt):
    steps = metric(server.url, "rimuru:steps_total")
    client.post(PATH, json={"prompt": prompt, "stop": "aaa", "max_tokens": 10**9})
    eventually(lambda: metric(server.url, "rimuru:steps_total") > steps and held(server) == 0)


def test_a_client_that_stalls_or_leaves_mid_body_holds_up_nobody(server, client):
    not_reading = open_request(
        server, PATH, {"prompt": "forever;", "stream": True, "max_tokens": 10**9, "logprobs": 3}
    )
    with not_reading, open_request(server, PATH, {"prompt": "a"}, missing_bytes=10):
        assert client.post(PATH, json={"prompt": say("a")}).json()["choices"][0]["text"] == "a"
    eventually(lambda: held(server) == 0)


def test_connections_send_without_delay():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        assert url_of(listener) == f"http://127.0.0.1:{listener.getsockname()[1]}"
        with listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_malformed_host_is_named():
    with pytest.raises(StartupError, match=r"Cannot listen on 'a\.\.b'"):
        listen("a..b", 0)
