"""Chooses tokens on the device. A request's draw depends only on its seed, its position and its logits."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rimuru.kernels.scratch import Scratch
from rimuru.models.decoder import Decoder
from rimuru.pool.transfer import download, upload
from rimuru.records import Logprobs
from rimuru.scheduler.plan import Span

GREEDY_BELOW = 1e-5  # temperature
LOGIT_ROWS = 128  # rows of logits that exist at once
_SORTED_ROWS = 16  # rows that are sorted at once, which takes ten times their size


def _uniform(seed: int, position: int) -> float:
    """In [0, 1), and exact in float32."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / (1 << 24)


def draw(logits: Tensor, settings: Tensor) -> Tensor:
    """`settings` is float32 [rows, 4]: temperature, top-k, top-p and a uniform number. Top-k cuts first."""
    temperature, top_k, top_p, uniform = settings.split(1, dim=1)
    ordered, tokens = logits.sort(dim=-1, descending=True, stable=True)
    mass = (ordered.float() - ordered[:, :1]).div_(temperature).exp_().cumsum_(dim=-1)
    last = top_k.long() - 1
    last = torch.minimum(last, torch.searchsorted(mass, top_p * mass.gather(1, last)))
    chosen = torch.minimum(last, torch.searchsorted(mass, uniform * mass.gather(1, last), right=True))
    return tokens.gather(1, chosen)[:, 0]


@dataclass
class Samples:
    """On the host, and readable once the step has ended."""

    tokens: Tensor
    # The sampling spans that asked and how many alternatives each wants; then the chosen tokens'
    # log-probabilities and ranks, and the alternatives' ids and log-probabilities.
    scored: list[tuple[dict[int, int], list[Tensor]]]

    def logprobs(self) -> dict[int, Logprobs]:
        found = {}
        for wanted, tensors in self.scored:
            columns = (tensor.tolist() for tensor in tensors)
            for (index, count), chosen, rank, ids, values in zip(wanted.items(), *columns, strict=True):
                found[index] = Logprobs(chosen, rank, list(zip(ids[:count], values[:count], strict=True)))
        return found


class Sampler:
    def __init__(self, model: Decoder, max_rows: int, scratch: Scratch) -> None:
        self._model, self._scratch, self._device = model, scratch, model.device
        self.sampled = torch.zeros(max_rows, dtype=torch.int64, device=self._device)  # read by the next step

    def sample(self, hidden: Tensor, spans: list[Span]) -> Samples:
        """`hidden` has the rows of all `spans`, in order."""
        ends = np.cumsum([len(span.tokens) for span in spans], dtype=np.int64)
        rows = ends[[span.samples for span in spans]] - 1
        spans = [span for span in spans if span.samples]
        picked = None if not len(rows) or rows[-1] == len(rows) - 1 else upload(rows, self._device)
        scored = []
        for first in range(0, len(spans), LOGIT_ROWS):
            part = slice(first, min(first + LOGIT_ROWS, len(spans)))
            states, tokens = hidden[part if picked is None else picked[part]], self.sampled[part]
            with self._scratch.scope():
                out = self._scratch.take(states.dtype, len(states), self._model.spec.vocab_size)
                logits = self._model.logits(states, out)
                torch.argmax(logits, dim=-1, out=tokens)
                self._draw(logits, spans[part], tokens)
                scored += self._score(logits, spans[part], tokens, first)
        return Samples(download(self.sampled[: len(spans)]), scored)

    def _groups(self, rows: list[int]) -> list[tuple[list[int], Tensor]]:
        groups = (rows[first : first + _SORTED_ROWS] for first in range(0, len(rows), _SORTED_ROWS))
        return [(group, upload(np.array(group, dtype=np.int64), self._device)) for group in groups]

    def _draw(self, logits: Tensor, spans: list[Span], tokens: Tensor) -> None:
        vocab = logits.shape[1]
        for group, rows in self._groups(
            [i for i, span in enumerate(spans) if span.params.temperature >= GREEDY_BELOW]
        ):
            settings = [
                (
                    span.params.temperature,
                    span.params.top_k if 0 < span.params.top_k < vocab else vocab,
                    span.params.top_p,
                    _uniform(span.seed, span.start + len(span.tokens)),
                )
                for span in (spans[row] for row in group)
            ]
            tokens.index_copy_(
                0, rows, draw(logits[rows], upload(np.array(settings, np.float32), self._device))
            )

    def _score(
        self, logits: Tensor, spans: list[Span], tokens: Tensor, first: int
    ) -> list[tuple[dict[int, int], list[Tensor]]]:
        counts = {
            row: span.params.logprobs for row, span in enumerate(spans) if span.params.logprobs is not None
        }
        scored = []
        for group, rows in self._groups(list(counts)):
            wanted = {first + row: min(counts[row], logits.shape[1]) for row in group}
            logprobs = logits[rows].log_softmax(dim=-1, dtype=torch.float32)
            chosen = logprobs.gather(1, tokens[rows, None])
            values, ids = logprobs.topk(max(wanted.values()), dim=-1)
            ranks = (logprobs > chosen).sum(dim=-1) + 1
            scored.append((wanted, [download(tensor) for tensor in (chosen[:, 0], ranks, ids, values)]))
        return scored
