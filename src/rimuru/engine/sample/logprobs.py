"""Log-probabilities of chosen tokens and of prompts."""

import math

import torch
from torch import Tensor

from rimuru.records import Logprobs
from rimuru.scheduler.plan import Span


def score(logits: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """Float32, a row for each token: its log-probability, its rank, the likeliest ids, then their values."""
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    chosen = logprobs.gather(1, tokens[:, None])
    values, ids = logprobs.topk(min(alternatives, logits.shape[1]), dim=-1)
    ranks = (logprobs > chosen).sum(dim=-1, keepdim=True) + 1
    return torch.cat((chosen, ranks.float(), ids.float(), values), dim=1)


def read_score(row: list[float], alternatives: int) -> Logprobs:
    """`row` is one of `score`'s, which may have more alternatives."""
    values = len(row) // 2 + 1
    top = zip(map(int, row[2:values]), row[values : values + alternatives], strict=False)
    return Logprobs(row[0], int(row[1]), list(top))


class PromptScores:
    """One prompt's log-probabilities. A position's come from the last step that computed it, since an
    earlier one may have stalled or read spoiled pages.
    """

    def __init__(self, prompt: list[int], alternatives: int) -> None:
        self.alternatives = alternatives
        # (first position, `score`'s rows), on the host; readable once their steps have ended.
        self.parts: list[tuple[int, Tensor]] = []
        self._prompt = prompt

    def following(self, span: Span) -> list[int]:
        """The prompt's token after each of the span's, as far as it has any."""
        return self._prompt[span.start + 1 : span.start + len(span.tokens) + 1]

    def read(self) -> list[Logprobs | None] | None:
        """None if some logits were not finite."""
        rows: list[list[float]] = []
        for first, part in self.parts:
            assert first <= len(rows), "the scheduler skipped a position that was never scored"
            rows[first : first + len(part)] = part.tolist()
        if any(math.isnan(row[0]) for row in rows):
            return None
        return [None, *(read_score(row, self.alternatives) for row in rows)]
