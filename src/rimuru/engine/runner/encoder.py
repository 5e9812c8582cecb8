"""Turns images into embeddings between two steps, in memory that the engine has already."""

import torch
from torch import Tensor

from rimuru.images import PromptImage
from rimuru.kernels.scratch import Scratch
from rimuru.layers.tower import TowerRunner
from rimuru.utils.lru import SizedCache
from rimuru.utils.units import MIB

KEPT_EMBEDDING_BYTES = 256 * MIB  # in RAM: for an image's later chunks, and after a preemption


class ImageEncoder:
    """The steps' activations are idle meanwhile, and hold most images. A larger one borrows from the pool.

    Matrices need contiguous memory, so it takes the pool's first pages, whoever holds them. Their bytes wait
    in RAM and are put back, and so neither the scheduler nor the experts' table notices.
    """

    def __init__(self, tower: TowerRunner, scratch: Scratch, pool: Tensor) -> None:
        self._tower, self._scratch, self._pool = tower, scratch, pool
        self._kept: SizedCache[bytes, Tensor] = SizedCache(KEPT_EMBEDDING_BYTES)

    @property
    def room(self) -> int:
        """The most bytes that it can work in."""
        return max(self._scratch.nbytes, len(self._pool))

    def embeddings(self, image: PromptImage) -> Tensor:
        """[token, hidden], on the host."""
        if (embeddings := self._kept.get(image.digest)) is None:
            embeddings = self.encode(image)
            self._kept.put(image.digest, embeddings, embeddings.nbytes)
        return embeddings

    def encode(self, image: PromptImage) -> Tensor:
        size = self._tower.tower.working_bytes(image.tokens, self._tower.dtype)
        if self._pool.is_cuda:
            torch.cuda.synchronize(self._pool.device)  # a side stream may still be copying experts
        if size <= self._scratch.nbytes:
            with self._scratch.scope():
                return self._tower.encode(image, self._scratch.take(torch.uint8, size))
        borrowed = self._pool[:size]
        saved = borrowed.to("cpu", copy=True)
        try:
            return self._tower.encode(image, borrowed)
        finally:
            borrowed.copy_(saved)
