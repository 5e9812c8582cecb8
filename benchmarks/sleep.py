"""What a sleeping server leaves on the GPU, how long it takes to wake, and whether it still has its prefixes.

Run it from the repository's root. Flags that it does not know go to `rimuru serve`:

    python -m benchmarks.sleep standin:qwen3-30b-a3b --device-memory 32GiB
    python -m benchmarks.sleep standin:tiny --prefix-tokens 1000 --cycles 5

The server's log comes on stderr, and says at each sleep what the GPU still holds. GPU memory is the rise in
the cards' whole usage, so nothing else should start on them meanwhile. The exit status is 1 if a figure is
beyond its bound.
"""

import argparse
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pynvml

from rimuru.bench.client import Endpoint
from rimuru.bench.launch import Server
from rimuru.utils.units import GIB, MIB

MAX_ASLEEP_BYTES = GIB
MAX_WAKING_SECONDS = 3.0
MAX_UNCACHED_TOKENS = 64  # the end of a prompt, beyond its last whole page or snapshot
STREAMS = 8


def gpu_bytes() -> int | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)
    return None


def post(endpoint: Endpoint, path: str, body: dict | None = None) -> tuple[dict, float]:
    """The reply, and its seconds."""
    began = time.perf_counter()
    with closing(endpoint.connect()) as connection:
        endpoint.post(connection, path, json.dumps(body or {}).encode())
        response = connection.getresponse()
        text = response.read()
    if response.status != 200:
        sys.exit(f"{path} gave {response.status}: {text.decode()}")
    return json.loads(text or "{}"), time.perf_counter() - began


def complete(endpoint: Endpoint, prompt: list[int], tokens: int = 1) -> tuple[dict, float]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    return post(endpoint, "/v1/completions", body)


def cycle_under_load(endpoint: Endpoint, cycles: int, draw: random.Random) -> list[float]:
    """Each sleep cuts into replies that are being written. Returns the seconds of each waking."""
    wakings = []
    with ThreadPoolExecutor(STREAMS) as threads:
        replies = []
        while len(wakings) < cycles:
            if all(reply.done() for reply in replies):
                assert all(reply.result()[0]["usage"]["completion_tokens"] == 64 for reply in replies)
                prompts = [draw.choices(range(256), k=100) for _ in range(STREAMS)]
                replies = [threads.submit(complete, endpoint, prompt, 64) for prompt in prompts]
                time.sleep(0.3)  # until all have arrived
            post(endpoint, "/sleep?mode=keep")
            wakings.append(post(endpoint, "/wake_up")[1])
            time.sleep(0.05)
    assert all(reply.result()[0]["usage"]["completion_tokens"] == 64 for reply in replies)
    return wakings


def measure(endpoint: Endpoint, baseline: int | None, prefix_tokens: int, cycles: int) -> bool:
    def on_gpu(when: str) -> int:
        if (now := gpu_bytes()) is None or baseline is None:
            print(f"GPU memory {when}: there is no GPU", flush=True)
            return 0
        print(f"GPU memory {when}: {(now - baseline) / MIB:,.0f} MiB", flush=True)
        return now - baseline

    def ask_again(when: str) -> int:
        reply, seconds = complete(endpoint, prefix)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        likeliest = reply["choices"][0]["logprobs"]["top_logprobs"][0]
        print(f"{when}: {cached:,} tokens cached, {seconds:.2f} s, next token {likeliest}", flush=True)
        return cached

    draw = random.Random(0)
    prefix = draw.choices(range(256), k=prefix_tokens)
    ask_again("The first prompt")
    ask_again("The same again")
    on_gpu("awake")
    print(f"Falling asleep: {post(endpoint, '/sleep')[1]:.2f} s")
    time.sleep(0.2)
    asleep = [on_gpu("asleep")]
    wakings = [post(endpoint, "/wake_up")[1]]
    print(f"Waking: {wakings[0]:.2f} s")
    on_gpu("awake again")
    cached = [ask_again("After waking")]
    if cycles:
        wakings += cycle_under_load(endpoint, cycles, draw)
        print(f"Waking in {cycles} cycles under load: {min(wakings[1:]):.2f} to {max(wakings[1:]):.2f} s")
        cached.append(ask_again("After those"))
    post(endpoint, "/sleep?level=2")
    time.sleep(0.2)
    asleep.append(on_gpu("asleep at level 2"))
    print(f"Waking from level 2, which reads weights again: {post(endpoint, '/wake_up')[1]:.2f} s")
    cached.append(ask_again("After that"))
    return (
        max(asleep) < MAX_ASLEEP_BYTES
        and max(wakings) < MAX_WAKING_SECONDS
        and min(cached) >= prefix_tokens - MAX_UNCACHED_TOKENS
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--prefix-tokens", type=int, default=30_000)
    parser.add_argument("--cycles", type=int, default=3, help="further ones, under load")
    args, flags = parser.parse_known_args()
    baseline = gpu_bytes()
    server = Server(args.model, ["--enable-sleep-mode", "--no-speculation", *flags], timeout=600)
    try:
        server.wait_until_ready()
        is_within_bounds = measure(server.endpoint, baseline, args.prefix_tokens, args.cycles)
    finally:
        server.stop()
    print("Within the bounds" if is_within_bounds else "BEYOND A BOUND")
    return int(not is_within_bounds)


if __name__ == "__main__":
    sys.exit(main())
