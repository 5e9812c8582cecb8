"""Room is found before parsing, and no work is done for a client that has left."""

import json
from contextlib import ExitStack

import pytest

from tests.support.protocols import PROTOCOLS
from tests.support.scripted import client_of, launched_scripted, save_tokenizer, say, user
from tests.support.serving import eventually, open_request

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUEUE = 1


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("narrow"))
    with launched_scripted(folder, "--max-queued-requests", QUEUE) as server:
        yield server.wait_until_healthy()
        assert "Traceback" not in server.log


def load(client):
    return client.get("/load").json()["server_load"]


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_requests_being_prepared_count_towards_the_queue_until_their_clients_leave(narrow, path):
    """With the template's workers stopped, a chat stays in preparation."""
    body = {"messages": user(say("a"))}
    with client_of(narrow) as client:
        assert client.post(CHAT, json=body).status_code == 200
        workers = [child for child in narrow.children() if "template_worker" in " ".join(child.cmdline())]
        with ExitStack() as stack:
            for worker in workers:
                worker.suspend()
                stack.callback(worker.resume)
            with open_request(narrow, path, body):
                eventually(lambda: load(client) == QUEUE)
                assert client.post(path, content=b"not even JSON").status_code == 429
            eventually(lambda: load(client) == 0)
            assert client.post(COMPLETIONS, json={"prompt": say("a")}).status_code == 200


def test_a_client_that_stalls_in_its_body_takes_no_place(narrow):
    with client_of(narrow) as client, ExitStack() as stack:
        for _ in range(QUEUE):
            stack.enter_context(open_request(narrow, COMPLETIONS, {"prompt": "a"}, missing_bytes=1))
        eventually(lambda: load(client) == QUEUE)
        assert client.post(COMPLETIONS, json={"prompt": say("a")}).status_code == 200


def test_a_list_is_refused_on_its_size_before_its_last_prompt_is_read(narrow, client):
    """The empty prompt at the end would be refused in other words."""
    with client_of(narrow) as small:
        assert "holds at most 1" in small.post(COMPLETIONS, json={"prompt": ["a", "b", []]}).text
    refusal = client.post(COMPLETIONS, json={"prompt": [[1] * 40_000, []], "n": 128})
    assert refusal.status_code == 400 and "prompt tokens in all" in refusal.text


def test_a_list_whose_client_has_left_never_becomes_a_generation(server, client):
    eventually(lambda: load(client) == 0)
    start = len(server.log)
    open_request(server, COMPLETIONS, {"prompt": ["a " * 1000] * 1024}).close()
    eventually(lambda: server.log[start:].endswith("s\n"))
    assert "status=none total=" in server.log[start:]


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)
def test_half_an_emoji_is_read_as_a_replacement_character(agent, protocol):
    counts = set()
    for text in ("\ud83d", "\N{REPLACEMENT CHARACTER}"):
        answer = agent.post(protocol.path, content=json.dumps(protocol.body(text + say("a"))))
        assert answer.status_code == 200
        counts.add(protocol.reduced(answer.json())[2])
    assert len(counts) == 1
