"""Prefix hits against transformers. On a machine with a GPU these run on it, with graphs on.

A family's tests share one engine, and each begins with an empty cache. gpt-oss counts as a hybrid: its
sliding windows are a state.
"""

from unittest import mock

import pytest
import torch

from rimuru import LLM, SamplingParams
from rimuru.scheduler.prefix import cache as prefixes
from rimuru.scheduler.prefix import snapshots
from tests.support.checkpoints import HYBRIDS, save_tiny
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, pool_memory, random_prompts, run

TOLERANCE = 1e-3  # on any log-probability, in float32
TIERS = ("pool", "host")
STATEFUL = (*HYBRIDS, "gpt_oss", "gemma4")


class Served:
    """An engine whose every reply is compared with the oracle's, and the plans of its last call."""

    def __init__(self, engine, oracle, hybrid):
        self.engine, self.oracle, self.hybrid = engine, oracle, hybrid
        self.page_tokens = engine._runner.cache.pool.geometry.kv_tokens
        self.kinds = {"kv", "ssm", "conv"} if hybrid else {"kv"}
        self.plans = []
        self._store = engine._scheduler._store

    def ask(self, *prompts, params=None):
        self.plans.clear()
        replies = run(self.engine, prompts, params or full_logprobs(3))
        assert oracle_errors(self.oracle, prompts, replies).max() < TOLERANCE
        return replies

    def cached(self, prompt):
        """Serves a prompt, and returns the tokens that it skipped."""
        (events,) = self.ask(prompt)
        assert next(span.start for plan in self.plans for span in plan.spans) == events[0].cached_tokens
        return events[0].cached_tokens

    def copied(self, field):
        return {kind for plan in self.plans for kind in getattr(plan, field)}

    def leave_cache_in(self, tier):
        while tier == "host" and self._store.idle_bytes:
            self._store.evict(save=True)
        run(self.engine, [], None)

    def empty_cache(self):
        for entry in list(self.engine._scheduler._prefixes.root().children.values()):
            self._store.remove(entry)


@pytest.fixture(scope="module", params=["qwen3_moe", *STATEFUL])
def shared_engine(request, tiny):
    folder, oracle = tiny(request.param)
    settings = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "kv_offloading_size": 0.01}
    with harsh_engine(folder, pool_memory=pool_memory(folder, 400, states=2), **settings) as engine:
        served, rearrange = Served(engine, oracle, request.param in STATEFUL), engine._runner.rearrange
        with mock.patch.object(engine._runner, "rearrange", lambda p: rearrange(served.plans.append(p) or p)):
            yield served


@pytest.fixture
def served(shared_engine, monkeypatch):
    """Snapshots are kept however little they save, and the cache leaves the pool only if it must."""
    monkeypatch.setattr(snapshots, "MIN_TOKENS", 4)
    monkeypatch.setattr(shared_engine.engine._scheduler._manager, "_quota", 1 << 40)
    monkeypatch.setattr(shared_engine.engine._scheduler.governor, "rations", False)  # or it sets the quota
    shared_engine.empty_cache()
    return shared_engine


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_hits_below_at_and_above_a_snapshot_are_exact(served, tier, offset):
    """Known fault 25: a hybrid's answers go wrong after a cached prefix is restored."""
    size = served.page_tokens
    prefix, first, second, third = random_prompts([2 * size + offset, 16 - offset, 20, 21])
    shared = len(prefix) // size * size
    assert served.cached(prefix + first) == 0  # leaves a hybrid's snapshot after two pages
    for prompt, expected in (
        (prefix + second, 0 if served.hybrid and offset < 0 else shared),
        (prefix + first, 2 * size if served.hybrid else (len(prefix + first) - 1) // size * size),
        (prefix + third, shared),  # if there was no snapshot, the second prompt left one where it branched
    ):
        served.leave_cache_in(tier)
        assert served.cached(prompt) == expected
        assert served.copied("restores") == (served.kinds if expected and tier == "host" else set())


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("ending", ["length", "stop"])
def test_the_next_turn_resumes_after_the_reply(served, tier, ending):
    """An end token is seen a step late, by when it is in the state too."""
    prompt, *questions = random_prompts([2 * served.page_tokens + 1, 1, 9])
    reply = [event.token for event in served.ask(prompt, params=full_logprobs(8))[0]]
    if ending == "stop":
        served.empty_cache()
        reply = reply[: reply.index(reply[5]) + 1]
        (events,) = served.ask(prompt, params=full_logprobs(8, stop_token_ids=reply[-1:]))
        assert [event.token for event in events] == reply
    consumed = len(prompt + reply) - (ending == "length")
    for question in questions:  # the first must leave the snapshot, and its part-full page, as they were
        served.leave_cache_in(tier)
        cached = served.cached(prompt + reply + question)
        assert cached == (consumed if served.hybrid else 2 * served.page_tokens)


@pytest.mark.parametrize("tier", TIERS)
def test_requests_that_share_a_prefix_run_together(served, tier):
    prefix, stream, *endings = random_prompts([2 * served.page_tokens, 2, 17, 1, 40, 3])
    served.ask(prefix + endings[0])
    served.leave_cache_in(tier)
    replies = served.ask(stream, *(prefix + ending for ending in endings[1:]), params=full_logprobs(9))
    assert [events[0].cached_tokens for events in replies] == [0] + [len(prefix)] * 3
    assert any(len(plan.spans) == 4 for plan in served.plans)
    assert any(len(plan.spans[0].tokens) < len(plan.spans[-1].tokens) for plan in served.plans if plan.spans)


def test_prompts_that_arrive_together_compute_their_prefix_once(served, monkeypatch):
    monkeypatch.setattr(prefixes, "MIN_AWAITED_TOKENS", 8)
    prefix, *endings = random_prompts([2 * served.page_tokens, 3, 5, 1])
    replies = served.ask(*(prefix + ending for ending in endings))
    assert [events[0].cached_tokens for events in replies] == [0, len(prefix), len(prefix)]


def test_conversations_that_overflow_the_pool(served, monkeypatch):
    """Prefixes and preempted requests go to the host tier and back, while experts take their pages."""
    engine = served.engine
    monkeypatch.setattr(engine._scheduler._manager, "_quota", 0)
    monkeypatch.setattr(engine._scheduler._running, "max_step_pages", 12)  # a roomy pool fills slowly
    prompts, preemptions = random_prompts([served.page_tokens + 4] * 4), engine.stats().preemptions
    for turn in range(2):
        replies = served.ask(*prompts, params=full_logprobs(2 * served.page_tokens))
        assert all(bool(events[0].cached_tokens) == bool(turn) for events in replies)
        prompts = [
            prompt + [event.token for event in events]
            for prompt, events in zip(prompts, replies, strict=True)
        ]
    assert engine.stats().preemptions > preemptions
    assert served.copied("saves") == served.copied("restores") == served.kinds
    assert any(plan.granted for plan in served.plans) and any(plan.revoked for plan in served.plans)


def test_a_new_request_inherits_no_state(served):
    """Known fault 22: a first chunk of one token is taken for decoding, and reads the last owner's state."""
    served.ask(*random_prompts([20, 20, 20, 20]))
    served.ask([5])
    filler, prompt = random_prompts([63, 9], seed=1)
    served.ask(filler, prompt)  # the second pass has one token to spare
    first_chunk = next(span for plan in served.plans for span in plan.spans if span.request_id == "1")
    assert (first_chunk.start, len(first_chunk.tokens)) == (0, 1)


REASONING_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'].split('</think>')[-1] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


def test_a_conversation_whose_template_drops_earlier_reasoning(tmp_path):
    """Known fault 26: no snapshot lies inside the shared prefix, so a hybrid's cache never hits."""
    oracle = save_tiny("qwen3_5_moe", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(REASONING_TEMPLATE)
    messages = [{"role": "system", "content": " ".join(f"Rule {number}." for number in range(240))}]
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    settings = {"max_num_batched_tokens": 512, "max_num_seqs": 1, "cpu_threads": 0}
    turns = []
    with LLM(tmp_path, pool_memory="16MiB", **settings) as llm:
        for question in ("Name three rivers.", "Which of them is the longest?", "And the shortest?"):
            messages.append({"role": "user", "content": question})
            turns += llm.chat(messages, params, use_tqdm=False)
            reasoning = turns[-1].outputs[0].text
            messages.append({"role": "assistant", "content": f"<think>{reasoning}</think>The Nile."})
    first, second, third = turns
    assert len(first.prompt_token_ids) > 2000 and first.num_cached_tokens == 0
    pairs = zip(second.prompt_token_ids, third.prompt_token_ids, strict=False)
    shared = next(index for index, (before, now) in enumerate(pairs) if before != now)
    assert 0.9 * shared <= third.num_cached_tokens <= shared < len(second.prompt_token_ids)
    reply = third.outputs[0].token_ids
    logits = oracle(torch.tensor([third.prompt_token_ids + list(reply)])).logits[0, -len(reply) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(reply)), reply].sum()
    assert third.outputs[0].cumulative_logprob == pytest.approx(float(expected), abs=len(reply) * TOLERANCE)
