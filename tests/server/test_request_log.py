import re

import pytest

from tests.support.protocols import CHAT, KEYS, PROTOCOLS, whole
from tests.support.scripted import client_of, say
from tests.support.serving import eventually, held, open_request

SECRET = "hunter2"


@pytest.fixture
def next_line(agent_server, agent):
    """The one line that has been logged since the test began, with its times left out."""
    eventually(lambda: agent.get("/load").json() == {"server_load": 0})
    start = len(agent_server.log)

    def next_line():
        eventually(lambda: agent_server.log[start:].endswith("s\n"))
        (line,) = agent_server.log[start:].splitlines()
        return re.sub(r"=\d+\.\d{3}s| id=\w{32}", "", line.partition(" INFO ")[2])

    return next_line


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)
def test_a_request_is_one_line_with_its_counts_and_none_of_its_text(agent, next_line, protocol, stream):
    body = protocol.body(SECRET + say(SECRET))
    answer = protocol.streamed(agent, body) if stream else whole(agent, protocol, body)
    agent.get("/health")
    prompt, reply = protocol.reduced(answer)[2]
    assert next_line() == (
        f"POST {protocol.path} key=#1 status=200 end=stop prompt_tokens={prompt} "
        f"cached_tokens={protocol.cached(answer)} reply_tokens={reply} first_token total"
    )


def test_a_refusal_is_logged_without_its_message(agent, next_line):
    assert SECRET in agent.post(f"{CHAT.path}?{SECRET}", json=CHAT.body("a", model=SECRET)).text
    assert next_line() == f"POST {CHAT.path} key=#1 status=404 total"


def test_a_missing_key_is_logged(agent_server, next_line):
    with client_of(agent_server) as stranger:
        stranger.post("/tokenize")
    assert next_line() == "POST /tokenize status=401 total"


def test_a_client_that_leaves_is_logged_as_such(agent_server, next_line):
    with open_request(agent_server, CHAT.path, CHAT.body("queue;"), KEYS[0]):
        eventually(lambda: held(agent_server, KEYS[0]) == 1)
    assert re.search("status=none end=disconnect .* reply_tokens=0 total$", next_line())
