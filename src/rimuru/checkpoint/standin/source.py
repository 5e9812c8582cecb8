"""Stand-in models: a real model's shapes, with weights that are built in memory and route as its own do."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rimuru.checkpoint.cached_folders import cached_folder
from rimuru.checkpoint.file_names import TEMPLATE, TOKENIZER, TOKENIZER_CONFIG
from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import WHOLE, Shard, Weights
from rimuru.checkpoint.standin.specs import CONFIGS, FITTED, SPECS
from rimuru.errors import StartupError
from rimuru.models.registry import FAMILIES
from rimuru.models.spec import ModelSpec

PREFIX = "standin:"

_TOKENIZER_CONFIG = '{"tokenizer_class": "PreTrainedTokenizerFast"}'
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
_TOKENIZER_VERSION = 1  # part of the cached folder's name: raise it when the files change


def word(token: int) -> str:
    return f"t{token}"


class StandIn:
    """A `ModelSource` named `standin:SHAPES` or `standin:SHAPES:LAYERS`. Token t is followed by t + 1."""

    def __init__(self, name: str) -> None:
        match = re.fullmatch(rf"{PREFIX}([^:]+)(?::([0-9]{{1,9}}))?", name.lower())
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
        self.name = name
        self.routing_is_fitted = match[1].startswith(FITTED)
        self._shapes = match[1]
        self._spec = replace(full, layers=full.layers[:layers])

    def spec(self) -> ModelSpec:
        return self._spec

    def config(self) -> dict[str, Any]:
        """The config.json of the published model whose shapes it has."""
        own = {"num_hidden_layers": self._spec.num_layers, "dtype": self._spec.dtype}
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

        return StandInWeights(slice_spec(self._spec, shard.size), shard)


def _tokenizer_files(vocab_size: int) -> dict[str, str]:
    from tokenizers import Tokenizer, models, pre_tokenizers

    # Any other word reads as token 0. No token is special, so that decoding never skips one.
    tokenizer = Tokenizer(models.WordLevel({word(t): t for t in range(vocab_size)}, unk_token=word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return {TOKENIZER: tokenizer.to_str(), TOKENIZER_CONFIG: _TOKENIZER_CONFIG, TEMPLATE: CHAT_TEMPLATE}
