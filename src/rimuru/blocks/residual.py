"""Residual schemes: the weights by which blocks read the residual and add to it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from rimuru.blocks.block import Block
from rimuru.blocks.weights import WeightSpec, gain


class ResidualScheme(ABC):
    """The first gain on the way into a block is named `attention_norm` or `mlp_norm`, after its `part`."""

    @abstractmethod
    def around(self, block: Block, ends_layer: bool, hidden: int) -> dict[str, WeightSpec]:
        """By names that are unique within a layer. They join the block's own."""

    @abstractmethod
    def final(self, hidden: int) -> dict[str, WeightSpec]:
        """Those before the head, among them `final_norm`."""


@dataclass(frozen=True)
class PreNormResidual(ResidualScheme):
    """`residual += scale * block(norm(residual))`"""

    scale: float = 1.0

    def around(self, block: Block, ends_layer: bool, hidden: int) -> dict[str, WeightSpec]:
        module = "input_layernorm" if block.part == "attention" else "post_attention_layernorm"
        return {f"{block.part}_norm": gain(f"{module}.weight", hidden)}

    def final(self, hidden: int) -> dict[str, WeightSpec]:
        return {"final_norm": gain("norm.weight", hidden)}
