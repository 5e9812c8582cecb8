"""What the disk tier costs beyond its reads, how soon it answers, and whether it keeps to its RAM.

Run it from the repository's root, on a checkpoint that lies on the disk to be measured. Flags that it does
not know go to `rimuru serve`:

    python -m benchmarks.write_standin standin:qwen3-30b-a3b-q4_k_m standin.gguf
    python -m benchmarks.disk_tier standin.gguf --device-memory 8GiB
    python -m benchmarks.disk_tier standin.gguf --device-memory 8GiB --repack-dir repacked

It serves the model with RAM for all experts, and then with RAM for half of those that the GPU lacks. With
--repack-dir, one more start in between makes the file. The exit status is 1 if a figure is beyond its bound.
"""

import argparse
import ctypes
import mmap
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.sleep import post
from rimuru.bench.footprint import Footprint
from rimuru.bench.launch import Server
from rimuru.bench.token_runs import TokenRuns
from rimuru.checkpoint.opening import open_model
from rimuru.config import EngineConfig
from rimuru.engine.sizing.budget import assess
from rimuru.engine.sizing.machine import PROCESS_BYTES, READER_BYTES
from rimuru.utils.direct_io import drop_from_cache, read_rate
from rimuru.utils.units import format_size

MOST_SLOWDOWN = 1.25  # of the time with enough RAM plus that of the reads
MOST_START_SECONDS = 40  # beyond the dense weights' reading
FLAGS = ["--kv-offloading-size", "0"]  # so that experts are all the RAM that differs
OPENING = 32  # tokens, of the prompt that decoding follows


class Cost(NamedTuple):
    """Of a step, or of a pass."""

    seconds: float
    disk_bytes: float  # by the server's count
    device_bytes: float  # by the system's, which leaves out what the page cache gave


def cached_bytes(path: Path) -> int:
    """How much of a file the page cache holds."""
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), dtype=np.uint8)
    arguments = (
        ctypes.c_void_p(mapped.ctypes.data),
        ctypes.c_size_t(len(mapped)),
        ctypes.c_void_p(pages.ctypes.data),
    )
    if ctypes.CDLL(None, use_errno=True).mincore(*arguments):
        raise OSError(ctypes.get_errno(), "mincore failed", str(path))
    return int((pages & 1).sum()) * mmap.PAGESIZE


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # a dirty page would stay
            drop_from_cache(file.fileno())


class Client:
    """Every one sends the same prompts."""

    def __init__(self, server: Server, vocab_size: int) -> None:
        self._server, self._runs = server, TokenRuns(vocab_size, fresh=True)

    def complete(self, prompt: int, tokens: int) -> Cost:
        body = {"prompt": self._runs.new_prompt(prompt), "max_tokens": tokens, "temperature": 0}
        before = self._bytes_read()
        _, seconds = post(self._server.endpoint, "/v1/completions", body | {"ignore_eos": True})
        return Cost(seconds, *np.subtract(self._bytes_read(), before))

    def measure(self, steps: int, prompt: int) -> dict[str, Cost]:
        """The one request's first pass is shared among its steps, in both runs."""
        self.await_idle()
        self.complete(OPENING, steps)
        self.await_idle()
        step = Cost(*np.divide(self.complete(OPENING, steps), steps))
        self.complete(prompt, 1)
        self.await_idle()
        return {"A step of one request": step, f"A pass of {prompt:,} tokens": self.complete(prompt, 1)}

    def await_idle(self) -> None:
        """Until slots and RAM have been filled."""
        before = None
        while before != (before := self.metrics()["rimuru:expert_disk_read_bytes_total"]):
            time.sleep(0.5)

    def metrics(self) -> Counter[str]:
        families = text_string_to_metric_families(self._server.endpoint.get("/metrics") or "")
        samples = (sample for family in families for sample in family.samples)
        return Counter({" ".join([each.name, *each.labels.values()]): each.value for each in samples})

    def _bytes_read(self) -> tuple[float, float]:
        root = psutil.Process(self._server.pid)
        device = sum(each.io_counters().read_bytes for each in (root, *root.children(recursive=True)))
        return self.metrics()["rimuru:expert_disk_read_bytes_total"], device


@contextmanager
def serving(model: str, flags: list[str], footprint: Footprint | None = None) -> Iterator[Server]:
    server = Server(model, ["--no-speculation", *FLAGS, *flags], timeout=600)
    try:
        if footprint is not None:
            footprint.watch(server.pid)
        server.wait_until_ready()
        yield server
    finally:
        server.stop()


def within(title: str, value: float, bound: float, show: Callable[[float], str]) -> bool:
    print(f"{title}: {show(value)}, {'within' if value <= bound else 'BEYOND'} {show(bound)}")
    return value <= bound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model", help="a folder or a GGUF file")
    parser.add_argument("--repack-dir", type=Path, help="a folder that holds no other model's file")
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    args, flags = parser.parse_known_args()
    flags = ["--max-num-batched-tokens", str(args.prompt_tokens), *flags]
    spec = (source := open_model(args.model)).spec()
    with closing(source.open()) as weights:
        files = list(weights.files.stamps)
    needs = assess(spec, EngineConfig(), on_gpu=True)

    with serving(args.model, flags) as server:
        client = Client(server, spec.vocab_size)
        client.complete(OPENING, 1)
        ample = client.measure(args.steps, args.prompt_tokens)
        store = int(needs.store_bytes - client.metrics()["rimuru:pool_bytes experts"]) // 2
    if store <= 0:
        sys.exit("The pool holds every expert: lower --device-memory")
    flags += ["--expert-host-memory", f"{store}B"]
    read = files
    if args.repack_dir is not None:
        flags += ["--repack-dir", str(args.repack_dir)]
        with serving(args.model, flags):
            read = list(args.repack_dir.glob("*.experts"))
    evict(files := list({*files, *read}))
    rate = read_rate(max(read, key=lambda path: path.stat().st_size))

    footprint, launched = Footprint(), time.perf_counter()
    with serving(args.model, flags, footprint) as server:
        client = Client(server, spec.vocab_size)
        client.complete(OPENING, 1)
        first_token = time.perf_counter() - launched
        short = client.measure(args.steps, args.prompt_tokens)
        footprint.stop()
        cached = sum(map(cached_bytes, files))

    print(f"RAM for {format_size(store)} of experts. Plain direct reads: {rate / 1e9:.2f} GB/s")
    verdicts = []
    for title, cost in short.items():
        reading = cost.disk_bytes / rate
        print(
            f"{title} takes {1e3 * ample[title].seconds:,.2f} ms with enough RAM. Here it reads "
            f"{format_size(cost.disk_bytes)}, or {1e3 * reading:,.2f} ms at that rate"
        )
        bound = MOST_SLOWDOWN * (ample[title].seconds + reading)
        verdicts.append(within("  Its time", 1e3 * cost.seconds, 1e3 * bound, "{:,.2f} ms".format))
        unseen = max(cost.disk_bytes - cost.device_bytes, 0)
        verdicts.append(within("  Not read from the device", unseen, 0.05 * cost.disk_bytes, format_size))
    planned = store + needs.host_weight_bytes + PROCESS_BYTES + READER_BYTES
    title = f"Peak RAM, with {format_size(cached)} of its files in the page cache"
    verdicts.append(within(title, footprint.peaks().host_bytes + cached, planned, format_size))
    bound = (needs.dense_bytes + needs.host_embedding_bytes) / rate + MOST_START_SECONDS
    verdicts.append(within("From launch to first token", first_token, bound, "{:.1f} s".format))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
