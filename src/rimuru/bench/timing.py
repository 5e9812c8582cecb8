"""Figures from the arrival times of streams."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rimuru.bench.errors import CaseError
from rimuru.bench.fixed_reply import FixedReply


def decode_rate(streams: Sequence[FixedReply]) -> float:
    """Tokens a second, from the last stream's first token to the first stream's last."""
    start = max(stream.times[0] for stream in streams)
    end = min(stream.times[-1] for stream in streams)
    if end <= start:
        raise CaseError(
            f"The {len(streams)} requests never all decoded at once: one ended before the last began. "
            "Use fewer, or give the server more memory or a higher --max-num-seqs"
        )
    # One step's tokens arrive spread out, so the window's ends cut through a step. Interpolating counts
    # such a step by the share of it that lies inside.
    ends = (np.interp([start, end], stream.times, stream.counts) for stream in streams)
    return float(sum(last - first for first, last in ends)) / (end - start)


def longest_gap(streams: Sequence[FixedReply], since: float) -> float:
    """The longest wait between two chunks of one stream, of the waits that ended after `since`."""
    return max(
        later - earlier for stream in streams for earlier, later in pairwise(stream.times) if later > since
    )
