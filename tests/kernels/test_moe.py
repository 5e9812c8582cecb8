import pytest
import torch

from rimuru.kernels.matrices import Expert
from rimuru.kernels.operands import (
    Counters,
    ExpertPages,
    ExpertUses,
    Lane,
    Mixture,
    Norm,
    Placement,
    Residual,
    Routing,
    SigmoidRule,
)
from rimuru.kernels.scratch import Scratch
from rimuru.memory.geometry import PAGE_UNIT
from rimuru.quant.codecs.blocks import Q4_K, Q5_0, Q6_K, Nvfp4
from rimuru.quant.codecs.integer import Int4, Int8
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import GELU, PLAIN, RELU2, Activation, ExpertFormats
from tests.support.kernels import (
    DEVICE,
    DTYPES,
    FAR,
    REFERENCE,
    TRITON,
    assert_near,
    far_pool,
    ints,
    nans,
    random,
    randomise,
)
from tests.support.matrices import page_layout


def new_counters():
    return torch.zeros(Counters.SIZE, dtype=torch.int64, device=DEVICE)


def routed(kernels, logits, top_k, use_weights=None, rule=True, *scales):
    tokens, experts = logits.shape
    routing = Routing(
        ints(torch.full((tokens, top_k), -7)),
        nans(tokens, top_k, dtype=torch.float32),
        ints(torch.zeros(experts)),
        ints(torch.full((experts, tokens), -7)),
    )
    scores = torch.zeros(experts, device=DEVICE)
    use_weights = torch.ones(tokens, device=DEVICE) if use_weights is None else use_weights
    route = kernels.route_sigmoid if isinstance(rule, SigmoidRule) else kernels.route_softmax
    route(logits, rule, routing, ExpertUses(use_weights, scores, new_counters()), *scales)
    return routing, scores


@pytest.mark.parametrize("renormalise", [True, False])
@pytest.mark.parametrize(
    ("experts", "top_k", "groups"), [(60, 3, None), (128, 8, None), (160, 8, (1, 1)), (60, 3, (6, 2))]
)
def test_route_with_ties_and_padding(experts, top_k, groups, renormalise):
    torch.manual_seed(0)
    # Steps of no simple size, so that only experts with the same logit and the same bias tie.
    bias = (random(experts) * 2).round() * 0.0731
    rule = SigmoidRule(bias, *groups, renormalise, 2.5) if groups else renormalise
    logits = (random(13, experts) * 4).round().half() / 2
    use_weights = torch.tensor([1, 0, 0.5] * 4 + [-1], device=DEVICE)
    scales = [random(experts)] * (experts == 128)
    (actual, scores), (expected, expected_scores) = (
        routed(kernels, logits, top_k, use_weights, rule, *scales) for kernels in (TRITON, REFERENCE)
    )
    assert torch.equal(actual.ids, expected.ids)
    assert torch.equal(actual.counts, expected.counts)
    assert torch.equal(actual.members.sort().values, expected.members.sort().values)
    assert torch.equal(scores, expected_scores)
    assert_near(actual.weights, expected.weights, torch.float32)
    assert actual.counts.sum() == 12 * top_k
    assert scores.sum() == 6 * top_k


@pytest.mark.parametrize("sigmoid", [False, True])
def test_route_stays_in_range_whatever_the_logits(sigmoid):
    logits = torch.tensor(
        [[torch.nan] * 6, [-torch.inf] * 6, [torch.inf, torch.nan, 0, 1, 2, 3]], device=DEVICE
    )
    rule = SigmoidRule(random(6), 3, 2, True, 1.0) if sigmoid else True
    for ids in routed(TRITON, logits, 4, rule=rule)[0].ids.tolist():
        assert len(set(ids)) == 4
        assert set(ids) <= set(range(6))


def check_experts(tokens, experts, top_k, hidden, width, dtype, format=PLAIN, **extras):
    layout = page_layout(hidden, width, dtype, format, **extras)
    units = -(-layout.nbytes // PAGE_UNIT) + 1  # leaves NaN between pages
    pool = far_pool(experts * units * PAGE_UNIT)
    placement = Placement(ints(FAR + torch.randperm(experts) * units), ints(torch.arange(experts) % 3))
    for address in placement.pages.tolist():
        gate_up, down, *biases = Expert.at(pool[address * PAGE_UNIT :], layout)
        randomise(gate_up), randomise(down)
        for bias in biases if layout.biased else ():
            bias.normal_()
    routing, _ = routed(TRITON, random(tokens, experts) + random(experts), top_k)
    x, results = random(tokens, hidden, dtype=dtype), []
    for kernels in (TRITON, REFERENCE):
        results.append(nans(tokens * top_k, hidden, dtype=dtype))
        lanes = (Lane.RESIDENT, Lane.FETCH)
        kernels.expert_mlp(
            x, routing, placement, lanes, ExpertPages(pool, layout), results[-1], Scratch(DEVICE)
        )
    served = placement.lanes[routing.ids.flatten()] != Lane.CPU
    assert results[0][~served].isnan().all()
    assert_near(results[0][served], results[1][served], dtype, slack=1 + format.quantised)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "experts"), [(1, 12), (19, 12), (63, 6), (100, 4), (190, 4)])
def test_expert_mlp_at_awkward_sizes(tokens, experts, dtype):
    check_experts(tokens, experts, 3, 72, 60, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100, 500, 2048, 4096])
def test_expert_mlp_at_real_widths(tokens):
    check_experts(tokens, 128, 8, 2048, 768, torch.bfloat16)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "format", "extras"),
    [
        (1, Int4(64, zeros=True, ordered=True), {}),
        (1, Fp4(32), {"biased": True, "activation": Activation("gpt_oss", 0.7)}),
        (1, PLAIN, {"activation": RELU2, "biased": True}),
        (19, Int8(), {}),
        (3, ExpertFormats(Fp4(32), Int8(32, ordered=True)), {}),
        (3, ExpertFormats(PLAIN, Int4(32)), {"biased": True}),
        (63, Fp8(32), {}),
        (19, Fp4(32), {"biased": True, "activation": Activation("gpt_oss", 0.7)}),
        (19, PLAIN, {"biased": True, "activation": Activation("gpt_oss", 0.7)}),
        (19, PLAIN, {"activation": GELU}),
        (3, Fp4(32), {"activation": Activation("clamped_silu", 0.7)}),
        (3, PLAIN, {"activation": RELU2, "biased": True}),
        (3, Int4(32, ordered=True), {"activation": RELU2}),
    ],
    ids=str,
)
def test_expert_mlp_in_every_format(tokens, format, extras, dtype):
    check_experts(tokens, 6, 3, 136, 96, dtype, format, **extras)


def test_expert_mlp_in_the_types_of_a_sliced_gguf_file():
    check_experts(3, 6, 3, 256, 96, torch.float16, ExpertFormats(Q4_K(), Q6_K().sliced(96)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 128, 700])
@pytest.mark.parametrize(
    ("hidden", "width", "format", "extras"),
    [
        (3072, 1024, Int4(128), {}),
        (2048, 768, Int8(), {}),
        (2688, 1856, PLAIN, {"activation": RELU2}),
        (2688, 1856, Nvfp4(), {"activation": RELU2}),
        (2688, 1856, ExpertFormats(Q5_0(), Fp8()), {"activation": RELU2}),
        (2048, 768, ExpertFormats(Q4_K(), Q6_K()), {}),
        (2880, 2880, Fp4(32), {"biased": True, "activation": Activation("gpt_oss", 0.7)}),
    ],
    ids=str,
)
def test_quantised_experts_at_real_widths(tokens, hidden, width, format, extras):
    check_experts(tokens, 12, 4, hidden, width, torch.bfloat16, format, **extras)


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_combine_without_a_norm_overwrites_its_target(kernels):
    routing, outputs, shared = routed(REFERENCE, random(2, 6), 3)[0], random(6, 60), random(2, 60)
    target = Residual(nans(2, 60, dtype=torch.float32), nans(2, 60, dtype=torch.float32), 0.5)
    placement = Placement(None, ints([0] * 6))
    kernels.combine(Mixture(outputs, None, shared), routing, placement, target, None, new_counters())
    expected = (outputs.view(2, 3, 60) * routing.weights[..., None]).sum(1) + shared
    assert_near(target.hidden, expected / 2, torch.float32)
    assert target.normed.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True])
def test_combine(extras, dtype):
    tokens, experts, top_k, hidden = 5, 6, 3, 60
    logits, use_weights = random(tokens, experts), torch.tensor([1.0, 1, 1, 1, -1], device=DEVICE)
    placement = Placement(None, ints([0, 1, 3, 0, 2, 2] if extras else [0, 1, 3, 0, 0, 0]))
    ids = routed(REFERENCE, logits, top_k, use_weights)[0].ids.flatten()
    outputs, on_cpu = random(tokens * top_k, hidden, dtype=dtype), (placement.lanes[ids] == Lane.CPU)[:, None]
    outputs[ids < 0] = torch.nan
    mixture = Mixture(outputs, None, None)
    if extras:
        shared = random(tokens, hidden, dtype=dtype)
        mixture = Mixture(
            outputs.masked_fill(on_cpu, torch.nan), outputs.masked_fill(~on_cpu, torch.nan), shared
        )
    before, norm = random(tokens, hidden, dtype=dtype), Norm(random(hidden, dtype=dtype), 1e-6)
    streams, uses = [], []
    for kernels in (TRITON, REFERENCE):
        routing, counters = routed(REFERENCE, logits, top_k, use_weights)[0], new_counters()
        stream = Residual(before.clone(), nans(tokens, hidden, dtype=dtype), 0.5)
        kernels.combine(mixture, routing, placement, stream, norm, counters)
        assert not routing.counts.any()
        streams.append(torch.stack(stream[:2]))
        uses.append(counters[: len(Lane)].tolist())
    assert_near(*streams, dtype)
    assert uses[0] == uses[1]
    assert sum(uses[0]) == len(ids[ids >= 0].unique())
