"""Engines under the worst conditions that they must be exact in, and the comparison with transformers."""

from collections import defaultdict
from contextlib import closing, contextmanager
from functools import partial
from unittest import mock

import torch
from transformers import DynamicCache

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.shards import slice_spec
from rimuru.config import EngineConfig
from rimuru.engine import builder
from rimuru.engine.engine import Engine
from rimuru.engine.sizing.budget import assess
from rimuru.memory.adjuster import make_adjuster
from rimuru.memory.allocator import Allocator
from rimuru.sampling import SamplingParams
from tests.support.poison import PoisonedPool, poisoned
from tests.support.restless import Restless

# The same with and without a GPU.
_DEFAULTS = {"cpu_threads": 0, "kv_offloading_size": 0, "expert_packing": "off"}


def pool_memory(folder, kv_tokens, slots=None, states=3, **settings):
    """A pool for the experts that the policy must keep (or `slots` experts) and about `kv_tokens` more.

    A hybrid's also holds `states` requests' states.
    """
    config = EngineConfig(**settings)
    spec = slice_spec(open_model(str(folder)).spec(), config.tensor_parallel_size)
    needs = assess(spec, config, on_gpu=False)
    geometry = needs.geometry
    wanted = max((slots or needs.least_experts) - needs.experts.permanent, 0)
    beyond = max(wanted - needs.experts.offloadable, 0)
    huge_pages = (
        needs.shares.huge_pages[wanted - beyond]
        + geometry.huge_pages(geometry.expert_bytes[0], beyond)
        + geometry.huge_pages(geometry.kv_bytes, -(-kv_tokens // geometry.kv_tokens))
    )
    return huge_pages * geometry.huge_bytes + states * needs.state_pool_bytes


def harsh_config(**settings):
    return EngineConfig(**_DEFAULTS | settings)


@contextmanager
def harsh_engine(folder, restless=True, ranks=None, **settings):
    """Highest pages first, resized at every step, and every page NaN whenever it changes hands."""
    adjuster = (lambda *arguments: Restless(make_adjuster(*arguments), seed=0)) if restless else make_adjuster
    allocator = partial(Allocator, highest_first=True)
    with mock.patch.multiple(builder, Pool=PoisonedPool, Allocator=allocator, make_adjuster=adjuster):
        engine = Engine(open_model(str(folder)), harsh_config(**settings), ranks=ranks)
    with closing(engine), poisoned(engine._runner, engine._scheduler.check):
        yield engine


def random_prompts(lengths, vocab=290, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


def full_logprobs(max_tokens, **settings):
    """Asks for the whole distribution, which is more than users may."""
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | settings, max_tokens=max_tokens)
    params.logprobs = 1 << 20
    return params


def run(engine, prompts, params, each_step=None, images=None):
    """One request arrives at each step, with any `images` of its own. Returns every request's events."""
    events, arrivals = defaultdict(list), list(enumerate(prompts))

    def emit(batch):
        for event in batch:
            events[int(event.request_id)].append(event)

    busy = True
    while busy or arrivals:
        if arrivals:
            index, prompt = arrivals.pop(0)
            own = params[index] if isinstance(params, list) else params
            engine.add(str(index), prompt, own, *[images[index]] if images else ())
        busy = engine.step(emit)
        if each_step:
            each_step()
    return [events[index] for index in range(len(prompts))]


def through_preemption_and_a_prefix_hit(engine, tokens):
    """Serves short prompts, two of about so many tokens, and one's next turn. Returns prompts and replies.

    At real widths a pool is hard to fill, so a step may list only enough pages for one of the two to grow.
    """
    page_tokens = engine._runner.cache.pool.geometry.kv_tokens
    pages = -(-tokens // page_tokens)
    prompts = random_prompts([1, pages * page_tokens - 12, 40, 5, pages * page_tokens - 5])
    engine._scheduler._running.max_step_pages = 2 * pages + 1
    replies = run(engine, prompts, [full_logprobs(count) for count in (3, 30, 2, 3, 14)])
    assert engine.stats().preemptions > 0
    prompts.append([*prompts[-1], *(event.token for event in replies[-1]), 7, 8])
    replies += run(engine, prompts[-1:], full_logprobs(4))
    assert replies[-1][0].cached_tokens > 0.9 * tokens
    return prompts, replies


def nap(engine, level=1, emit=None):
    engine.sleep(level, emit, owns_process=True)
    assert engine.stats().is_asleep and not engine.step(emit)
    engine.wake_up()


def logprob_table(events):
    """[generated token, vocabulary]"""
    return torch.tensor([[value for _, value in sorted(event.logprobs.top)] for event in events])


def reply_errors(oracle, prompt, events, cache=None):
    """For each generated token, the largest difference from the teacher-forced log-probabilities."""
    tokens = torch.tensor([prompt + [event.token for event in events[:-1]]], device=oracle.device)
    logits = oracle(tokens, past_key_values=cache).logits[0, len(prompt) - 1 :]
    return (logprob_table(events) - logits.float().log_softmax(-1).cpu()).abs().amax(-1)


def oracle_errors(oracle, prompts, replies):
    errors = [reply_errors(oracle, prompt, events) for prompt, events in zip(prompts, replies, strict=True)]
    return torch.cat(errors).nan_to_num(torch.inf)


class Fp8Cache(DynamicCache):
    """An oracle's cache that rounds the keys and values of some layers to E4M3."""

    def __init__(self, rounded_layers):
        super().__init__()
        self._rounded_layers = rounded_layers

    def update(self, keys, values, layer, *others, **named):
        if layer in self._rounded_layers:
            keys, values = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
        return super().update(keys, values, layer, *others, **named)
