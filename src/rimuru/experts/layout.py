"""How a model's experts are numbered and ranked, and how one lies in its page."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rimuru.kernels.operands import ExpertPages


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """Expert `e` of the `l`-th expert layer has the number `l * per_layer + e`."""

    layers: int
    per_layer: int
    top_k: int
    hidden: int
    width: int
    dtype: torch.dtype

    @property
    def total(self) -> int:
        return self.layers * self.per_layer

    @property
    def nbytes(self) -> int:
        """Of one expert."""
        return 3 * self.width * self.hidden * self.dtype.itemsize

    def hot_order(self) -> np.ndarray:
        """Experts from the most to the least worth keeping, before any is used: round-robin over layers."""
        return np.arange(self.total).reshape(self.layers, self.per_layer).T.flatten()

    def matrices(self, page: Tensor) -> tuple[Tensor, Tensor]:
        """Gate/up [2 * width, hidden] and down [hidden, width], as views of a page's bytes."""
        gate_up, down = page[: self.nbytes].view(self.dtype).split(2 * self.width * self.hidden)
        return gate_up.view(-1, self.hidden), down.view(self.hidden, -1)

    def pages(self, storage: Tensor) -> ExpertPages:
        return ExpertPages(storage.view(self.dtype), self.hidden, self.width)
