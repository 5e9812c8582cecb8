"""One key floods a real server while another holds a conversation with it.

    python -m benchmarks.sharing standin:qwen3-30b-a3b --device-memory 32GiB

Flags that are not listed go to `rimuru serve`. The flood keeps its requests open throughout. A turn is the
second key's cached history and 100 new tokens. Turns follow each other while the flood's first prompts are
read. Then half of the periods have one, at the worst moment: just as a step has begun. It ends with status 1
if a turn is refused, finds its history gone or waits too long, or if the flood loses a tenth.
"""

import argparse
import asyncio
import json
import random
import re
import secrets
import sys
import tempfile
import time
from contextlib import aclosing
from pathlib import Path
from urllib.parse import urlsplit

from rimuru.bench.launch import Server
from rimuru.cli.serve import allow_many_connections

KEYS = {name: secrets.token_hex(16) for name in ("flood", "chat")}
NEW_TOKENS, TURN_REPLY, MOST_LOSS = 100, 2, 0.1
_VOCABULARY = 8000  # every stand-in has at least so many tokens


class Team:
    def __init__(self, url, args):
        self._address, self._args, self._random = urlsplit(url), args, random.Random(0)
        self.history = self._tokens(args.history)
        self.flood_tokens = self.flood_begun = 0  # generated, and the replies that have their first

    async def flood(self):
        """One of its open requests after another. Their lengths differ, so that they do not end together."""
        while True:
            reply = self._random.randint(1, 2 * self._args.reply)
            is_first = True
            async for event in self._stream("flood", self._tokens(self._args.prompt), reply):
                self.flood_tokens += len(event["choices"])
                self.flood_begun, is_first = self.flood_begun + is_first, False

    async def step_end(self):
        """Waits for the flood's next tokens, and until those of that step have all come."""
        before = self.flood_tokens
        while self.flood_tokens == before:
            await asyncio.sleep(0.005)
        for _ in range(5):  # quick steps leave no gap
            before = self.flood_tokens
            await asyncio.sleep(0.03)
            if self.flood_tokens == before:
                break

    async def turn(self):
        """Seconds to the first token, and the tokens of the prompt that were computed."""
        self.history += self._tokens(NEW_TOKENS)
        started = time.perf_counter()
        events = [(time.perf_counter(), e) async for e in self._stream("chat", self.history, TURN_REPLY)]
        cached = events[-1][1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        return events[0][0] - started, len(self.history) - cached

    async def requests(self):
        """Those that run, and those that wait."""
        text = b"".join([line async for line in self._lines("chat", "GET /metrics")]).decode()
        return [int(float(n)) for n in re.findall(r"^vllm:num_requests_\w+\{.*\} (\S+)", text, re.MULTILINE)]

    def _tokens(self, count):
        start = self._random.randrange(_VOCABULARY)
        return [self._random.randrange(_VOCABULARY), *((start + i) % _VOCABULARY for i in range(count - 1))]

    async def _stream(self, key, prompt, reply):
        body = {"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        async with aclosing(self._lines(key, "POST /v1/completions", json.dumps(body))) as lines:
            async for line in lines:
                if line.startswith(b'data: {"error"'):
                    raise RuntimeError(f"The key {key!r} got {line.decode().strip()}")
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])

    async def _lines(self, key, request, body=""):
        """By hand, since a client library's pool is slower than the server at a thousand connections."""
        reader, writer = await asyncio.open_connection(self._address.hostname, self._address.port)
        try:
            headers = f"Host: localhost\r\nConnection: close\r\nX-Api-Key: {KEYS[key]}"
            headers += f"\r\nContent-Length: {len(body)}"
            writer.write(f"{request} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
            if b" 200 " not in (status := await reader.readline()):
                raise RuntimeError(f"The key {key!r} got {status.decode().strip()}")
            async for line in reader:
                yield line
        finally:
            writer.close()


async def measure(url, args):
    team = Team(url, args)
    await team.turn()
    print(f"Alone, a turn's first token takes {(await team.turn())[0]:.2f} s")
    waits, all_cached = [], True
    tokens, seconds = [0, 0], [0.0, 0.0]  # without a turn, and with one

    async def turn(when):
        nonlocal all_cached
        (wait, computed), (running, waiting) = await asyncio.gather(team.turn(), team.requests())
        waits.append(wait)
        all_cached &= computed < args.history // 2
        print(f"{when}, {running} running and {waiting} waiting: {wait:.2f} s, {computed} tokens computed")

    async with asyncio.TaskGroup() as group:
        flooding = [group.create_task(team.flood()) for _ in range(args.requests)]
        began = time.perf_counter()
        await team.step_end()
        while team.flood_begun < args.requests and time.perf_counter() < began + args.settle:
            await turn("As the flood begins")
        await team.step_end()
        for _ in range(args.rounds):
            for has_turn in (0, 1, 1, 0):  # an order in which a steady drift cancels
                before, started = team.flood_tokens, time.perf_counter()
                turns = [turn("In the flood")] if has_turn else []
                await asyncio.gather(asyncio.sleep(args.period), *turns)
                await team.step_end()  # a period holds few steps, so it must hold whole ones
                tokens[has_turn] += team.flood_tokens - before
                seconds[has_turn] += time.perf_counter() - started
            alone, beside = (count / span for count, span in zip(tokens, seconds, strict=True))
            print(
                f"So far, the flood makes {alone:.0f} tok/s without turns and {beside:.0f} with them "
                f"({beside / alone:.0%}), and the longest wait is {max(waits):.2f} s"
            )
        for task in flooding:
            task.cancel()
    print(f"The history was {'always' if all_cached else 'NOT always'} cached")
    return all_cached and max(waits) <= args.limit and beside > (1 - MOST_LOSS) * alone


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a stand-in")
    for flag, default, text in (
        ("--requests", 1000, "that the flood keeps open"),
        ("--prompt", 128, "tokens in each of its prompts"),
        ("--reply", 128, "tokens in its mean reply"),
        ("--history", 4000, "tokens with which the conversation begins"),
        ("--settle", 30.0, "seconds to wait at most for every first request to begin"),
        ("--period", 1.5, "seconds"),
        ("--rounds", 2, "of four periods"),
        ("--limit", 2.0, "seconds within which a turn's first token must come"),
    ):
        parser.add_argument(flag, type=type(default), default=default, help=f"{text} (default: {default})")
    args, flags = parser.parse_known_args()
    allow_many_connections()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys")).write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        own = ["--no-speculation", "--api-key-file", str(keys), "--shutdown-timeout", "0"]
        server = Server(args.model, [*flags, *own], 60)
        try:
            server.wait_until_ready()
            return 0 if asyncio.run(measure(server.endpoint.url, args)) else 1
        finally:
            server.stop()


if __name__ == "__main__":
    sys.exit(main())
