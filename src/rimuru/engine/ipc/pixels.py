"""Keeps a conversation's earlier images from crossing the socket again at every turn."""

from dataclasses import replace

from rimuru.images import PromptImage
from rimuru.utils.lru import SizedCache
from rimuru.utils.units import MIB

_SHARED_BYTES = 384 * MIB


class SharedPixels:
    """Each end has one, and shows it the same images in the same order. So both hold the same pixels."""

    def __init__(self) -> None:
        self._held: SizedCache[bytes, bytes] = SizedCache(_SHARED_BYTES)

    def to_send(self, image: PromptImage) -> PromptImage:
        return image if self._earlier(image) is None else replace(image, pixels=b"")

    def received(self, image: PromptImage) -> PromptImage:
        return replace(image, pixels=self._earlier(image) or image.pixels)

    def _earlier(self, image: PromptImage) -> bytes | None:
        if (pixels := self._held.get(image.digest)) is None:
            self._held.put(image.digest, image.pixels, len(image.pixels))
        return pixels
