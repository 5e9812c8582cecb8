"""Steps for the kernels of layers with a state, as the runner would write them."""

from array import array

import torch

from rimuru.engine.runner.inputs import Shape, StepInputs
from rimuru.kernels.recurrent_operands import StateLayer
from rimuru.memory.geometry import PAGE_UNIT, StateSize
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span
from tests.support.kernels import DEVICE, FAR, far_pool

# Of three requests: decoding and prompts, alone and together, that end at every place within four tokens.
STEPS = [(1, 2, 70), (3, 8, 1), (1, 67, 14), (2, 1, 1)]
PAGE_TOKENS, PAGE_BYTES = 8, 1 << 16
_KV_PAGES = 12  # of each request


class Requests:
    """With shuffled pages that hold NaN, at addresses that overflow 32 bits."""

    def __init__(self):
        units, count = PAGE_BYTES // PAGE_UNIT, len(STEPS[0]) * (2 + _KV_PAGES)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self._pages = (FAR + units * order).view(len(STEPS[0]), -1).tolist()
        self.state = StateLayer(far_pool(count * PAGE_BYTES), 0, 1, 0, 0)

    def steps(self, in_graphs=False):
        """Yields each one's tokens, sequences, rounds and live rows. Steps that only decode are padded.

        `in_graphs`, the prompts are short enough to decode too.
        """
        starts, draws = [0] * len(self._pages), torch.Generator().manual_seed(1)
        inputs = StepInputs(128, len(starts) * _KV_PAGES, PAGE_TOKENS, StateSize(1), False, DEVICE)
        for sizes in STEPS:
            spans = []
            for start, size, pages in zip(starts, sizes, self._pages, strict=True):
                ids = torch.randint(-2, 6, (size,), generator=draws).tolist()
                state, kv = array("i", pages[:2]), array("i", pages[2:])
                spans.append(Span("", start, ids, 0, kv, SamplingParams(), 0, state))
            shape = Shape.of(spans, 128 * in_graphs)
            inputs.write(spans, shape := Shape.decode(shape.rows + 1) if shape.is_decode else shape)
            yield *inputs.views(shape), sum(sizes)
            starts = [start + size for start, size in zip(starts, sizes, strict=True)]
