"""A device that only remembers what each page holds, and fails where a real one would compute nonsense."""

from collections import Counter
from dataclasses import replace

from rimuru.memory.geometry import PAGE_UNIT

VOCAB_SIZE = 23
LAST_TOKENS = frozenset(range(6))  # no draft is accepted at one of these, or after it


def next_token(context, seed):
    """Depends on every token before, so a stale or misplaced page changes the reply."""
    return hash((seed, *context)) % VOCAB_SIZE


class Memory:
    """A page keeps its contents until any of its bytes is written as part of another."""

    def __init__(self, allocator):
        self._sizes = {kind: allocator.page_bytes(kind) // PAGE_UNIT for kind in allocator.kinds}
        self._end = allocator.total_bytes // PAGE_UNIT
        self._owners, self._contents = {}, {}
        self.expert_units = set()

    def units(self, kind, page):
        units = range(page, page + self._sizes[kind])
        assert 0 <= units.start < units.stop <= self._end and self.expert_units.isdisjoint(units)
        return units

    def read(self, kind, page):
        return self._contents.get((kind, page))

    def write(self, kind, page, contents):
        for unit in self.units(kind, page):
            self._contents.pop(self._owners.get(unit), None)
            self._owners[unit] = kind, page
        self._contents[kind, page] = contents


def copy_pages(copies, source, destination):
    """In any order, as one kernel would."""
    pairs = [(kind, *pair) for kind, pairs in copies.items() for pair in pairs]
    read = {unit for kind, page, _ in pairs for unit in source.units(kind, page)}
    written = [unit for kind, _, page in pairs for unit in destination.units(kind, page)]
    assert all(copies.values()) and len(set(written)) == len(written)
    assert source is not destination or read.isdisjoint(written)
    for kind, page, target in pairs:
        destination.write(kind, target, source.read(kind, page))


class FakeDevice:
    """A KV row and a state hold the whole context that they were computed from."""

    def __init__(self, allocator, host, scheduler, state):
        self._page_tokens = allocator.geometry.kv_tokens
        self._state = state
        self._pool, self._host = Memory(allocator), host and Memory(host)
        self._expert_units = [size // PAGE_UNIT for size in allocator.geometry.expert_bytes]
        self._huge_units = allocator.geometry.huge_bytes // PAGE_UNIT
        self._sampled, self.accepted = [], []
        self._outcomes = []  # of a step with drafts: each span's wrong ones, and its last draw
        self._has_spare_state = scheduler.speculator is not None  # pages that it took for wrong drafts
        self.slots = set(scheduler.initial_slots)
        for page in scheduler.permanent_pages + scheduler.initial_slots:
            self._hold_expert(page)

    def run(self, plan, contexts):
        """The sampled tokens. `contexts` has, by seed, the tokens that each request must find."""
        for slot in plan.revoked:
            self.slots.remove(slot)
            self._pool.expert_units -= set(
                range(slot.address, slot.address + self._expert_units[slot.page_class])
            )
        copy_pages(plan.saves, self._pool, self._host)
        copy_pages(plan.moves, self._pool, self._pool)
        copy_pages(plan.restores, self._host, self._pool)
        for slot in plan.granted:
            self.slots.add(slot)
            self._hold_expert(slot)
        if not plan.spans:
            return []
        plan = replace(plan, spans=list(map(self._caught_up, plan.spans)))
        self._outcomes = []
        users = Counter(page for span in plan.spans for page in (*span.pages, *self._state_pages(span)))
        for span in plan.spans:
            written = [*span.pages[span.start // self._page_tokens :], *self._state_pages(span)]
            assert all(users[page] == 1 for page in written)
        if plan.verifies:
            return self._verify(plan.spans, contexts)
        self.accepted = []
        for span in plan.spans:  # a span that ran first would otherwise hide that it overwrites another's
            self._write_kv(span, contexts[span.seed])
            self._write_states(span, contexts[span.seed])
        for span in plan.spans:
            self._check_kv(span, contexts[span.seed])
        self._sampled = [
            next_token(contexts[span.seed][: span.start + len(span.tokens)], span.seed)
            for span in plan.spans
            if span.samples
        ]
        return self._sampled

    def _caught_up(self, span):
        if not self._outcomes or span.tokens[0] >= 0:
            return span
        wrong, token = self._outcomes[~span.tokens[0]]
        return replace(span, start=span.start - wrong, tokens=[token, *span.tokens[1:]])

    def _verify(self, spans, contexts):
        """Only what the right drafts wrote means anything. The draws after a wrong one are -1."""
        draws, self.accepted = [], []
        for span in spans:
            context, stop = contexts[span.seed], span.start + len(span.tokens)
            assert span.samples and len(span.tokens) == 1 + span.drafts
            assert stop <= len(span.pages) * self._page_tokens
            assert 2 * self._state.pages(stop) <= len(span.state or ())
            wrong = (
                n
                for n in range(1, span.drafts + 1)
                if tuple(span.tokens[1 : n + 1]) != context[span.start + 1 :][:n]
                or not LAST_TOKENS.isdisjoint(context[span.start :][: n + 1])
            )
            kept = replace(span, tokens=span.tokens[: next(wrong, None)])
            self._write_kv(kept, context)
            self._write_states(kept, context)
            self._check_kv(kept, context)
            ends = range(span.start + 1, span.start + len(kept.tokens) + 1)
            draws += [next_token(context[:end], span.seed) for end in ends] + [-1] * (stop - ends[-1])
            self.accepted.append(len(kept.tokens) - 1)
            self._outcomes.append((stop - ends[-1], next_token(context[: ends[-1]], span.seed)))
        self._sampled = []
        return draws

    def _hold_expert(self, slot):
        assert slot.address % self._huge_units % self._expert_units[slot.page_class] == 0
        self._pool.write(*slot, None)
        self._pool.expert_units.update(self._pool.units(*slot))

    def _state_pages(self, span):
        return [
            page for state in (span.state or (), *(pages for _, pages in span.snapshots)) for page in state
        ]

    def _write_kv(self, span, context):
        for position, token in enumerate(span.tokens, span.start):
            assert (self._sampled[~token] if token < 0 else token) == context[position]
            index, row = divmod(position, self._page_tokens)
            rows = self._pool.read("kv", span.pages[index]) or ()
            self._pool.write("kv", span.pages[index], (*rows[:row], hash(context[: position + 1])))

    def _check_kv(self, span, context):
        length = span.start + len(span.tokens)
        rows = [row for page in span.pages for row in self._pool.read("kv", page) or ()]
        assert rows[:length] == [hash(context[: position + 1]) for position in range(length)]

    def _write_states(self, span, context):
        stop = span.start + len(span.tokens)
        positions = [position for position, _ in span.snapshots]
        assert positions == sorted(set(positions)) and all(span.start < each <= stop for each in positions)
        assert len(span.tokens) > 1 or not positions
        spare = len(span.state or ()) - 2 * self._state.pages(stop + span.unread)
        assert spare == 0 or (spare > 0 and self._has_spare_state)
        assert all(len(pages) == 2 * self._state.pages(position) for position, pages in span.snapshots)
        for kind, index, page in self._filled(span.state or (), span.start):
            assert not span.start or self._pool.read(kind, page) == (index, context[: span.start])
        for position, pages in (*span.snapshots, (stop, span.state or ())):
            for kind, index, page in self._filled(pages, position):
                self._pool.write(kind, page, (index, context[:position]))

    def _filled(self, state, position):
        for kind, first in (("ssm", 0), ("conv", len(state) // 2)):
            for index in range(self._state.pages(position)):
                yield kind, index, state[first + index]
