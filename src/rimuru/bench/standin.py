"""Stand-in models: a real model's shapes, with weights that are built in memory and route as its own do."""

import math
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import WHOLE, Shard, Weights
from rimuru.errors import StartupError
from rimuru.formats import Format
from rimuru.models.spec import ModelSpec, RecurrentSpec, WindowSpec, Yarn

PREFIX = "standin:"

_QWEN3 = ModelSpec(
    family="qwen3_moe",
    dtype="bfloat16",
    vocab_size=151936,
    max_positions=40960,
    tied_head=False,
    hidden_size=2048,
    num_layers=48,
    norm_eps=1e-6,
    num_heads=32,
    num_kv_heads=4,
    head_size=128,
    rope_theta=1e6,
    attention_scale=128**-0.5,
    qk_norm=True,
    expert_layers=tuple(range(48)),
    num_experts=128,
    top_k=8,
    expert_width=768,
    renormalise=True,
)

_DELTA = RecurrentSpec(
    kind="gated_delta",
    layers=tuple(index for index in range(48) if index % 4 != 3),
    key_heads=16,
    value_heads=32,
    key_size=128,
    value_size=128,
    conv_taps=4,
)
_QWEN3_5 = replace(
    _QWEN3,
    family="qwen3_5_moe",
    vocab_size=248320,
    max_positions=262144,
    num_heads=16,
    num_kv_heads=2,
    head_size=256,
    rope_theta=1e7,
    attention_scale=256**-0.5,
    unrotated=192,
    attention_gate=True,
    recurrent=_DELTA,
    num_experts=256,
    expert_width=512,
    shared_width=512,
)
_GPT_OSS = replace(
    _QWEN3,
    family="gpt_oss",
    vocab_size=201088,
    max_positions=131072,
    hidden_size=2880,
    norm_eps=1e-5,
    num_heads=64,
    num_kv_heads=8,
    head_size=64,
    rope_theta=150000,
    yarn=Yarn(factor=32, original_positions=4096, truncate=False, attention_factor=1 + 0.1 * math.log(32)),
    attention_scale=64**-0.5,
    qk_norm=False,
    qkv_bias=True,
    attention_out_bias=True,
    sinks=True,
    window=WindowSpec(layers=tuple(range(0, 36, 2)), tokens=128),
    top_k=4,
    expert_width=2880,
    router_bias=True,
    expert_format=Format("fp4", group=32),
    expert_bias=True,
    gate_limit=7.0,
)
_TINY = replace(
    _QWEN3,
    vocab_size=8192,
    hidden_size=256,
    num_heads=2,
    num_kv_heads=1,
    head_size=64,
    attention_scale=64**-0.5,
    num_experts=16,
    top_k=2,
    expert_width=64,
)


def _with_layers(spec: ModelSpec, count: int) -> ModelSpec:
    if recurrent := spec.recurrent:
        recurrent = replace(recurrent, layers=tuple(index for index in recurrent.layers if index < count))
    if window := spec.window:
        window = replace(window, layers=tuple(index for index in window.layers if index < count))
    return replace(
        spec, num_layers=count, expert_layers=tuple(range(count)), recurrent=recurrent, window=window
    )


_FITTED = "qwen3-30b-a3b"
_SPECS = {
    _FITTED: _QWEN3,
    "qwen1.5-moe-a2.7b": replace(
        _with_layers(_QWEN3, 24),
        family="qwen2_moe",
        max_positions=32768,
        num_heads=16,
        num_kv_heads=16,
        qkv_bias=True,
        qk_norm=False,
        num_experts=60,
        top_k=4,
        expert_width=1408,
        renormalise=False,
        shared_width=5632,
    ),
    "qwen3.5-35b-a3b": _with_layers(_QWEN3_5, 40),
    "qwen3.5-122b-a10b": replace(
        _QWEN3_5,
        hidden_size=3072,
        num_heads=32,
        recurrent=replace(_DELTA, value_heads=64),
        expert_width=1024,
        shared_width=1024,
    ),
    "gpt-oss-20b": replace(_with_layers(_GPT_OSS, 24), num_experts=32),
    "gpt-oss-120b": _with_layers(_GPT_OSS, 36),
    "tiny": _with_layers(_TINY, 4),
    "tiny-hybrid": replace(
        _with_layers(_TINY, 4),
        family=_QWEN3_5.family,
        unrotated=48,
        attention_gate=True,
        recurrent=replace(_DELTA, layers=(0, 1, 2), key_heads=2, value_heads=4, key_size=32, value_size=32),
        shared_width=64,
    ),
}

# INT4 as in Qwen's GPTQ releases, and INT8 as --quantization makes it.
_INT4, _INT8 = Format("int4", group=128), Format("int8")
_SPECS |= {
    f"{name}-{experts.code}": replace(_SPECS[name], expert_format=experts)
    for name, experts in ((_FITTED, _INT8), (_FITTED, _INT4), ("qwen3.5-122b-a10b", _INT4), ("tiny", _INT4))
}

_TOKENIZER_CONFIG = '{"tokenizer_class": "PreTrainedTokenizerFast"}'
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
_TOKENIZER_VERSION = 1  # part of the cached folder's name: raise it when the files change


def word(token: int) -> str:
    return f"t{token}"


class StandIn:
    """A `ModelSource` named `standin:SHAPES` or `standin:SHAPES:LAYERS`. Token t is followed by t + 1."""

    def __init__(self, name: str) -> None:
        match = re.fullmatch(rf"{PREFIX}([^:]+)(?::([0-9]{{1,9}}))?", name.lower())
        if match is None or match[1] not in _SPECS:
            raise StartupError(
                f"There is no stand-in {name!r}: use one of {', '.join(PREFIX + known for known in _SPECS)}, "
                f"with a number of layers after it if you want fewer, as in {PREFIX}{_FITTED}:12"
            )
        full = _SPECS[match[1]]
        layers = int(match[2] or full.num_layers)
        least = full.attention_layers[0] + 1
        if not least <= layers <= full.num_layers:
            raise StartupError(
                f"{name} asks for {layers} layers: use a number from {least} to {full.num_layers}"
            )
        self.name = name
        self.routing_is_fitted = match[1].startswith(_FITTED)
        self._spec = _with_layers(full, layers)

    def spec(self) -> ModelSpec:
        return self._spec

    def end_tokens(self) -> frozenset[int]:
        return frozenset()

    def tokenizer_folder(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rimuru"
        folder = cache / f"standin-tokenizer-v{_TOKENIZER_VERSION}-{self._spec.vocab_size}"
        if folder.is_dir():
            return folder
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                draft = Path(scratch, "tokenizer")
                _write_tokenizer(draft, self._spec.vocab_size)
                draft.rename(folder)
        except OSError as error:
            if not folder.is_dir():  # else another process finished first
                raise StartupError(
                    f"Cannot write the stand-in's tokenizer under {cache} ({error}): "
                    "set XDG_CACHE_HOME to a folder that you can write to"
                ) from error
        return folder

    def open(self, shard: Shard = WHOLE) -> Weights:
        from rimuru.bench.standin_weights import StandInWeights  # imports torch

        return StandInWeights(slice_spec(self._spec, shard.size), shard)


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    # Any other word reads as token 0. No token is special, so that decoding never skips one.
    tokenizer = Tokenizer(models.WordLevel({word(t): t for t in range(vocab_size)}, unk_token=word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    (folder / "tokenizer_config.json").write_text(_TOKENIZER_CONFIG)
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
