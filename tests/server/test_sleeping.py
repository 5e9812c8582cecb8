"""Sleeping and waking through HTTP, and what becomes of the requests that meet them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rimuru.cli.main import main
from tests.support.scripted import client_of, launched_scripted, save_tokenizer, say
from tests.support.serving import eventually, held, metric

ADMIN, USER = "a" * 16, "u" * 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    (folder / "keys").write_text(f"root {ADMIN} admin\nann {USER}\n")
    flags = "--enable-sleep-mode", "--api-key-file", folder / "keys", "--health-timeout", 1
    with launched_scripted(folder, *flags) as server:
        yield server.wait_until_healthy()


@pytest.fixture
def admin(server, folder):
    with client_of(server, **{"x-api-key": ADMIN}) as client:
        yield client
        for name in ("release", "taken"):
            (folder / name).unlink(missing_ok=True)
        client.post("/wake_up").raise_for_status()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def open_reply(server, admin, threads):
    reply = threads.submit(complete, admin, "hold;")
    eventually(lambda: held(server, ADMIN) == 1)
    return reply


def complete(client, prompt=None):
    return client.post("/v1/completions", json={"prompt": prompt or say("hi"), "max_tokens": 8})


def text(reply):
    return reply.json()["choices"][0]["text"]


def is_sleeping(client):
    return client.get("/is_sleeping").json()["is_sleeping"]


def test_it_sleeps_and_wakes_and_refuses_requests_between(server, admin):
    assert not is_sleeping(admin)
    for _ in range(2):
        assert admin.post("/sleep?level=1").status_code == 200
    assert is_sleeping(admin) and admin.get("/dashboard.json").json()["problem"] == "Asleep"
    assert metric(server.url, "vllm:engine_sleep_state", ADMIN, sleep_state="awake") == 0
    refusal = complete(admin)
    assert refusal.status_code == 503 and "/wake_up" in refusal.text
    assert admin.post("/tokenize", json={"prompt": "a"}).status_code == 200
    for path in ("/wake_up?tags=weights", "/wake_up?tags=kv_cache"):
        assert admin.post(path).status_code == 200
    assert not is_sleeping(admin) and text(complete(admin)) == "hi"
    assert all(f"The key root asks the server to {order}" in server.log for order in ("sleep", "wake up"))


def test_only_an_admin_may_ask(server, admin):
    with client_of(server, **{"x-api-key": USER}) as user, client_of(server) as stranger:
        for client, status in ((user, 403), (stranger, 401)):
            replies = client.post("/sleep"), client.post("/wake_up"), client.get("/is_sleeping")
            assert [reply.status_code for reply in replies] == [status] * 3
    assert not is_sleeping(admin)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/sleep?level=3", None, "use one of 1, 2"),
        ("/sleep?mode=later", None, "wait, abort, keep"),
        ("/sleep?levle=2", None, "level or mode"),
        ("/sleep", {"level": 2}, "in the URL's query"),
        ("/wake_up?tags=all", None, "weights, kv_cache"),
    ],
)
def test_a_bad_order_changes_nothing(admin, path, body, cause):
    reply = admin.post(path, json=body)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert text(complete(admin)) == "hi"


def test_by_default_open_requests_end_first(admin, folder, threads, open_reply):
    sleeping = threads.submit(admin.post, "/sleep")
    eventually(lambda: complete(admin).status_code == 503)
    assert not sleeping.done() and not is_sleeping(admin)
    (folder / "release").touch()
    assert text(open_reply.result()) == "ab"
    assert sleeping.result().status_code == 200 and is_sleeping(admin)


def test_waking_calls_off_a_sleep_that_still_waits(admin, folder, threads, open_reply):
    sleeping = threads.submit(admin.post, "/sleep")
    eventually(lambda: complete(admin).status_code == 503)
    admin.post("/wake_up").raise_for_status()
    assert sleeping.result().status_code == 503 and "stays awake" in sleeping.result().text
    (folder / "release").touch()
    assert text(open_reply.result()) == "ab" and text(complete(admin)) == "hi"


def test_abort_ends_open_requests_with_an_error(server, admin, open_reply):
    admin.post("/sleep?mode=abort").raise_for_status()
    assert open_reply.result().status_code == 503 and "put to sleep" in open_reply.result().text
    assert held(server, ADMIN) == 0


def test_kept_requests_go_on_after_waking_and_the_engine_is_not_taken_for_hung(admin, folder, open_reply):
    admin.post("/sleep?mode=keep").raise_for_status()
    (folder / "release").touch()
    time.sleep(1.5)  # longer than --health-timeout
    assert admin.get("/health").status_code == 200 and not open_reply.done()
    admin.post("/wake_up").raise_for_status()
    assert text(open_reply.result()) == "ab"


def test_it_sleeps_on_if_it_cannot_wake(admin, folder):
    admin.post("/sleep").raise_for_status()
    (folder / "taken").touch()
    reply = admin.post("/wake_up")
    assert reply.status_code == 503 and "its memory is taken" in reply.text
    assert is_sleeping(admin) and "/wake_up" in complete(admin).text


def test_an_idle_server_sleeps_until_the_next_request(tmp_path, threads):
    folder = save_tokenizer(tmp_path)
    with (
        launched_scripted(folder, "--sleep-idle-seconds", 0.2) as server,
        client_of(server.wait_until_healthy()) as client,
    ):
        refusal = client.post("/sleep")
        assert refusal.status_code == 404 and "--enable-sleep-mode" in refusal.text
        eventually(lambda: is_sleeping(client))
        assert client.get("/health").status_code == client.get("/v1/models").status_code == 200
        assert is_sleeping(client)

        (folder / "taken").touch()
        refusal = complete(client)
        assert refusal.status_code == 503 and "its memory is taken" in refusal.text
        (folder / "taken").unlink()

        reply = threads.submit(complete, client, "hold;")
        eventually(lambda: held(server) == 1 and not is_sleeping(client))
        time.sleep(0.6)
        assert not is_sleeping(client)
        (folder / "release").touch()
        assert text(reply.result()) == "ab"
        eventually(lambda: is_sleeping(client))


def test_a_server_that_stops_answers_a_sleep_that_still_waits(tmp_path, threads):
    with (
        launched_scripted(save_tokenizer(tmp_path), "--enable-sleep-mode", "--shutdown-timeout", 0) as server,
        client_of(server.wait_until_healthy()) as client,
    ):
        threads.submit(complete, client, "hold;")
        eventually(lambda: held(server) == 1)
        sleeping = threads.submit(client.post, "/sleep")
        eventually(lambda: complete(client).status_code == 503)
        server.process.terminate()
        assert sleeping.result().status_code == 503 and "stopping" in sleeping.result().text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sleep-idle-seconds", "5", "-tp", "2"], "several GPUs cannot sleep"),
        (["--sleep-idle-seconds", "0"], "--sleep-idle-seconds is 0"),
        (["--sleep-idle-seconds", "nan"], "--sleep-idle-seconds is nan"),
    ],
)
def test_bad_flags_stop_the_start(flags, cause, capsys):
    assert main(["serve", "standin:tiny", *flags]) != 0
    assert cause in capsys.readouterr().err
