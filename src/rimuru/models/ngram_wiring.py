"""Reads the keys of Qwen's n-gram tables, and derives their hashes as the published models' were."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

from rimuru.blocks.ngrams import NgramBlock
from rimuru.models.config_values import MAX_CONV_TAPS, MAX_WIDTH, ConfigValues
from rimuru.models.spec import ModelSpec

DEFAULTS = {
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
}
_MAX_HEAD_ROWS, _MAX_ROWS = 1 << 28, 1 << 36
_MAX_TABLES, _MAX_NGRAM, _MAX_HEADS = 4, 8, 16
_WORD, _SIGNED_WORD = (1 << 64) - 1, (1 << 63) - 1
_SEED_STEP = 10_007  # from one table to the next


def with_ngrams(spec: ModelSpec, config: ConfigValues, streams: int) -> ModelSpec:
    """Puts a block at the start of each layer that `ple_layer_ids` names."""
    numbers: Any = config.get("ple_layer_ids") if config.is_set("ple_layer_ids") else []
    if (
        not isinstance(numbers, list)
        or len(numbers) > _MAX_TABLES
        or not all(type(number) is int and 1 <= number <= spec.num_layers for number in numbers)
    ):
        raise config.invalid("ple_layer_ids", f"a list of up to {_MAX_TABLES} from 1 to {spec.num_layers}")
    layers = list(spec.layers)
    for table, number in enumerate(sorted(set(numbers))):
        layers[number - 1] = _block(spec, config, streams, table), *layers[number - 1]
    return replace(spec, layers=tuple(layers))


def _block(spec: ModelSpec, config: ConfigValues, streams: int, table: int) -> NgramBlock:
    longest = config.count("ngram_size", _MAX_NGRAM, least=2)
    heads = (longest - 1) * config.count("heads_per_ngram", _MAX_HEADS)
    width = config.count("ple_embed_dim", MAX_WIDTH) if config.is_set("ple_embed_dim") else spec.hidden_size
    if width % heads:
        raise config.invalid("ple_embed_dim", f"a multiple of the {heads} n-gram heads")
    primes = _primes(config.count("ngram_vocab_size_base", _MAX_HEAD_ROWS))
    sizes = tuple(islice(primes, table * heads, (table + 1) * heads))
    multiple = config.count("make_ngram_vocab_size_divisible_by", _MAX_ROWS)
    draws = islice(_splitmix(config.count("seed", _SIGNED_WORD, least=0) + _SEED_STEP * table), longest)
    ends = config.get("eos_token_id")
    first_end = config.under({"eos_token_id": ends[0]}) if isinstance(ends, list) and ends else config
    return NgramBlock(
        streams=streams,
        hidden=spec.hidden_size,
        # Odd, and small enough that no token's product overflows.
        multipliers=tuple(2 * (draw % (_SIGNED_WORD // spec.vocab_size // 2)) + 1 for draw in draws),
        sizes=sizes,
        boundary=first_end.count("eos_token_id", spec.vocab_size - 1, least=0),
        row_values=width // heads,
        table_rows=-(-sum(sizes) // multiple) * multiple,
        conv_taps=config.count("ple_conv_kernel_size", MAX_CONV_TAPS, least=2),
    )


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _splitmix(state: int) -> Iterator[int]:
    """SplitMix64's outputs, from the second on."""
    for step in count(2):
        value = (state + step * 0x9E3779B97F4A7C15) & _WORD
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = ((value ^ value >> shift) * factor) & _WORD
        yield value ^ value >> 31
