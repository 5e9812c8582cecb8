"""The device's side of the CPU lane: post one layer's work, then wait for the answer."""

import time

import torch
from torch import Tensor

from rimuru.kernels.native import Mailbox
from rimuru.kernels.operands import Counters, CpuWork, Lane


def post_to_cpu(work: CpuWork, lanes: Tensor, homes: Tensor, mailbox: Mailbox, counters: Tensor) -> None:
    """Posts nothing if no expert is on the CPU lane, or if the lane has ever stalled."""
    if counters[Counters.CPU_STALLED] or not (lanes == Lane.CPU).any():
        return
    x, ids, page_class = work
    mailbox.addresses.copy_(torch.where(lanes == Lane.CPU, homes, -1))
    mailbox.ids[: len(x)] = ids
    mailbox.x[: len(x)] = x
    mailbox.request[1], mailbox.request[2] = len(x), page_class
    counters[Counters.CPU_SENT] += 1
    mailbox.request[0] = counters[Counters.CPU_SENT].int()


def await_cpu(mailbox: Mailbox, timeout: float, counters: Tensor) -> None:
    """Returns once the last post is answered, or marks the lane as stalled after `timeout` seconds."""
    if counters[Counters.CPU_SENT] == counters[Counters.CPU_ANSWERED]:
        return
    sent, deadline = int(counters[Counters.CPU_SENT].int()), time.monotonic() + timeout
    while int(mailbox.done) != sent:
        if time.monotonic() > deadline:
            counters[Counters.CPU_STALLED] = 1
            break
        time.sleep(0)
    counters[Counters.CPU_ANSWERED] = counters[Counters.CPU_SENT]
