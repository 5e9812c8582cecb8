"""Features that are drawn together, against transformers. With a GPU these run on it.

RIMURU_TEST_WHOLE=1 runs all 200 draws. `-k draw017` runs one, whether or not it is in the sample.
"""

import math
import re
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count, product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.quantise import as_served
from rimuru.checkpoint.shards import slice_spec
from rimuru.engine import sleep
from rimuru.engine.engine import Engine
from rimuru.engine.sizing.budget import assess
from rimuru.engine.sizing.packing import with_packing
from rimuru.errors import StartupError
from rimuru.experts.disk import lanes
from rimuru.models.registry import FAMILIES
from rimuru.scheduler.prefix import snapshots
from rimuru.utils.units import MIB
from tests.support.checkpoints import DENSE
from tests.support.combinations import REFUSALS, Draw, drawn
from tests.support.drafts import RIGHT_SHARES, drafted, forced_drafts, forced_head, texts_of
from tests.support.drawn_models import GGUF_MIXES, LAYOUTS, RELEASES, ROUNDED, save_drawn
from tests.support.engines import (
    full_logprobs,
    harsh_config,
    harsh_engine,
    logprob_table,
    nap,
    random_prompts,
    run,
)
from tests.support.graphs import pad_passes
from tests.support.lanes import LANES, needs_native
from tests.support.ranks import group_of
from tests.support.seeing import encodings, picture

pytestmark = needs_native

DRAWS = [drawn(number) for number in range(200)]
SERVED, REFUSED = ([draw for draw in DRAWS if bool(draw.refusals) == each] for each in (False, True))
ON_GPU = torch.cuda.is_available()
# On any log-probability. On a CPU the draws reach 2.6e-5. A GPU has the tolerance of the other engine tests.
TOLERANCE = 1e-3 if ON_GPU else 1e-4
# On the largest and the median of the tokens' errors. On these draws, transformers' own bfloat16 is up to
# 0.67 from its float32 at one token, and up to 0.2 on average.
BF16_TOLERANCE, BF16_MEDIAN = 0.7, 0.2
REPLY_TOKENS, FILLER_TOKENS, PASSES = 12, 48, 2
NAPS = 1, 3, 6, 10  # the steps before which it sleeps
IMAGE_TOKENS = {"qwen3_5_moe": 20, "qwen4_exp": 20, "gemma4": 72}  # at most
# Replies keep to these tokens, and one prompt has every pair of them, so lookup always finds a match.
ALPHABET = 7, 8, 9


@pytest.fixture(autouse=True)
def conditions(monkeypatch, even_split, late_copies):
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    if not ON_GPU:
        monkeypatch.setattr(lanes, "TIMEOUT_SECONDS", 30)  # a busy CPU is no stalled disk


@pytest.fixture
def start(tmp_path, request):
    """Gives a draw's model and its engine."""

    @contextmanager
    def started(draw, engine_of=harsh_engine):
        if draw.sleep:
            request.getfixturevalue("poisoned_on_waking")
        model = save_drawn(draw, tmp_path)
        with engine_of(model.path, **settings_of(draw, model.path, tmp_path / "repacked")) as engine:
            yield model, engine

    return started


def settings_of(draw, path, repack_dir):
    settings = LANES[draw.lane] | {
        "tensor_parallel_size": draw.ranks,
        "dtype": "bfloat16" if draw.bfloat16 else "float32",
        "expert_packing": "on" if draw.packed else "off",
        "enable_sleep_mode": bool(draw.sleep),
        "kv_offloading_size": 0.01 * draw.tier,
        "pool_memory": 24 * MIB,
        "max_model_len": 256,
        "max_num_seqs": 4,
        # Gemma reads an image in one step.
        "max_num_batched_tokens": max(32, image_tokens(draw)),
    }
    if draw.drafts:
        method = "mtp" if draw.drafts == "head" else "ngram"
        settings["speculative_config"] = {"method": method, "num_speculative_tokens": PASSES}
    if draw.format in ROUNDED:
        settings["quantization"] = ROUNDED[draw.format]
    if draw.permanent:
        settings["expert_offload_limit"] = needs_of(spec_of(path, settings), settings).experts.total - 7
    needs = needs_of(spec := spec_of(path, settings), settings)
    if draw.disk:
        least = needs.shares.store_bytes(needs.shares.store_pages(0))
        settings["expert_host_memory"] = draw.ranks * least
        settings["repack_dir"] = repack_dir if draw.disk == "repacked" else None
    if draw.tight:
        settings["pool_memory"] = tight_pool(draw, spec, needs)
    return settings


def image_tokens(draw):
    return IMAGE_TOKENS[draw.family] if draw.images else 0


def spec_of(path, settings):
    """One rank's, as it is served."""
    config = harsh_config(**settings)
    spec = slice_spec(as_served(open_model(path), config).spec(), config.tensor_parallel_size)
    return with_packing(spec, config) if config.expert_packing == "on" else spec


def needs_of(spec, settings):
    return assess(spec, harsh_config(**settings), ON_GPU)


def tight_pool(draw, spec, needs):
    """The least that starts, and room for the longest request, the stream lane's buffers and the tower."""
    geometry, shares = needs.geometry, needs.shares
    tokens = geometry.kv_tokens + 48 + image_tokens(draw)
    pages = geometry.huge_pages(geometry.kv_bytes, -(-tokens // geometry.kv_tokens))
    if draw.lane == "stream":
        pages += shares.huge_pages[: 2 * needs.experts.floor + 1][-1] - shares.huge_pages[needs.experts.floor]
    tower = spec.tower.working_bytes(image_tokens(draw), needs.dtype) if draw.images else 0
    return max(needs.least_pool_bytes + pages * geometry.huge_bytes, tower + geometry.huge_bytes)


class Conversation:
    """Three requests, the same again with prefix hits and any forced drafts, and a further turn of one."""

    def __init__(self, draw, model, engine):
        self.draw, self.model, self.engine = draw, model, engine
        self.naps = self.disk_bytes = 0  # while requests ran
        self.errors = []  # of each reply's tokens
        self.shortfalls = []  # of those tokens from the likeliest, by the engine's own figures
        pairs = [token for pair in product(ALPHABET, repeat=2) for token in pair]
        long, short, single = random_prompts([21 + engine.limits.cached_page_tokens, 5, 1], seed=draw.number)
        self._pictures = [[], [], []]
        self.prompts, self._images = [long, short + pairs, single], [(), (), ()]
        if draw.images:
            self._pictures[0] = [picture(43, 29, draw.number)]
            sizes = model.seer.sizes if draw.format in GGUF_MIXES else {}
            parts = long[:21], *self._pictures[0], long[21:]
            self.prompts[0], self._images[0] = model.seer.prompt(engine.limits, *parts, **sizes)

    def ask(self, prompts, tokens=REPLY_TOKENS, pause=(), scored=False):
        """The first request is paused, and so preempted, in the steps of `pause`."""
        params, engine = full_logprobs(tokens, logit_bias=dict.fromkeys(ALPHABET, 100)), self.engine
        params.prompt_logprobs = 0 if scored else None
        steps = count()

        def step(emit):
            number, before = next(steps), engine.stats()
            engine.pause("0", number in pause)
            if self.draw.sleep and before.running and number in NAPS:
                nap(engine, 2 if self.draw.sleep == "2" else 1, emit)
                self.naps += 1
            busy, after = engine.step(emit), engine.stats()
            if self.draw.disk and before.running and after.running:
                self.disk_bytes += after.disk_read_bytes - before.disk_read_bytes
            return busy or number in pause

        replies = run(SimpleNamespace(add=engine.add, step=step), prompts, params, images=self._images)
        assert [len(events) for events in replies] == [tokens] * len(prompts)
        for prompt, events, pictures in zip(prompts, replies, self._pictures, strict=False):
            expected = self.model.logprobs(prompt + [event.token for event in events[:-1]], pictures)
            found = logprob_table(events)
            self.errors.append((found - expected[len(prompt) - 1 :]).abs().amax(-1))
            taken = found[range(tokens), [event.token for event in events]]
            self.shortfalls.append(found[:, ALPHABET].amax(-1) - taken)
            if scored:
                chosen = torch.tensor([each.chosen for each in events[0].prompt_logprobs[1:]])
                self.errors.append((chosen - expected[range(len(prompt) - 1), prompt[1:]]).abs())
        return replies

    def crowd_out(self):
        """Other prompts take the whole pool, so what it has cached goes to the host tier."""
        lengths = [FILLER_TOKENS] * -(-self.engine.limits.pool_tokens // FILLER_TOKENS)
        run(self.engine, random_prompts(lengths, seed=len(DRAWS)), full_logprobs(1))


def forcing(draw, engine, texts):
    if draw.drafts in RIGHT_SHARES:
        return forced_drafts(engine, texts, draw.drafts)
    if draw.drafts != "head":
        return nullcontext()
    # Another rank would not learn of changes to the head's own drafts.
    return forced_head(engine, texts) if draw.ranks == 1 else forced_drafts(engine, texts, "mixed", PASSES)


def plans_of(engine):
    return mock.patch.object(engine._runner, "rearrange", wraps=engine._runner.rearrange)


def check(draw, model, engine):
    if draw.padded and not ON_GPU and draw.ranks == 1:
        pad_passes(engine)
    elif draw.padded and not ON_GPU:  # the other rank pads nothing, but steps can still be queued ahead
        engine._runner.replays_graph = lambda plan: True
    if draw.sleep:
        engine._sleep._most_ram = 0 if draw.sleep == "no_ram" else math.inf
    talk = Conversation(draw, model, engine)
    with encodings(engine) if draw.images else nullcontext() as encode:
        with drafted(engine) if model.head else nullcontext() as by_head:
            texts = texts_of(talk.prompts, talk.ask(talk.prompts, pause=(4, 5), scored=draw.scored))
        unforced = engine.stats().drafts
        if draw.tier:
            talk.crowd_out()
        with forcing(draw, engine, texts), plans_of(engine) as rearrange:
            again = talk.ask(talk.prompts, pause=(2, 3))
        (turn,) = talk.ask([[*texts[0], 5]], tokens=3)
    stats = engine.stats()

    errors = torch.cat(talk.errors).nan_to_num(torch.inf)
    assert errors.max() < (BF16_TOLERANCE if draw.bfloat16 else TOLERANCE), "log-probabilities differ"
    assert errors.median() < BF16_MEDIAN, "log-probabilities differ"
    assert torch.cat(talk.shortfalls).max() < TOLERANCE, "a token is not the likeliest"

    assert stats.preemptions
    if not draw.tight and draw.sleep != "no_ram":
        assert again[0][0].cached_tokens and turn[0].cached_tokens
    assert any(call.args[0].restores for call in rearrange.call_args_list) == draw.tier
    assert draw.family in DENSE or stats.expert_uses[draw.lane]
    assert bool(talk.disk_bytes) == bool(draw.disk)
    assert bool(talk.naps) == bool(draw.sleep)
    assert not draw.images or encode.call_count == 1
    check_weights(draw, engine._runner)
    if draw.drafts:
        check_drafts(draw, unforced, stats.drafts)
    if model.head:
        check_head(draw, model.head, by_head, texts)


def check_weights(draw, runner):
    """That they are held as the draw says."""
    formats = [format for page in runner.cache.layout.pages for format in page.formats]
    assert {format.lossless for format in formats} <= {draw.packed}
    is_quantised = any(format.quantised and not format.lossless for format in formats)
    assert draw.family in DENSE or is_quantised != draw.format.endswith(("f32", "bf16"))
    assert bool(runner.cache.store.permanent) == (
        draw.permanent or (draw.lane == "resident" and draw.family not in DENSE)
    )
    assert (runner._peers is not None) == (draw.ranks > 1)


def check_drafts(draw, unforced, counts):
    assert unforced.tokens
    if draw.drafts == "lookup":
        return
    right, tokens = sum(counts.accepted) - sum(unforced.accepted), counts.tokens - unforced.tokens
    assert tokens and (right > 0) == (draw.drafts != "wrong")


def check_head(draw, head, found, texts):
    """A faulty head changes no reply. Its oracle knows neither images nor any rounding."""
    assert found
    if draw.bfloat16 or draw.format in LAYOUTS | ROUNDED:
        return
    own = [each for each in found if each[0] == 1 and each[1] + 2 <= len(texts[1])]
    for _, position, drafts, logits in own[0], own[-1]:
        expected_drafts, expected = head.drafts(texts[1][: position + 2], PASSES)
        assert drafts == expected_drafts
        assert logits is None or (logits - expected).abs().max() < TOLERANCE


class TestServed:
    @pytest.fixture(scope="class")
    @staticmethod
    def pair_engine():
        """Starts engines on one pair of ranks, and on a new one after an error, which ends the other rank."""
        pairs = []

        @contextmanager
        def engine(path, **settings):
            if not pairs:
                # Ranks may share a card only with a fixed pool, whose size each draw replaces.
                pairs.append(stack.enter_context(group_of(2, "cuda:0" if ON_GPU else "cpu", pool_memory=MIB)))
            with ExitStack() as on_error:
                on_error.push(stack.__exit__)
                on_error.callback(pairs.clear)
                with pairs[0].engine(path, **settings) as started:
                    yield started
                on_error.pop_all()

        with ExitStack() as stack:
            yield engine

    @pytest.mark.sampled(4)
    @pytest.mark.parametrize("draw", SERVED, ids=str)
    def test_a_combination_matches_transformers(self, start, pair_engine, draw):
        with start(draw, pair_engine if draw.ranks > 1 else harsh_engine) as (model, engine):
            check(draw, model, engine)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("draw", REFUSED, ids=str)
def test_a_listed_combination_is_refused_at_the_start_and_by_name(start, draw):
    (row,) = draw.refusals
    with pytest.raises(StartupError, match=REFUSALS[row][1]), start(draw):
        pass


def test_the_manual_lists_those_refusals_and_no_others():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    section = manual.partition("\n## What does not combine\n")[2].partition("\n## ")[0]
    _, *rows = re.findall(r"^\| (.+?) \| (.+?) \|", section, flags=re.MULTILINE)
    assert rows == list(REFUSALS)


def test_the_draws_have_every_family_format_and_refusal():
    assert {draw.family for draw in SERVED} == set(FAMILIES)
    assert {draw.format for draw in SERVED} == {"f32", "bf16", *LAYOUTS, *RELEASES, *ROUNDED, *GGUF_MIXES}
    assert {draw.refusals[0] for draw in REFUSED} == set(REFUSALS)


@pytest.mark.parametrize("format", ["f32", "bf16"])
def test_two_experts_that_change_places_on_waking_are_noticed(start, monkeypatch, format):
    def wake_up(self, wake_up=sleep.DeviceSleep.wake_up):
        wake_up(self)
        first, second, *_ = self._weights.experts
        self._cache.table[[first, second]] = self._cache.table[[second, first]]

    monkeypatch.setattr(sleep.DeviceSleep, "wake_up", wake_up)
    is_bf16 = format == "bf16"
    draw = Draw(0, "qwen3_moe", format, "fetch", sleep="1", bfloat16=is_bf16, packed=is_bf16, permanent=True)
    with start(draw) as (model, engine), pytest.raises(AssertionError, match="log-probabilities differ"):
        check(draw, model, engine)


def test_a_token_that_is_not_the_likeliest_is_noticed(start, monkeypatch):
    def add(self, request_id, prompt, params, images, add=Engine.add):
        params.logit_bias.pop(ALPHABET[0], None)
        add(self, request_id, prompt, params, images)

    monkeypatch.setattr(Engine, "add", add)
    draw = Draw(0, "qwen3_moe", "f32", "fetch")
    with start(draw) as (model, engine), pytest.raises(AssertionError, match="not the likeliest"):
        check(draw, model, engine)
