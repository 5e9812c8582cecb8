"""Decode steps of several tokens a request: one graph, planned ahead, with the logits of single steps."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest
import torch

from rimuru.engine.runner.graphs import batch_sizes
from rimuru.engine.runner.inputs import MAX_GRAPH_PROMPT_TOKENS, Shape
from rimuru.kernels import native
from rimuru.scheduler.plan import MAX_DECODE_TOKENS, Span
from rimuru.scheduler.prefix import snapshots
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run
from tests.support.graphs import PaddedPasses, pad_passes
from tests.support.lanes import LANES
from tests.support.ranks import group_of

TOLERANCE = 1e-3  # on any log-probability, in float32
PROMPTS = random_prompts([45, 20, 2, 27, 4])
# Full attention, windows with sinks, Gated DeltaNet and Mamba2.
CASES = [
    ("qwen3_moe", "resident"),
    ("gpt_oss", "fetch"),
    ("gemma4", "fetch"),
    ("qwen3_5_moe", "cpu"),
    ("granitemoehybrid", "fetch"),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextmanager
def watched(engine):
    """Lists each launch's token counts, how many graphs it replayed, and whether the last step was unread."""
    runner, steps, unread = engine._runner, [], []
    graph = torch.cuda.CUDAGraph if runner.cache.pool.device.type == "cuda" else PaddedPasses
    if graph is PaddedPasses:
        pad_passes(engine)

    def launch(plan, *others, launch=runner.launch):
        replay.reset_mock()
        unread.append(queued := launch(plan, *others))
        steps.append(([len(span.tokens) for span in plan.spans], replay.call_count, len(unread) > 1))
        return queued

    def finish(queued, finish=runner.finish):
        assert unread.pop(0) is queued
        return finish(queued)

    with (
        mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
        mock.patch.multiple(runner, launch=launch, finish=finish),
    ):
        yield steps


def every_position(engine):
    """Each prompt's tokens with its reply's, and their log-probabilities [position, vocabulary]."""
    params = full_logprobs(6)
    params.prompt_logprobs = 1024  # more than the vocabulary
    results = []
    for prompt, events in zip(PROMPTS, run(engine, PROMPTS, params), strict=True):
        scores = [*events[0].prompt_logprobs[1:], *(event.logprobs for event in events)]
        table = torch.tensor([[value for _, value in sorted(each.top)] for each in scores])
        results.append((prompt + [event.token for event in events[:-1]], table))
    return results


def assert_exact(oracle, results):
    for tokens, table in results:
        logits = oracle(torch.tensor([tokens], device=oracle.device)).logits[0]
        assert (table - logits.log_softmax(-1).cpu()).abs().max() < TOLERANCE


def settings_for(folder, device, tokens, lane="fetch", **more):
    settings = {"max_num_batched_tokens": tokens, "max_model_len": 128} | LANES[lane] | more
    return settings | {"device": device, "pool_memory": pool_memory(folder, 1000, states=5, **settings)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "lane"), CASES)
def test_any_mix_of_counts_replays_a_graph_ahead_and_is_exact(tiny, even_split, family, lane, device):
    if lane == "cpu" and native.unavailable_reason():
        pytest.skip("needs the C++ kernel")
    folder, oracle = tiny(family)
    with (
        harsh_engine(folder, **settings_for(folder, device, MAX_DECODE_TOKENS, lane)) as engine,
        watched(engine) as steps,
    ):
        assert_exact(oracle, every_position(engine))
        assert engine.stats().expert_uses[lane] > 0
    counts, replays, ahead = zip(*steps, strict=True)
    assert {count for step in counts for count in step} == set(range(1, MAX_DECODE_TOKENS + 1))
    assert any(len(set(step)) >= 3 for step in counts)
    assert set(replays) == {1}
    assert all(ahead[1:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "lane"), CASES)
def test_short_prompts_replay_a_graph_beside_streams_and_are_exact(tiny, even_split, family, lane, device):
    if lane == "cpu" and native.unavailable_reason():
        pytest.skip("needs the C++ kernel")
    folder, oracle = tiny(family)
    with harsh_engine(folder, **settings_for(folder, device, 32, lane)) as engine, watched(engine) as steps:
        assert_exact(oracle, every_position(engine))
    counts, replays, _ = zip(*steps, strict=True)
    assert counts[0] == [32] and any(min(step) == 1 and max(step) > MAX_DECODE_TOKENS for step in counts)
    assert set(replays) == {1}


@pytest.mark.parametrize(
    ("prompts", "graph_rows", "replays"),
    [
        ([(0, 256, ())], 512, True),
        ([(0, 257, ())], 512, False),
        ([(0, 200, ()), (0, 57, ())], 512, False),
        ([(0, 256, ())], 256, False),
        ([(1000, 100, ())], 512, True),
        ([(2000, 100, ())], 512, False),
        ([(496, 20, ((512, None),))], 512, False),
        ([(0, 9, ())], 0, False),
    ],
)
def test_a_prompt_that_is_long_or_far_in_or_leaves_a_snapshot_has_no_graph(prompts, graph_rows, replays):
    spans = [
        Span("", start, [0] * count, 0, None, None, 0, None, kept)
        for start, count, kept in [(100_000, 1, ()), *prompts]
    ]
    assert Shape.of(spans, graph_rows).is_decode == replays


@pytest.mark.parametrize("device", DEVICES)
def test_the_stream_lane_takes_such_steps_without_a_graph(tiny, device):
    folder, oracle = tiny("qwen3_5_moe")
    with harsh_engine(folder, **settings_for(folder, device, MAX_DECODE_TOKENS, "stream")) as engine:
        assert_exact(oracle, every_position(engine))
        assert engine.stats().expert_uses["stream"] > 0


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_kv_gives_the_logits_of_single_steps(tiny, device):
    """A value on the edge between two codes may round either way, so the median is what can be held tight."""
    folder, tables = tiny()[0], []
    for tokens in (MAX_DECODE_TOKENS, 1):
        with harsh_engine(folder, **settings_for(folder, device, tokens, kv_cache_dtype="fp8")) as engine:
            results = zip(PROMPTS, every_position(engine), strict=True)
            tables.append(torch.cat([table[: len(prompt)] for prompt, (_, table) in results]))
    errors = torch.sub(*tables).abs().amax(-1)
    assert errors.isfinite().all()
    assert errors.quantile(0.75) < TOLERANCE


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_a_short_tail_after_a_prefix_hit_rides_with_a_stream(tiny, monkeypatch, family, device):
    """The step has more rows than requests may run."""
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    folder, oracle = tiny(family)
    with harsh_engine(folder, **settings_for(folder, device, 64, max_num_seqs=2)) as engine:
        (history,) = random_prompts([4 * engine._runner.cache.pool.geometry.kv_tokens - 2])
        (reply,) = run(engine, [history], full_logprobs(3))
        prompts = [[5], history + [event.token for event in reply] + [7, 8, 9, 10]]
        with watched(engine) as steps:
            replies = run(engine, prompts, full_logprobs(4))
    assert oracle_errors(oracle, prompts, replies).max() < TOLERANCE
    assert replies[1][0].cached_tokens == len(prompts[1]) - 5
    assert steps[1] == ([1, 5], 1, True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_two_ranks(tiny, device):
    settings = {"max_num_batched_tokens": MAX_DECODE_TOKENS, "max_model_len": 128, "pool_memory": 16 << 20}
    with group_of(2, device, **settings) as pair:
        for family in ("gpt_oss", "qwen3_5_moe", "granitemoehybrid"):
            folder, oracle = tiny(family)
            with pair.engine(folder) as engine:
                assert_exact(oracle, every_position(engine))


@pytest.mark.parametrize("requests", [1, 3, 256, 257, 3000, 16384])
def test_few_graphs_cover_every_number_of_rows_and_a_short_prompt(requests):
    sizes, rows = batch_sizes(requests, 16384), max(requests * MAX_DECODE_TOKENS, MAX_GRAPH_PROMPT_TOKENS)
    assert (sizes[0], sizes[-1]) == (1, min(rows, 16384))
    assert all(size < larger <= 2 * size for size, larger in pairwise(sizes))
    assert len(sizes) <= min(max(sizes.index(requests) + 4, 10), 23)


def test_a_capture_finds_no_round_of_the_prompt_before_it(tiny):
    folder, _ = tiny("qwen3_5_moe")
    with harsh_engine(folder, **settings_for(folder, "cpu", 32)) as engine:
        inputs, prompt = engine._runner._inputs, Shape(32, 5, 4)
        inputs.write_dummy_run(prompt)
        assert len(inputs.views(prompt)[2]) > 1
        assert [each.tokens for each in inputs.views(Shape.decode(2))[2]] == [2]
