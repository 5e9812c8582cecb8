"""How many tokens a second the HTTP side carries when the model takes no time.

Run it from the repository's root as `python -m benchmarks.front_end`. The server is `rimuru serve` with a
real tokenizer and an engine that recites a text. Chats are given a tool, so each token passes the parser.
The time runs from the first connection to the last byte, and every stream's text is checked afterwards.

An engine that outruns the server lets it put many tokens in one write. `--pace` takes that help away.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import os
import re
import sys
import time

import httpx
import psutil
from tokenizers import Tokenizer

from rimuru.cli import main as cli
from rimuru.cli import serve
from rimuru.records import Limits, Logprobs, TokenEvent
from tests.support.protocols import PROTOCOLS
from tests.support.scripted import ScriptedEngine
from tests.support.serving import launched

QUESTION = "Name three rivers."
ANSWER = "The Nile, the Amazon and the Rhône are rivers, and each of them runs to the sea. "
STEP_SECONDS = "FRONT_END_STEP_SECONDS"  # the variable that tells the engine's process its pace


def recital(source):
    tokenizer = Tokenizer.from_file(str(source.tokenizer_folder() / "tokenizer.json"))
    return tokenizer, tokenizer.encode(ANSWER, add_special_tokens=False).ids


class RecitingEngine(ScriptedEngine):
    def __init__(self, source, config):
        super().__init__(source, config)
        tokenizer, self._answer = recital(source)
        self.limits = Limits(tokenizer.get_vocab_size(), max_model_len=1 << 16, pool_tokens=1 << 16)
        self._step_seconds = float(os.environ[STEP_SECONDS])
        self._due = 0.0

    def add(self, request_id, prompt, params, images=()):
        def scores(token):
            if params.logprobs is None:
                return None
            return Logprobs(-1.0, 1, [(token + rank, -1.0 - rank / 7) for rank in range(params.logprobs)])

        self.running[request_id] = (
            TokenEvent(request_id, token, scores(token), "length" if count == params.max_tokens else None)
            for count, token in enumerate(itertools.cycle(self._answer), start=1)
        )

    def step(self, emit, on_admission=None):
        time.sleep(max(self._due - time.monotonic(), 0))
        self._due = time.monotonic() + self._step_seconds
        return super().step(emit)


async def read_stream(url, path, body):
    """An HTTP library would cost as much as the server, on the same cores."""
    reader, writer = await asyncio.open_connection(url.host, url.port)
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    received = await reader.read()
    writer.close()
    return received


async def read_streams(url, path, body, count):
    data = json.dumps(body | {"stream": True}).encode()
    return await asyncio.gather(*(read_stream(url, path, data) for _ in range(count)))


def text_of(received):
    texts = []
    for event in map(json.loads, re.findall(rb"^data: (\{.*)$", received, re.MULTILINE)):
        event = event.get("choices", [event])[0]
        delta = event.get("delta", event)
        texts.append(delta if isinstance(delta, str) else delta.get("content") or delta.get("text", ""))
        if event.get("type") == "response.output_text.done":  # it repeats the whole text
            texts.pop()
    return "".join(texts)


def measure(server, path, body, expected, args):
    front_end = psutil.Process(server.process.pid)
    busy, started = sum(front_end.cpu_times()[:2]), time.perf_counter()
    streams = asyncio.run(read_streams(httpx.URL(server.url), path, body, args.streams))
    seconds, busy = time.perf_counter() - started, sum(front_end.cpu_times()[:2]) - busy
    if wrong := [received for received in streams if text_of(received) != expected]:
        sys.exit(f"{len(wrong)} streams of {path} have the wrong text. One begins {wrong[0][:600]!r}")
    tokens = args.streams * args.tokens
    return f"| `{path}` | {tokens / seconds:,.0f} | {busy / tokens * 1e6:.0f} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct", metavar="MODEL")
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")
    parser.add_argument("--pace", type=float, help="the most tokens a second that the engine makes")
    args = parser.parse_args()

    os.environ[STEP_SECONDS] = str(args.streams / args.pace if args.pace else 0)
    tokenizer, answer = recital(serve.open_source(args.tokenizer, None))
    expected = tokenizer.decode(list(itertools.islice(itertools.cycle(answer), args.tokens)))
    bodies = {"/v1/completions": {"prompt": QUESTION, "max_tokens": args.tokens}}
    bodies |= {each.path: each.body(QUESTION, **each.ceiling(args.tokens)) for each in PROTOCOLS}
    with (
        contextlib.redirect_stdout(io.StringIO()),  # the server's log
        launched(args.tokenizer, module="benchmarks.front_end") as server,
    ):
        server.wait_until_healthy()
        rows = [measure(server, path, body, expected, args) for path, body in bodies.items()]
    print("| Route | Tokens a second | The HTTP process's CPU time, µs a token |", "|---|---|---|", sep="\n")
    print(*rows, sep="\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve.open_engine = RecitingEngine
        sys.exit(cli.main())
    main()
