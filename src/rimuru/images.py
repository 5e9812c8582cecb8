"""A prompt's images, as they pass from the front end to the engine. They hold no tensors."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from rimuru.errors import RequestError

MAX_SCALED_PIXELS = 1 << 26  # that a setting may ask for
MAX_BUDGET = 1120  # tokens


class ImageTokens(NamedTuple):
    """An image stands in a prompt as a run of placeholders between the other two."""

    opener: int
    placeholder: int
    closer: int


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """How a model wants its images. A token stands for a square of `merge` by `merge` patches."""

    tokens: ImageTokens
    patch_size: int  # pixels
    merge: int
    # An image is scaled until its area is within these, or else, with a `budget`, to about that many tokens.
    min_pixels: int = 0
    max_pixels: int = 0
    budget: int = 0
    two_way: bool = False  # in sliding layers, an image's tokens see each other in both directions

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge


class ImageLimits(NamedTuple):
    format: ImageFormat
    most_tokens: int  # in one image, for this engine
    remedy: str  # what would let it take larger ones

    def check_size(self, tokens: int) -> None:
        if tokens > self.most_tokens:
            raise RequestError(
                f"the image takes {tokens} tokens, and this server can read at most {self.most_tokens} in "
                f"one: lower its size with --mm-processor-kwargs, or {self.remedy}",
                param="messages",
            )


@dataclass(frozen=True, slots=True)
class PromptImage:
    """Its placeholders are the prompt's tokens from `start` on, row by row."""

    start: int
    rows: int  # of tokens
    columns: int
    two_way: bool
    digest: bytes = b""  # SHA-256, which stands for the size and the pixels in every cache
    pixels: bytes = field(default=b"", repr=False)  # RGB, row by row. Empty where the receiver needs none

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def stop(self) -> int:
        return self.start + self.tokens


def overlapping(images: Sequence[PromptImage], start: int, stop: int) -> Iterator[PromptImage]:
    """Those with a token in [start, stop). `images` are in order."""
    if images and start < images[-1].stop:
        first = bisect_right(images, start, key=attrgetter("stop"))
        yield from images[first : bisect_left(images, stop, key=attrgetter("start"))]


def check_images(images: Sequence[PromptImage], prompt_length: int, limits: ImageLimits | None) -> None:
    """Refuses those that a step could not take. Each must be followed by a token of text."""
    end = -1
    for image in images:
        if limits is None:
            raise RequestError("This model reads only text: send no images", param="prompt")
        limits.check_size(image.tokens)
        is_whole = len(image.pixels) == 3 * image.tokens * limits.format.token_side**2 > 0
        if not (
            is_whole
            and image.two_way == limits.format.two_way
            and end < image.start
            and image.stop < prompt_length
        ):
            raise RequestError(f"{image} does not fit its prompt or its pixels", param="prompt")
        end = image.stop
