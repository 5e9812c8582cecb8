"""What the operator decides about images, under the names of vLLM's flags."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rimuru.errors import StartupError
from rimuru.images import MAX_BUDGET, MAX_SCALED_PIXELS, ImageFormat

MAX_IMAGES = 500  # in a request
# A key of --mm-processor-kwargs, with its field of `ImageFormat` and its largest value.
_SIZES = {
    "min_pixels": ("min_pixels", MAX_SCALED_PIXELS),
    "max_pixels": ("max_pixels", MAX_SCALED_PIXELS),
    "max_soft_tokens": ("budget", MAX_BUDGET),
}
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # transformers' names, within "size"


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """Checked when made: a bad value raises `StartupError`, which names its flag."""

    allowed_media_domains: Sequence[str] = ()
    limit_mm_per_prompt: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.allowed_media_domains, str):
            raise StartupError("--allowed-media-domains is one string: give a list of hosts")
        for host in self.allowed_media_domains:
            if not re.fullmatch(r"(\*\.)?[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", host, re.IGNORECASE):
                raise StartupError(
                    f"{host[:100]!r} is no host's name: give --allowed-media-domains entries such as "
                    "images.example.com or *.example.com, with no scheme, port or path"
                )
        if type(count := self._asked_count()) is not int or count < 0:
            raise StartupError(
                f"--limit-mm-per-prompt allows {reprlib.repr(count)} images: give a count, as in "
                """'{"image": 4}'"""
            )
        for key, value in self._sizes().items():
            if not (type(value) is int and 1 <= value <= _SIZES[key][1]):
                raise StartupError(
                    f"{key} in --mm-processor-kwargs is {reprlib.repr(value)}: give 1 to {_SIZES[key][1]}"
                )

    @property
    def most_images(self) -> int:
        return min(self._asked_count(), MAX_IMAGES)

    def applied_to(self, format: ImageFormat) -> tuple[ImageFormat, list[str]]:
        """Also gives the keys of --mm-processor-kwargs that mean nothing to this model."""
        sizes = self._sizes()
        own = {key: value for key, value in sizes.items() if getattr(format, _SIZES[key][0])}
        changes: dict[str, Any] = {_SIZES[key][0]: value for key, value in own.items()}
        return replace(format, **changes), sorted({*self.mm_processor_kwargs, *sizes} - {*own, "size"})

    def _asked_count(self) -> Any:
        given = self.limit_mm_per_prompt.get("image", MAX_IMAGES)
        return given.get("count", MAX_IMAGES) if isinstance(given, Mapping) else given

    def _sizes(self) -> dict[str, Any]:
        given, size = self.mm_processor_kwargs, self.mm_processor_kwargs.get("size")
        edges = {_EDGES[key]: size[key] for key in _EDGES if isinstance(size, Mapping) and key in size}
        return edges | {key: given[key] for key in _SIZES if key in given}
