"""The host copy of the experts that may leave the device. The others have none."""

import numpy as np
from torch import Tensor

from rimuru.experts.layout import ExpertLayout
from rimuru.experts.profiles.profile import Profile
from rimuru.kernels.pinned import HostBuffer
from rimuru.memory.geometry import PAGE_UNIT


class HostStore:
    """Pages laid out as in the pool, so that bringing an expert in is one plain copy."""

    def __init__(self, layout: ExpertLayout, offloadable: int, profile: Profile | None = None) -> None:
        # Layers share the permanent experts evenly, profile or not: `ExpertCounts.of` counts on it.
        order = layout.hot_order() if profile is None else profile.layer_by_layer()
        self.layout = layout
        self.permanent: list[int] = order[: layout.total - offloadable].tolist()
        self.experts: list[int] = sorted(order[layout.total - offloadable :].tolist())
        self.homes = np.full(layout.total, -1, dtype=np.int64)  # each expert's address here
        self.buffer = HostBuffer(max(self._lay_out(), PAGE_UNIT))

    def _lay_out(self) -> int:
        """Sets `homes`, and gives the bytes that the pages take."""
        starts = np.cumsum([0, *map(self.layout.page_bytes, self.experts)], dtype=np.int64)
        self.homes[self.experts] = starts[:-1] // PAGE_UNIT
        return int(starts[-1])

    def page(self, expert: int) -> Tensor:
        start = int(self.homes[expert]) * PAGE_UNIT
        return self.buffer.bytes[start : start + self.layout.page_bytes(expert)]
