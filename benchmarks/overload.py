"""Whether `/health` stays quick and RAM stays bounded under loads that are made to exhaust the HTTP side.

Run it from the repository's root as `python -m benchmarks.overload`. Each load gets a fresh server on
loopback, with a real tokenizer and the reciting engine of `benchmarks.front_end`. RAM is the peak that the
HTTP process reaches above its size when idle. The exit status is 1 if a load is beyond a bound.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.front_end import ANSWER, QUESTION, STEP_SECONDS
from rimuru.utils.units import GIB, MIB
from tests.support.scripted import client_of, user
from tests.support.serving import launched, open_request

MAX_HEALTH_SECONDS = 1.0
MAX_RAM_BYTES = GIB
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WIDE = {"messages": user(QUESTION), "n": 128, "logprobs": True, "top_logprobs": 20}
# As a real engine, it makes some thousands of tokens a second for those 128 choices.
ENGINE_STEP_SECONDS = 0.02


def status_of(connection):
    with connection, connection.makefile("rb") as reply:
        return reply.readline().split()[1].decode()


def largest_whole_reply(server):
    with client_of(server) as client:
        reply = client.post(CHAT, json=WIDE | {"max_tokens": 370}, timeout=600)
    return f"{reply.status_code}, {len(reply.content) / MIB:.0f} MiB"


def endless_whole_replies(server):
    connections = [open_request(server, CHAT, WIDE | {"max_tokens": 32_000}) for _ in range(4)]
    return counted(map(status_of, connections))


def paused_stream(server):
    """The client reads nothing for 10 s, and then all."""
    body = WIDE | {"max_tokens": 600, "stream": True}
    with client_of(server) as client, client.stream("POST", CHAT, json=body) as reply:
        time.sleep(10)
        chunks = sum(line.startswith('data: {"id"') for line in reply.iter_lines())
    return f"{chunks:,} of {128 * 600:,} chunks"


def departed_clients(server):
    body = {"prompt": [(f"{index} " + ANSWER * 30)[:2000] for index in range(1024)]}
    connections = [open_request(server, COMPLETIONS, body) for _ in range(6)]
    time.sleep(0.3)
    with client_of(server) as client:
        for connection in connections:
            connection.close()
        started = time.perf_counter()
        status = client.post(COMPLETIONS, json={"prompt": QUESTION, "max_tokens": 1}).status_code
    return f"then {status} for one token, in {time.perf_counter() - started:.2f} s"


def large_chats(server):
    message = {"role": "user", "content": [{"type": "text", "text": "a"}] * 30}
    body = json.dumps({"messages": [message] * 9000}, separators=(",", ":")).encode()

    def send(_):
        with client_of(server) as client:
            return str(client.post(CHAT, content=body, timeout=600).status_code)

    with ThreadPoolExecutor(24) as clients:
        return counted(clients.map(send, range(24)))


def counted(statuses):
    return ", ".join(f"{count} of {status}" for status, count in sorted(Counter(statuses).items()))


LOADS = {
    "128 choices with 20 alternatives, whole, just within the limit": (largest_whole_reply, ()),
    "Four of those, of 32,000 tokens each": (endless_whole_replies, ()),
    "One streamed to a client that pauses": (paused_stream, ()),
    "Six lists of 1,024 prompts, closed after 0.3 s": (departed_clients, ()),
    "24 chats of 7 MiB, with `--max-queued-requests 4`": (large_chats, ("--max-queued-requests", 4)),
    "The same, with the default queue": (large_chats, ()),
}


def measure(server, load):
    """What became of the load, the worst latency of `/health` and the peak of RAM above the idle size."""
    process, is_over = psutil.Process(server.process.pid), threading.Event()
    idle = process.memory_info().rss

    def watch(read, pause):
        worst = read()
        while not is_over.wait(pause):
            worst = max(worst, read())
        return worst

    def latency():
        started = time.perf_counter()
        client.get("/health").raise_for_status()
        return time.perf_counter() - started

    with client_of(server) as client, ThreadPoolExecutor(2) as watchers:
        health = watchers.submit(watch, latency, 0.02)
        peak = watchers.submit(watch, lambda: process.memory_info().rss, 0.005)
        try:
            outcome = load(server)
        finally:
            is_over.set()
        return outcome, health.result(), peak.result() - idle


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokenizer", default="ibm-granite/granite-3.1-1b-a400m-instruct", metavar="MODEL")
    parser.add_argument("--only", default="", metavar="TEXT", help="the loads whose names hold this")
    args = parser.parse_args()

    os.environ[STEP_SECONDS] = str(ENGINE_STEP_SECONDS)
    print(
        "| Load | Outcome | Worst `/health`, s | Peak RAM, MiB | Within the bounds |",
        "|---" * 5 + "|",
        sep="\n",
    )
    verdicts = []
    for name, (load, flags) in LOADS.items():
        if args.only not in name:
            continue
        with (
            contextlib.redirect_stdout(io.StringIO()),  # the server's log
            launched(args.tokenizer, *flags, module="benchmarks.front_end") as server,
        ):
            outcome, seconds, size = measure(server.wait_until_healthy(), load)
        verdicts.append(seconds <= MAX_HEALTH_SECONDS and size <= MAX_RAM_BYTES)
        verdict = "yes" if verdicts[-1] else "no"
        print(f"| {name} | {outcome} | {seconds:.2f} | {size / MIB:.0f} | {verdict} |", flush=True)
    print(f"\nThe bounds are {MAX_HEALTH_SECONDS:g} s and {MAX_RAM_BYTES // MIB} MiB.")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
