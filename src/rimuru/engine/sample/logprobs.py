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
    """One prompt's log-probabilities. Each is computed once, however the prompt is cut or preempted."""

    def __init__(self, prompt: list[int], alternatives: int) -> None:
        self.alternatives = alternatives
        self.parts: list[Tensor] = []  # of `score`'s rows, on the host; readable once their steps have ended
        self._prompt = prompt
        self._next = 0  # the first position whose logits have not been claimed

    def restarted(self) -> "PromptScores":
        return PromptScores(self._prompt, self.alternatives)

    def claim(self, span: Span) -> tuple[int, list[int]]:
        """The first of the span's rows that is still to be scored, and the tokens that follow those rows."""
        first, stop = self._next, span.start + len(span.tokens)
        assert first >= span.start, "the scheduler skipped a position that was never scored"
        self._next = max(first, stop)
        return first - span.start, self._prompt[first + 1 : stop + 1]

    def read(self) -> list[Logprobs | None] | None:
        """None if some logits were not finite."""
        rows = [row for part in self.parts for row in part.tolist()]
        if any(math.isnan(row[0]) for row in rows):
            return None
        return [None, *(read_score(row, self.alternatives) for row in rows)]
