"""Stand-in models: a real model's shapes, with weights that are built in memory and route as its own do."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from rimuru.checkpoint.cached_folders import cached_folder
from rimuru.checkpoint.file_names import TEMPLATE, TOKENIZER, TOKENIZER_CONFIG
from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import WHOLE, Shard, Weights
from rimuru.checkpoint.standin.specs import CONFIGS, FITTED, SPECS
from rimuru.errors import StartupError
from rimuru.models.registry import FAMILIES
from rimuru.models.spec import ModelSpec

PREFIX = "standin:"

_RATES = re.compile(r"(100|[0-9]{1,2})(,(100|[0-9]{1,2})){0,7}")
_TOKENIZER_CONFIG = '{"tokenizer_class": "PreTrainedTokenizerFast"}'
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
_TOKENIZER_VERSION = 1  # part of the cached folder's name: raise it when the files change


def word(token: int) -> str:
    return f"t{token}"


class StandIn:
    """A `ModelSource` named `standin:SHAPES` or `standin:SHAPES:LAYERS`. Token t is followed by t + 1.

    After either, `+mtp80` gives it a draft head that is right 80 times in 100. With several rates, as in
    `+mtp80,30`, each holds for an equal part of the vocabulary.
    """

    def __init__(self, name: str) -> None:
        plain, has_head, rates = name.lower().partition("+mtp")
        match = re.fullmatch(rf"{PREFIX}([^:]+)(?::([0-9]{{1,9}}))?", plain)
        if match is None or match[1] not in SPECS:
            raise StartupError(
                f"There is no stand-in {name!r}: use one of {', '.join(PREFIX + known for known in SPECS)}, "
                f"with a number of layers after it if you want fewer, as in {PREFIX}{FITTED}:12"
            )
        full = SPECS[match[1]]
        layers = int(match[2] or full.num_layers)
        least = full.attention_layers[0] + 1
        if not least <= layers <= full.num_layers:
            raise StartupError(
                f"{name} asks for {layers} layers: use a number from {least} to {full.num_layers}"
            )
        if has_head and not (full.draft_head and _RATES.fullmatch(rates)):
            raise StartupError(
                f"{name} asks for a draft head: use a stand-in whose family has one, and up to 8 whole "
                f"percentages, as in {PREFIX}tiny-hybrid+mtp80,30"
            )
        self.acceptances = tuple(int(rate) / 100 for rate in rates.split(",") if has_head)
        self.name = name
        self.routing_is_fitted = match[1].startswith(FITTED)
        self._shapes = match[1]
        self._spec = replace(full, layers=full.layers[:layers])

    def spec(self) -> ModelSpec:
        return self._spec

    def with_draft_head(self, may_fetch: bool = True) -> Self | None:
        if not self.acceptances:
            return None
        other, formats = copy.copy(self), self._spec.expert_formats
        other._spec = self._spec.with_draft_head().with_expert_formats([*formats, formats[-1]])
        return other

    def config(self) -> dict[str, Any]:
        """The config.json of the published model whose shapes it has."""
        own = {"num_hidden_layers": self._spec.own_layers, "dtype": self._spec.dtype}
        return {**FAMILIES[self._spec.family].DEFAULTS, **CONFIGS[self._shapes], **own}

    def end_tokens(self) -> frozenset[int]:
        return frozenset()

    def tokenizer_folder(self) -> Path:
        size = self._spec.vocab_size
        return cached_folder(
            f"standin-tokenizer-v{_TOKENIZER_VERSION}-{size}", lambda: _tokenizer_files(size)
        )

    def open(self, shard: Shard = WHOLE) -> Weights:
        from rimuru.checkpoint.standin.weights import StandInWeights  # imports torch

        return StandInWeights(slice_spec(self._spec, shard.size), shard, self.acceptances)

    def read_tower(self, out: Mapping[str, Any]) -> None:
        from rimuru.checkpoint.standin.tower import fill_tower

        fill_tower(out)


def _tokenizer_files(vocab_size: int) -> dict[str, str]:
    from tokenizers import Tokenizer, models, pre_tokenizers

    # Any other word reads as token 0. No token is special, so that decoding never skips one.
    tokenizer = Tokenizer(models.WordLevel({word(t): t for t in range(vocab_size)}, unk_token=word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return {TOKENIZER: tokenizer.to_str(), TOKENIZER_CONFIG: _TOKENIZER_CONFIG, TEMPLATE: CHAT_TEMPLATE}
