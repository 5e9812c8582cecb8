"""The choices that the cost model makes: who runs, what cached prefixes are worth, and a pass's lanes."""

import logging
import math
from typing import NamedTuple

from rimuru.scheduler.plan import StepPlan
from rimuru.scheduler.policy.costs import CPU_LANE_TOKENS
from rimuru.scheduler.policy.forecast import Forecast

logger = logging.getLogger(__name__)

# The most that a request's memory may cost in misses, as a multiple of what batching it saves. At 1,
# throughput peaks. A first token is worth more than that, and a pause costs two copies of the request. One
# that resumes will grow, so it comes back below the peak.
RESUMING, STARTING, STAYING = 0.7, 1.4, 1.5

_LEAST_STREAMED_TOKENS_PER_EXPERT = 16  # below this too many experts go unused for streaming ever to pay
_LONG_PASS_SECONDS = 0.75  # a turn that waits for two such passes feels slow, and so does a stream's gap
_LEAST_PART_TOKENS = 3072  # of a pass that is divided; with fewer, the experts' tiles are part empty
_MOST_DIVIDED_TIME = 1.3  # that a pass's parts may take together, as a multiple of its own
_WORTH_HALF_LIFE = 120.0  # seconds of work
_MOST_SAVED_STEPS = 32  # of the target's time, that streams may save up for later prompts
_SLOW_STEPS_BEFORE_WARNING = 256


class BatchStats(NamedTuple):
    """The requests that would run, the one in question among them."""

    requests: int
    tokens: int  # their lengths together
    slots: int  # that experts would keep
    taken: float  # expert pages that they all take
    taken_by_one: float  # and that the one in question takes
    displaces: bool  # whether any expert has to make way


class Governor:
    """With `rations` off it only chooses lanes, and requests get all that the policy can give."""

    def __init__(self, forecast: Forecast, rations: bool, target_tpot_ms: float | None, loading: str) -> None:
        self.forecast, self.rations, self._loading = forecast, rations, loading
        self._target = None if target_tpot_ms is None else target_tpot_ms / 1000
        self._credit = 0.0  # seconds by which the running streams are ahead of the target
        self._slow_steps = 0
        # Over the recent past: the seconds that cached prefixes saved, and that one more slot would have.
        self._saved_by_prefixes = self._saved_by_a_slot = 0.0
        self.trust_in_prefixes = 1.0  # that they will be reused, which fades as work shows whether they are

    def admits(self, batch_stats: BatchStats, resuming: bool) -> bool:
        """Beside others. One that would run alone is not asked about, so none waits for ever."""
        if self._target is not None:
            step = self.forecast.decode_seconds(batch_stats.requests, batch_stats.tokens, batch_stats.slots)
            if self._credit < 0 or step > self._target:
                return False
        return self._pays(batch_stats, RESUMING if resuming else STARTING)

    def keeps(self, batch_stats: BatchStats) -> bool:
        """Whether the youngest of several running requests should go on, now that they all have grown."""
        return self._pays(batch_stats, STAYING)

    def streams(self, decoding: int, prompt_tokens: int, slots: int) -> bool:
        """Whether a pass is quicker if every missing expert is sent a layer ahead."""
        top_k, traffic = self.forecast.costs.model.top_k, self.forecast.streamed_traffic(slots)
        if not traffic.missed or prompt_tokens * top_k < _LEAST_STREAMED_TOKENS_PER_EXPERT * traffic.used:
            return False
        streamed, on_demand = self._by_lanes(decoding, prompt_tokens, slots)
        return streamed < on_demand

    def is_long(self, decoding: int, prompt_tokens: int, slots: int) -> bool:
        """Whether a pass would keep a short prompt that is part of it waiting too long."""
        return self._pass_seconds(decoding, prompt_tokens, slots) > _LONG_PASS_SECONDS

    def pass_parts(self, decoding: int, tokens: int, before: int, slots: int) -> int:
        """Into how many steps to divide a prompt's `tokens` that follow so many `before`, beside streams.

        Each part loads the missing experts again, which is free while the GPU is slower than the bus.
        """
        if tokens < 2 * _LEAST_PART_TOKENS:
            return 1

        def seconds(parts: int) -> float:
            part = tokens // parts
            return self._pass_seconds(decoding, part, slots, pairs=part * (before + tokens / 2))

        undivided = seconds(1)
        most = min(math.ceil(undivided / _LONG_PASS_SECONDS), tokens // _LEAST_PART_TOKENS)
        cheap = (n for n in range(most, 1, -1) if n * seconds(n) <= _MOST_DIVIDED_TIME * undivided)
        return next(cheap, 1)

    def most_shared_tokens(self, tokens: int, slots: int) -> int:
        """Of prompts in a step that others wait for. A large one that cannot stream has no quick lane."""
        return tokens if self.forecast.can_stream(slots) else min(tokens, CPU_LANE_TOKENS // 2)

    def note_hit(self, tokens: int, size: int, slots: int, lost_share: float) -> None:
        """A prefix was reused. Outside the pool, `lost_share` of it would be gone, and the rest in RAM."""
        recomputing = self._pass_seconds(0, tokens, slots)
        restoring = size / self.forecast.costs.rates.bus
        self._saved_by_prefixes += lost_share * recomputing + (1 - lost_share) * restoring

    @property
    def prefix_bytes(self) -> float:
        """Of the pool, that would have saved experts as much time as prefixes have lately saved."""
        slots = self._saved_by_prefixes / self._saved_by_a_slot if self._saved_by_a_slot else 0
        return slots * self.forecast.costs.model.slot_bytes

    def observe(self, plan: StepPlan, slots: int, seconds: float, misses: float, accepted: int = 0) -> None:
        """Takes a step that has ended, and that `accepted` so many drafts."""
        lengths = [span.start + 1 for span in plan.spans if len(span.tokens) == 1 + span.drafts]
        if len(lengths) == len(plan.spans):
            if not plan.verifies:
                self.forecast.observe_decode(len(lengths), sum(lengths), slots, seconds, misses)
            per_slot = self.forecast.margins(len(lengths), slots).per_slot
        else:  # a prompt needs nearly every expert
            per_slot = self.forecast.costs.model.slot_bytes / self.forecast.costs.rates.bus
        kept = 0.5 ** (seconds / _WORTH_HALF_LIFE)
        self._saved_by_a_slot = kept * self._saved_by_a_slot + per_slot
        self._saved_by_prefixes *= kept
        self.trust_in_prefixes *= kept
        if self._target is not None:
            per_token = seconds / (1 + accepted / len(plan.spans))
            self._keep_pace(self._target, len(lengths), len(plan.spans), per_token)

    def _pass_seconds(self, decoding: int, prompt_tokens: int, slots: int, pairs: float = 0) -> float:
        """By the lanes that the runner will use. A pass without room to stream is served on demand."""
        streamed, on_demand = self._by_lanes(decoding, prompt_tokens, slots, pairs)
        if self._loading == "auto":
            return min(streamed, on_demand)
        return streamed if self._loading == "stream" and streamed < math.inf else on_demand

    def _by_lanes(self, decoding: int, prompt_tokens: int, slots: int, pairs: float = 0) -> list[float]:
        """A pass's seconds if it is streamed, and if it is served on demand."""
        pass_seconds = self.forecast.pass_seconds
        return [pass_seconds(decoding, prompt_tokens, slots, streamed, pairs) for streamed in (True, False)]

    def _pays(self, batch_stats: BatchStats, patience: float) -> bool:
        if not (self.rations and batch_stats.displaces):
            return True
        margins = self.forecast.margins(batch_stats.requests, batch_stats.slots)
        saved = margins.seconds / batch_stats.requests - margins.per_request
        # A long request must have its memory at some time, so it is charged for no more than the mean.
        taken = min(batch_stats.taken_by_one, batch_stats.taken / batch_stats.requests)
        return margins.per_slot * taken <= patience * max(saved, 0.0)

    def _keep_pace(self, target: float, streams: int, requests: int, seconds: float) -> None:
        """A prompt's pass holds up every stream, so the next is let in only once they have made up for it."""
        self._credit = min(self._credit + target - seconds, _MOST_SAVED_STEPS * target) if streams else 0.0
        if streams == requests == 1 and self._slow_steps < _SLOW_STEPS_BEFORE_WARNING:
            self._slow_steps = self._slow_steps + 1 if seconds > target else 0
            if self._slow_steps == _SLOW_STEPS_BEFORE_WARNING:
                logger.warning(
                    "--target-tpot-ms is %g, but a token takes %.3g ms even for one request alone, so "
                    "requests run one at a time: raise it",
                    1000 * target,
                    1000 * seconds,
                )
