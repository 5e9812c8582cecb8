"""How a model's experts are numbered and ranked."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rimuru.kernels.operands import ExpertPages
from rimuru.quant.formats import PageLayout


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """Expert `e` of the `l`-th expert layer has the number `l * per_layer + e`."""

    layers: int
    per_layer: int
    top_k: int
    page: PageLayout

    @property
    def hidden(self) -> int:
        return self.page.hidden

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.page.dtype)

    @property
    def total(self) -> int:
        return self.layers * self.per_layer

    def hot_order(self) -> np.ndarray:
        """Experts from the most to the least worth keeping, before any is used: round-robin over layers."""
        return np.arange(self.total).reshape(self.layers, self.per_layer).T.flatten()

    def pages(self, storage: Tensor) -> ExpertPages:
        return ExpertPages(storage, self.page)
