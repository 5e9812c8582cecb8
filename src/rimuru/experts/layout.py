"""How a model's experts are numbered and ranked, and which page class each has."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from rimuru.memory.geometry import padded
from rimuru.quant.formats import PageLayout, page_classes


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """Expert `e` of the `l`-th expert layer has the number `l * per_layer + e`."""

    pages: tuple[PageLayout, ...]  # by expert layer; all take the same activations
    per_layer: int
    top_k: int
    draft_layers: int = 0  # the last, which no prompt's pass runs

    @cached_property
    def classes(self) -> list[PageLayout]:
        return page_classes(self.pages)

    @cached_property
    def layer_classes(self) -> list[int]:
        return [self.classes.index(page) for page in self.pages]

    @cached_property
    def expert_classes(self) -> np.ndarray:
        return np.array(self.layer_classes, dtype=np.int64).repeat(self.per_layer)

    @cached_property
    def class_bytes(self) -> list[int]:
        return [padded(page.nbytes) for page in self.classes]

    @cached_property
    def mean_bytes(self) -> int:
        return sum(page.nbytes for page in self.pages) // max(self.layers, 1)

    @property
    def layers(self) -> int:
        return len(self.pages)

    @property
    def hidden(self) -> int:
        return self.pages[0].hidden

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.pages[0].dtype)

    @property
    def total(self) -> int:
        return self.layers * self.per_layer

    def page_bytes(self, expert: int) -> int:
        return self.class_bytes[self.layer_classes[expert // self.per_layer]]

    def hot_order(self) -> np.ndarray:
        """Experts from the most to the least worth keeping, before any is used: round-robin over layers."""
        return np.arange(self.total).reshape(self.layers, self.per_layer).T.flatten()
