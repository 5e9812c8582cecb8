"""What changes a request's logits before its token is drawn: bias, penalties, masks, a grammar and min-p."""

import copy
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rimuru.engine.sample.grammars import GrammarState
from rimuru.engine.sample.thinking import ThinkingBudget
from rimuru.errors import RequestError
from rimuru.kernels.streams import upload
from rimuru.records import FAILED_GRAMMAR
from rimuru.sampling import SamplingParams

EDITS_AT_ONCE = 1 << 15
# [byte of a mask, bit]: the most that the token's logit may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


class LogitChanges(NamedTuple):
    """For one row of logits."""

    tokens: np.ndarray  # int64 [edits], distinct
    edits: np.ndarray  # float32 [edits, 3]: the bias, the repetition penalty, and the other penalties' sum
    mask: np.ndarray | None  # uint8: a bit for each token that may be drawn, lowest first
    margin: float  # tokens that lie further below the best are dropped
    redirects: np.ndarray  # int64 [pairs, 2]: a barred token, and one that is made at least as likely


class LogitsProcessor:
    """One request's. `changes` is for the next token, or None where nothing is to be changed."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        end_tokens: frozenset[int],
        vocab_size: int,
        grammar: GrammarState | None,
        budget: ThinkingBudget | None,
    ) -> None:
        """`end_tokens` are the model's own, if they would end this reply."""
        self._params, self._grammar, self._budget, self._generated = params, grammar, budget, 0
        self._vocab_size = vocab_size
        ends = end_tokens.union(params.stop_token_ids or ())
        self._ends, self._model_end = self._only(ends), min(end_tokens, default=0)
        self._margin = -params.temperature * math.log(params.min_p) if params.min_p else math.inf
        self._allowed = self._only(params.allowed_token_ids) if params.allowed_token_ids else None
        self._bans: list[tuple[float, np.ndarray]] = []  # a mask, until the reply has that many tokens
        if params.min_tokens:
            self._bans.append((params.min_tokens, self._without(ends)))
        if params.ignore_eos and end_tokens:
            self._bans.append((math.inf, self._without(end_tokens)))
        # A reply cannot end before its grammar has begun. Where it would, it comes to that beginning.
        awaited = grammar.awaited if grammar else ()
        ends = ends.difference(awaited)
        self._unended = self._without(ends)
        redirects = [(end, *awaited) for end in ends if len(awaited) == 1]
        self._redirects = np.array(redirects, np.int64).reshape(-1, 2)

        biases = params.logit_bias or {}
        repeated = np.unique(np.array(prompt if params.repetition_penalty != 1 else (), np.int64))
        biased = np.array(list(biases), np.int64)
        self._tokens = np.union1d(repeated, biased)
        self._edits = np.tile(np.array([0, 1, 0], np.float32), (len(self._tokens), 1))
        self._edits[np.searchsorted(self._tokens, biased), 0] = list(biases.values())
        self._edits[np.searchsorted(self._tokens, repeated), 1] = params.repetition_penalty
        self._rows: dict[int, int] = {}  # of the reply's tokens, in those two arrays
        self.changes = self._next_changes()

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        masks = params.min_tokens or params.structured_outputs or params.allowed_token_ids
        others = masks or params.min_p or params.logit_bias or params.thinking_token_budget is not None
        return bool(others) or _is_penalised(params)

    @property
    def seconds(self) -> float:
        """What `accept` is likely to take."""
        return self._grammar.seconds if self._grammar else 0.0

    def accept(self, token: int) -> None:
        """Raises `RequestError` if the grammar can go no further."""
        self._generated += 1
        if _is_penalised(self._params):
            self._penalise(token)
        if self._grammar:
            self._grammar.accept(token)
        if self._budget:
            self._budget.accept(token)
        self.changes = self._next_changes()

    def after_drafts(self, drafts: list[int]) -> list[LogitChanges | None]:
        """What `changes` would be after each, as far as the reply could go that way."""
        other, found = copy.copy(self), []
        other._grammar, other._budget = (
            self._grammar and self._grammar.fork(),
            self._budget and self._budget.fork(),
        )
        other._rows = self._rows.copy()
        with suppress(RequestError):  # which comes again, if the reply does go that way
            for token in drafts:
                mask = other.changes and other.changes.mask
                if mask is not None and not mask[token // 8] >> token % 8 & 1:
                    break
                other._edits = other._edits.copy()
                other.accept(token)
                found.append(other.changes)
        return found

    def _next_changes(self) -> LogitChanges | None:
        mask, redirects = self._allowed, self._redirects[:0]
        # Each of these yields where it would leave no token: a grammar that is complete ends the reply.
        wishes = [ban for until, ban in self._bans if self._generated < until]
        if self._grammar and self._grammar.awaited:
            wishes, redirects = [self._unended, *wishes], self._redirects
        elif self._grammar:
            mask = self._within(self._grammar)
        if self._budget and (forced := self._budget.forced) is not None:
            wishes.insert(0, self._only([forced]))
        elif self._budget and (barred := self._budget.barred) is not None:
            wishes.insert(0, self._without([barred]))
        for wish in wishes:
            if (narrower := wish if mask is None else mask & wish).any():
                mask = narrower
        if mask is None and not len(self._tokens) and self._margin == math.inf:
            return None
        return LogitChanges(self._tokens, self._edits, mask, self._margin, redirects)

    def _within(self, grammar: GrammarState) -> np.ndarray:
        """Where it may end, a stop token may end it. It does end there if no allowed token continues it."""
        mask = np.frombuffer(grammar.mask, np.uint8)[: len(self._ends)]
        if may_end := mask[self._model_end // 8] >> self._model_end % 8 & 1:
            mask = mask | self._ends
        if self._allowed is None or (mask := mask & self._allowed).any():
            return mask
        if may_end:
            return self._ends
        message = "The structured output needs a token that allowed_token_ids lacks: allow more tokens"
        raise RequestError(message, "allowed_token_ids", FAILED_GRAMMAR)

    def _only(self, tokens: Iterable[int]) -> np.ndarray:
        allowed = np.zeros(self._vocab_size, bool)
        allowed[list(tokens)] = True
        return np.packbits(allowed, bitorder="little")

    def _without(self, tokens: Iterable[int]) -> np.ndarray:
        return self._only(tokens) ^ np.packbits(np.ones(self._vocab_size, bool), bitorder="little")

    def _penalise(self, token: int) -> None:
        params = self._params
        if (row := self._rows.get(token)) is None:
            found = np.flatnonzero(self._tokens == token)
            self._rows[token] = row = int(found[0]) if len(found) else len(self._tokens)
            if not len(found):
                self._tokens = np.append(self._tokens, token)
                self._edits = np.append(self._edits, np.zeros((1, 3), np.float32), axis=0)
            self._edits[row, 1:] = params.repetition_penalty, params.presence_penalty
        self._edits[row, 2] += params.frequency_penalty


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 8)


def apply(logits: Tensor, changes: list[LogitChanges]) -> None:
    """`logits` is float32 [rows, vocabulary], and is changed in place."""
    vocab, device = logits.shape[1], logits.device
    places = np.concatenate([each.tokens + row * vocab for row, each in enumerate(changes)])
    edits = np.concatenate([each.edits for each in changes])
    for first in range(0, len(places), EDITS_AT_ONCE):
        part = slice(first, first + EDITS_AT_ONCE)
        where = upload(places[part], device)
        bias, repetition, penalty = upload(edits[part], device).unbind(1)
        values = logits.view(-1)[where].add_(bias)
        values = torch.where(values > 0, values / repetition, values * repetition).sub_(penalty)
        logits.view(-1).index_copy_(0, where, values)
    if any(len(each.redirects) for each in changes):
        pairs = np.concatenate([each.redirects + row * vocab for row, each in enumerate(changes)])
        barred, heirs = upload(pairs, device).unbind(1)
        logits.view(-1).scatter_reduce_(0, heirs, logits.view(-1)[barred], "amax")
    if any(each.mask is not None for each in changes):
        everything = np.full(mask_bytes(vocab), 0xFF, np.uint8)
        masks = upload(np.stack([everything if s.mask is None else s.mask for s in changes]), device)
        logits.clamp_(max=torch.embedding(upload(_CEILINGS, device), masks.int()).flatten(1)[:, :vocab])
    if any(each.margin < math.inf for each in changes):
        margins = upload(np.array([[each.margin] for each in changes], np.float32), device)
        logits.masked_fill_(logits < logits.amax(dim=1, keepdim=True) - margins, -math.inf)


def _is_penalised(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
