"""The device's side of a table on disk: ask for a step's rows, and later wait for them and take them."""

import time

from torch import Tensor

from rimuru.kernels.ngram_operands import RowMailbox
from rimuru.kernels.operands import Counters


def request_rows(kv_pages: Tensor, mailbox: RowMailbox) -> None:
    """For the ids in the mailbox of all tokens but the padding, which comes last. See `Tokens.kv_pages`."""
    if tokens := int((kv_pages >= 0).sum()):
        mailbox.request[1] = tokens * mailbox.ids.shape[1]
        mailbox.request[0] = mailbox.sent.add_(1)[0]


def await_rows(mailbox: RowMailbox, timeout: float, counters: Tensor) -> None:
    """Returns once the last request is answered, or marks the step as stalled after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while int(mailbox.done) != int(mailbox.sent) and not counters[Counters.CPU_STALLED]:
        if time.monotonic() > deadline:
            counters[Counters.CPU_STALLED] = 1
        time.sleep(0)


def take_rows(mailbox: RowMailbox, out: Tensor) -> None:
    """Once the request is answered. Padding gets the rows of some earlier step."""
    out.copy_(mailbox.rows[: len(out)])
