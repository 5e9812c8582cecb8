"""Which pages hold experts. The device decides which expert is in which."""

from bisect import bisect_left
from collections import Counter

from rimuru.errors import StartupError
from rimuru.memory.adjuster import Adjuster, Pressure
from rimuru.memory.allocator import Allocator, Pages, Slot
from rimuru.memory.geometry import StateSize
from rimuru.memory.levels import require
from rimuru.memory.shares import ExpertCounts, SlotShares
from rimuru.scheduler.plan import StepPlan
from rimuru.utils.units import format_size


class ExpertSlots:
    """Gives experts what the adjuster wants of a fresh allocator's pool."""

    def __init__(
        self, allocator: Allocator, experts: ExpertCounts, adjuster: Adjuster, state: StateSize
    ) -> None:
        geometry = allocator.geometry
        self._allocator = allocator
        self._experts = experts
        self._adjuster = adjuster
        self._state = state
        self._shares = shares = SlotShares(geometry, experts)
        self.slot_bytes = shares.slot_bytes
        self.least, self.most = adjuster.least_slots, adjuster.most_slots
        self._require_room_for_a_request()
        spare = allocator.huge_pages - self._huge_pages(0, state.most) - shares.huge_pages[self.least]
        self.max_kv_pages = spare * (geometry.huge_bytes // geometry.kv_bytes)
        self.permanent = sorted(
            self._take([number for number, own in enumerate(experts.classes) for _ in range(own.permanent)])
        )
        # The last granted are the first revoked, so only a class's last huge page is ever part full.
        self.slots = self._take(shares.classes[: self._count_when_idle()])

    @property
    def held_bytes(self) -> int:
        return sum(map(self._allocator.held_bytes, range(len(self._experts.classes))))

    @property
    def max_requests(self) -> int:
        """Each has a KV page of its own, and a hybrid has a state."""
        counts = range(1, self.max_kv_pages + 1)
        least = self._state.pages(1)
        return bisect_left(counts, True, key=lambda count: self.room(count, count * least) < self.least)

    def room(self, kv: int, state_pages: int) -> int:
        """The slots that fit beside so many KV and state pages, once stragglers have moved."""
        return self._shares.fitting(self._allocator.huge_pages - self._huge_pages(kv, state_pages))

    def lacking(self, wanted: int) -> int:
        """The huge pages that must come free before there can be so many slots."""
        taken = self._shares.huge_pages
        return max(taken[wanted] - taken[len(self.slots)] - self._allocator.free_huge_pages, 0)

    def yield_pages(self, kv: int, state_pages: int, plan: StepPlan) -> Pages | None:
        """New pages, for which slots are revoked as far as the policy ever does. All or nothing."""
        if lacking := self._allocator.lacking(kv=kv, ssm=state_pages, conv=state_pages):
            if (staying := self._fitting(-lacking)) < self.least:
                return None
            self._revoke(staying, plan)
        return self._allocator.allocate(kv=kv, ssm=state_pages, conv=state_pages)

    def wanted(self, slots: int, kv: int, state_pages: int, busy: bool) -> int:
        """Asks the adjuster, about a step that began with `slots` and holds so many KV and state pages."""
        per_expert = max(self.slot_bytes // self._allocator.geometry.kv_bytes, 1)
        room = self.room(kv, state_pages)
        pressure = Pressure(slots, (room - slots) * per_expert + -kv % per_expert, per_expert, busy)
        return max(min(self._adjuster.wanted_slots(pressure), self.most, room), self._experts.floor)

    def resize(self, wanted: int, plan: StepPlan) -> None:
        """Grants only pages that are free, and none in a step that revokes."""
        if wanted < len(self.slots):
            self._revoke(wanted, plan)
        elif wanted > len(self.slots) and not plan.revoked:
            count = min(wanted, self._fitting(self._allocator.free_huge_pages))
            plan.granted = self._take(self._shares.classes[len(self.slots) : count])
            self.slots += plan.granted

    def check(self) -> None:
        require(self._experts.floor <= len(self.slots) <= self._experts.offloadable, "slots stay in bounds")
        classes = range(len(self._experts.classes))
        held = sorted((number, page) for number in classes for page in self._allocator.held(number))
        require(sorted(self.permanent + self.slots) == held, "an expert page is permanent or a slot")

    def _fitting(self, more_huge_pages: int) -> int:
        return self._shares.fitting(self._shares.huge_pages[len(self.slots)] + more_huge_pages)

    def _huge_pages(self, kv: int, state_pages: int) -> int:
        packed = self._allocator.packed
        return packed("kv", kv) + packed("ssm", state_pages) + packed("conv", state_pages)

    def _revoke(self, staying: int, plan: StepPlan) -> None:
        revoked = self.slots[staying:]
        del self.slots[staying:]
        for page_class, address in revoked:
            self._allocator.free(page_class, [address])
        plan.revoked += revoked

    def _take(self, classes: list[int]) -> list[Slot]:
        pages = {
            number: iter(self._allocator.take(number, count)) for number, count in Counter(classes).items()
        }
        return [Slot(number, next(pages[number])) for number in classes]

    def _count_when_idle(self) -> int:
        slots = self.least
        while (wanted := self.wanted(slots, 0, 0, busy=False)) > slots:
            slots = wanted
        return slots

    def _require_room_for_a_request(self) -> None:
        geometry = self._allocator.geometry
        shortest = 2  # tokens: one of prompt and one of reply
        resident = self._experts.permanent + self.least
        needed = self._shares.huge_pages[self.least] + self._huge_pages(
            -(-shortest // geometry.kv_tokens), self._state.most
        )
        if needed <= self._allocator.huge_pages:
            return
        remedy = "give it more memory"
        if self.least > self._experts.floor:
            remedy += ", or lower --resident-experts"
        elif self._experts.permanent:
            remedy += ", or let more experts be offloaded (--memory-policy, --expert-offload-limit)"
        raise StartupError(
            f"The pool of {format_size(self._allocator.total_bytes)} has no room for a request: {resident} "
            f"experts of {' or '.join(map(format_size, geometry.expert_bytes))} must stay on the device, so "
            f"it needs at least {format_size(needed * geometry.huge_bytes)}. To start, {remedy}"
        )
