"""A stand-in's weights, made as they are asked for.

An embedding row is [code | topic | 1]. The head reads the code alone, which fixes the next token. Routers
read the topic, which drifts slowly from token to token, and take their biases from the final 1.

With a draft head, the code's second half is a guess at its first: the same, or an unrelated token's. That
head puts the guess in the code's place.
"""

import math
import threading
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from rimuru.checkpoint.reading import OpenFiles
from rimuru.checkpoint.source import WHOLE, Shard
from rimuru.checkpoint.standin.table import cold_table
from rimuru.kernels.matrices import Expert, Matrix
from rimuru.kernels.reference.codecs import REFERENCES, write_ggml
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import MatrixLayout, PageLayout
from rimuru.quant.pieces import StoredPiece
from rimuru.quant.tables import StoredTable
from rimuru.scheduler.policy.routing_recipe import TOPIC_CORRELATION, router_biases

# Every other weight has a random sign and a magnitude in [2**e, 2**(e + 1)): never zero, and a normal number
# in every dtype, -14 being float16's least exponent.
_INPUT_EXPONENT, _OUTPUT_EXPONENT = -7, -14
_EXPONENTS = {
    **dict.fromkeys(("attention_out", "attention_out_bias", "recurrent_out", "mlp_down"), _OUTPUT_EXPONENT),
    **dict.fromkeys(("ngram_conv", "draft_state"), _OUTPUT_EXPONENT),
    "conv": -2,  # a few taps must keep their input's size
}
# One expert's weight in so many lies far below the others, but for float16: 0.012%, where Granite has 0.007%.
_OUTLIER_STRIDE, _OUTLIER_FACTOR = 8191, 2.0**-20
_DECAY_LOGS = -7, 0  # a layer's heads remember from over a thousand tokens down to one

_CODE_SEED, _TOPIC_SEED, _ROUTER_SEED, _BLOCK_SEED, _GUESS_SEED = range(5)

_TOPIC_ROWS = 128  # tokens made at a time
_CODE_ROWS = 4096
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)[:, None]  # of the high bits of four codes in a byte of Q6_K
_WINDOW = 1 << 22  # values copied from a block at a time; small enough to stay in the CPU's cache
_WINDOW_STRIDE = 136  # between two tensors' windows; above the number of windows that any tensor takes


def _random_bytes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    count = math.prod(shape)
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count].reshape(shape)


def _unit_noise(rng: np.random.Generator, *shape: int) -> Tensor:
    """Uniform, of mean 0 and variance 1. A router sums hundreds of these, so its logits are normal."""
    return torch.from_numpy(_random_bytes(rng, *shape)).float().sub_(127.5).mul_((12 / (256**2 - 1)) ** 0.5)


def _random_block(size: int, exponent: int | None) -> Tensor:
    """Without an exponent, words of odd codes: none of them is a zero."""
    bits = _random_bytes(np.random.default_rng([_BLOCK_SEED, -(exponent or 0)]), 2 * size).view(np.uint16)
    if exponent is None:
        return torch.from_numpy((bits | 0x1111).view(np.int16))
    bits &= 0x807F  # bfloat16's sign and mantissa
    bits |= (127 + exponent) << 7
    return torch.from_numpy(bits).view(torch.bfloat16)


def _as_q6_k(signs: np.ndarray) -> np.ndarray:
    """The codes 16, 32 and 48 stand for -1, 0 and 1."""
    high = (signs + 2).view(np.uint8).reshape(-1, 2, 4, 32) << _SHIFTS
    blocks = np.zeros((len(high), 210), np.uint8)
    blocks[:, 128:192] = np.bitwise_or.reduce(high, axis=2).reshape(-1, 64)
    blocks[:, 192:208] = 1
    blocks[:, 208:].view(np.float16)[:] = 1 / 16
    return blocks


def _as_nvfp4(signs: np.ndarray) -> np.ndarray:
    """The codes 10, 0 and 2 stand for -1, 0 and 1, and the scale 0x38 for 1."""
    codes = (signs & 8 | (signs & 1) << 1).view(np.uint8).reshape(-1, 4, 2, 8)
    blocks = np.full((len(codes), 36), 0x38, np.uint8)
    blocks[:, 4:] = (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, 32)
    return blocks


class StandInWeights:
    def __init__(self, spec: ModelSpec, shard: Shard = WHOLE, acceptances: tuple[float, ...] = ()) -> None:
        """`spec` is the rank's own. Ranks have the same embedding, routers and head, and differ elsewhere."""
        self._spec, self._shard, self.files = spec, shard, OpenFiles(())
        self._code_size, self._acceptances = spec.hidden_size // 2, acceptances
        self._dense_numbers = {name: spec.total_experts + n for n, name in enumerate(spec.dense_shapes())}
        self._blocks: dict[tuple[torch.device, int | None], Tensor] = {}
        self._lock = threading.Lock()

    def dense_parts(self, name: str, dtype: str) -> tuple[MatrixLayout, ...]:
        weight = self._spec.weights[name]
        runs = groupby(
            zip(self._spec.piece_formats.get(name, ()), weight.pieces, strict=False), itemgetter(0)
        )
        columns = weight.shape[-1]
        return tuple(
            MatrixLayout(format.sliced(columns), sum(piece.rows.length for _, piece in run), columns, dtype)
            for format, run in runs
        )

    @torch.inference_mode()
    def read_parts(self, name: str, out: tuple[Matrix, ...]) -> None:
        if name == "head":
            for index, blocks in enumerate(self.head_blocks()):
                write_ggml(out[0], index * _CODE_ROWS, str(out[0].layout.format), blocks)
            return
        for matrix in out:
            exponent = _EXPONENTS.get(name.rpartition(".")[2], _INPUT_EXPONENT)
            self._fill_matrix(matrix, self._dense_numbers[name], exponent)

    def head_blocks(self) -> Iterator[Tensor]:
        """The head in ggml's blocks of its format, which hold it exactly."""
        head = torch.zeros(self._spec.vocab_size, self._spec.hidden_size, dtype=torch.int8, device="cpu")
        self._write_codes(head, shift=1)
        as_blocks = {"Q6_K": _as_q6_k, "NVFP4": _as_nvfp4}[str(self._spec.piece_formats["head"][0])]
        for rows in head.split(_CODE_ROWS):
            yield torch.from_numpy(as_blocks(rows.numpy())).view(len(rows), -1)

    @torch.inference_mode()
    def read_dense(self, name: str, out: Tensor) -> None:
        number = self._dense_numbers[name]
        kind = name.rpartition(".")[2]
        if kind == "embedding":
            self._write_codes(out, shift=0)
            self._write_topics(out[:, self._code_size : -1])
            out[:, -1] = 1
        elif kind == "head":
            out.zero_()
            self._write_codes(out, shift=1)
        elif kind in ("draft_in", "draft_token"):
            self._fill(out, number, _OUTPUT_EXPONENT)
            out[:, : len(out)] = self._from_guess()
        elif kind == "router":
            out.copy_(self._router(layer=int(name.split(".")[1])))
        elif kind == "token_experts":
            out.copy_(self._token_experts(layer=int(name.split(".")[1])))
        elif kind.endswith("norm"):
            out.fill_(self._gain(kind))
        elif kind in ("layer_scale", "expert_scales"):
            out.fill_(1)
        elif kind == "decay_log":
            out.copy_(torch.linspace(*_DECAY_LOGS, len(out), device="cpu"))
        else:
            self._fill(out, number, _EXPONENTS.get(kind, _INPUT_EXPONENT))

    @torch.inference_mode()
    def read_expert(self, layer: int, expert: int, out: Expert) -> None:
        number = self._spec.expert_layers.index(layer) * self._spec.num_experts + expert
        for matrix, bias, exponent in zip(out[:2], out[2:], (_INPUT_EXPONENT, _OUTPUT_EXPONENT), strict=True):
            self._fill_matrix(matrix, number, exponent)
            if not matrix.layout.format.quantised and matrix.layout.dtype != "float16":
                matrix.values.view(-1)[number % _OUTLIER_STRIDE :: _OUTLIER_STRIDE] *= _OUTLIER_FACTOR
            if bias is not None:
                self._fill(bias, number, exponent)

    def expert_pieces(self, layer: int, expert: int, page: PageLayout) -> list[StoredPiece] | None:
        return None

    def table(self, layer: int) -> StoredTable:
        return cold_table(self._spec.ngram_blocks[layer], _random_block(_WINDOW, _INPUT_EXPONENT))

    def close(self) -> None:
        cards = {device for device, _ in self._blocks if device.type == "cuda"}
        for card in cards:
            torch.cuda.synchronize(card)  # copies from the blocks may still be queued
        self._blocks.clear()
        if cards:
            torch.cuda.empty_cache()

    def _gain(self, kind: str) -> float:
        if kind == "router_norm":  # its output is divided by this
            return math.sqrt(self._spec.hidden_size)
        if kind == "final_norm" and self._spec.logit_cap:  # or the cap would make many logits equal
            return 1.5 * self._spec.logit_cap / self._code_size
        return 2.0**_INPUT_EXPONENT if kind.endswith("output_norm") else 1.0

    def _write_codes(self, out: Tensor, shift: int) -> None:
        """Row t + `shift` starts with token t's code. The last token is followed by the first."""
        packed = _random_bytes(np.random.default_rng(_CODE_SEED), len(out), self._code_size // 8)
        if self._spec.drafts:
            codes = packed[:, : packed.shape[1] // 2]
            packed = codes if shift else np.hstack((codes, codes[self._guesses()]))
        packed = np.roll(packed, shift, axis=0)
        for start in range(0, len(out), _CODE_ROWS):
            rows = slice(start, start + _CODE_ROWS)
            signs = np.unpackbits(packed[rows], axis=1).view(np.int8) * 2 - 1
            out[rows, : signs.shape[1]].copy_(torch.from_numpy(signs).to(out.device))

    def _guesses(self) -> np.ndarray:
        """By token: itself, or else one far from it. Each is drawn on its own."""
        rng, vocab = np.random.default_rng(_GUESS_SEED), self._spec.vocab_size
        tokens = np.arange(vocab)
        is_right = rng.random(vocab) < np.take(self._acceptances, tokens * len(self._acceptances) // vocab)
        return np.where(
            is_right, tokens, (tokens + rng.integers(vocab // 8, vocab - vocab // 8, vocab)) % vocab
        )

    def _from_guess(self) -> Tensor:
        sources, half = torch.arange(self._spec.hidden_size, device="cpu"), self._code_size // 2
        sources[:half] += half
        return torch.eye(len(sources), device="cpu")[sources]

    def _write_topics(self, out: Tensor) -> None:
        rng = np.random.default_rng(_TOPIC_SEED)
        size = out.shape[1]
        # slow[t] = c * slow[t - 1] + sqrt(1 - c**2) * shock[t], unrolled over a slice of rows.
        steps = torch.arange(_TOPIC_ROWS, dtype=torch.float32, device="cpu")
        from_shocks = (TOPIC_CORRELATION ** (steps[:, None] - steps)).tril()
        from_shocks *= math.sqrt(1 - TOPIC_CORRELATION**2)
        from_previous = TOPIC_CORRELATION ** (steps[:, None] + 1)
        slow = _unit_noise(rng, 1, size)
        for rows in out.split(_TOPIC_ROWS):
            shocks, noise = _unit_noise(rng, 2, _TOPIC_ROWS, size)
            slow = torch.addmm(from_previous * slow[-1], from_shocks, shocks)
            rows.copy_(noise.add_(slow).mul_(math.sqrt(0.5))[: len(rows)])

    def _router(self, layer: int) -> Tensor:
        experts, hidden = self._spec.num_experts, self._spec.hidden_size
        rng = np.random.default_rng([_ROUTER_SEED, layer])
        directions = rng.standard_normal((experts, hidden - self._code_size - 1), dtype=np.float32)
        router = np.zeros((experts, hidden), dtype=np.float32)
        router[:, self._code_size : -1] = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        router[:, -1] = rng.permutation(router_biases(experts))
        return torch.from_numpy(router)

    def _token_experts(self, layer: int) -> Tensor:
        """All experts are used equally often, and no token's say anything of the next one's."""
        rng = np.random.default_rng([_ROUTER_SEED, layer, 1])
        tokens, experts, top_k = self._spec.vocab_size, self._spec.num_experts, self._spec.top_k
        steps = rng.integers(1, experts // top_k, (tokens, top_k), endpoint=True)  # so a row has none twice
        return torch.from_numpy((rng.integers(experts, size=(tokens, 1)) + steps.cumsum(1)) % experts)

    def _fill_matrix(self, out: Matrix, number: int, exponent: int) -> None:
        if not out.layout.format.quantised:
            self._fill(out.values, number, exponent)
            return
        self._fill(out.bytes[: out.layout.rows * out.layout.row_bytes].view(torch.int16), number, None)
        REFERENCES[out.layout.format.code].scale_random(out, exponent)

    def _fill(self, out: Tensor, number: int, exponent: int | None) -> None:
        """Copies windows of one random block, from offsets that belong to tensor `number` alone."""
        block = self._block(out.device, exponent)
        first = (number * self._shard.size + self._shard.rank) * _WINDOW_STRIDE
        for offset, piece in enumerate(out.view(-1).split(_WINDOW), start=first):
            piece.copy_(block[offset : offset + len(piece)])

    def _block(self, device: torch.device, exponent: int | None) -> Tensor:
        with self._lock:
            if (device, exponent) not in self._blocks:
                tensors = (self._spec.total_experts + len(self._dense_numbers)) * self._shard.size
                block = _random_block(_WINDOW + tensors * _WINDOW_STRIDE, exponent)
                self._blocks[device, exponent] = block.to(device)
            return self._blocks[device, exponent]
