"""Residual schemes: the weights by which blocks read the residual and add to it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from rimuru.blocks.block import Block
from rimuru.blocks.moe import BranchedMoEBlock
from rimuru.blocks.weights import Axis, WeightSpec, gain, stored, weight


class ResidualScheme(ABC):
    """The first gain on the way into a block is named `attention_norm` or `mlp_norm`, after its `part`."""

    streams = 1

    @abstractmethod
    def around(self, block: Block, ends_layer: bool, hidden: int) -> dict[str, WeightSpec]:
        """By names that are unique within a layer. They join the block's own."""

    @abstractmethod
    def final(self, hidden: int) -> dict[str, WeightSpec]:
        """Those before the head, among them `final_norm`."""


@dataclass(frozen=True, kw_only=True)
class GatedStreamsResidual(ResidualScheme):
    """A block reads the mean of the normalised streams under a gate of low rank, and adds to each stream."""

    streams: int
    rank: int

    def around(self, block: Block, ends_layer: bool, hidden: int) -> dict[str, WeightSpec]:
        if block.part == "streams":
            return {}
        module = "attn_hyper_connection" if block.part == "attention" else "mlp_hyper_connection"
        return self._gates(block.part, module, hidden, writes=True)

    def final(self, hidden: int) -> dict[str, WeightSpec]:
        return self._gates("final", "hyper_connection_mixer", hidden, writes=False)

    def _gates(self, name: str, module: str, hidden: int, writes: bool) -> dict[str, WeightSpec]:
        wide, rank = Axis(self.streams * hidden), Axis(self.rank)
        down = [stored(f"{module}.input_mix_weight_down.weight", rank, wide)]
        if writes:
            down.append(stored(f"{module}.block_inject_weight.weight", Axis(self.streams), wide))
        return {
            f"{name}_norm": gain(f"{module}.hc_norm.weight", wide.length),
            f"{name}_gates_down": weight("matrix", *down),
            f"{name}_gates_up": weight("values", stored(f"{module}.input_mix_weight_up.weight", wide, rank)),
        }


@dataclass(frozen=True, kw_only=True)
class SinkhornStreamsResidual(ResidualScheme):
    """A block reads a weighted sum of the streams and adds to each, while a doubly stochastic matrix mixes
    them. Each token has weights of its own. `Mixer` says what the fields mean.
    """

    streams: int
    iterations: int
    eps: float
    weighs_final: bool  # the head reads a weighted sum too, and otherwise the mean

    def around(self, block: Block, ends_layer: bool, hidden: int) -> dict[str, WeightSpec]:
        module = "attn" if block.part == "attention" else "ffn"
        mixer = self._mixer(block.part, (f"hc_{module}_", f"{module}_hc."), 2 + self.streams, hidden)
        return PreNormResidual().around(block, ends_layer, hidden) | mixer

    def final(self, hidden: int) -> dict[str, WeightSpec]:
        mixer = self._mixer("final", ("hc_head_", "hc_head.hc_"), 1, hidden) if self.weighs_final else {}
        return PreNormResidual().final(hidden) | mixer

    def _mixer(self, name: str, prefixes: tuple[str, str], runs: int, hidden: int) -> dict[str, WeightSpec]:
        """The prefixes are the releases' and transformers'."""

        def part(ending: str, *axes: Axis) -> WeightSpec:
            released, saved = (prefix + ending for prefix in prefixes)
            return weight("float32", stored(released, *axes)._replace(other_names=(saved,)))

        logits = Axis(runs, self.streams)
        return {
            f"{name}_mixer": part("fn", logits, Axis(self.streams, hidden)),
            f"{name}_mixer_bias": part("base", logits),
            f"{name}_mixer_scales": part("scale", Axis(min(runs, 3))),
        }


@dataclass(frozen=True)
class PreNormResidual(ResidualScheme):
    """`residual += scale * block(norm(residual))`"""

    scale: float = 1.0

    def around(self, block: Block, ends_layer: bool, hidden: int) -> dict[str, WeightSpec]:
        module = "input_layernorm" if block.part == "attention" else "post_attention_layernorm"
        return {f"{block.part}_norm": gain(f"{module}.weight", hidden)}

    def final(self, hidden: int) -> dict[str, WeightSpec]:
        return {"final_norm": gain("norm.weight", hidden)}


@dataclass(frozen=True)
class SandwichResidual(ResidualScheme):
    """`residual += norm(block(norm(residual)))`, and after each layer `residual *= layer_scale`."""

    def around(self, block: Block, ends_layer: bool, hidden: int) -> dict[str, WeightSpec]:
        if block.part == "attention":
            names = {"attention_norm": "input_layernorm", "attention_output_norm": "post_attention_layernorm"}
        else:
            names = {"mlp_norm": "pre_feedforward_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
        own = {}
        if isinstance(block, BranchedMoEBlock):
            own["router_norm"] = gain("router.scale", hidden)
            names |= {
                "experts_norm": "pre_feedforward_layernorm_2",
                "shared_output_norm": "post_feedforward_layernorm_1",
                "experts_output_norm": "post_feedforward_layernorm_2",
            }
        if ends_layer:
            own["layer_scale"] = weight("float32", stored("layer_scalar", Axis(1)))
        return {name: gain(f"{module}.weight", hidden) for name, module in names.items()} | own

    def final(self, hidden: int) -> dict[str, WeightSpec]:
        return PreNormResidual().final(hidden)
