"""Which pages hold experts. The device decides which expert is in which."""

from bisect import bisect_left

from rimuru.errors import StartupError
from rimuru.memory.adjuster import Adjuster, ExpertCounts, Pressure
from rimuru.memory.allocator import Allocator, Pages
from rimuru.memory.levels import require
from rimuru.scheduler.plan import StepPlan
from rimuru.utils.units import format_size


class ExpertSlots:
    """Gives experts what the adjuster wants of a fresh allocator's pool. A state takes `layers` SSM pages."""

    def __init__(self, allocator: Allocator, experts: ExpertCounts, adjuster: Adjuster, layers: int) -> None:
        self._allocator = allocator
        self._experts = experts
        self._adjuster = adjuster
        self._layers = layers
        self._per_huge = allocator.geometry.experts_per_huge
        self.least, self.most = adjuster.least_slots, adjuster.most_slots
        self._require_room_for_a_request()
        spare_experts = self.room(0, min(layers, 1)) - self.least
        self.max_kv_pages = (
            spare_experts // self._per_huge * self._per_huge * allocator.geometry.kv_per_expert
        )
        self.permanent = sorted(self._take_expert_pages(experts.permanent))
        # The last granted are the first revoked, so only the last huge page is ever part full.
        self.slots = self._take_expert_pages(self._count_when_idle())

    @property
    def max_requests(self) -> int:
        """Each has a KV page of its own, and a hybrid has a state."""
        counts = range(1, self.max_kv_pages + 1)
        return bisect_left(counts, True, key=lambda count: self.room(count, count) < self.least)

    def room(self, kv: int, states: int) -> int:
        """The slots that fit beside so many KV pages and states, once stragglers have moved."""
        free = self._allocator.huge_pages - self._huge_pages(kv, states)
        return free * self._per_huge - self._experts.permanent

    def yield_pages(self, kv: int, states: int, plan: StepPlan) -> Pages | None:
        """New pages, for which slots are revoked as far as the policy ever does. All or nothing."""
        layers = states * self._layers
        if lacking := self._allocator.lacking(kv=kv, ssm=layers, conv=layers):
            huge_pages = self._allocator.packed("expert", len(self.permanent) + len(self.slots)) - lacking
            staying = huge_pages * self._per_huge - len(self.permanent)
            if staying < self.least:
                return None
            self._revoke(staying, plan)
        return self._allocator.allocate(kv=kv, ssm=layers, conv=layers)

    def wanted(self, slots: int, kv: int, states: int, busy: bool) -> int:
        """Asks the adjuster, about a step that began with `slots` and holds so many KV pages and states."""
        per_expert, room = self._allocator.geometry.kv_per_expert, self.room(kv, states)
        pressure = Pressure(slots, (room - slots) * per_expert + -kv % per_expert, per_expert, busy)
        return max(min(self._adjuster.wanted_slots(pressure), self.most, room), self._experts.floor)

    def resize(self, wanted: int, plan: StepPlan) -> None:
        """Grants only pages that are free, and none in a step that revokes."""
        if wanted < len(self.slots):
            self._revoke(wanted, plan)
        elif wanted > len(self.slots) and not plan.revoked:
            count = min(wanted - len(self.slots), self._allocator.available("expert"))
            plan.granted = self._take_expert_pages(count)
            self.slots += plan.granted

    def check(self) -> None:
        require(self._experts.floor <= len(self.slots) <= self._experts.offloadable, "slots stay in bounds")
        held = sorted(self._allocator.held("expert"))
        require(sorted(self.permanent + self.slots) == held, "an expert page is permanent or a slot")

    def _huge_pages(self, kv: int, states: int) -> int:
        packed, layers = self._allocator.packed, states * self._layers
        return packed("kv", kv) + packed("ssm", layers) + packed("conv", layers)

    def _revoke(self, staying: int, plan: StepPlan) -> None:
        revoked = self.slots[staying:]
        del self.slots[staying:]
        self._allocator.free("expert", revoked)
        plan.revoked += revoked

    def _take_expert_pages(self, count: int) -> list[int]:
        pages = self._allocator.allocate(expert=count)
        assert pages is not None
        return pages.expert

    def _count_when_idle(self) -> int:
        slots = self.least
        while (wanted := self.wanted(slots, 0, 0, busy=False)) > slots:
            slots = wanted
        return slots

    def _require_room_for_a_request(self) -> None:
        geometry = self._allocator.geometry
        shortest = 2  # tokens: one of prompt and one of reply
        resident = self._experts.permanent + self.least
        needed = self._allocator.packed("expert", resident) + self._huge_pages(
            -(-shortest // geometry.kv_tokens), states=1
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
            f"experts of {format_size(geometry.expert_bytes)} must stay on the device, so it needs at least "
            f"{format_size(needed * geometry.huge_bytes)}. To start, {remedy}"
        )
