"""Two replicas behind HAProxy, with the manual's configuration. Only its three ports are changed."""

import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from tests.support.protocols import CHAT, MESSAGES, RESPONSES, whole
from tests.support.scripted import client_of, launched_scripted, save_tokenizer, say, user
from tests.support.serving import ROOT, eventually, held, open_request

HAPROXY = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
NAMES = ("first", "second")
RULES = {"role": "system", "content": "The same for everyone."}
OPENINGS = {
    "plain": lambda text: (CHAT, {"messages": user(text)}),
    "system": lambda text: (CHAT, {"messages": [RULES, *user(text)]}),
    "parts": lambda text: (CHAT, {"messages": [RULES, *user([{"type": "text", "text": text}])]}),
    "escapes": lambda text: (CHAT, {"messages": [RULES, *user(f'\\u "河"\n🦀{text}')]}),
    "long": lambda text: (CHAT, {"user": "a" * 10**6, "messages": user(text)}),
    "over the buffer": lambda text: (CHAT, {"messages": user(text), "user": "a" * 3 * 10**6}),
    "cache key": lambda text: (CHAT, {"messages": user("Hello"), "prompt_cache_key": text}),
    "messages": lambda text: (MESSAGES, {"messages": user([{"type": "text", "text": text}])}),
    "user id": lambda text: (MESSAGES, {"messages": user("Hello"), "metadata": {"user_id": text}}),
    "responses": lambda text: (RESPONSES, {"input": user(text)}),
    "responses parts": lambda text: (RESPONSES, {"input": user([{"type": "input_text", "text": text}])}),
}

pytestmark = pytest.mark.skipif(HAPROXY is None and "CI" not in os.environ, reason="needs haproxy")


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    """Each replica has its own name for the model, which its replies carry."""
    folder = save_tokenizer(tmp_path_factory.mktemp("replicas"))
    (config,) = re.findall(r"```haproxy\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    with ExitStack() as stack:
        front = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        replicas = {
            name: stack.enter_context(launched_scripted(folder, "--served-model-name", name, "scripted"))
            for name in NAMES
        }
        addresses = [each.wait_until_healthy().url.removeprefix("http://") for each in replicas.values()]
        for port, address in enumerate([f"fd@{front.fileno()}", *addresses], start=8000):
            assert config.count(f"127.0.0.1:{port}\n") == 1
            config = config.replace(f"127.0.0.1:{port}\n", f"{address}\n")
        (folder / "haproxy.cfg").write_text(config)
        process = subprocess.Popen([HAPROXY, "-db", "-f", folder / "haproxy.cfg"], pass_fds=[front.fileno()])
        stack.callback(process.wait)
        stack.callback(process.kill)
        proxy = SimpleNamespace(url=f"http://127.0.0.1:{front.getsockname()[1]}", folder=folder)
        front.close()
        proxy.replicas, proxy.client = replicas, stack.enter_context(client_of(proxy))
        yield proxy


def replica_for(proxy, protocol, body):
    """Takes one more turn of the conversation."""
    turns = body["input" if protocol is RESPONSES else "messages"]
    response = proxy.client.post(protocol.path, content=json.dumps(body | protocol.ceiling(1)))
    assert response.status_code == 200, response.text
    turns += [{"role": "assistant", "content": "a"}, *user(f"Turn {len(turns)}")]
    return response.json()["model"]


@pytest.mark.parametrize("kind", OPENINGS)
def test_conversations_are_spread_and_each_stays_on_its_replica(proxy, kind):
    conversations = [OPENINGS[kind](f"{kind} {number}") for number in range(3)]
    homes = [[replica_for(proxy, *each) for each in conversations] for _ in range(3)]
    assert set(homes[0]) == set(NAMES)
    assert homes[1:] == [homes[0]] * 2


def test_a_conversation_that_begins_as_a_string_stays_too(proxy):
    home = whole(proxy.client, RESPONSES, {"input": say("string")})["model"]
    assert replica_for(proxy, RESPONSES, {"input": user(say("string"))}) == home


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_proxy_leaves_the_engine(proxy, stream):
    with open_request(proxy, CHAT.path, {"messages": user("queue;"), "stream": stream}):
        eventually(lambda: sum(map(held, proxy.replicas.values())) == 1)
    eventually(lambda: sum(map(held, proxy.replicas.values())) == 0)


def test_a_stream_flows_and_ends_while_its_replica_drains_and_no_request_fails(proxy):
    """The last test, since it stops a replica."""
    client = openai.OpenAI(
        base_url=f"{proxy.url}/v1", api_key="unused", max_retries=0, http_client=client_of(proxy)
    )

    def ask(order, stream=False):
        messages = [RULES, *user("Hello"), {"role": "assistant", "content": "a"}, *user(order)]
        return client.chat.completions.create(model="scripted", messages=messages, stream=stream)

    with client, ThreadPoolExecutor() as threads:
        stream, unstreamed = ask("hold;", stream=True), threads.submit(ask, "hold;")
        first = next(chunk for chunk in stream if chunk.choices[0].delta.content)  # the reply is not over
        home, (other,) = proxy.replicas[first.model], set(NAMES) - {first.model}
        eventually(lambda: held(home) == 2)
        children = home.children()
        home.process.terminate()
        eventually(lambda: "Draining" in home.log)
        assert {ask(say("c")).model for _ in range(5)} == {other}
        (proxy.folder / "release").touch()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "b"
        assert unstreamed.result().choices[0].message.content == "ab"
        assert home.ends_with(children) == 0
        assert ask(say("c")).model == other
