"""The device's side of the CPU lane: post one layer's work, then wait for the answer."""

import time

import torch
from torch import Tensor

from rimuru.kernels.native import Mailbox
from rimuru.kernels.operands import Lane, Tally


def post_to_cpu(
    x: Tensor, ids: Tensor, lanes: Tensor, homes: Tensor, mailbox: Mailbox, tally: Tensor
) -> None:
    """Posts nothing if no expert is on the CPU lane, or if the lane has ever stalled."""
    if tally[Tally.CPU_STALLED] or not (lanes == Lane.CPU).any():
        return
    mailbox.addresses.copy_(torch.where(lanes == Lane.CPU, homes, -1))
    mailbox.ids[: len(x)] = ids
    mailbox.x[: len(x)] = x
    mailbox.request[1] = len(x)
    tally[Tally.CPU_SENT] += 1
    mailbox.request[0] = tally[Tally.CPU_SENT].int()


def await_cpu(mailbox: Mailbox, timeout: float, tally: Tensor) -> None:
    """Returns once the last post is answered, or marks the lane as stalled after `timeout` seconds."""
    if tally[Tally.CPU_SENT] == tally[Tally.CPU_ANSWERED]:
        return
    sent, deadline = int(tally[Tally.CPU_SENT].int()), time.monotonic() + timeout
    while int(mailbox.done) != sent:
        if time.monotonic() > deadline:
            tally[Tally.CPU_STALLED] = 1
            break
        time.sleep(0)
    tally[Tally.CPU_ANSWERED] = tally[Tally.CPU_SENT]
