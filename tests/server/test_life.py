"""Each test has a server of its own, which it brings to an end."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from tests.support.scripted import client_of, events, launched_scripted, save_tokenizer
from tests.support.serving import eventually, held, metric, open_request

PATH = "/v1/completions"


@pytest.fixture
def folder(tmp_path):
    return save_tokenizer(tmp_path)


def errors_of_open_requests(server, client, disturb):
    """The error event that ends a stream, and the response to a request that is not streamed."""
    body = {"prompt": "forever;", "max_tokens": 10**9}
    with ThreadPoolExecutor() as threads:
        whole = threads.submit(client.post, PATH, json=body)
        with client.stream("POST", PATH, json=body | {"stream": True}) as response:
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
            client.post(PATH, json={"prompt": "crash;"})

        event, whole = errors_of_open_requests(
            server, client, server.engine().kill if cause == "SIGKILL" else crash
        )
        assert client.get("/health").status_code == 503
        assert (whole.status_code, whole.json()) == (500, event)
        assert cause in event["error"]["message"]
        assert server.ends_with(children) == 1
        assert cause in server.log.splitlines()[-1]
        assert all(f"status={status} end=error" in server.log for status in (200, 500))


def test_a_hung_engine_fails_the_health_check_and_is_then_given_up(folder):
    with launched_scripted(folder, "--health-timeout", 0.5) as server, client_of(server) as client:
        children = server.wait_until_healthy().children()
        with client.stream("POST", PATH, json={"prompt": "hang;", "stream": True}) as response:
            eventually(lambda: "no step for over 0.5 s" in client.get("/health").text)
            assert client.get("/health").status_code == 503
            assert "The engine hung" in response.read().decode()
        assert server.ends_with(children) == 1
        assert "raise --health-timeout" in server.log.splitlines()[-1]


def test_health_follows_steps_and_neither_tokens_nor_requests(folder):
    with launched_scripted(folder, "--health-timeout", 2) as server, client_of(server) as client:
        engine = server.wait_until_healthy().engine()
        with ThreadPoolExecutor() as threads:
            prefill = threads.submit(client.post, PATH, json={"prompt": "ponder;"})
            while not wait([prefill], 0.1).done:
                assert client.get("/health").status_code == 200
        assert prefill.result().status_code == 200
        engine.suspend()
        try:
            eventually(lambda: client.get("/health").status_code == 503)
        finally:
            engine.resume()
        eventually(lambda: client.get("/health").status_code == 200)


def test_sigterm_refuses_new_requests_and_lets_open_ones_finish(folder):
    with launched_scripted(folder, "--shutdown-timeout", 600) as server, client_of(server) as client:
        children, body = server.wait_until_healthy().children(), {"prompt": "hold;"}
        assert client.get("/load").json() == {"server_load": 0}
        with ThreadPoolExecutor() as threads, open_request(server, PATH, body, missing_bytes=1) as sending:
            whole, stream = (
                threads.submit(client.post, PATH, json=body | {"stream": on}) for on in (False, True)
            )
            eventually(lambda: client.get("/load").json() == {"server_load": 3})
            os.killpg(server.process.pid, signal.SIGTERM)  # as a service manager does
            eventually(lambda: "Draining" in server.log)
            for response in (client.get("/health"), client.post(PATH, json=body)):
                assert response.status_code == 503
                assert "stopping" in response.json()["error"]["message"]
            sending.sendall(b" ")
            eventually(lambda: held(server) == 3)
            assert client.get("/load").json() == {"server_load": 3}
            (folder / "release").touch()
            assert b'"text":"ab"' in sending.makefile("rb").read()
        assert whole.result().json()["choices"][0]["text"] == "ab"
        assert "".join(chunk["choices"][0]["text"] for chunk in events(stream.result())) == "ab"
        assert server.ends_with(children) == 0


def test_a_drain_waits_for_a_slow_client_to_take_a_long_reply(folder):
    body = {"prompt": "\1" * 60_000, "echo": True, "n": 32, "max_tokens": 1}  # more than sockets buffer
    with launched_scripted(folder) as server, open_request(server.wait_until_healthy(), PATH, body) as slow:
        slow.settimeout(60)
        assert slow.recv(1) == b"H"  # the reply has begun
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        assert len(json.loads(slow.makefile("rb").read().partition(b"\r\n\r\n")[2])["choices"]) == 32
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("seconds", "numbers"),
    [(0.2, [signal.SIGTERM]), (600, [signal.SIGINT]), (600, [signal.SIGTERM, signal.SIGTERM])],
    ids=["out of time", "ctrl-c", "second signal"],
)
def test_a_stop_ends_the_requests_and_leaves_no_process(folder, seconds, numbers):
    with launched_scripted(folder, "--shutdown-timeout", seconds) as server, client_of(server) as client:
        children = server.wait_until_healthy().children()

        def stop():
            for count, number in enumerate(numbers):
                eventually(lambda count=count: server.log.count("Draining") == count)
                os.killpg(server.process.pid, number)

        with open_request(server, PATH, {}, missing_bytes=1):  # it would keep uvicorn waiting
            event, whole = errors_of_open_requests(server, client, stop)
            assert server.ends_with(children) == 0
        assert (whole.status_code, whole.json()) == (503, event)
        assert "Traceback" not in server.log


@pytest.mark.skipif(not psutil.LINUX, reason="needs TCP_USER_TIMEOUT")
def test_a_client_that_stops_reading_or_sending_is_cut_off(folder):
    (folder / "stall").write_text("1")
    flood = {"prompt": "forever;", "stream": True, "max_tokens": 10**9, "logprobs": 3}
    with launched_scripted(folder) as server, client_of(server.wait_until_healthy()) as client:
        with open_request(server, PATH, flood), open_request(server, PATH, {}, missing_bytes=1) as sending:
            assert sending.makefile("rb").read().startswith(b"HTTP/1.1 408")
            eventually(lambda: "status=200 end=disconnect" in server.log and held(server) == 0, 60)
            assert client.get("/load").json() == {"server_load": 0}
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_loading_server_says_so_and_its_engine_ends_with_it(folder, number, status):
    (folder / "loading").touch()
    with launched_scripted(folder) as server, client_of(server) as client:
        response = client.get("/health")
        assert response.status_code == 503
        assert "still loading" in response.json()["error"]["message"]
        children = [server.engine(), *server.children()]
        server.process.send_signal(number)
        assert server.ends_with(children) == status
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
