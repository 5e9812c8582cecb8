"""The one device allocation, and the tensor layouts that are laid over its pages."""

import numpy as np
import torch
from torch import Tensor

from rimuru.blocks.caches import CacheLayout
from rimuru.kernels.backend import Kernels
from rimuru.kernels.device_memory import DeviceMemory
from rimuru.kernels.operands import KVLayer
from rimuru.kernels.recurrent_operands import StateLayer
from rimuru.kernels.streams import upload
from rimuru.memory.geometry import Geometry
from rimuru.scheduler.plan import Copies


class Pool:
    """Never cleared: a page's bytes mean nothing until its present owner has written them."""

    def __init__(self, geometry: Geometry, huge_pages: int, memory: DeviceMemory) -> None:
        self.geometry = geometry
        self.memory, self.device = memory, memory.device
        self.bytes = memory.take(huge_pages * geometry.huge_bytes, "pool")

    def kv_layers(self, caches: CacheLayout, dtype: torch.dtype) -> list[KVLayer]:
        """One for each paged cache. `dtype` is the model's."""
        tokens = self.geometry.kv_tokens
        values = self.bytes if caches.kv_value_bytes == 1 else self.bytes.view(dtype)
        return [
            KVLayer(values[offset:], tokens // cache.tokens, cache.heads, cache.size)
            for cache, offset in zip(caches.paged, caches.offsets(tokens), strict=True)
        ]

    def state_layers(self, caches: CacheLayout) -> list[StateLayer]:
        """One for each block with a state."""
        return [
            StateLayer(self.bytes[start:], layer, caches.state_layers + layer, ssm_bytes, conv_bytes)
            for layer, start, ssm_bytes, conv_bytes in caches.states
        ]

    def copy(self, source: Tensor, target: Tensor, copies: Copies, kernels: Kernels) -> None:
        """Each of `source` and `target` is this pool's bytes or the host tier's."""
        for kind, pairs in copies.items():
            if pairs:
                listed = upload(np.append(len(pairs), pairs).astype(np.int32), self.device)
                kernels.copy_pages(source, target, listed, getattr(self.geometry, f"{kind}_bytes"))
