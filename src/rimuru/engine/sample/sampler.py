"""Chooses tokens on the device. A request's draw depends only on its seed, its position and its logits."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rimuru.engine.sample import logits_processors
from rimuru.engine.sample.logits_processors import Steer
from rimuru.engine.sample.logprobs import PromptScores, read_score, score
from rimuru.kernels.scratch import Scratch
from rimuru.kernels.streams import download, upload
from rimuru.models.decoder import Decoder
from rimuru.records import Logprobs
from rimuru.sampling import MAX_LOGPROBS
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


class Extras(NamedTuple):
    """What some of a step's requests need beyond a plain draw, by request id."""

    steers: Mapping[str, Steer] = {}
    prompts: Mapping[str, PromptScores] = {}


@dataclass
class Samples:
    """On the host, and readable once the step has ended."""

    tokens: Tensor
    peaks: Tensor  # each row's highest logit, which is NaN if any is
    # The sampling spans that asked and how many alternatives each wants, and `score`'s rows for them.
    scored: list[tuple[dict[int, int], Tensor]]

    def logprobs(self) -> dict[int, Logprobs]:
        return {
            index: read_score(row, count)
            for wanted, rows in self.scored
            for (index, count), row in zip(wanted.items(), rows.tolist(), strict=True)
        }

    def non_finite(self) -> list[int]:
        """The sampling spans whose tokens mean nothing."""
        peaks = self.peaks.tolist()
        return [] if math.isfinite(sum(peaks)) else [i for i, x in enumerate(peaks) if not math.isfinite(x)]


class Sampler:
    def __init__(self, model: Decoder, max_rows: int, scratch: Scratch) -> None:
        self._model, self._scratch, self._device = model, scratch, model.device
        self.sampled = torch.zeros(max_rows, dtype=torch.int64, device=self._device)  # read by the next step
        self._peaks = torch.zeros(max_rows, dtype=model.dtype, device=self._device)

    def sample(self, hidden: Tensor, spans: list[Span], extras: Extras) -> Samples:
        """`hidden` has the rows of all `spans`, in order."""
        ends = np.cumsum([len(span.tokens) for span in spans], dtype=np.int64)
        for span, end in zip(spans, ends, strict=True) if extras.prompts else ():
            if (scores := extras.prompts.get(span.request_id)) is not None:
                self._score_prompt(hidden[end - len(span.tokens) : end], span, scores)
        rows = ends[[span.samples for span in spans]] - 1
        spans = [span for span in spans if span.samples]
        picked = None if not len(rows) or rows[-1] == len(rows) - 1 else upload(rows, self._device)
        scored = []
        for first in range(0, len(spans), LOGIT_ROWS):
            part = slice(first, min(first + LOGIT_ROWS, len(spans)))
            tokens = self.sampled[part]
            with self._scratch.scope():
                logits = self._logits(hidden[part if picked is None else picked[part]])
                torch.max(logits, dim=-1, out=(self._peaks[part], tokens))
                self._draw(logits, spans[part], extras.steers, tokens)
                scored += self._score(logits, spans[part], tokens, first)
        return Samples(download(self.sampled[: len(spans)]), download(self._peaks[: len(spans)]), scored)

    def dummy_run(self, hidden: Tensor, spans: list[Span]) -> None:
        """Samples as these one-token spans ask; then again with the most that requests can add."""
        self.sample(hidden, spans, Extras())
        if not spans:
            return
        vocab = self._model.spec.vocab_size
        edits = min(vocab, logits_processors.EDITS_AT_ONCE)
        mask = np.ones(logits_processors.mask_bytes(vocab), np.uint8)
        steer = Steer(np.arange(edits), np.ones((edits, 3), np.float32), mask, margin=1.0)
        greedy = replace(spans[0], params=replace(spans[0].params, temperature=0))
        for span in (spans[0], greedy):
            self.sample(hidden, [span] * min(len(spans), _SORTED_ROWS), Extras({span.request_id: steer}))
        prompt = replace(spans[0], tokens=[0] * min(len(hidden), LOGIT_ROWS))
        self._score_prompt(hidden, prompt, PromptScores([0, *prompt.tokens], MAX_LOGPROBS))

    def _logits(self, states: Tensor) -> Tensor:
        """Valid until the scratch's scope ends."""
        out = self._scratch.take(states.dtype, len(states), self._model.spec.vocab_size)
        return self._model.logits(states, out)

    def _groups(self, rows: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        for first in range(0, len(rows), _SORTED_ROWS):
            group = rows[first : first + _SORTED_ROWS]
            yield group, upload(np.array(group, dtype=np.int64), self._device)

    def _draw(self, logits: Tensor, spans: list[Span], steers: Mapping[str, Steer], tokens: Tensor) -> None:
        """`tokens` holds each row's likeliest."""
        drawn = [row for row, span in enumerate(spans) if span.params.temperature >= GREEDY_BELOW]
        if steers:
            steered = {row for row, span in enumerate(spans) if span.request_id in steers}
            for chosen in (steered.intersection(drawn), steered.difference(drawn)):
                for group, rows in self._groups(sorted(chosen)):
                    members = [spans[row] for row in group]
                    tokens.index_copy_(0, rows, self._draw_steered(logits[rows].float(), members, steers))
            drawn = [row for row in drawn if row not in steered]
        for group, rows in self._groups(drawn):
            tokens.index_copy_(0, rows, draw(logits[rows], self._settings([spans[row] for row in group])))

    def _draw_steered(self, logits: Tensor, spans: list[Span], steers: Mapping[str, Steer]) -> Tensor:
        """The spans are all greedy, or none is."""
        logits_processors.apply(logits, [steers[span.request_id] for span in spans])
        if spans[0].params.temperature < GREEDY_BELOW:
            return logits.argmax(dim=-1)
        # A parallel running sum may round upwards over a token of no weight, so those are cut by count.
        settings, allowed = self._settings(spans), (logits > -math.inf).sum(dim=-1).clamp_(min=1)
        settings[:, 1] = torch.minimum(settings[:, 1], allowed)
        return draw(logits, settings)

    def _settings(self, spans: list[Span]) -> Tensor:
        vocab = self._model.spec.vocab_size
        settings = [
            (
                span.params.temperature,
                span.params.top_k if 0 < span.params.top_k < vocab else vocab,
                span.params.top_p,
                _uniform(span.seed, span.start + len(span.tokens)),
            )
            for span in spans
        ]
        return upload(np.array(settings, np.float32), self._device)

    def _score(
        self, logits: Tensor, spans: list[Span], tokens: Tensor, first: int
    ) -> list[tuple[dict[int, int], Tensor]]:
        counts = {
            row: span.params.logprobs for row, span in enumerate(spans) if span.params.logprobs is not None
        }
        scored = []
        for group, rows in self._groups(list(counts)):
            wanted = {first + row: counts[row] for row in group}
            scored.append((wanted, download(score(logits[rows], tokens[rows], max(wanted.values())))))
        return scored

    def _score_prompt(self, hidden: Tensor, span: Span, scores: PromptScores) -> None:
        """`hidden` has the span's rows. They go in slices no larger than those of a step's samples."""
        skipped, following = scores.claim(span)
        for first in range(0, len(following), LOGIT_ROWS):
            tokens = upload(np.array(following[first : first + LOGIT_ROWS], np.int64), self._device)
            with self._scratch.scope():
                logits = self._logits(hidden[skipped + first :][: len(tokens)])
                groups = zip(logits.split(_SORTED_ROWS), tokens.split(_SORTED_ROWS), strict=True)
                rows = torch.cat([score(*group, scores.alternatives) for group in groups])
            scores.parts.append(download(rows))
