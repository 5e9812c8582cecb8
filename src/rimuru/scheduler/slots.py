"""Which pages hold experts. The device decides which expert is in which."""

from rimuru.errors import StartupError
from rimuru.memory.allocator import Allocator
from rimuru.memory.levels import require
from rimuru.scheduler.adjuster import Adjuster, ExpertCounts, Pressure
from rimuru.scheduler.plan import StepPlan
from rimuru.units import format_size

MAX_MOVES = 256  # KV pages in one step, at about a microsecond each


class ExpertSlots:
    """Divides a fresh allocator's pool between experts and KV, as the adjuster wants."""

    def __init__(self, allocator: Allocator, experts: ExpertCounts, adjuster: Adjuster) -> None:
        self._allocator = allocator
        self._experts = experts
        self._adjuster = adjuster
        self._kv_per_expert = allocator.geometry.kv_per_expert
        shared_pages = allocator.available("expert") - experts.permanent
        self.max_kv_pages = (shared_pages - adjuster.least_slots) * self._kv_per_expert
        self._require_room_for_a_request()
        self.permanent = self._take_expert_pages(experts.permanent)
        self.slots = self._take_expert_pages(self._count_when_idle(shared_pages))  # ascending

    def take_kv(self, count: int, plan: StepPlan, busy: bool) -> list[int]:
        """`count` new KV pages, out of `max_kv_pages`. Writes the step's revokes, moves and grants to `plan`.

        The moves apply to the pages returned as well.
        """
        spare = self._allocator.available("kv") - count
        wanted = self._ask(Pressure(len(self.slots), spare, self._kv_per_expert, busy))
        # Neighbouring slots go together, which keeps KV compact and frees whole huge pages.
        plan.revoked = self.slots[wanted:]
        del self.slots[wanted:]
        self._allocator.free("expert", plan.revoked)
        pages = self._allocator.allocate(kv=count)
        assert pages is not None
        if missing := wanted - len(self.slots):
            self._grant(missing, plan)
        return pages.kv

    def check(self) -> None:
        require(self._experts.floor <= len(self.slots) <= self._experts.offloadable, "slots stay in bounds")
        held = sorted(self._allocator.held("expert"))
        require(sorted(self.permanent + self.slots) == held, "an expert page is permanent or a slot")

    def _ask(self, pressure: Pressure) -> int:
        wanted = min(self._adjuster.wanted_slots(pressure), self._adjuster.most_slots, pressure.room)
        return max(wanted, self._experts.floor)

    def _grant(self, count: int, plan: StepPlan) -> None:
        if (scattered := count - self._allocator.available("expert")) > 0:
            moves = self._allocator.move_stragglers(scattered, MAX_MOVES)
            plan.moves = {"kv": moves} if moves else {}
        plan.granted = self._take_expert_pages(min(count, self._allocator.available("expert")))
        self.slots += plan.granted
        self.slots.sort()

    def _take_expert_pages(self, count: int) -> list[int]:
        pages = self._allocator.allocate(expert=count)
        assert pages is not None
        return sorted(pages.expert)

    def _count_when_idle(self, shared_pages: int) -> int:
        slots = self._adjuster.least_slots
        while True:
            spare = (shared_pages - slots) * self._kv_per_expert
            wanted = self._ask(Pressure(slots, spare, self._kv_per_expert, busy=False))
            if wanted <= slots:
                return slots
            slots = wanted

    def _require_room_for_a_request(self) -> None:
        geometry = self._allocator.geometry
        shortest = 2  # tokens: one of prompt and one of reply
        if self.max_kv_pages * geometry.kv_tokens >= shortest:
            return
        resident = self._experts.permanent + self._adjuster.least_slots
        pages = resident + -(-shortest // (geometry.kv_tokens * self._kv_per_expert))
        needed = -(-pages // geometry.experts_per_huge) * geometry.huge_bytes
        remedy = "give it more memory"
        if self._adjuster.least_slots > self._experts.floor:
            remedy += ", or lower --resident-experts"
        elif self._experts.permanent:
            remedy += ", or let more experts be offloaded (--memory-policy, --expert-offload-limit)"
        raise StartupError(
            f"The pool of {format_size(self._allocator.total_bytes)} has no room for a request: {resident} "
            f"experts of {format_size(geometry.expert_bytes)} must stay on the device, so it needs at least "
            f"{format_size(needed)}. To start, {remedy}"
        )
