"""The device's side of the disk tier: have the host put a layer's missing experts in RAM, and say where."""

import time

import torch
from torch import Tensor

from rimuru.kernels.operands import CacheTables, Counters, DiskMailbox


def missing_experts(counts: Tensor, layer: int, cache: CacheTables) -> Tensor:
    """[E]: an expert's number if the layer needs it and the device lacks it, else -1."""
    first, stop = layer * len(counts), (layer + 1) * len(counts)
    numbers = torch.arange(first, stop, dtype=torch.int32, device=counts.device)
    return torch.where((counts > 0) & (cache.table[first:stop] < 0), numbers, -1)


def ask_for_homes(
    counts: Tensor, layer: int, cache: CacheTables, mailbox: DiskMailbox, timeout: float, counters: Tensor
) -> None:
    """Comes before `plan_misses`, and sets the `homes` that it will read. It asks nothing if none is missing.

    After `timeout` seconds it marks the step as stalled, and then asks nothing more. The homes stay those
    of some experts of the same class, so the kernels that follow read wrong weights, but within bounds.
    """
    wanted = missing_experts(counts, layer, cache)
    missing = wanted >= 0
    if counters[Counters.CPU_STALLED] or not missing.any():
        return
    mailbox.wanted.copy_(wanted)
    mailbox.request.copy_(mailbox.sent.add_(1))
    deadline = time.monotonic() + timeout
    while int(mailbox.done) != int(mailbox.sent):
        if time.monotonic() > deadline:
            counters[Counters.CPU_STALLED] = 1
            return
        time.sleep(0)
    cache.homes[wanted[missing]] = mailbox.homes.to(counts.device)[missing]
