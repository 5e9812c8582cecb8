"""From what a request gives for each image to its pixels, at the size that the model wants."""

import hashlib
import logging
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from rimuru.errors import RequestError
from rimuru.images import ImageFormat, ImageLimits, PromptImage
from rimuru.text.images import image_worker
from rimuru.text.images.fetching import MAX_FILE_BYTES, fetch, too_large
from rimuru.text.images.image_worker import MAX_PIXELS, Size
from rimuru.text.images.settings import ImageSettings
from rimuru.text.workers import MAX_WORKERS, OutOfTime, Workers
from rimuru.utils.lru import SizedCache
from rimuru.utils.units import MIB

logger = logging.getLogger(__name__)

MAX_DECODE_SECONDS = 10.0  # of CPU time
MAX_REQUEST_SECONDS = 120.0  # by the clock, for all of its images
MAX_DECODE_BYTES = 1536 * MIB
_KEPT_BYTES = 384 * MIB  # of pixels, since every turn of a conversation brings its earlier images again
_MAX_HEADER = 256  # characters of a data URL, before its comma
_LARGE_PIXELS = MAX_PIXELS // 4  # beyond which images are decoded one at a time

_workers = Workers(image_worker.__file__, str(MAX_DECODE_BYTES))
_large_turn = threading.Lock()
_loading = threading.Lock()  # a caller may give one Pillow image twice, and it reads its file when first used


class Reader(NamedTuple):
    """Whom images are read for."""

    salt: str = ""  # no cache serves one salt with another's images, whose speed would give them away
    check: Callable[[], None] = lambda: None  # comes before each piece of slow work, and may raise


ANYONE = Reader()


def _scaling(format: ImageFormat) -> Callable[[int, int], tuple[int, int]]:
    """That of transformers' image processor, from and to height and width."""
    if format.budget:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        sizes = {"patch_size": format.patch_size, "pooling_kernel_size": format.merge}
        return partial(get_aspect_ratio_preserving_size, max_patches=format.budget * format.merge**2, **sizes)
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    least, most = min(format.min_pixels, format.max_pixels), format.max_pixels
    return partial(smart_resize, factor=format.token_side, min_pixels=least, max_pixels=most)


class ImageReader:
    """Several threads may use one at once."""

    def __init__(self, limits: ImageLimits, settings: ImageSettings) -> None:
        self.format, unused = settings.applied_to(limits.format)
        if unused:
            logger.warning("In --mm-processor-kwargs, these mean nothing to this model: %s", unused)
        self._limits, self._settings, self._scale = limits, settings, _scaling(self.format)
        self._kept: SizedCache[bytes, PromptImage] = SizedCache(_KEPT_BYTES)

    def read(
        self, sources: Sequence[object], reader: Reader, backwards: bool = False
    ) -> Iterator[PromptImage]:
        """It reads few ahead of its caller, who sets each `start`. See `Media.source`."""
        if len(sources) > (most := self._settings.most_images):
            raise RequestError(
                f"The request has {len(sources)} images, over the limit of {most} (see "
                "--limit-mm-per-prompt): send fewer",
                param="messages",
            )
        numbers = range(len(sources))[:: -1 if backwards else 1]
        deadline = time.monotonic() + MAX_REQUEST_SECONDS
        with ThreadPoolExecutor(MAX_WORKERS) as threads:
            for first in range(0, len(sources), MAX_WORKERS):
                reader.check()
                if time.monotonic() > deadline:
                    raise RequestError(
                        f"Reading the images takes over {MAX_REQUEST_SECONDS:g} s: send fewer at once",
                        param="messages",
                    )
                some = numbers[first : first + MAX_WORKERS]
                yield from threads.map(lambda number: self._read(number, sources[number], reader.salt), some)

    def _read(self, number: int, source: object, salt: str) -> PromptImage:
        try:
            if isinstance(source, np.ndarray):
                source = _from_array(source)
            if not isinstance(source, Image.Image):
                return self._decode(*self._file(source), salt)
            with _loading:
                source.load()
                return self._image(*image_worker.scaled(source, self._size(*source.size)), salt)
        except (ValueError, OSError) as error:
            raise RequestError(f"Image {number + 1} cannot be read: {error}", param="messages") from None

    def _file(self, source: object) -> tuple[bytes, bool]:
        """Its bytes, and whether they are in Base64."""
        if isinstance(source, bytes):
            return source, False
        if not isinstance(source, str | None):
            raise RequestError(f"it is a {type(source).__name__}, so give a URL, or a Pillow image")
        if not source:
            raise RequestError(
                "it has no URL and no data, and this server stores no files, so send a data URL"
            )
        if source[:5].lower() != "data:":
            return fetch(source.strip(), self._settings.allowed_media_domains), False
        if len(source) > MAX_FILE_BYTES * 4 // 3 + _MAX_HEADER:
            raise too_large()
        header, _, payload = source.encode(errors="replace").partition(b",")
        if not header.lower().endswith(b";base64"):
            raise RequestError("its data URL is not in Base64, so send it as data:image/png;base64,...")
        return payload, True

    def _decode(self, data: bytes, is_base64: bool, salt: str) -> PromptImage:
        if (image := self._kept.get(key := _digest((salt, is_base64), data))) is None:
            (width, height), file = _ask(data, is_base64, None)
            size = self._size(width, height)
            with _large_turn if width * height > _LARGE_PIXELS else nullcontext():
                image = self._image(*_ask(file, False, size), salt)
            self._kept.put(key, image, len(image.pixels))
        return image

    def _size(self, width: int, height: int) -> Size:
        try:
            height, width = self._scale(height, width)
        except (ValueError, ZeroDivisionError):
            raise RequestError(
                f"at {width} x {height} pixels it is too narrow for this model, so cut it"
            ) from None
        self._limits.check_size(width * height // self.format.token_side**2)
        return width, height

    def _image(self, size: Size, pixels: bytes, salt: str) -> PromptImage:
        columns, rows = (each // self.format.token_side for each in size)
        return PromptImage(0, rows, columns, self.format.two_way, _digest((salt, size), pixels), pixels)


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise RequestError("an array must hold bytes, as [height, width, colour]")
    return Image.fromarray(pixels)


def _digest(facts: object, data: bytes) -> bytes:
    digest = hashlib.sha256(ascii(facts).encode())
    digest.update(data)
    return digest.digest()


def _ask(data: bytes, is_base64: bool, size: Size | None) -> tuple[Size, bytes]:
    try:
        answer = _workers.ask(pickle.dumps((MAX_DECODE_SECONDS, data, is_base64, size)))
    except OutOfTime:
        raise RequestError(f"decoding it takes over {MAX_DECODE_SECONDS:g} s, so scale it down") from None
    width, height = image_worker.SIZE.unpack_from(answer)
    if not width:
        raise RequestError(answer[image_worker.SIZE.size :].decode())
    return (width, height), answer[image_worker.SIZE.size :]
