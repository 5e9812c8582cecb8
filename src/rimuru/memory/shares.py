"""How many experts there are of each page class, and each class's share of the slots."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rimuru.memory.geometry import Geometry
from rimuru.utils.direct_io import whole_blocks


@dataclass(frozen=True)
class ExpertCounts:
    total: int
    offloadable: int
    floor: int  # the most offloadable experts in one layer, summed over classes: there are never fewer slots
    mixed: tuple["ExpertCounts", ...] = ()  # by page class, if there are several

    def __post_init__(self) -> None:
        if not 0 <= self.floor <= self.offloadable <= self.total:
            raise ValueError(f"Expected 0 <= floor <= offloadable <= total: {self}")

    @classmethod
    def of(cls, layer_classes: Sequence[int], per_layer: int, offload_limit: int | None = None) -> Self:
        """`layer_classes` is by expert layer. Permanent experts go round-robin over layers."""
        layers, total = len(layer_classes), len(layer_classes) * per_layer
        offloadable = total if offload_limit is None else min(offload_limit, total)
        classes = []
        for page_class in sorted(set(layer_classes)):
            own = [
                (offloadable + layer) // layers for layer, c in enumerate(layer_classes) if c == page_class
            ]
            classes.append(cls(len(own) * per_layer, sum(own), max(own)))
        floor = sum(each.floor for each in classes)
        return cls(total, offloadable, floor, tuple(classes) if len(classes) > 1 else ())

    @property
    def permanent(self) -> int:
        """Experts that are resident for good."""
        return self.total - self.offloadable

    @property
    def classes(self) -> tuple["ExpertCounts", ...]:
        return self.mixed or (self,)


class SlotShares:
    """Slots are numbered, and a number always has the same class. So a count of slots says what they take.

    Each class's floor comes first. From there on, every class keeps the same fraction of its experts.
    """

    def __init__(self, geometry: Geometry, experts: ExpertCounts) -> None:
        self._geometry, self._experts = geometry, experts
        self._sized = list(zip(geometry.expert_bytes, experts.classes, strict=True))
        self.total_bytes = sum(size * own.total for size, own in self._sized)
        self.offloadable_bytes = sum(size * own.offloadable for size, own in self._sized)
        self.permanent_bytes = self.total_bytes - self.offloadable_bytes
        floors, yielding = (
            sum(size * own.floor for size, own in self._sized),
            experts.offloadable - experts.floor,
        )
        # The mean of the slots that come and go, which is what policies count in.
        self.slot_bytes = (
            (self.offloadable_bytes - floors) // yielding if yielding else geometry.expert_bytes[0]
        )

    @cached_property
    def classes(self) -> list[int]:
        """By slot."""
        slots = [
            (0.0 if slot < own.floor else (slot + 0.5) / own.offloadable, page_class)
            for page_class, own in enumerate(self._experts.classes)
            for slot in range(own.offloadable)
        ]
        return [page_class for _, page_class in sorted(slots)]

    @cached_property
    def huge_pages(self) -> list[int]:
        """By the count of slots, what they and the permanent experts take."""
        geometry, pages = self._geometry, [own.permanent for own in self._experts.classes]
        taken = [sum(map(geometry.huge_pages, geometry.expert_bytes, pages))]
        for page_class in self.classes:
            opens = pages[page_class] % (geometry.huge_bytes // geometry.expert_bytes[page_class]) == 0
            taken.append(taken[-1] + opens)
            pages[page_class] += 1
        return taken

    def store_pages(self, nbytes: int) -> tuple[int, ...]:
        """By class, in a host store of `nbytes` that is a cache over the disk.

        Every class has room for two layers, even if that takes more. From there, all keep the same fraction.
        """
        least = [min(2 * own.floor, own.offloadable) for _, own in self._sized]
        others = [own.offloadable - pages for pages, (_, own) in zip(least, self._sized, strict=True)]
        whole = max(self.store_bytes(others), 1)
        spare = min(max(nbytes - self.store_bytes(least), 0), whole)
        return tuple(pages + more * spare // whole for pages, more in zip(least, others, strict=True))

    def store_bytes(self, pages: Sequence[int]) -> int:
        """Of such a store, whose pages are aligned for direct reads."""
        return sum(whole_blocks(size) * count for (size, _), count in zip(self._sized, pages, strict=True))

    def fitting(self, huge_pages: int) -> int:
        """The slots in so many huge pages. Negative if the permanent experts do not fit.

        Beyond the last slot it goes on in the first class, so that a policy can tell how much lies free.
        """
        if (spare := huge_pages - self.huge_pages[-1]) < 0:
            return bisect_right(self.huge_pages, huge_pages) - 1
        size, own = self._sized[0]
        per_huge = self._geometry.huge_bytes // size
        return self._experts.offloadable + -own.total % per_huge + spare * per_huge
