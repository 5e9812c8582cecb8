from array import array
from collections import Counter

import pytest
import torch

from rimuru.engine.sample import sampler
from rimuru.engine.sample.sampler import draw
from rimuru.kernels.backend import load_kernels
from rimuru.sampling import SamplingParams
from rimuru.scheduler.plan import Span
from tests.support.engines import harsh_engine, pool_memory, random_prompts, run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = load_kernels("gpu" if DEVICE == "cuda" else "reference")
LOGITS = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()


def drawn(logits, count, **settings):
    """At `count` positions of one request."""
    spans = [Span("", at, [0], 0, array("i"), SamplingParams(**settings), 7) for at in range(count)]
    return draw(logits.to(DEVICE).expand(count, -1), spans, torch.Generator(DEVICE), KERNELS).cpu()


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 1e-4}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights, seed):
    counts = Counter(drawn(LOGITS, 4000, seed=seed, **settings).tolist())
    found = [counts[token] / 4000 for token in range(4)]
    assert found == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share == 0 for share in found] == [weight == 0 for weight in weights]


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.95}, {"top_k": 200}])
def test_rounding_in_the_logits_seldom_changes_a_seeded_draw(settings):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1000, generator=generator) * 1.5
    rounded = logits + (torch.rand(1000, generator=generator) - 0.5) * 0.04
    changed = drawn(logits, 300, seed=7, **settings) != drawn(rounded, 300, seed=7, **settings)
    assert changed.sum() < 12


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_short_top_k_draws_what_a_whole_sort_does(monkeypatch, dtype, seed):
    logits = torch.randn(5000, generator=torch.Generator().manual_seed(0)).to(dtype)
    settings = {"seed": seed, "top_k": 50, "top_p": 0.9, "temperature": 0.7}
    with monkeypatch.context() as patched:
        patched.setattr(torch.Tensor, "sort", None)
        found = drawn(logits, 200, **settings)
    monkeypatch.setattr(sampler, "MOST_TOP_K", 0)
    assert torch.equal(found, drawn(logits, 200, **settings)) and len(found.unique()) > 30


def test_a_seeded_draw_is_the_same_beside_rows_that_are_cut():
    logits = torch.randn(64, 500, generator=torch.Generator().manual_seed(0)).bfloat16().to(DEVICE)
    spans = [Span("", at, [0], 0, array("i"), SamplingParams(seed=7), 7) for at in range(64)]
    alone = draw(logits, spans, torch.Generator(DEVICE), KERNELS)
    spans[0].params.top_k = 1
    beside = draw(logits, spans, torch.Generator(DEVICE), KERNELS)
    assert beside.tolist() == [logits[0].argmax().item(), *alone[1:].tolist()]


def test_a_seed_gives_the_same_tokens_alone_among_others_and_after_preemption(tiny, monkeypatch):
    monkeypatch.setattr(sampler, "LOGIT_ROWS", 3)
    folder, prompts = tiny()[0], random_prompts([6] * 8)

    def seeded(seed, **settings):
        return SamplingParams(seed=seed, max_tokens=40, ignore_eos=True, **settings)

    def tokens(events):
        return [event.token for event in events]

    with harsh_engine(folder, pool_memory=pool_memory(folder, 120), max_num_batched_tokens=32) as engine:
        alone = [run(engine, prompts[-1:], seeded(seed, logprobs=2))[0] for seed in (0, 1)]
        others = [seeded(None, temperature=1e-40), seeded(3, top_k=2, logprobs=0)] * 3 + [seeded(None)]
        crowded = run(engine, prompts, [*others, seeded(0, logprobs=2)])
        assert engine.stats().preemptions > 0
    assert tokens(crowded[-1]) == tokens(alone[0]) != tokens(alone[1])
    for actual, expected in zip(crowded[-1], alone[0], strict=True):
        assert actual.logprobs.chosen == pytest.approx(expected.logprobs.chosen, abs=1e-3)
    assert {event.logprobs for event in crowded[0]} == {None}
    assert {event.logprobs.rank for event in crowded[1]} == {1, 2}
