"""The pages of the host tier, and the saves that fill them."""

from rimuru.memory.allocator import REQUEST_KINDS, Allocator
from rimuru.scheduler.plan import Copies
from rimuru.scheduler.prefix import bundles
from rimuru.scheduler.prefix.bundles import Bundle


class HostTier:
    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self._saves: dict[Bundle, Bundle] = {}  # of the step being planned: their sources, by destination

    @property
    def held_bytes(self) -> int:
        return sum(map(self.allocator.held_bytes, REQUEST_KINDS))

    def could_hold(self, bundle: Bundle) -> bool:
        """Whether it would fit if the tier were empty."""
        needed = sum(self.allocator.packed(kind, len(pages)) for kind, pages in bundles.by_kind(bundle))
        return needed <= self.allocator.huge_pages

    def save(self, source: Bundle) -> Bundle:
        """The copy's pages, or none if there is no room."""
        state = bundles.state_pages(source)
        pages = self.allocator.allocate(kv=bundles.kv_pages(source), ssm=state, conv=state)
        if pages is None:
            return ()
        copy = (*pages.kv, *pages.ssm, *pages.conv)
        self._saves[copy] = source
        return copy

    def drop(self, copy: Bundle) -> None:
        self._saves.pop(copy, None)
        bundles.free(self.allocator, copy)

    def take_saves(self) -> Copies:
        copies: Copies = {}
        for copy, source in self._saves.items():
            bundles.add_copies(copies, source, copy)
        self._saves.clear()
        return copies
