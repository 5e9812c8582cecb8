"""Each test has a server of its own, which it brings to an end."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support.scripted import client_of, launched_scripted, save_tokenizer
from tests.support.serving import eventually, metric


@pytest.fixture
def folder(tmp_path):
    return save_tokenizer(tmp_path)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def ends_with(server, children):
    status = server.process.wait(20)
    eventually(lambda: not any(map(is_alive, children)))
    return status


def engine_of(server):
    (engine,) = (child for child in server.children() if "spawn_main" in " ".join(child.cmdline()))
    return engine


def errors_of_open_requests(server, client, disturb):
    """The error event that ends a stream, and the response to a request that is not streamed."""
    body = {"prompt": "forever;", "max_tokens": 10**9}
    with ThreadPoolExecutor() as threads:
        whole = threads.submit(client.post, "/v1/completions", json=body)
        with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            eventually(lambda: metric(server.url, "vllm:num_requests_running") == 2)
            disturb()
            *_, last, done = filter(None, response.iter_lines())
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: ")), whole.result()


@pytest.mark.parametrize("cause", ["scripted crash", "SIGKILL"])
def test_a_dead_engine_fails_the_requests_the_health_check_and_the_server(folder, cause):
    with launched_scripted(folder) as server, client_of(server.wait_until_healthy()) as client:
        children = server.children()

        def crash():
            client.post("/v1/completions", json={"prompt": "crash;"})

        event, whole = errors_of_open_requests(
            server, client, engine_of(server).kill if cause == "SIGKILL" else crash
        )
        assert client.get("/health").status_code == 503
        assert (whole.status_code, whole.json()) == (500, event)
        assert cause in event["error"]["message"]
        assert ends_with(server, children) == 1
        assert cause in server.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM)],
    ids=["kill", "ctrl-c", "service manager"],
)
def test_a_signal_ends_the_requests_and_leaves_no_process(folder, send, number):
    with launched_scripted(folder) as server, client_of(server.wait_until_healthy()) as client:
        children = server.children()
        event, whole = errors_of_open_requests(server, client, lambda: send(server.process.pid, number))
        assert whole.is_server_error
        assert event["error"]["type"] == "server_error"
        assert ends_with(server, children) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_loading_server_says_so_and_its_engine_ends_with_it(folder, number, status):
    (folder / "loading").touch()
    with launched_scripted(folder) as server, client_of(server) as client:
        response = client.get("/health")
        assert response.status_code == 503
        assert "still loading" in response.json()["error"]["message"]
        children = [engine_of(server), *server.children()]
        server.process.send_signal(number)
        assert ends_with(server, children) == status
        assert "Traceback" not in server.log


def test_a_failed_start_is_one_message(folder):
    (folder / "fail").write_text("The model needs 9 GiB")
    with launched_scripted(folder) as server:
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[1:] == ["rimuru: error: The model needs 9 GiB"]


def test_a_port_in_use_fails_before_loading(folder):
    (folder / "loading").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with launched_scripted(folder, "--port", port) as server:
            assert server.process.wait(60) == 1
            (line,) = server.log.splitlines()
            assert f"Port {port} on 127.0.0.1 is in use" in line


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory maps")
def test_the_http_process_holds_no_torch(server):
    libraries = [region.path for region in psutil.Process(server.process.pid).memory_maps()]
    assert any("tokenizers" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)
