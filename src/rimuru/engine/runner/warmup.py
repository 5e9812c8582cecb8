"""Runs every kernel on a pool of one page, so that nothing is compiled or first allocated once serving."""

from array import array

import torch

from rimuru.engine.runner.inputs import Shape
from rimuru.engine.runner.runner import Runner
from rimuru.engine.sample.sampler import LOGIT_ROWS
from rimuru.memory.allocator import Slot
from rimuru.sampling import MAX_LOGPROBS, SamplingParams
from rimuru.scheduler.plan import Span, StepPlan

# As many rows as the sampler takes at once, each asking for all that it can do.
SAMPLERS = [Span("", 0, [0], 0, array("i"), SamplingParams(top_p=0.9, logprobs=MAX_LOGPROBS), 0)] * LOGIT_ROWS


def dummy_run(runner: Runner, decode_sizes: list[int], max_rows: int) -> None:
    # Tiles change only at powers of two. The largest pass also carries streams, as it may when serving.
    for rows in {min(1 << power, max_rows) for power in range(1, max_rows.bit_length() + 1)}:
        decoding = min(rows // 2, decode_sizes[-1], 32)
        runner.dummy_run(Shape(rows, decoding + 1, decoding), [])
    for size in decode_sizes:
        # A larger step is sampled in slices that a smaller one has shown.
        runner.dummy_run(Shape.decode(size), SAMPLERS if size <= LOGIT_ROWS else SAMPLERS[:1])
    runner.rearrange(StepPlan(moves={"kv": [(0, 0)]}))
    for slot in (Slot(number, 0) for number, own in enumerate(runner.cache.classes) if own.members.any()):
        runner.rearrange(StepPlan(granted=[slot]))
        runner.cache.fill_empty(most_bytes=1)
        runner.rearrange(StepPlan(revoked=[slot]))
    torch.cuda.synchronize()
