"""Routed experts, the router that chooses among them, and any shared expert."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from rimuru.blocks.block import Block
from rimuru.blocks.mlp import MlpBlock, MlpNames, mlp_names
from rimuru.blocks.weights import Axis, WeightSpec, stored, weight
from rimuru.quant.formats import SILU, Activation, ExpertFormats, PageLayout


class ExpertNames(NamedTuple):
    """One way in which checkpoints store a layer's experts.

    separate     a tensor for each matrix, with `{}` in its name for the expert's index
    stacked      two 3-D tensors, of which the first has each expert's up rows after any gate rows
    interleaved  likewise, but gate and up rows alternate, plain matrices are [in, out], and there are biases
    """

    form: Literal["separate", "stacked", "interleaved"]
    names: MlpNames


def separate(module: str, *matrices: str) -> ExpertNames:
    """`module` is empty where the experts belong to the layer itself."""
    return ExpertNames("separate", mlp_names(f"{module}.experts.{{}}".lstrip("."), *matrices))


def stacked(module: str) -> ExpertNames:
    experts = f"{module}.experts".lstrip(".")
    return ExpertNames("stacked", MlpNames((f"{experts}.gate_up_proj",), f"{experts}.down_proj"))


@dataclass(frozen=True, kw_only=True)
class SoftmaxRouting:
    renormalise: bool  # whether the chosen experts' weights are scaled to sum to one
    biased: bool = False
    modules: tuple[str, ...] = ("mlp.gate",)  # the names that checkpoints give it
    expert_scales: str | None = None  # the stored vector by which each expert's weight is then multiplied

    def weights(self, experts: int, hidden: int) -> dict[str, WeightSpec]:
        name, *others = (f"{module}.weight" for module in self.modules)
        matrix = stored(name, Axis(experts), Axis(hidden))._replace(other_names=tuple(others))
        own = {"router": weight("matrix", matrix)}
        if self.biased:
            own["router_bias"] = weight("values", stored(f"{self.modules[0]}.bias", Axis(experts)))
        if self.expert_scales is not None:
            own["expert_scales"] = weight("float32", stored(self.expert_scales, Axis(experts)))
        return own


@dataclass(frozen=True, kw_only=True)
class SigmoidRouting:
    """DeepSeek-V3's, which works in float32 throughout. `SigmoidRule` says what the fields mean."""

    groups: int
    kept_groups: int
    renormalise: bool
    scale: float
    scoring: Literal["sigmoid", "sqrtsoftplus"] = "sigmoid"
    # The names that checkpoints give its matrix and its bias.
    matrix: tuple[str, ...] = ("mlp.gate.weight",)
    bias: tuple[str, ...] = ("mlp.gate.e_score_correction_bias",)

    def weights(self, experts: int, hidden: int) -> dict[str, WeightSpec]:
        matrix = stored(self.matrix[0], Axis(experts), Axis(hidden))._replace(other_names=self.matrix[1:])
        bias = stored(self.bias[0], Axis(experts))._replace(other_names=self.bias[1:])
        return {"router": weight("float32", matrix), "router_bias": weight("float32", bias)}


@dataclass(frozen=True)
class HashRouting:
    """A table lists each token's experts. They share the weight by the roots of their logits' softplus."""

    vocab_size: int
    top_k: int
    scale: float  # of the weights

    def weights(self, experts: int, hidden: int) -> dict[str, WeightSpec]:
        table = stored("mlp.gate.tid2eid", Axis(self.vocab_size), Axis(self.top_k))
        matrix = stored("mlp.gate.weight", Axis(experts), Axis(hidden))
        return {"router": weight("float32", matrix), "token_experts": weight("indices", table)}


AnyRouting = SoftmaxRouting | SigmoidRouting | HashRouting


@dataclass(frozen=True, kw_only=True)
class MoEBlock(Block):
    part = "mlp"

    experts: int
    top_k: int
    width: int
    routing: AnyRouting
    stored_as: tuple[ExpertNames, ...] = (separate("mlp"), stacked("mlp"))
    formats: ExpertFormats = ExpertFormats()  # noqa: RUF009 (a tuple)
    activation: Activation = SILU
    biased: bool = False
    # Ranks take slices of the width that are rounded up to this many columns, so the last one may overlap the
    # one before. It lets gpt-oss's 90 groups of scales split 4 or 8 ways, and goes with the published format.
    overlap_unit: int | None = None
    shared: MlpBlock | None = None
    shared_gate: str | None = None  # the stored row whose sigmoid scales the shared expert's output

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        own = self.routing.weights(self.experts, hidden)
        if self.shared_gate is not None:
            own["shared_gate"] = weight("values", stored(self.shared_gate, Axis(1), Axis(hidden)))
        return own | ({} if self.shared is None else self.shared.weights(hidden))

    def expert_hidden(self, hidden: int) -> int:
        """The width of a routed expert's input and output."""
        return hidden

    def slice_width(self, ranks: int) -> int:
        unit = self.overlap_unit or 1
        return -(-self.width // (unit * ranks)) * unit

    def sliced(self, ranks: int) -> Self:
        width = self.slice_width(ranks)
        formats = self.formats._replace(down=self.formats.down.sliced(width))
        return replace(self, width=width, formats=formats, shared=self.shared and self.shared.sliced(ranks))

    def with_formats(self, formats: ExpertFormats) -> Self:
        return self if formats == self.formats else replace(self, formats=formats, overlap_unit=None)

    def page_layout(self, hidden: int, dtype: str) -> PageLayout:
        return PageLayout(
            self.expert_hidden(hidden), self.width, dtype, self.formats, self.biased, self.activation
        )


@dataclass(frozen=True, kw_only=True)
class LatentMoEBlock(MoEBlock):
    """The routed experts lie between two projections, which every rank holds whole."""

    latent: int

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        residual, latent = Axis(hidden), Axis(self.latent)
        return super().weights(hidden) | {
            "latent_in": weight("projection", stored("mlp.fc1_latent_proj.weight", latent, residual)),
            "latent_out": weight("projection", stored("mlp.fc2_latent_proj.weight", residual, latent)),
        }

    def expert_hidden(self, hidden: int) -> int:
        return self.latent


@dataclass(frozen=True, kw_only=True)
class BranchedMoEBlock(MoEBlock):
    """The shared expert and the routed ones are two branches, each between norms of its own.

    The router has its own norm too, whose output it divides by the root of its width. All of these norms
    belong to the `SandwichResidual`.
    """
