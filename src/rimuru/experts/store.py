"""The host copy of the experts that may leave the device. The others have none."""

import numpy as np
from torch import Tensor

from rimuru.experts.layout import ExpertLayout
from rimuru.experts.profiles.profile import Profile
from rimuru.kernels.pinned import HostBuffer
from rimuru.memory.geometry import PAGE_UNIT


class HostStore:
    """Pages laid out as in the pool, so that bringing an expert in is one plain copy."""

    def __init__(
        self, layout: ExpertLayout, page_bytes: int, offloadable: int, profile: Profile | None = None
    ) -> None:
        # Layers share the permanent experts evenly, profile or not: the floor on slots counts on it.
        order = layout.hot_order() if profile is None else profile.layer_by_layer()
        self.page_bytes = page_bytes
        self.permanent: list[int] = order[: layout.total - offloadable].tolist()
        self.experts: list[int] = sorted(order[layout.total - offloadable :].tolist())
        self.homes = np.full(layout.total, -1, dtype=np.int32)  # each expert's address here
        self.homes[self.experts] = np.arange(offloadable) * (page_bytes // PAGE_UNIT)
        self.buffer = HostBuffer(max(offloadable * page_bytes, PAGE_UNIT))

    def page(self, expert: int) -> Tensor:
        start = int(self.homes[expert]) * PAGE_UNIT
        return self.buffer.bytes[start : start + self.page_bytes]
