"""An MLP: a block of its own, a shared expert, or one routed expert."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from rimuru.blocks.block import Block
from rimuru.blocks.weights import Axis, WeightSpec, pieces, stored, weight
from rimuru.quant.formats import SILU, Activation


class MlpNames(NamedTuple):
    gate_up: tuple[str, ...]  # two tensors, or one with any gate rows first
    down: str


def mlp_names(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> MlpNames:
    return MlpNames((f"{module}.{gate}.weight", f"{module}.{up}.weight"), f"{module}.{down}.weight")


@dataclass(frozen=True)
class MlpBlock(Block):
    part = "mlp"

    width: int
    names: MlpNames = mlp_names("mlp")  # noqa: RUF009 (a tuple)
    activation: Activation = SILU

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        residual, inner = Axis(hidden), Axis(self.width, split="MLP columns")
        runs = [inner] * (self.activation.inputs // len(self.names.gate_up))
        halves = (half for name in self.names.gate_up for half in pieces(name, runs, residual))
        return {
            "mlp_gate_up": weight("projection", *halves),
            "mlp_down": weight("projection", stored(self.names.down, residual, inner)),
        }

    def sliced(self, ranks: int) -> Self:
        return replace(self, width=self.width // ranks)
