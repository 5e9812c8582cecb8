from array import array

import pytest
import torch
import triton.language as tl

from rimuru.engine.runner import recurrent_metadata
from rimuru.engine.runner.inputs import Shape, StepInputs
from rimuru.kernels.gpu import chunked, chunked_kda, recurrent
from rimuru.kernels.operands import Norm
from rimuru.kernels.recurrent_operands import Recurrence, StateLayer
from rimuru.kernels.scratch import Scratch
from rimuru.layers.batch import Batch
from rimuru.layers.recurrent import Recurrent
from rimuru.memory.geometry import PAGE_UNIT, StateSize
from rimuru.scheduler.plan import Span
from tests.support.kernels import (
    DEVICE,
    DTYPES,
    FAR,
    ON_GPU,
    REFERENCE,
    TRITON,
    assert_near,
    far_pool,
    nans,
    random,
)

# delta rule, key heads, value heads, key size, value size, taps
AWKWARD = [(True, 2, 4, 20, 6, 4), (False, 1, 2, 24, 10, 3), (False, 3, 3, 8, 10, 4)]
ALIGNED = [(True, 1, 2, 128, 64, 4), (False, 1, 2, 64, 32, 4)]
FLASH_NEXT = (True, 16, 48, 128, 128, 4)
REAL = [(True, 16, 32, 128, 128, 4), FLASH_NEXT, (False, 1, 48, 128, 64, 4), (False, 8, 64, 128, 64, 4)]


class KdaShape(tuple):
    """KDA has a step for each of a key's values."""


AWKWARD.append(KdaShape((True, 2, 2, 7, 7, 4)))
ALIGNED.append(KdaShape((True, 2, 2, 64, 64, 4)))
REAL.append(KdaShape((True, 64, 64, 128, 128, 4)))


class Layer:
    """One recurrent layer, and states whose pages lie far into a pool of NaN."""

    def __init__(self, shape, dtype, states):
        delta, key_heads, heads, key_size, value_size, taps = shape
        self.dtype, self.width, self.states = dtype, heads * value_size, states
        channels = 2 * key_heads * key_size + self.width
        self.columns = channels + self.width + (1 + delta) * heads
        recurrence = Recurrence(
            *shape[:5],
            conv=random(taps, channels, dtype=dtype, scale=0.5),
            conv_bias=None if delta else random(channels, dtype=dtype),
            decay_log=random(heads) - 2,
            step_bias=random(heads) * 2 - 2,
            skip=None if delta else random(heads),
            norm=Norm(random(value_size if delta else self.width), 1e-6),
            sigmoid_gate=shape in (AWKWARD[0], FLASH_NEXT),
            norm_groups=1 if delta else key_heads,
        )
        if isinstance(shape, KdaShape):  # some values decay as fast as they may, and some hardly at all
            self.columns += self.width - heads
            gates = {"decay_log": random(heads) / 2, "step_bias": random(self.width) * 6 - 3}
            recurrence = recurrence._replace(decay_floor=-5.0, sigmoid_gate=True, **gates)
        self.block = Recurrent(layer=0, recurrence=recurrence, project=None, out=None)
        self.sizes = (4 * self.width * key_size, dtype.itemsize * (taps - 1) * channels)
        self.units = [-(-size // PAGE_UNIT) for size in self.sizes]
        self.pool = far_pool(states * sum(self.units) * PAGE_UNIT)

    def pages(self, state):
        first = FAR + state * sum(self.units)
        return array("i", [first, first + self.units[0]])

    def contents(self):
        """Every SSM page, and every conv page."""
        pages = self.pool[FAR * PAGE_UNIT :].view(self.states, -1).clone()
        ssm, conv = pages.split([units * PAGE_UNIT for units in self.units], dim=1)
        return ssm[:, : self.sizes[0]].view(torch.float32), conv[:, : self.sizes[1]].view(self.dtype)

    def span(self, state, start, size, snapshots=None):
        kept = tuple((position, self.pages(other)) for position, other in (snapshots or {}).items())
        return Span("", start, [0] * size, 0, array("i", [0]), None, 0, self.pages(state), kept)

    def step(self, kernels, spans, projected):
        """Rows of `projected` beyond the spans' are padding."""
        shape = Shape.of(spans)
        if shape.rows < len(projected):
            shape = Shape.decode(len(projected))
        inputs = StepInputs(shape.rows, len(spans), 1 << 20, StateSize(1), False, DEVICE)
        inputs.write(spans, shape)
        state = StateLayer(self.pool, 0, 1, *(units * PAGE_UNIT for units in self.units))
        scratch, out = PoisonedScratch(DEVICE), nans(shape.rows, self.width, dtype=self.dtype)
        batch = Batch(*[None] * 4, [state], inputs.views(shape)[2], None, kernels, scratch, None, None)
        self.block.mix(batch, projected, out)
        return out[: Shape.of(spans).rows]


class PoisonedScratch(Scratch):
    def take(self, dtype, *shape):
        return nans(*shape, dtype=dtype)


def check(shape, dtype, states, steps, written):
    """Each step is a number of rows, and the arguments of its spans. Only `written` states may change."""
    layer, results = Layer(shape, dtype, states), []
    inputs = [random(rows, layer.columns, dtype=dtype) for rows, _ in steps]
    for kernels in (TRITON, REFERENCE):
        layer.pool[FAR * PAGE_UNIT :] = 0xFF
        outputs = [
            layer.step(kernels, [layer.span(*span) for span in spans], projected)
            for projected, (_, spans) in zip(inputs, steps, strict=True)
        ]
        results.append([torch.cat(outputs)])
        for pages in layer.contents():
            assert pages[[state for state in range(states) if state not in written]].isnan().all()
            results[-1].append(pages[written])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, dtype, slack=5)


@pytest.fixture
def chunked_rounds(monkeypatch):
    """Sends every round of prompts to fla's kernels, and lists them."""
    if not ON_GPU:  # the interpreter counts loops in Python's integers, on which fla calls tensor methods
        from fla.ops.common import chunk_delta_h

        def tensors(count):
            return (tl.full((), index, tl.int32) for index in range(count))

        monkeypatch.setattr(chunk_delta_h, "range", tensors, raising=False)
    seen = []
    monkeypatch.setattr(recurrent, "_SEQUENTIAL_TOKENS", 0)
    for form in (chunked, chunked_kda):
        monkeypatch.setattr(form, "recur", lambda *given, recur=form.recur: seen.append(recur(*given)))
    return seen


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", AWKWARD)
def test_new_and_resumed_states_short_chunks_and_padding(shape, dtype):
    steps = [
        (22, [(0, 0, 1), (1, 0, 2), (2, 0, 19, {1: 4, 18: 5})]),
        (4, [(1, 2, 1), (0, 1, 1), (5, 18, 1)]),
        (14, [(2, 19, 1), (0, 2, 2), (4, 1, 8)]),
        (14, [(2, 20, 9), (0, 4, 2), (4, 9, 3)]),
    ]
    check(shape, dtype, 7, steps, written=[0, 1, 2, 4, 5])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("shape", ALIGNED)
def test_chunked_form(shape, dtype, chunked_rounds):
    steps = [(134, [(1, 0, 132, {131: 3}), (0, 0, 2)]), (81, [(3, 131, 17), (0, 2, 64)])]
    check(shape, dtype, 4, steps, written=[0, 1, 3])
    assert len(chunked_rounds) == 3


@pytest.mark.parametrize("shape", AWKWARD)
def test_a_snapshot_is_the_state_at_its_position_however_rounds_are_cut(shape, monkeypatch):
    layer = Layer(shape, torch.float32, 9)
    projected = random(150, layer.columns)
    one_by_one, states = [], {}
    for position in range(150):
        one_by_one.append(layer.step(REFERENCE, [layer.span(0, position, 1)], projected[position, None]))
        states[position + 1] = [pages[0] for pages in layer.contents()]

    monkeypatch.setattr(recurrent_metadata, "ROUND_TOKENS", 100)
    monkeypatch.setattr(recurrent_metadata, "ROUND_SEGMENTS", 2)
    spans = [
        layer.span(1, 0, 150, {2: 2, 3: 3, 149: 4, 150: 5}),
        layer.span(6, 0, 70),
        layer.span(7, 0, 9, {2: 8}),
    ]
    rows = [*range(150), *range(70), *range(9)]
    assert_near(layer.step(REFERENCE, spans, projected[rows]), torch.cat(one_by_one)[rows], torch.float32)
    for state, position in enumerate([150, 2, 3, 149, 150, 70, 9, 2], start=1):
        for pages, expected in zip(layer.contents(), states[position], strict=True):
            assert_near(pages[state], expected, torch.float32)


def test_rounds_stay_within_what_the_warm_up_runs():
    spans = [span for rows in (9000, 40, 3000) for span in recurrent_metadata.fullest_prompts(rows, 2)]
    cut = recurrent_metadata.prompt_rounds(spans, 0, DEVICE)
    fullest = recurrent_metadata.prompt_rounds(recurrent_metadata.fullest_prompts(12040, 2), 0, DEVICE)[0]
    assert max(round_.tokens for round_ in cut) == fullest.tokens == recurrent_metadata.ROUND_TOKENS
    assert (
        max(len(round_.segments) for round_ in cut)
        == len(fullest.segments)
        == recurrent_metadata.ROUND_SEGMENTS
    )
    assert sorted(torch.cat([round_.packing.rows for round_ in cut]).tolist()) == list(range(12040))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", REAL)
def test_long_prompts_and_many_streams_at_real_widths(shape):
    streams = range(3, 43)
    steps = [
        (9100, [*((state, 0, 1) for state in streams), (0, 0, 9000, {700: 1, 8995: 2}), (43, 0, 60)]),
        (64, [(0, 9000, 1), (2, 8995, 1), *((state, 1, 1) for state in streams)]),
        (1000, [(1, 700, 600), *((state, 2, 10) for state in streams)]),
    ]
    check(shape, torch.bfloat16, 45, steps, written=list(range(44)))
