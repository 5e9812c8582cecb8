"""Times the CPU expert kernel through its mailbox, on bfloat16 weights that no cache holds.

python benchmarks/cpu_experts.py [--threads N] [--hidden 2048] [--width 768]
"""

import argparse
import itertools
import mmap
import statistics
import time
from collections.abc import Iterator

import torch

from rimuru.formats import PageLayout
from rimuru.host_cpus import usable_cpus
from rimuru.kernels.native import ExpertWorkers, Mailbox, instruction_sets, unavailable_reason
from rimuru.units import GIB

STORE_BYTES = 2 * GIB
NUM_EXPERTS, TOP_K, MAX_TOKENS = 64, 8, 256
SECONDS_PER_CASE = 0.06
TIMEOUT_SECONDS = 30
# (experts, tokens each)
CASES = [
    (1, 1),
    (2, 1),
    (8, 1),
    (30, 1),
    (30, 2),
    (1, 4),
    (50, 4),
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
    store = torch.frombuffer(memory, dtype=torch.bfloat16)
    store.view(-1, 1 << 20)[:] = 0.02 * torch.randn(1 << 20).bfloat16()
    return store.view(torch.uint8)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=max(1, usable_cpus() - 2))
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--width", type=int, default=768)
    args = parser.parse_args()
    if reason := unavailable_reason():
        raise SystemExit(reason)

    store = make_store()
    page_bytes = 3 * args.hidden * args.width * torch.bfloat16.itemsize
    addresses = itertools.cycle(range(0, (STORE_BYTES - page_bytes) // 256, -(-page_bytes // 256)))
    shape = {
        "hidden": args.hidden,
        "num_experts": NUM_EXPERTS,
        "top_k": TOP_K,
        "max_tokens": MAX_TOKENS,
        "dtype": torch.bfloat16,
    }
    mailbox = Mailbox(torch.zeros(Mailbox.nbytes(**shape), dtype=torch.uint8), **shape)
    mailbox.x.normal_()

    rows = {case: "{:>7} {:>6}".format(*case) for case in CASES}
    read_rate = 0.0
    for name in instruction_sets():
        workers = ExpertWorkers(
            args.threads,
            page=PageLayout(args.hidden, args.width, "bfloat16"),
            num_experts=NUM_EXPERTS,
            top_k=TOP_K,
            max_tokens=MAX_TOKENS,
            instruction_set=name,
        )
        workers.serve(mailbox, store)
        workers.wake()
        read_rate = max(read_rate, workers.read_rate(store))
        for experts, tokens_each in CASES:
            times = time_case(mailbox, addresses, experts, tokens_each)
            median, mean = statistics.median(times), statistics.mean(times)
            rate = experts * page_bytes / median
            rows[experts, tokens_each] += f" | {rate / 1e9:5.1f} {median * 1e6:7.0f} {mean * 1e6:7.0f}"
        workers.close()

    print(f"{args.threads} threads, experts of {args.hidden} x {args.width}")
    print(f"Plain reads: {read_rate / 1e9:.1f} GB/s. Below: GB/s, then median and mean microseconds.")
    print("experts tokens", *(f"{name:>21}" for name in instruction_sets()), sep=" | ")
    print(*rows.values(), sep="\n")


if __name__ == "__main__":
    main()
