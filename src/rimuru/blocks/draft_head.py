"""A checkpoint's own head for multi-token prediction: one more layer, between weights of its own."""

from dataclasses import dataclass, field

from rimuru.blocks.block import Block
from rimuru.blocks.residual import PreNormResidual, ResidualScheme
from rimuru.blocks.weights import Axis, WeightSpec, gain, stored, weight

MARK = "enorm.weight"  # a tensor that every head has


@dataclass(frozen=True)
class DraftHead:
    """From the model's state at token t and the embedding of t + 1, it predicts t + 2.

    That state is the one after the final norm. A head with several streams reads the model's unmixed instead.
    The two are normalised, projected and added up. The embedding and the output head are the model's.

    Its layer begins with attention, and keeps only paged caches. Stored names are DeepSeek's.
    """

    layer: tuple[Block, ...]
    residual: ResidualScheme = field(default_factory=PreNormResidual)
    split: bool = False  # its two projections are stored apart

    def weights(self, hidden: int) -> dict[str, WeightSpec]:
        """Besides its layer's."""
        own = {
            "draft_token_norm": gain(MARK, hidden),
            "draft_state_norm": gain("hnorm.weight", self.residual.streams * hidden),
        }
        if self.split:
            own["draft_token"] = weight("values", stored("fc_embedding.weight", Axis(hidden), Axis(hidden)))
            own["draft_state"] = weight("values", stored("fc_hidden.weight", Axis(hidden), Axis(hidden)))
        else:
            own["draft_in"] = weight("values", stored("eh_proj.weight", Axis(hidden), Axis(2 * hidden)))
        for name, final in self.residual.final(hidden).items():
            pieces = tuple(piece._replace(name=f"shared_head.{piece.name}") for piece in final.pieces)
            own[name] = final._replace(pieces=pieces)
        return own
