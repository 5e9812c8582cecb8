"""What changes a request's logits before its token is drawn: bias, penalties, bans, a grammar and min-p."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rimuru.engine.sample.grammars import GrammarState
from rimuru.kernels.streams import upload
from rimuru.sampling import SamplingParams

EDITS_AT_ONCE = 1 << 15


class Steer(NamedTuple):
    """For one row of logits."""

    tokens: np.ndarray  # int64 [edits], distinct
    edits: np.ndarray  # float32 [edits, 3]: the bias, the repetition penalty, and the other penalties' sum
    mask: np.ndarray | None  # uint8: a bit for each token that may be drawn, lowest first
    margin: float  # tokens that lie further below the best are dropped


class Steering:
    """One request's. It must have accepted every token before the one that `steer` is for."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        end_tokens: frozenset[int],
        vocab_size: int,
        grammar: GrammarState | None,
    ) -> None:
        """`end_tokens` are the model's own, if they would end this reply."""
        self._params, self._grammar, self._generated = params, grammar, 0
        self._mask_bytes = mask_bytes(vocab_size)
        self._margin = -params.temperature * math.log(params.min_p) if params.min_p else math.inf
        self._bans: list[tuple[float, np.ndarray]] = []  # a mask, until the reply has that many tokens
        if params.min_tokens:
            self._bans.append(
                (params.min_tokens, _without([*end_tokens, *(params.stop_token_ids or ())], vocab_size))
            )
        if params.ignore_eos and end_tokens:
            self._bans.append((math.inf, _without(end_tokens, vocab_size)))

        biases = params.logit_bias or {}
        repeated = np.unique(np.array(prompt if params.repetition_penalty != 1 else (), np.int64))
        biased = np.array(list(biases), np.int64)
        self._tokens = np.union1d(repeated, biased)
        self._edits = np.tile(np.array([0, 1, 0], np.float32), (len(self._tokens), 1))
        self._edits[np.searchsorted(self._tokens, biased), 0] = list(biases.values())
        self._edits[np.searchsorted(self._tokens, repeated), 1] = params.repetition_penalty
        self._rows: dict[int, int] = {}  # of the reply's tokens, in those two arrays

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        others = params.min_p or params.min_tokens or params.logit_bias or params.structured_outputs
        return bool(others) or _is_penalised(params)

    def accept(self, token: int) -> None:
        """Raises `RequestError` if the grammar can go no further."""
        self._generated += 1
        if _is_penalised(self._params):
            self._penalise(token)
        if self._grammar is not None:
            self._grammar.accept(token)

    def steer(self) -> Steer:
        allowed = None if self._grammar is None else self._grammar.mask
        mask = None if allowed is None else np.frombuffer(allowed, np.uint8)[: self._mask_bytes]
        for until, ban in self._bans:
            # A grammar that is complete ends the reply, whatever else was asked.
            if self._generated < until and (narrower := ban if mask is None else mask & ban).any():
                mask = narrower
        return Steer(self._tokens, self._edits, mask, self._margin)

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


def apply(logits: Tensor, steers: list[Steer]) -> None:
    """`logits` is float32 [steers, vocabulary], and is changed in place."""
    vocab, device = logits.shape[1], logits.device
    places = np.concatenate([steer.tokens + row * vocab for row, steer in enumerate(steers)])
    edits = np.concatenate([steer.edits for steer in steers])
    for first in range(0, len(places), EDITS_AT_ONCE):
        part = slice(first, first + EDITS_AT_ONCE)
        where = upload(places[part], device)
        bias, repetition, penalty = upload(edits[part], device).unbind(1)
        values = logits.view(-1)[where].add_(bias)
        values = torch.where(values > 0, values / repetition, values * repetition).sub_(penalty)
        logits.view(-1).index_copy_(0, where, values)
    if any(steer.mask is not None for steer in steers):
        everything = np.full(mask_bytes(vocab), 0xFF, np.uint8)
        masks = upload(np.stack([everything if s.mask is None else s.mask for s in steers]), device)
        bits = masks[:, :, None] & upload(1 << np.arange(8, dtype=np.uint8), device)
        logits.masked_fill_(bits.flatten(1)[:, :vocab] == 0, -math.inf)
    if any(steer.margin < math.inf for steer in steers):
        margins = upload(np.array([[steer.margin] for steer in steers], np.float32), device)
        logits.masked_fill_(logits < logits.amax(dim=1, keepdim=True) - margins, -math.inf)


def _is_penalised(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def _without(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    allowed = np.arange(mask_bytes(vocab_size) * 8) < vocab_size
    allowed[list(tokens)] = False
    return np.packbits(allowed, bitorder="little")
