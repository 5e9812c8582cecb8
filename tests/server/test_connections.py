import json
import os
import socket
from unittest import mock

import pytest

from rimuru.errors import StartupError
from rimuru.server import run
from rimuru.server.listener import listen, url_of
from rimuru.server.settings import ServerSettings
from tests.support.scripted import client_of, launched_scripted, save_tokenizer, say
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


def raw(body, headers=""):
    data = json.dumps(body)
    headers += f"Host: localhost\r\nContent-Length: {len(data)}"
    return f"POST {PATH} HTTP/1.1\r\n{headers}\r\n\r\n{data}".encode()


@pytest.mark.parametrize("padding", [0, 1 << 21])
def test_a_client_that_leaves_behind_a_pipelined_request_is_noticed(server, padding):
    with open_request(server, PATH, {"prompt": "queue;"}) as connection:
        eventually(lambda: held(server) == 1)
        connection.settimeout(20)
        connection.sendall(raw({"prompt": "queue;", "user": "x" * padding}))
    eventually(lambda: held(server) == 0)


def test_pipelined_requests_are_answered_in_order(server):
    with open_request(server, PATH, {"prompt": say("first").replace("say", "drip")}) as connection:
        connection.settimeout(20)
        connection.sendall(raw({"prompt": say("second")}, "Connection: close\r\n"))
        answers = connection.makefile("rb").read()
    assert 0 < answers.index(b"first") < answers.index(b"second")


def test_an_offer_of_h2c_is_passed_over_whatever_is_installed(tmp_path):
    """uvicorn takes any module of this name for its parser."""
    (tmp_path / "httptools.py").touch()
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABkAAQ"}
    with launched_scripted(save_tokenizer(tmp_path), env=os.environ | {"PYTHONPATH": paths}) as server:
        with client_of(server.wait_until_healthy(), **offer) as client:
            assert [client.post(PATH, json={"prompt": say("a")}).status_code for _ in "12"] == [200, 200]
        assert "upgrade" not in server.log


def test_an_idle_connection_outlasts_the_pools_of_clients_and_load_balancers():
    with mock.patch("uvicorn.Config", side_effect=EOFError) as config, pytest.raises(EOFError):
        run.serve(None, ServerSettings(model_names=("m",)), "127.0.0.1", 0)
    assert config.call_args.kwargs["timeout_keep_alive"] > 600


@pytest.mark.parametrize("path", ["/health", "/ping", "/", "/v1/models", "/version", "/v1/models/scripted"])
def test_head_is_get_without_the_body(client, path):
    head, get = client.head(path), client.get(path)
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-length"] == str(len(get.content))


def test_connections_send_without_delay():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        assert url_of(listener) == f"http://127.0.0.1:{listener.getsockname()[1]}"
        with listener.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_malformed_host_is_named():
    with pytest.raises(StartupError, match=r"Cannot listen on 'a\.\.b'"):
        listen("a..b", 0)
