"""A vision tower in a file of its own, which llama.cpp calls mmproj. Only `Projector.read` imports torch."""

import math
import re
from collections.abc import Mapping
from typing import Any

from rimuru.checkpoint.gguf.config import own_keys
from rimuru.checkpoint.gguf.files import GgufFiles
from rimuru.checkpoint.gguf.header import GgufTensor, Header
from rimuru.checkpoint.gguf.layout import PLAIN_TYPES
from rimuru.errors import StartupError
from rimuru.models.spec import ModelSpec
from rimuru.models.towers import with_tower
from rimuru.quant.codecs import GGML_FORMATS

_TYPES = {"qwen3_5_moe": "qwen3vl_merger", "qwen4_exp": "qwen3vl_merger", "gemma4": "gemma4v"}  # by family
_TOKENS = {
    "qwen3vl_merger": {
        "vision_start_token_id": "<|vision_start|>",
        "image_token_id": "<|image_pad|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    "gemma4v": {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"},
}
_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
# From transformers' names to the file's. Every one that occurs in a name is replaced.
_RENAMED = {
    "visual.patch_embed.proj": "v.patch_embd",
    "visual.pos_embed": "v.position_embd",
    "visual.blocks": "v.blk",
    "visual.merger.norm": "v.post_ln",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "vision_tower.patch_embedder.input_proj": "v.patch_embd",
    "vision_tower.patch_embedder.position_embedding_table": _POSITIONS,
    "vision_tower.encoder.layers": "v.blk",
    "vision_tower.std": "v.std",
    "embed_vision.embedding_projection": "mm.input_projection",
    "input_layernorm": "ln1",
    "pre_feedforward_layernorm": "ln2",
    "post_attention_layernorm": "attn_post_norm",
    "post_feedforward_layernorm": "ffn_post_norm",
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"self_attn.{name}_proj.linear": f"attn_{name}" for name in "qkv"},
    "self_attn.o_proj.linear": "attn_out",
    **{f"mlp.{name}_proj.linear": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_RENAMING = re.compile("|".join(map(re.escape, _RENAMED)))


def can_see(spec: ModelSpec) -> bool:
    return spec.family in _TYPES


def stored_names(name: str) -> list[str]:
    """Of one of transformers' tensors. Qwen's patches have a matrix for each of two frames."""
    own = _RENAMING.sub(lambda found: _RENAMED[found[0]], name)
    return [own, f"{own}.1"] if own == _PATCHES and name.startswith("visual") else [own]


class Projector:
    def __init__(self, files: GgufFiles) -> None:
        self._files, self.name = files, next(iter(files.sizes))
        self._metadata, self._tensors = files.headers()

    def added_to(self, spec: ModelSpec, model: Header) -> ModelSpec:
        """Raises `StartupError` unless it is a tower for this model."""
        kind = self._metadata.get("clip.vision.projector_type") or self._metadata.get("clip.projector_type")
        if (
            not can_see(spec)
            or kind != _TYPES[spec.family]
            or self._get("projection_dim") != spec.hidden_size
        ):
            raise StartupError(
                f"{self.name} is no vision tower for this model: use its release's mmproj file"
            )
        vocabulary = model.metadata["tokenizer.ggml.tokens"]
        if absent := [text for text in _TOKENS[kind].values() if text not in vocabulary]:
            raise StartupError(f"the model has no token {absent[0]}, which images need: use another release")
        config = {key: vocabulary.index(text) for key, text in _TOKENS[kind].items()}
        config["vision_config"] = self._vision_config(spec.hidden_size)
        config["use_bidirectional_attention"] = "vision"
        if isinstance(sections := own_keys(model).get("rope.dimension_sections"), list):
            config["mrope_section"] = sections[:3]
        processor = {key: self._get(key) for key in ("image_mean", "image_std")}
        processor |= {key: self._get(f"image_{key}") for key in ("min_pixels", "max_pixels")}
        self._check(seeing := with_tower(spec, config, processor))
        return seeing

    def read(self, out: Mapping[str, Any]) -> None:
        """As `ModelSource.read_tower`."""
        import torch

        from rimuru.checkpoint.gguf.reader import read_whole
        from rimuru.checkpoint.reading import converted

        self._files.download()
        for name, target in out.items():
            parts = [read_whole(self._tensors[each]) for each in stored_names(name)]
            values = torch.stack(parts, dim=2) if len(parts) > 1 else parts[0]
            if stored_names(name) == [_PATCHES]:  # Gemma's, with its colours moved first for a convolution
                values = values.movedim(1, -1)
            target.copy_(converted(values, target.dtype, name).view(target.shape))

    def _get(self, key: str) -> Any:
        return self._metadata.get(f"clip.vision.{key}")

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape if name in self._tensors else (0,)

    def _vision_config(self, hidden_size: int) -> dict[str, Any]:
        """It has the keys of both kinds."""
        config = {
            "hidden_size": self._get("embedding_length"),
            "intermediate_size": self._get("feed_forward_length"),
            "patch_size": self._get("patch_size"),
            "spatial_merge_size": self._get("spatial_merge_size"),
            "pooling_kernel_size": self._get("projector.scale_factor"),
            "rms_norm_eps": self._get("attention.layer_norm_epsilon"),
            "out_hidden_size": hidden_size,
            "head_dim": self._shape("v.blk.0.attn_q_norm.weight")[0],
            "standardize": "v.std_bias" in self._tensors,
            **dict.fromkeys(("depth", "num_hidden_layers"), self._get("block_count")),
            **dict.fromkeys(
                ("num_heads", "num_attention_heads", "num_key_value_heads"), self._get("attention.head_count")
            ),
            **dict.fromkeys(
                ("num_position_embeddings", "position_embedding_size"), self._shape(_POSITIONS)[-2:][0]
            ),
        }
        return {key: value for key, value in config.items() if value is not None}

    def _check(self, spec: ModelSpec) -> None:
        assert spec.tower is not None
        wanted = {
            own: (shape[0], math.prod(shape) // len(stored_names(name)))
            for name, shape in spec.tower.stored_shapes.items()
            for own in stored_names(name)
        }
        stored = {
            name: (tensor.shape[0], math.prod(tensor.shape))
            for name, tensor in self._tensors.items()
            if not name.startswith(("a.", "mm.a.")) and _is_read(tensor, name)
        }
        if odd := wanted.items() ^ stored.items():
            raise StartupError(
                f"in {self.name}, {min(odd)[0]!r} is missing, unexpected, or of the wrong shape or type: "
                "use another mmproj file of the model"
            )


def _is_read(tensor: GgufTensor, name: str) -> bool:
    is_whole = tensor.type.name in PLAIN_TYPES or tensor.type.name in GGML_FORMATS
    return is_whole and (name != _PATCHES or len(tensor.shape) == 4)
