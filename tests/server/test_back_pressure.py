"""What a reply may hold in RAM while it waits to be sent."""

import asyncio
import time
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from rimuru.records import TokenEvent
from rimuru.sampling import Origin, SamplingParams
from rimuru.server import dispatch
from rimuru.server.errors import QueueFull
from rimuru.server.generation import Generation
from rimuru.text.prompts import Prompt
from rimuru.text.reply import Reading
from rimuru.text.tokenizer import Tokenizer
from tests.support.scripted import client_of, launched_scripted, save_tokenizer, say
from tests.support.serving import eventually, held, metric, open_request

PATH = "/v1/completions"
WIDE = {"prompt": "say;", "ignore_eos": True, "n": 16, "logprobs": 20}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with launched_scripted(save_tokenizer(tmp_path_factory.mktemp("slow")), "--health-timeout", 1) as server:
        yield server.wait_until_healthy()
        assert "Traceback" not in server.log


def generated(server):
    return metric(server.url, "vllm:generation_tokens_total")


def test_a_whole_reply_has_a_stated_limit(server):
    with client_of(server) as client:
        refusal = client.post(PATH, json=WIDE | {"max_tokens": 3000})
    assert refusal.status_code == 400 and "1048576 tokens and logprobs" in refusal.text[:999]
    eventually(lambda: held(server) == 0)


def test_a_stream_waits_for_a_client_that_pauses_and_goes_on_when_it_reads(server):
    before = generated(server)
    body = WIDE | {"prompt": ["forever;"] + ["say;"] * 7, "n": 1, "max_tokens": 60_000, "stream": True}
    with open_request(server, PATH, body) as connection, client_of(server) as client:
        eventually(lambda: generated(server) > before and held(server) == 0, timeout=40)
        made = generated(server)
        assert made - before < 8 * 30_000
        time.sleep(1.5)  # a paused engine must not pass for a hung one
        assert (generated(server), client.get("/health").status_code) == (made, 200)
        assert client.post(PATH, json={"prompt": say("a")}).status_code == 200
        connection.settimeout(20)
        lines, wanted = connection.makefile("rb"), made - before + 1000
        for line in lines:
            assert b'"error"' not in line
            if not (wanted := wanted - line.startswith(b"data: ")):
                break
        assert not wanted
        lines.close()
    eventually(lambda: held(server) == 0)


@pytest.mark.parametrize(
    ("other", "loser"), [(Origin("ann"), 0), (Origin("bob"), 2), (Origin("ann", "a user"), 2)]
)
def test_when_backlogs_are_too_large_the_caller_with_most_loses_its_largest(
    tmp_path, monkeypatch, other, loser
):
    monkeypatch.setattr(dispatch, "MAX_BACKLOG", 5000)
    vocabulary, prompts = Tokenizer(save_tokenizer(tmp_path)).vocabulary, [Prompt([1], None, True)]
    runs = [
        Generation(vocabulary, prompts, SamplingParams(origin=origin), Reading())
        for origin in (other, Origin("ann"), Origin("ann"))
    ]
    updates = asyncio.Queue()
    engine = Mock(update=updates.get)
    dispatcher = dispatch.Dispatcher(engine, Mock(), watchdog=Mock())

    async def serve():
        running = asyncio.create_task(dispatcher.run())
        with ExitStack() as stack:
            for each in runs:
                stack.enter_context(dispatcher.run_for(each, 0, True))
            ids = "0" * 2500 + "1" * 1500 + "2" * 2000
            updates.put_nowait([TokenEvent(each, ord("a"), None, None) for each in ids])
            assert await asyncio.wait_for(runs[1].take(), 10)
            with pytest.raises(QueueFull, match="held most"):
                await runs[loser].take()
            assert (dispatcher.count_open(), runs[loser].backlog) == (2, 0)
            assert engine.send.call_args.args == ((str(loser),),)
        running.cancel()

    asyncio.run(serve())
