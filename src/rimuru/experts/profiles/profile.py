"""A hot-set profile: how likely a token is to use each expert, and the model that this is true of."""

from dataclasses import dataclass, replace

import numpy as np

ROUTER_SAMPLES = 256
# How far apart two copies of one model's routers may lie, as a share of their length. Another dtype moves
# them by under 0.01 and four bits by about 0.1, while unrelated routers are 1.4 apart.
_PLAIN_TOLERANCE, _QUANTISED_TOLERANCE = 0.03, 0.3


@dataclass(frozen=True, kw_only=True)
class ProfiledModel:
    name: str  # for messages only: one model has many names
    layers: int  # that have experts
    experts_per_layer: int
    experts_per_token: int
    router_sample: tuple[float, ...]  # docs/profiles.md defines it, and saved profiles depend on that
    routers_quantised: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.layers, self.experts_per_layer, self.experts_per_token

    def has_routers_of(self, other: "ProfiledModel") -> bool:
        ours, theirs = np.array(self.router_sample), np.array(other.router_sample)
        quantised = self.routers_quantised or other.routers_quantised
        tolerance = _QUANTISED_TOLERANCE if quantised else _PLAIN_TOLERANCE
        return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours))


@dataclass(frozen=True, eq=False)
class Profile:
    """Experts have the numbers that `ExpertLayout` gives them."""

    model: ProfiledModel
    tokens: int  # that the probabilities rest on
    order: np.ndarray  # experts, likeliest first
    probabilities: np.ndarray  # by expert; a layer's add up to `experts_per_token`

    @classmethod
    def from_uses(cls, model: ProfiledModel, uses: np.ndarray) -> "Profile":
        """`uses` counts each expert's tokens, and no layer is without. Ties go round-robin over layers."""
        by_layer = uses.reshape(model.layers, model.experts_per_layer)
        tokens = by_layer.sum(axis=1, keepdims=True) / model.experts_per_token
        probabilities = (by_layer / tokens).clip(0, 1).round(6).flatten()
        order = np.lexsort((np.arange(len(uses)) % model.experts_per_layer, -probabilities))
        return cls(model, max(round(tokens.mean()), 1), order, probabilities)

    def with_layers(self, layers: int) -> "Profile":
        """The experts of any further layers come last, as never used."""
        added = np.arange(len(self.order), layers * self.model.experts_per_layer)
        order, probabilities = np.append(self.order, added), np.append(self.probabilities, 0 * added)
        return Profile(replace(self.model, layers=layers), self.tokens, order, probabilities)

    def layer_by_layer(self) -> np.ndarray:
        """Every layer's likeliest expert, then every layer's second, and so on."""
        by_layer = self.order[np.argsort(self.order // self.model.experts_per_layer, kind="stable")]
        return by_layer.reshape(self.model.layers, -1).T.flatten()
