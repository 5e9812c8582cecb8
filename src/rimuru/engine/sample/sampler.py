"""Chooses tokens on the device. A request's draw depends only on its seed, its position and its logits."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rimuru.engine.sample import logits_processors
from rimuru.engine.sample.logits_processors import LogitChanges
from rimuru.engine.sample.logprobs import PromptScores, read_score, score
from rimuru.kernels.backend import Kernels
from rimuru.kernels.reference.nucleus import Draws
from rimuru.kernels.reference.top_k import MOST_TOP_K
from rimuru.kernels.scratch import Scratch
from rimuru.kernels.streams import download, upload
from rimuru.models.decoder import Decoder
from rimuru.records import Logprobs
from rimuru.sampling import MAX_LOGPROBS
from rimuru.scheduler.plan import MAX_VERIFIED_ROWS, Span
from rimuru.speculative import MAX_DRAFTS

GREEDY_BELOW = 1e-5  # temperature
LOGIT_ROWS = 128  # rows of logits that exist at once
_SORTED_ROWS = 16  # rows that are sorted at once, which takes ten times their size


def _key(span: Span) -> int:
    """64 bits for the draw that follows the span."""
    text = f"{span.seed} {span.start + len(span.tokens)}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def draw(logits: Tensor, spans: list[Span], generator: torch.Generator, kernels: Kernels) -> Tensor:
    """A token for each row of `logits`. The spans all have a seed of their request's own, or none has.

    Each token gets its own Gumbel noise and the highest sum wins, so that rounding changes the draw only
    where two sums all but tie. Top-k cuts before top-p.
    """
    vocab = logits.shape[1]
    whole = [(span.params.top_k or vocab) >= vocab for span in spans]
    if all(whole):
        return _draw_from_nucleus(logits, spans, kernels)
    counts = [1 if is_whole else span.params.top_k for span, is_whole in zip(spans, whole, strict=True)]
    tokens = _draw_from_likeliest(logits, spans, counts, generator, kernels)
    if any(whole):
        return _draw_from_nucleus(logits, spans, kernels).where(
            upload(np.array(whole), logits.device), tokens
        )
    return tokens


def _draw_from_nucleus(logits: Tensor, spans: list[Span], kernels: Kernels) -> Tensor:
    keys = np.array([_key(span) for span in spans], np.uint64)
    values = np.array([(span.params.temperature, span.params.top_p) for span in spans], np.float32)
    words = upload(np.concatenate((keys.view(np.float32), *values.T)), logits.device)
    own_keys, temperature, top_p = words.split([2 * len(spans), len(spans), len(spans)])
    return kernels.draw_from_nucleus(logits, Draws(temperature, top_p, own_keys.view(torch.int64)))


def _draw_from_likeliest(
    logits: Tensor, spans: list[Span], counts: list[int], generator: torch.Generator, kernels: Kernels
) -> Tensor:
    """Without a seed, one number is looked up in the running sum of the probabilities, which is cheaper."""
    all_params = [span.params for span in spans]
    settings = [
        (params.temperature, count, params.top_p, (_key(span) >> 40) / (1 << 24))  # exact in float32
        for span, params, count in zip(spans, all_params, counts, strict=True)
    ]
    temperature, top_k, top_p, uniform = upload(np.array(settings, np.float32), logits.device).split(1, dim=1)
    sums = None if all_params[0].seed is None else _with_noise(logits / temperature, spans, generator)
    ordered, tokens = _likeliest(logits, max(counts), kernels)
    mass = (ordered.float() - ordered[:, :1]).div_(temperature).exp_().cumsum_(dim=-1)
    last = top_k.long() - 1
    last = torch.minimum(last, torch.searchsorted(mass, top_p * mass.gather(1, last)))
    if sums is None:
        chosen = torch.minimum(last, torch.searchsorted(mass, uniform * mass.gather(1, last), right=True))
        if logits.dtype == torch.float32:  # a parallel running sum may round upwards over a masked token
            chosen = chosen.where(ordered.gather(1, chosen) > -math.inf, 0)
    else:
        is_cut = torch.arange(max(counts), device=logits.device) > last
        chosen = (
            torch.gather(sums, 1, tokens, out=mass).masked_fill_(is_cut, -math.inf).argmax(1, keepdim=True)
        )
    return tokens.gather(1, chosen)[:, 0]


def _likeliest(logits: Tensor, count: int, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """Logits and their tokens, in descending and stable order."""
    if count <= MOST_TOP_K:
        return kernels.top_k(logits, count)
    ordered, tokens = logits.sort(dim=-1, descending=True, stable=True)
    return ordered[:, :count], tokens[:, :count]


def _with_noise(scores: Tensor, spans: list[Span], generator: torch.Generator) -> Tensor:
    noise = torch.empty_like(scores)
    for row, span in zip(noise, spans, strict=True):
        row.exponential_(generator=generator.manual_seed(_key(span)))
    return scores.sub_(noise.log_())


class Extras(NamedTuple):
    """What some of a step's requests need beyond a plain draw, by request id."""

    changes: Mapping[str, LogitChanges] = {}
    prompts: Mapping[str, PromptScores] = {}
    # The changes for the draw after each of a span's drafts. Drafts beyond these cannot be accepted.
    after_drafts: Mapping[str, list[LogitChanges | None]] = {}


@dataclass
class Samples:
    """On the host, and readable once the step has ended."""

    tokens: Tensor
    peaks: Tensor  # each row's highest logit, which is NaN if any is
    # The sampling spans that asked and how many alternatives each wants, and `score`'s rows for them.
    scored: list[tuple[dict[int, int], Tensor]]
    accepted: Tensor | None = None  # drafts, by span. With those, every row has a draw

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
    def __init__(self, model: Decoder, max_rows: int, scratch: Scratch, kernels: Kernels) -> None:
        self._model, self._scratch, self._kernels, self._device = model, scratch, kernels, model.device
        # The next step reads these: a plain step's draws, the head's drafts, and the verifier's outcome.
        size = max_rows + (MAX_DRAFTS + 2) * MAX_VERIFIED_ROWS
        self.sampled = torch.zeros(size, dtype=torch.int64, device=self._device)
        self._peaks = torch.zeros(max_rows, dtype=model.dtype, device=self._device)
        self._generator = torch.Generator(self._device)

    def sample(self, hidden: Tensor, spans: list[Span], extras: Extras, place: int = 0) -> Samples:
        """`hidden` has the rows of all `spans`, in order. The draws go to `sampled`, from `place` on."""
        drawn = self.sampled[place:]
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
            tokens = drawn[part]
            with self._scratch.scope():
                logits = self._logits(hidden[part if picked is None else picked[part]])
                torch.max(logits, dim=-1, out=(self._peaks[part], tokens))
                self._draw(logits, spans[part], extras.changes, tokens)
                scored += self._score(logits, spans[part], tokens, first)
        return Samples(download(drawn[: len(spans)]), download(self._peaks[: len(spans)]), scored)

    def dummy_run(self, hidden: Tensor, spans: list[Span]) -> None:
        """Samples as these one-token spans ask; then again with the most that requests can add."""
        self.sample(hidden, spans, Extras())
        if not spans:
            return
        vocab = self._model.spec.vocab_size
        edits = min(vocab, logits_processors.EDITS_AT_ONCE)
        mask = np.ones(logits_processors.mask_bytes(vocab), np.uint8)
        fullest = LogitChanges(
            np.arange(edits), np.ones((edits, 3), np.float32), mask, 1.0, np.array([[0, 1]])
        )
        params = spans[0].params
        others: list[dict[str, Any]] = [{"top_k": MOST_TOP_K}, {"temperature": 0}]
        others += [{"top_k": MOST_TOP_K + 1, "seed": seed} for seed in (None, 0)]
        for each in (params, *(replace(params, **other) for other in others)):
            span = replace(spans[0], params=each)
            for changes in ({}, {span.request_id: fullest}):
                self.sample(hidden, [span] * min(len(spans), _SORTED_ROWS), Extras(changes))
        prompt = replace(spans[0], start=0, tokens=[0] * min(len(hidden), LOGIT_ROWS))
        self._score_prompt(hidden, prompt, PromptScores([0, *prompt.tokens], MAX_LOGPROBS))

    def _logits(self, states: Tensor) -> Tensor:
        """Valid until the scratch's scope ends."""
        out = self._scratch.take(states.dtype, len(states), self._model.spec.vocab_size)
        return self._model.logits(states, out)

    def _groups(self, rows: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        for first in range(0, len(rows), _SORTED_ROWS):
            group = rows[first : first + _SORTED_ROWS]
            yield group, upload(np.array(group, dtype=np.int64), self._device)

    def _draw(
        self, logits: Tensor, spans: list[Span], changes: Mapping[str, LogitChanges], tokens: Tensor
    ) -> None:
        """`tokens` holds each row's likeliest."""
        alike: defaultdict[tuple[bool, bool, bool], list[int]] = defaultdict(list)
        for row, span in enumerate(spans):
            is_changed, is_drawn = span.request_id in changes, span.params.temperature >= GREEDY_BELOW
            if is_changed or is_drawn:
                alike[is_changed, is_drawn, is_drawn and span.params.seed is None].append(row)
        for (is_changed, is_drawn, _), chosen in alike.items():
            for group, rows in self._groups(chosen):
                members, theirs = [spans[row] for row in group], logits[rows]
                if is_changed:
                    theirs = theirs.float()
                    logits_processors.apply(theirs, [changes[span.request_id] for span in members])
                found = (
                    draw(theirs, members, self._generator, self._kernels) if is_drawn else theirs.argmax(-1)
                )
                tokens.index_copy_(0, rows, found)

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
        following = scores.following(span)
        for first in range(0, len(following), LOGIT_ROWS):
            tokens = upload(np.array(following[first : first + LOGIT_ROWS], np.int64), self._device)
            with self._scratch.scope():
                logits = self._logits(hidden[first : first + len(tokens)])
                groups = zip(logits.split(_SORTED_ROWS), tokens.split(_SORTED_ROWS), strict=True)
                rows = torch.cat([score(*group, scores.alternatives) for group in groups])
            scores.parts.append((span.start + first, download(rows)))
