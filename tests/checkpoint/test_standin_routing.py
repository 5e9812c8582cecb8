"""The Qwen3 stand-in's routing, from its own embedding and routers, against the figures it was fitted to."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch

from rimuru.checkpoint.standin.source import StandIn
from rimuru.checkpoint.standin.weights import StandInWeights

SPEC = replace(StandIn("standin:qwen3-30b-a3b:12").spec(), vocab_size=24_000)
STEPS, WARM = 384, 128


def choose_experts(spec):
    """[token, layer * k] of experts, numbered across layers."""
    weights, shapes = StandInWeights(spec), spec.dense_shapes()

    def read(name):
        weights.read_dense(name, out := torch.empty(shapes[name], dtype=torch.bfloat16))
        return out

    routers = torch.cat([read(f"layers.{layer}.router") for layer in spec.expert_layers]).float()
    chosen = torch.cat(
        [
            (rows.float() @ routers.T).view(len(rows), spec.num_layers, -1).topk(spec.top_k).indices
            for rows in read("embedding").split(2048)
        ]
    )
    return (chosen + torch.arange(spec.num_layers)[:, None] * spec.num_experts).flatten(1).numpy()


@pytest.fixture(scope="module")
def chosen():
    return choose_experts(SPEC)


def trials(chosen, sequences, count=8):
    """Each is [step, expert] of use counts, for sequences that decode together."""
    for starts in np.random.default_rng(0).integers(len(chosen) - STEPS, size=(count, sequences)):
        yield np.array(
            [np.bincount(chosen[starts + n].ravel(), minlength=total(chosen)) for n in range(STEPS)]
        )


def total(chosen):
    return chosen.shape[1] // SPEC.top_k * SPEC.num_experts


def touched(chosen, sequences):
    return 100 * np.mean([uses > 0 for uses in trials(chosen, sequences)])


def lru_hits(chosen, share):
    """Evicts between tokens: within one, a cache of 10% would drop what the later layers need."""
    cache, hits, size = OrderedDict(), [], round(share * total(chosen))
    for experts in chosen[:4000].tolist():
        for expert in experts:
            hits.append(cache.pop(expert, False))
            cache[expert] = True
        while len(cache) > size:
            cache.popitem(last=False)
    return 100 * np.mean(hits[WARM * chosen.shape[1] :])


def hottest(scores):
    size = round(0.4 * len(scores))
    return np.argpartition(-scores, size)[:size]


def hot_set_fetches(chosen, sequences):
    hot = hottest(np.bincount(chosen.ravel(), minlength=total(chosen)))
    return 100 * np.mean(
        [np.delete(uses > 0, hot, 1).sum() / uses.sum() for uses in trials(chosen, sequences)]
    )


def frequency_cache_fetches(chosen, sequences):
    """Of the experts that it holds or has just fetched, it keeps those with the highest fading use counts."""
    fetches = []
    for trial in trials(chosen, sequences):
        scores, held = np.zeros(total(chosen)), []
        for step, uses in enumerate(trial):
            if step >= WARM:
                fetches.append(np.delete(uses > 0, held).sum() / uses.sum())
            scores = scores * 0.5 ** (1 / 16) + uses
            present = uses > 0
            present[held] = True
            held = hottest(scores * present)
    return 100 * np.mean(fetches)


def shared_with_earlier(chosen, distance):
    pairs = np.sort(np.hstack([chosen[distance:], chosen[:-distance]]))
    return 100 * (pairs[:, 1:] == pairs[:, :-1]).sum(1).mean() / chosen.shape[1]


FIGURES = {
    touched: {4: 20.7, 16: 49.5},
    lru_hits: {0.1: 49, 0.25: 81, 0.4: 92, 0.5: 95},
    hot_set_fetches: {2: 21.1, 4: 20.7, 16: 16.7, 32: 13.7},
    frequency_cache_fetches: {2: 10.7, 4: 14.2, 16: 16.1, 32: 13.4},
    shared_with_earlier: {1: 34},
}


@pytest.mark.parametrize("measure", FIGURES)
def test_routing_is_within_two_points_of_the_recipes(chosen, measure):
    found = {setting: measure(chosen, setting) for setting in FIGURES[measure]}
    assert found == pytest.approx(FIGURES[measure], abs=2)
