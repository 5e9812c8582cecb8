"""Times the CPU expert kernel through its mailbox, on random weights that no cache holds.

python benchmarks/cpu_experts.py [--threads N] [--hidden 2048] [--width 768] [--format int4 q4_k ...]
"""

import argparse
import itertools
import mmap
import statistics
import time
from collections.abc import Iterator

import torch

from rimuru.kernels.matrices import Expert
from rimuru.kernels.native import ExpertWorkers, Mailbox, instruction_sets, unavailable_reason
from rimuru.kernels.reference.codecs import REFERENCES
from rimuru.quant.codecs import GGML_FORMATS
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.lossless import Bf12
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import PLAIN, ExpertFormats, PageLayout
from rimuru.utils.host_cpus import usable_cpus
from rimuru.utils.units import GIB

STORE_BYTES = 2 * GIB
NUM_EXPERTS, TOP_K, MAX_TOKENS = 64, 8, 256
SECONDS_PER_CASE = 0.06
TIMEOUT_SECONDS = 30
FORMATS = {
    "bf16": PLAIN,
    "bf12": Bf12(),
    "int4": Int4(128, zeros=True),
    "int4-symmetric": Int4(128),
    "int4-32": Int4(32, zeros=True),
    "int4-ordered": Int4(128, zeros=True, ordered=True),
    "int8": Int8(),
    "fp8": Fp8(128),
    "fp4": Fp4(32),
    **{format.code: format for format in GGML_FORMATS.values()},
}
# (experts, tokens each)
CASES = [
    (1, 1),
    (2, 1),
    (8, 1),
    (30, 1),
    (30, 2),
    (30, 3),
    (1, 4),
    (50, 4),
    (50, 5),
    (50, 6),
    (50, 8),
    (1, 16),
    (50, 16),
    (16, 32),
    (16, 64),
]


def make_store() -> torch.Tensor:
    memory = mmap.mmap(-1, STORE_BYTES, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def fill(store: torch.Tensor, page: PageLayout) -> range:
    """With copies of one random expert. Returns their addresses."""
    stride = page.nbytes + -page.nbytes % 256
    first = torch.zeros(stride, dtype=torch.uint8)
    for matrix in Expert.at(first, page)[:2]:
        if not matrix.layout.format.quantised:
            matrix.values.normal_(std=0.02)
            continue
        if matrix.layout.format.lossless:
            values = torch.randn(matrix.layout.rows, matrix.layout.columns).mul_(0.02).bfloat16()
            assert REFERENCES[matrix.layout.format.code].pack(matrix, values)
            continue
        matrix.bytes.random_(256)
        REFERENCES[matrix.layout.format.code].scale_random(matrix, -6)
        if matrix.layout.format.ordered:
            matrix.order.copy_(torch.randperm(matrix.layout.columns))
    count = len(store) // stride
    store[: count * stride].view(count, stride)[:] = first
    return range(0, count * stride // 256, stride // 256)


def time_case(mailbox: Mailbox, addresses: Iterator[int], experts: int, tokens_each: int) -> list[float]:
    """Seconds from flag to flag, for each of as many requests as there is time for."""
    request, done, table, ids = (
        view.numpy() for view in (mailbox.request, mailbox.done, mailbox.addresses, mailbox.ids)
    )
    assignments = experts * tokens_each
    ids[:] = -1
    ids.reshape(-1)[:assignments] = [index % experts for index in range(assignments)]
    request[1] = -(-assignments // TOP_K)
    times: list[float] = []
    while sum(times) < SECONDS_PER_CASE:
        table[:experts] = list(itertools.islice(addresses, experts))
        sequence = request[0] + 1
        start = time.perf_counter()
        request[0] = sequence
        while done[0] != sequence:
            if time.perf_counter() - start > TIMEOUT_SECONDS:
                raise SystemExit("the workers did not answer")
        times.append(time.perf_counter() - start)
    return times


def report(page: PageLayout, store: torch.Tensor, threads: int, names: list[str]) -> None:
    addresses = itertools.cycle(fill(store, page))
    sizes = {"num_experts": NUM_EXPERTS, "top_k": TOP_K, "max_tokens": MAX_TOKENS}
    shape = {"hidden": page.hidden, "dtype": torch.bfloat16, **sizes}
    mailbox = Mailbox(torch.zeros(Mailbox.nbytes(**shape), dtype=torch.uint8), **shape)
    mailbox.x.normal_()

    rows = {case: "{:>7} {:>6}".format(*case) for case in CASES}
    read_rate = 0.0
    for name in names:
        workers = ExpertWorkers(threads, pages=[page], instruction_set=name, **sizes)
        workers.serve(mailbox, store)
        workers.wake()
        read_rate = max(read_rate, workers.read_rate(store))
        for experts, tokens_each in CASES:
            times = time_case(mailbox, addresses, experts, tokens_each)
            median, mean = statistics.median(times), statistics.mean(times)
            rate = experts * page.nbytes / median
            rows[experts, tokens_each] += f" | {rate / 1e9:5.1f} {median * 1e6:7.0f} {mean * 1e6:7.0f}"
        workers.close()

    print(f"Plain reads: {read_rate / 1e9:.1f} GB/s. Below: GB/s, then median and mean microseconds.")
    print("experts tokens", *(f"{name:>21}" for name in names), sep=" | ")
    print(*rows.values(), sep="\n")


def main() -> None:
    if reason := unavailable_reason():
        raise SystemExit(reason)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=max(1, usable_cpus() - 2))
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=["bf16"])
    parser.add_argument(
        "--instruction-set", nargs="+", choices=instruction_sets(), default=instruction_sets()
    )
    args = parser.parse_args()

    store = make_store()
    for name in args.format:
        print(f"\n{args.threads} threads, {name} experts of {args.hidden} x {args.width}")
        page = PageLayout(args.hidden, args.width, "bfloat16", ExpertFormats(FORMATS[name], FORMATS[name]))
        report(page, store, args.threads, args.instruction_set)


if __name__ == "__main__":
    main()
