"""Vision towers: their weights, in the stages that cross the bus, and the memory that they work in."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rimuru.config import DTYPE_BYTES
from rimuru.images import ImageFormat

SLICE_PATCHES = 2048  # that are multiplied at a time, which bounds all but `Tower.buffers`
_ALIGNMENT = 256  # bytes


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


class TowerWeight(NamedTuple):
    stored: tuple[str, ...]  # transformers' tensors, which are stacked
    shape: tuple[int, ...]  # of each
    float32: bool = False

    @property
    def rows(self) -> int:
        return len(self.stored) * self.shape[0]

    def dtype(self, model_dtype: str) -> str:
        return "float32" if self.float32 else model_dtype

    def nbytes(self, model_dtype: str) -> int:
        return len(self.stored) * math.prod(self.shape) * DTYPE_BYTES[self.dtype(model_dtype)]


TowerStage = dict[str, TowerWeight]


@dataclass(frozen=True, kw_only=True)
class Vision:
    """What a decoder does for the tokens of images."""

    format: ImageFormat
    # M-RoPE: how many of the rotated pairs follow an image's rows, and how many its columns.
    axis_pairs: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Tower(ABC):
    """A transformer over an image's patches. Its outputs take the place of the placeholders' embeddings."""

    depth: int
    width: int
    heads: int
    head_size: int
    mlp_width: int
    patch_size: int
    merge: int  # a token stands for so many patches along each side
    positions: int  # learned ones, along each side
    out_width: int
    theta: float
    eps: float = 1e-6
    # Of each colour, on a scale from 0 to 1.
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)

    @cached_property
    def stages(self) -> list[TowerStage]:
        """What embeds the patches, each block, and what turns patches into tokens."""
        return [self._first(), *map(self._block, range(self.depth)), self._last()]

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        weights = (weight for stage in self.stages for weight in stage.values())
        return {name: weight.shape for weight in weights for name in weight.stored}

    def stage_bytes(self, dtype: str) -> list[int]:
        return [sum(aligned(weight.nbytes(dtype)) for weight in stage.values()) for stage in self.stages]

    def buffers(self, tokens: int, dtype: str) -> dict[str, int]:
        """The bytes of all that grows with an image, and of the stage or two blocks on the device."""
        patches, value = tokens * self.merge**2, DTYPE_BYTES[dtype]
        stages = self.stage_bytes(dtype)
        inner = self.stages[1]["mlp_in"].rows
        sizes = {
            "weights": max(*stages, 2 * stages[1]),
            "pixels": patches * 3 * self.patch_size**2,
            "patches": patches * 3 * self.patch_size**2,
            "angles": patches * self.head_size * 4,
            "numbers": patches * 4,
            "residual": patches * self.width * value,
            "qkv": patches * 3 * self.heads * self.head_size * value,
            "mlp": min(patches, SLICE_PATCHES) * inner * value,
        }
        return {name: aligned(size) for name, size in sizes.items()}

    def working_bytes(self, tokens: int, dtype: str) -> int:
        return sum(self.buffers(tokens, dtype).values())

    @abstractmethod
    def _first(self) -> TowerStage: ...

    @abstractmethod
    def _block(self, number: int) -> TowerStage: ...

    @abstractmethod
    def _last(self) -> TowerStage: ...


def _with_bias(name: str, module: str, *shape: int) -> TowerStage:
    return {
        name: TowerWeight((f"{module}.weight",), shape),
        f"{name}_bias": TowerWeight((f"{module}.bias",), shape[:1]),
    }


@dataclass(frozen=True, kw_only=True)
class QwenTower(Tower):
    """LayerNorms and biases, and an MLP over each token's patches together."""

    frames: int  # of video in a patch. An image is all of them

    def _first(self) -> TowerStage:
        patch = self.width, 3, self.frames, self.patch_size, self.patch_size
        grid = TowerWeight(("visual.pos_embed.weight",), (self.positions**2, self.width), float32=True)
        return _with_bias("patch", "visual.patch_embed.proj", *patch) | {"positions": grid}

    def _block(self, number: int) -> TowerStage:
        block, width = f"visual.blocks.{number}", self.width
        return (
            _with_bias("attention_norm", f"{block}.norm1", width)
            | _with_bias("qkv", f"{block}.attn.qkv", 3 * width, width)
            | _with_bias("attention_out", f"{block}.attn.proj", width, width)
            | _with_bias("mlp_norm", f"{block}.norm2", width)
            | _with_bias("mlp_in", f"{block}.mlp.linear_fc1", self.mlp_width, width)
            | _with_bias("mlp_out", f"{block}.mlp.linear_fc2", width, self.mlp_width)
        )

    def _last(self) -> TowerStage:
        merged = self.width * self.merge**2
        return (
            _with_bias("norm", "visual.merger.norm", self.width)
            | _with_bias("mlp_in", "visual.merger.linear_fc1", merged, merged)
            | _with_bias("mlp_out", "visual.merger.linear_fc2", self.out_width, merged)
        )


@dataclass(frozen=True, kw_only=True)
class GemmaTower(Tower):
    """Gemma's own blocks, with a norm on either side, and the mean of each token's patches."""

    standardises: bool  # that mean is shifted and scaled

    def _first(self) -> TowerStage:
        embedder = "vision_tower.patch_embedder"
        return {
            "patch": TowerWeight((f"{embedder}.input_proj.weight",), (self.width, 3 * self.patch_size**2)),
            "positions": TowerWeight(
                (f"{embedder}.position_embedding_table",), (2, self.positions, self.width)
            ),
        }

    def _block(self, number: int) -> TowerStage:
        block, width, heads = f"vision_tower.encoder.layers.{number}", self.width, self.heads * self.head_size

        def gain(module: str, size: int = width) -> TowerWeight:
            return TowerWeight((f"{block}.{module}.weight",), (size,))

        def matrices(module: str, names: str, *shape: int) -> TowerWeight:
            return TowerWeight(
                tuple(f"{block}.{module}.{name}_proj.linear.weight" for name in names.split()), shape
            )

        return {
            "attention_norm": gain("input_layernorm"),
            "qkv": matrices("self_attn", "q k v", heads, width),
            "q_norm": gain("self_attn.q_norm", self.head_size),
            "k_norm": gain("self_attn.k_norm", self.head_size),
            "attention_out": matrices("self_attn", "o", width, heads),
            "attention_output_norm": gain("post_attention_layernorm"),
            "mlp_norm": gain("pre_feedforward_layernorm"),
            "mlp_in": matrices("mlp", "gate up", self.mlp_width, width),
            "mlp_out": matrices("mlp", "down", width, self.mlp_width),
            "mlp_output_norm": gain("post_feedforward_layernorm"),
        }

    def _last(self) -> TowerStage:
        stage = {
            name: TowerWeight((f"vision_tower.std_{name}",), (self.width,), float32=True)
            for name in ("bias", "scale") * self.standardises
        }
        project = TowerWeight(("embed_vision.embedding_projection.weight",), (self.out_width, self.width))
        return stage | {"project": project}
