"""Which rows of an n-gram table the next step's prompts will need, so that they can be read meanwhile."""

from array import array

import torch

from rimuru.blocks.ngrams import NgramBlock
from rimuru.kernels.ngram_operands import Hashing
from rimuru.kernels.reference.ngrams import ngram_rows
from rimuru.scheduler.plan import Upcoming


def prompt_rows(block: NgramBlock, prompts: list[Upcoming]) -> torch.Tensor:
    """What the device will ask for: int64 [token, head], on the host."""
    kept = len(block.multipliers) - 1
    history, is_own = array("i"), bytearray()  # each prompt's tokens follow the `kept` before them
    for tokens, start, stop in prompts:
        history.extend([block.boundary] * (kept - start))
        history.extend(tokens[max(start - kept, 0) : stop])
        is_own += bytes(kept) + b"\1" * (stop - start)
    multipliers, sizes, offsets = map(torch.tensor, (block.multipliers, block.sizes, block.offsets))
    hashing = Hashing(multipliers, sizes, offsets, block.boundary)
    rows = ngram_rows(torch.frombuffer(history, dtype=torch.int32), hashing)
    return rows[torch.frombuffer(is_own, dtype=torch.bool)[kept:]]
