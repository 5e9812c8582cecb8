"""Chooses each request's drafter and its number of drafts, none included, for the most tokens a second."""

from collections.abc import Container
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from rimuru.records import DraftCounts
from rimuru.scheduler.plan import StepPlan, drafted_id, verified_rows
from rimuru.scheduler.request import Request
from rimuru.scheduler.speculation.acceptance import Acceptance, Record
from rimuru.scheduler.speculation.lookup import LONGEST_MATCH, Lookup
from rimuru.scheduler.speculation.step_times import DecodeLoad, StepTimes
from rimuru.speculative import MAX_DRAFTS, SpeculativeConfig

_HEAD_PRIORS = [0.7] * MAX_DRAFTS
_LOOKUP_PRIORS = [1 - 1.5 / max(length, 2) for length in range(LONGEST_MATCH + 1)]
_LEAST_LOOKUP_CHANCE = 0.55  # short matches abound in any text, and each costs the overlap of a step
_LEAST_GAIN = 1.03  # drafts must promise this: estimates err, and wrong drafts evict useful experts
# Another number of passes is tried now and then, or its cost would never be learnt. Trials may lose this
# share of the time, and each counts as losing at least so much of a step.
_TRIAL_SHARE, _LEAST_TRIAL_LOSS, _FIRST_CREDIT = 0.004, 0.06, 1.0


@dataclass(slots=True)
class _Drafting:
    lookup: Lookup
    by_lookup: Record = field(default_factory=Record)
    by_head: Record = field(default_factory=Record)


class Speculator:
    """Drafts ride only in steps in which every request decodes.

    The head drafts at the end of a step, for the next. So its passes are chosen a step before its drafts.
    """

    def __init__(self, settings: SpeculativeConfig, has_head: bool, times: StepTimes, max_rows: int) -> None:
        self.settings: SpeculativeConfig | None = settings  # None leaves it idle
        self._has_head, self._times, self._max_rows = has_head, times, max_rows
        self._verified_rows = verified_rows(max_rows)
        self._lookups, self._heads = Acceptance(_LOOKUP_PRIORS), Acceptance(_HEAD_PRIORS)
        self._requests: WeakKeyDictionary[Request, _Drafting] = WeakKeyDictionary()
        self._drafted: dict[Request, int] = {}  # for whom the head last drafted, by their places in that step
        self._passes = 0  # of that step
        self._must_verify = False  # they were a trial, whose drafts would otherwise go unused
        self._credit, self._direction = _FIRST_CREDIT, 1
        self.end_tokens: frozenset[int] = frozenset()  # the model's. No draft is accepted at one or after it
        self.needs_tokens = True  # whether a lookup waits to learn how many drafts were right
        self.counts = DraftCounts(0, 0, (0,) * MAX_DRAFTS)

    def has_room(self, requests: int) -> bool:
        """Whether a step of so many could verify a draft for each."""
        return 2 * requests <= self._verified_rows

    def skip(self) -> None:
        """For a step that can have no drafts."""
        self._drafted, self._passes, self._must_verify, self.needs_tokens = {}, 0, False, True

    def propose(
        self, requests: list[Request], slots: int, barred: Container[str]
    ) -> tuple[dict[Request, list[int]], int]:
        """Drafts for a step of these requests, in this order, and the passes of the head that follow it."""
        if self.settings is None or not self.has_room(len(requests)):
            self.skip()
            return {}, 0
        fixed, rows = self.settings.num_speculative_tokens, self._verified_rows - len(requests)
        states = [self._state(request, self.settings) for request in requests]
        self._lookups.finish_step()
        uses_head = self._has_head and self.settings.method != "ngram"
        if not (uses_head or self._may_copy(states, fixed)):  # as in most steps, which so need no arrays
            self.skip()
            self.needs_tokens = False
            return {}, 0
        most = min(fixed or MAX_DRAFTS, rows if fixed is None else rows // len(requests))
        load = DecodeLoad(len(requests), sum(request.num_tokens for request in requests), slots)
        # [request, depth]: the chance of each draft, which is 0 where there is none.
        chain, predicted = self._lookup_chances(states, most + 1), np.zeros((len(requests), most))
        if uses_head:
            self._heads.finish_step(records := [state.by_head for state in states])
            predicted = self._heads.chances(records, [0] * len(states), most)
        if fixed is None:
            chain[chain < _LEAST_LOOKUP_CHANCE] = 0
        self.needs_tokens = bool((chain[:, 0] > predicted[:, 0]).any())
        # Where one token is still on the way, the match must predict that too. More leave it blind.
        awaited = np.array([[request.num_tokens - len(request.tokens)] for request in requests])
        copied = chain[:, :-1] * (awaited == 0) + chain[:, 1:] * (awaited == 1)
        for row, request in enumerate(requests):
            room = 0 if request.request_id in barred else max(request.limit - request.num_tokens - 1, 0)
            if room < most:
                copied[row, room:] = predicted[row, room:] = 0
        ready = np.array([[self._passes * (request in self._drafted)] for request in requests])
        at_hand = predicted * (np.arange(most) < ready)
        by_head = at_hand[:, :1] > copied[:, :1]
        chances = np.where(by_head, at_hand, copied)
        if fixed is None and not (self._must_verify and np.count_nonzero(chances) <= rows):
            chances = self._worthwhile(load, chances, rows)
        drafts = {
            request: self._drafts(request, state, count, is_head)
            for request, state, count, is_head in zip(
                requests, states, np.count_nonzero(chances, axis=1).tolist(), by_head[:, 0], strict=True
            )
            if count
        }
        passes, self._must_verify = most * bool(predicted.any()), False
        if passes and fixed is None:
            passes = self._choose_passes(load, predicted[:, : rows // len(requests)], copied)
        self._passes, self._drafted = passes, {request: row for row, request in enumerate(requests)}
        return drafts, passes

    def learn(self, request: Request, drafts: list[int], right: int) -> None:
        """From a span that has been verified."""
        spans, tokens, accepted = self.counts
        accepted = tuple(count + (depth < right) for depth, count in enumerate(accepted))
        self.counts = DraftCounts(spans + 1, tokens + len(drafts), accepted)
        for depth in range(min(right + 1, len(drafts))) if drafts[0] < 0 else ():
            self._heads.add(self._requests[request].by_head, depth, depth < right)

    def observe(self, plan: StepPlan, right: int, slots: int, seconds: float) -> None:
        """Takes a step in which every request decoded. `seconds` run from its start to the next one's."""
        if not self.has_room(len(plan.spans)):
            return
        tokens, drafts, copies = 0, 0, False
        for span in plan.spans:
            tokens += span.start + 1
            if span.drafts:
                drafts, copies = drafts + span.drafts, copies or span.tokens[1] >= 0
        load = DecodeLoad(len(plan.spans), tokens, slots)
        self._times.observe(load, drafts, right, plan.draft_passes, copies, seconds)

    def _state(self, request: Request, settings: SpeculativeConfig) -> _Drafting:
        if (state := self._requests.get(request)) is None:
            longest = min(settings.prompt_lookup_max or LONGEST_MATCH, LONGEST_MATCH)
            shortest = min(settings.prompt_lookup_min or 2, longest)
            state = self._requests[request] = _Drafting(Lookup(shortest, longest))
        for length, is_right in state.lookup.update(request.tokens) if settings.method != "mtp" else ():
            self._lookups.add(state.by_lookup, length, is_right)
        return state

    def _may_copy(self, states: list[_Drafting], fixed: int | None) -> bool:
        """Whether any request has a match that is good enough to draft from."""
        for state in states:
            if (length := state.lookup.length) and (
                fixed or self._lookups.first_chance(state.by_lookup, length) >= _LEAST_LOOKUP_CHANCE
            ):
                return True
        return False

    def _lookup_chances(self, states: list[_Drafting], count: int) -> np.ndarray:
        """For the tokens after each request's committed ones."""
        chances = np.zeros((len(states), count))
        if rows := [row for row, state in enumerate(states) if state.lookup.length]:
            records = [states[row].by_lookup for row in rows]
            chances[rows] = self._lookups.chances(records, [states[row].lookup.length for row in rows], count)
        return chances

    def _drafts(self, request: Request, state: _Drafting, count: int, by_head: bool) -> list[int]:
        if by_head:
            return [drafted_id(self._max_rows, depth, self._drafted[request]) for depth in range(count)]
        awaited = request.num_tokens - len(request.tokens)
        return state.lookup.drafts(request.tokens, awaited + count)[awaited:]

    def _worthwhile(self, load: DecodeLoad, chances: np.ndarray, rows: int) -> np.ndarray:
        """Keeps the likeliest drafts, as many as make the step most productive."""
        if not (count := min(int(np.count_nonzero(chances)), rows)):
            return chances
        order = np.argsort(-chances, axis=None, kind="stable")
        right = np.append(0, chances.flat[order[:count]].cumsum())
        times = self._times.relative(load, np.arange(count + 1), right, self._passes, self.needs_tokens)
        rates = (load.requests + right) / times
        rates[0] *= _LEAST_GAIN
        chances.flat[order[rates.argmax() :]] = 0
        return chances

    def _choose_passes(self, load: DecodeLoad, predicted: np.ndarray, copied: np.ndarray) -> int:
        """As if the next step were like this one. A request that copies needs no head."""
        copies = copied[:, 0] >= predicted[:, 0]
        if copies.all():
            return 0
        passes = np.arange(predicted.shape[1] + 1)
        drafts = passes * np.count_nonzero(~copies)
        right = np.append(0, predicted[~copies].sum(axis=0).cumsum())
        rates = (load.requests + right) / self._times.relative(load, drafts, right, passes, False)
        rates[0] *= _LEAST_GAIN
        best = int(rates.argmax())
        other = best + self._direction if 0 <= best + self._direction < len(rates) else best - self._direction
        self._credit = min(self._credit + _TRIAL_SHARE, _FIRST_CREDIT)
        if self._credit < (loss := max(1 - rates[other] / rates[best], _LEAST_TRIAL_LOSS)):
            return best
        self._credit, self._direction, self._must_verify = self._credit - loss, -self._direction, best == 0
        return other
