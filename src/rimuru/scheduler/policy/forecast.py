"""What steps that have not run would take: the cost model, corrected by the steps that have."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from rimuru.memory.shares import ExpertCounts
from rimuru.scheduler.policy.costs import CostModel, LayerTraffic
from rimuru.scheduler.policy.popularity import Popularity

_GRID = 1.06  # estimates are kept for request counts and missing experts this far apart
# Slopes are taken over these ratios. The lanes split whole experts, so a short span would find only noise.
_MORE_REQUESTS, _MORE_ABSENT = 1.5, 1.12
_REFRESH_STEPS = 32
_KEPT_OF_OLDER_STEPS = 0.97
_FORGIVEN = 0.2  # at each refresh
_PRIOR_MISSES = 20  # so that a stray miss where none was expected corrects little


class Margins(NamedTuple):
    """Of a decode step, but for reading the requests' own state, which no batching saves."""

    seconds: float
    misses: float  # before any correction
    per_request: float  # seconds that one more request adds, if the slots stay
    per_slot: float  # seconds that one slot fewer adds


@dataclass
class _Ratio:
    """Of what recent steps showed to what was expected of them."""

    seen: float = 0.0
    expected: float = 0.0

    def add(self, seen: float, expected: float) -> None:
        self.seen = _KEPT_OF_OLDER_STEPS * self.seen + seen
        self.expected = _KEPT_OF_OLDER_STEPS * self.expected + expected


class Forecast:
    def __init__(self, costs: CostModel, experts: ExpertCounts) -> None:
        self.costs, self._experts = costs, experts
        self.popularity = Popularity(experts, costs.model.expert_layers, costs.model.top_k)
        # By the bit length of the request count. Few requests stay on their topics, and so miss far less.
        self._misses: defaultdict[int, _Ratio] = defaultdict(_Ratio)
        self._seconds = _Ratio()
        self._margins: dict[tuple[int, int], Margins] = {}
        self._steps = 0

    def observe_decode(self, requests: int, tokens: int, slots: int, seconds: float, misses: float) -> None:
        """`tokens` is the length of all the requests together."""
        margins = self.margins(requests, slots)
        (current := self._misses[requests.bit_length()]).add(misses, margins.misses)
        self._seconds.add(seconds, margins.seconds + self.costs.state_seconds(requests, tokens / requests))
        self._steps += 1
        if self._steps % _REFRESH_STEPS == 0:
            self._margins.clear()
            # A size that once missed badly is refused, and so would never get to show better.
            for ratio in self._misses.values():
                if ratio is not current and ratio.seen > ratio.expected:
                    ratio.seen -= _FORGIVEN * (ratio.seen - ratio.expected)

    def decode_seconds(self, requests: int, tokens: int, slots: int) -> float:
        seconds = self.margins(requests, slots).seconds + self.costs.state_seconds(
            requests, tokens / requests
        )
        return seconds * self._seconds.seen / self._seconds.expected if self._seconds.expected else seconds

    def margins(self, requests: int, slots: int) -> Margins:
        key = on_grid(requests), on_grid(self.absent(slots))
        if key not in self._margins:
            self._margins[key] = self._estimate(*key)
        return self._margins[key]

    def absent(self, slots: int) -> int:
        return self._experts.offloadable - slots

    def traffic(self, requests: float, absent: float) -> LayerTraffic:
        """Before any correction."""
        return self.popularity.traffic(requests, 0, self._experts.offloadable - absent)

    def pass_seconds(
        self, decoding: int, prompt_tokens: int, slots: int, streamed: bool, pairs: float = 0
    ) -> float:
        """Attention meets so many `pairs` of query and key. Infinite if no slots can be loading buffers."""
        rows = decoding + prompt_tokens
        if not streamed:
            traffic = self.popularity.traffic(decoding, prompt_tokens, slots)
        elif self.can_stream(slots):
            traffic = self.streamed_traffic(slots)
        else:
            return math.inf
        return self.costs.prompt_seconds(rows, pairs, traffic, streamed)

    def can_stream(self, slots: int) -> bool:
        return self.streamed_traffic(slots).missed <= slots / 2

    def streamed_traffic(self, slots: int) -> LayerTraffic:
        """The two loading buffers are slots, so their experts are missing too."""
        experts, layers = self._experts, self.costs.model.expert_layers
        sent = min((experts.offloadable - slots) / max(layers - 2, 1), experts.classes[0].floor)
        return LayerTraffic(experts.total / max(layers, 1), sent)

    def _estimate(self, requests: int, absent: int) -> Margins:
        ratio = self._misses[requests.bit_length()]
        correction = (ratio.seen + _PRIOR_MISSES) / (ratio.expected + _PRIOR_MISSES)

        def seconds(requests: float, absent: float) -> float:
            used, missed, tokens_per_miss = self.traffic(requests, absent)
            corrected = LayerTraffic(used, min(missed * correction, used), tokens_per_miss)
            return self.costs.decode_seconds(requests, 0, corrected)

        now, more = seconds(requests, absent), requests * _MORE_REQUESTS
        # From one missing expert, since the first also takes the step off the path that looks for none.
        start = max(absent, 1)
        further = max(round(start * _MORE_ABSENT), start + self.costs.model.expert_layers // 4 + 1)
        per_slot = seconds(requests, further) - (now if absent else seconds(requests, start))
        return Margins(
            seconds=now,
            misses=self.traffic(requests, absent).missed * self.costs.model.expert_layers,
            per_request=(seconds(more, absent) - now) / (more - requests),
            per_slot=max(per_slot, 0.0) / (further - start),
        )


def on_grid(count: int) -> int:
    return round(_GRID ** round(math.log(count, _GRID))) if count > 0 else 0
