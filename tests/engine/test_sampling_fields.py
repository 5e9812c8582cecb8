"""Every sampling field on a real engine, which runs on a GPU where there is one."""

import dataclasses
import json
import math
import re
import threading
from collections import Counter, defaultdict
from contextlib import closing
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru import LLM, SamplingParams, StructuredOutputsParams
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.engine.runner.warmup import SAMPLERS
from rimuru.engine.sample import grammars, logits_processors, sampler
from rimuru.errors import RequestError
from rimuru.records import FAILED_GRAMMAR, INVALID_GRAMMAR, MODEL_FAULT, Refused
from rimuru.utils.units import MIB
from tests.support.checkpoints import END_TOKEN, save_tiny
from tests.support.engines import harsh_engine, pool_memory, random_prompts

ON_GPU = torch.cuda.is_available()
FAMILY = "qwen3_moe" if ON_GPU else "qwen3_5_moe"  # a hybrid's kernels take minutes to compile
TOLERANCE = 0.02 if ON_GPU else 1e-3
WIDE_VOCABULARY = 151_936 if ON_GPU else 2_001
OVERFLOWING = 297  # the one token whose activations float16 cannot hold
SCHEMA = {
    "type": "object",
    "properties": {"river": {"enum": ["Nile", "Pó"]}, "km": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["river", "km"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def oracle(tiny):
    return tiny(FAMILY)[1]


@pytest.fixture(scope="module")
def engine(tiny):
    """Its steps are short and its pool is small, so prompts are cut and requests are preempted."""
    folder = tiny(FAMILY)[0]
    memory = pool_memory(folder, 160, states=4)
    with harsh_engine(folder, pool_memory=memory, max_num_batched_tokens=32, kv_offloading_size=0.01) as made:
        assert bool(made._runner._graphs) == ON_GPU
        if not ON_GPU:  # as with graphs, a pass is queued before the last step's tokens are read
            made._runner.replays_graph = lambda plan: True
        yield made


@pytest.fixture(scope="module")
def llm(tiny, engine):
    with mock.patch("rimuru.llm.llm.open_engine", return_value=engine):
        return LLM(tiny(FAMILY)[0])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """An engine in float16, with long passes, and on a GPU a real model's vocabulary."""
    folder = tmp_path_factory.mktemp("wide")
    save_tiny("qwen3_moe", folder, vocab_size=WIDE_VOCABULARY, max_position_embeddings=16384)
    weights = load_file(folder / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0], embedding[OVERFLOWING, 0] = 0, 100
    weights["model.layers.0.input_layernorm.weight"][0] = 60_000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = EngineConfig(
        dtype="float16", pool_memory=64 * MIB, max_num_seqs=32, cpu_threads=0, kv_offloading_size=0
    )
    config = dataclasses.replace(config, gpu_memory_utilization=0.5)
    with closing(Engine(Checkpoint(str(folder)), config)) as made:
        yield made


def serve(engine, prompts, params, each_step=None):
    """Adds all at once. Returns each request's events, and last its `Refused` if it has one."""
    updates = defaultdict(list)

    def emit(update):
        for event in [update] if isinstance(update, Refused) else update:
            updates[int(event.request_id)].append(event)

    for index, prompt in enumerate(prompts):
        engine.add(str(index), prompt, params[index] if isinstance(params, list) else params)
    while engine.step(emit):
        if each_step:
            each_step(updates)
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.kv_usage) == (0, 0, 0)
    return [updates[index] for index in range(len(prompts))]


def tokens(events):
    return [event.token for event in events]


def long(max_tokens=24, **fields):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | fields, max_tokens=max_tokens)


def shaped(max_tokens=200, seed=0, **form):
    return SamplingParams(
        seed=seed, max_tokens=max_tokens, structured_outputs=StructuredOutputsParams(**form)
    )


def oracle_logits(oracle, sequence):
    return oracle(torch.tensor([sequence])).logits[0]


def penalised(logits, prompt, reply, params):
    logits = logits.clone()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *reply}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(reply).items():
        logits[token] -= params.presence_penalty + params.frequency_penalty * count
    return logits


def test_penalties_count_every_token_up_to_the_last(engine, oracle, monkeypatch):
    monkeypatch.setattr(logits_processors, "EDITS_AT_ONCE", 50)
    monkeypatch.setattr(engine.speculator, "settings", None)  # or some end before the pool is full
    few = dict.fromkeys(range(6), 9.0)  # or a random model would seldom repeat itself
    params = [
        long(40, logit_bias=few, presence_penalty=2),
        long(40, logit_bias=few, frequency_penalty=0.7, logprobs=1),
        long(40),
        long(40, logit_bias=few, repetition_penalty=1.8, presence_penalty=-1, frequency_penalty=0.3),
        long(40, repetition_penalty=0.4),
        long(40, frequency_penalty=-2, temperature=1, top_k=1),
    ]
    prompts, before = random_prompts([5, 40, 9, 33, 70, 1]), engine.stats().preemptions
    replies = serve(engine, prompts, params)
    assert engine.stats().preemptions > before
    for prompt, events, asked in zip(prompts, replies, params, strict=True):
        reply = tokens(events)
        raw = oracle_logits(oracle, prompt + reply)[len(prompt) - 1 :]
        assert len(reply) == 40
        for count, event in enumerate(events):
            logits = penalised(raw[count], prompt, reply[:count], asked)
            assert logits.max() - logits[event.token] < TOLERANCE
            if asked.logprobs:
                own = raw[count].log_softmax(-1)[event.token].item()
                assert event.logprobs.chosen == pytest.approx(own, abs=TOLERANCE)


def test_min_p_keeps_the_tokens_near_the_likeliest_at_that_temperature(engine):
    params = [long(60, temperature=2, min_p=min_p, seed=1, logprobs=1) for min_p in (0.3, 0)]
    cut, free = (
        [math.exp((event.logprobs.chosen - event.logprobs.top[0][1]) / 2) for event in events]
        for events in serve(engine, [[7, 8]] * 2, params)
    )
    assert min(free) < 0.3 - 1e-3 < min(cut) < 0.4


def test_min_tokens_holds_off_end_tokens_and_stop_tokens(engine):
    eager = {"temperature": 0, "logit_bias": {END_TOKEN: 100, 5: 50}}
    params = [
        SamplingParams(**eager),
        SamplingParams(**eager, min_tokens=3),
        SamplingParams(**eager, min_tokens=3, stop_token_ids=[5]),
        SamplingParams(**eager, min_tokens=3, max_tokens=4, ignore_eos=True),
    ]
    at_once, later, stopped, ignored = map(tokens, serve(engine, [[7]] * 4, params))
    assert (at_once, later, ignored) == ([END_TOKEN], [5, 5, 5, END_TOKEN], [END_TOKEN] * 4)
    assert len(stopped) == 4 and not {5, END_TOKEN} & set(stopped[:3])


def test_choices_differ_and_each_is_the_same_alone(llm):
    params = long(16, n=3, seed=5, temperature=1, presence_penalty=0.5, prompt_logprobs=0)
    (result,) = llm.generate("the rain", params, use_tqdm=False)
    replies = [tuple(output.token_ids) for output in result.outputs]
    assert [output.index for output in result.outputs] == [0, 1, 2]
    assert len(set(replies)) == 3
    for index, reply in enumerate(replies):
        (alone,) = llm.generate("the rain", params.for_choice(index), use_tqdm=False)
        assert tuple(alone.outputs[0].token_ids) == reply
    assert result.prompt_logprobs[0] is None
    assert [[*table] for table in result.prompt_logprobs[1:]] == [[t] for t in result.prompt_token_ids[1:]]


@pytest.mark.parametrize("fields", [{}, {"repetition_penalty": 1.3, "min_p": 0.01}])
def test_a_seed_draws_the_same_alone_and_among_others_after_preemption(engine, fields):
    prompts, mine = (
        random_prompts([20] * 8, seed=1),
        [long(40, temperature=1, seed=s, **fields) for s in (0, 1)],
    )
    alone = [tokens(serve(engine, prompts[-1:], params)[0]) for params in mine]
    before = engine.stats().preemptions
    others = [long(60, temperature=1), long(60, frequency_penalty=1)] * 3 + [shaped(regex="[a-z]{50}")]
    crowded = serve(engine, prompts, [*others, mine[0]])
    assert engine.stats().preemptions > before
    assert tokens(crowded[-1]) == alone[0] != alone[1]


def test_tiny_settings_are_greedy_and_harm_no_neighbour(engine):
    tiny_ones = [{"temperature": 1e-4}, {"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-9}]
    params = [long(8, **fields, min_p=min_p) for fields in tiny_ones for min_p in (0, 0.5)]
    neighbour = long(8, temperature=1, seed=2)
    *replies, beside = serve(engine, [[3, 4]] * 7, [*params, neighbour])
    greedy, alone = serve(engine, [[3, 4]] * 2, [long(8), neighbour])
    assert [tokens(reply) for reply in replies] == [tokens(greedy)] * 6
    assert tokens(beside) == tokens(alone)


def check_prompt_logprobs(oracle, prompt, events, alternatives):
    expected = oracle_logits(oracle, prompt).log_softmax(-1)
    first, *found = events[0].prompt_logprobs
    assert first is None and events[0].cached_tokens == 0
    assert [event.prompt_logprobs for event in events[1:]] == [None] * (len(events) - 1)
    for row, token, logprobs in zip(expected[:-1], prompt[1:], found, strict=True):
        assert logprobs.chosen == pytest.approx(row[token].item(), abs=TOLERANCE)
        assert (row > row[token] + TOLERANCE).sum() < logprobs.rank <= (row > row[token] - TOLERANCE).sum()
        best = row.topk(alternatives).values.tolist()
        assert [value for _, value in logprobs.top] == pytest.approx(best, abs=TOLERANCE)
        assert [row[other].item() for other, _ in logprobs.top] == pytest.approx(best, abs=TOLERANCE)


def test_prompt_logprobs_are_whole_though_the_prompt_is_cut_and_cached(engine, oracle, monkeypatch):
    monkeypatch.setattr(sampler, "LOGIT_ROWS", 20)
    monkeypatch.setattr("rimuru.scheduler.prefix.cache.is_worthwhile", lambda *positions: True)
    prompts, counts = random_prompts([97, 1, 2, 33], seed=2), [3, 1, 0, 20]
    serve(engine, prompts[:1], long(1))
    assert serve(engine, prompts[:1], long(1))[0][0].cached_tokens > 0
    replies = serve(engine, prompts, [long(3, prompt_logprobs=count) for count in counts])
    for prompt, events, count in zip(prompts, replies, counts, strict=True):
        check_prompt_logprobs(oracle, prompt, events, count)


def test_prompt_logprobs_survive_preemption_within_the_prompt(engine, oracle):
    """The younger request leaves the older ones so little room that they outgrow it while it is read."""
    older, interrupted = 3, []

    def watch(updates):
        request = engine._scheduler._requests.get(str(older))
        if request and not request.pages and 0 < request.skippable < request.prompt_length:
            interrupted.append(request.skippable)

    scheduler = engine._scheduler
    narrow = dataclasses.replace(scheduler._limits, max_num_batched_tokens=older + 1)
    length = min(scheduler.pool_tokens // 2, 90)
    prompts = random_prompts([1] * older + [length], seed=3)
    with mock.patch.object(scheduler, "_limits", narrow):
        replies = serve(engine, prompts, [long(length)] * older + [long(2, prompt_logprobs=2)], watch)
    assert interrupted
    check_prompt_logprobs(oracle, prompts[-1], replies[-1], 2)


@pytest.mark.parametrize(
    ("form", "holds"),
    [
        ({"json": SCHEMA}, lambda text: 1 <= json.loads(text)["km"] <= 99 and len(json.loads(text)) == 2),
        ({"regex": r"[a-f]{3}/\d\d é"}, lambda text: re.fullmatch(r"[a-f]{3}/\d\d é", text)),
        ({"choice": ['a "b"', "c\n|d", "🦀"]}, lambda text: text in ('a "b"', "c\n|d", "🦀")),
        (
            {"grammar": '\ufeffstart: "(" x ")"\r\nx: "on" | "off"\r\n'},
            lambda text: text in ("(on)", "(off)"),
        ),
    ],
    ids=["json", "regex", "choice", "grammar"],
)
def test_replies_take_the_form_asked_for(llm, form, holds):
    params = shaped(**form)
    params.n, params.logit_bias = 4, dict.fromkeys(llm.get_tokenizer().encode(" \n\t\r"), -5)
    for output in llm.generate("the", params, use_tqdm=False)[0].outputs:
        assert output.finish_reason == "stop" and holds(output.text), output.text


def test_a_json_object_cannot_be_padded_for_ever(llm):
    space, closing_brace = llm.get_tokenizer().encode(" }")
    params = shaped(json_object=True)
    params.logit_bias = {space: 100, closing_brace: 50}
    assert llm.generate("the", params, use_tqdm=False)[0].outputs[0].text == "{" + " " * 40 + "}"


def test_a_grammar_ends_the_reply_whatever_else_is_asked(llm):
    def reply(**fields):
        form = StructuredOutputsParams(regex="x{1,5}")
        params = SamplingParams(temperature=0, logit_bias={END_TOKEN: 100}, structured_outputs=form, **fields)
        output = llm.generate("the", params, use_tqdm=False)[0].outputs[0]
        return output.text, output.finish_reason

    assert (reply(), reply(min_tokens=3)) == (("x", "stop"), ("xxx", "stop"))
    assert reply(min_tokens=9) == reply(ignore_eos=True) == ("xxxxx", "stop")


def test_a_reply_is_free_until_the_awaited_tokens(llm):
    def reply(params):
        return llm.generate("the", params, use_tqdm=False)[0].outputs[0].token_ids

    free = reply(SamplingParams(seed=0, max_tokens=12))
    bound = reply(shaped(regex="[0-9]{4}", after_tokens=free[5:7]))
    assert bound[:7] == free[:7] and re.fullmatch(r"\d{4}", llm.get_tokenizer().decode(bound[7:-1]))
    assert reply(shaped(12, regex="[0-9]{4}", after_tokens=[free[5], free[7]])) == free


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "start: R0\n" + "".join(f'R{i}: R{i + 1} "a"\n' for i in range(20_000))}, "too deeply"),
    ],
    ids=["keyword", "reference", "regex", "rule", "depth"],
)
def test_a_grammar_that_does_not_compile_is_refused_alone(engine, llm, form, cause):
    (refused,), beside = serve(engine, [[1], [2]], [shaped(**form), long(4)])
    assert (refused.code, refused.param) == (INVALID_GRAMMAR, "structured_outputs")
    assert cause in refused.message and len(beside) == 4
    with pytest.raises(RequestError, match="cannot be compiled"):
        llm.generate("the", shaped(**form), use_tqdm=False)


def test_a_grammar_that_forces_a_huge_text_is_followed_a_token_at_a_time(llm):
    params = shaped(5, regex="x((a{1000}){1000}){10}")
    assert llm.generate("the", params, use_tqdm=False)[0].outputs[0].text == "xaaaa"


def test_others_are_served_while_a_grammar_compiles(engine, monkeypatch):
    gate, lark = threading.Event(), grammars._lark
    monkeypatch.setattr(grammars, "_lark", lambda form: gate.wait(60) and lark(form))

    def open_once_the_other_has_ended(updates):
        if len(updates[2]) == 10 and not gate.is_set():
            assert engine.stats().waiting == 2
            engine.abort("1")
            gate.set()

    params = [shaped(choice=["x"]), shaped(choice=["y"]), long(10)]
    waited, aborted, _ = serve(engine, [[1]] * 3, params, open_once_the_other_has_ended)
    assert gate.is_set() and (len(waited), aborted) == (2, [])


@pytest.mark.parametrize(("slow", "is_known"), [("sssssssss", False), ("abcdefghi", True)])
def test_slow_grammars_hold_up_no_other_grammar(engine, monkeypatch, slow, is_known):
    """One grammar takes one thread for all its requests, and one that is known already needs none."""
    quick, gate, lark, compiled = shaped(choice=[f"Q{is_known}"]), threading.Event(), grammars._lark, []
    if is_known:
        serve(engine, [[1]], quick)

    def held(form):
        compiled.append(form.choice[0])
        assert form.choice[0] not in slow or gate.wait(10)
        return lark(form)

    def open_once_the_quick_one_has_begun(updates):
        if updates[len(slow)] and not gate.is_set():
            engine.abort("0")
            engine.abort("8")
            gate.set()

    monkeypatch.setattr(grammars, "_lark", held)
    params = [*(shaped(choice=[letter]) for letter in slow), quick]
    replies = serve(engine, [[1]] * len(params), params, open_once_the_quick_one_has_begun)
    assert [len(events) for events in replies[:-1]] == [0, *[2] * 7, 0]
    assert sorted(compiled) == (list("abcdefgh") if is_known else ["QFalse", "s"])


def test_a_grammar_that_fails_midway_ends_only_its_request(engine, llm):
    explosive = shaped(grammar='start: "xy" e\ne: ' + " | ".join(f'"z" "{i}" e' for i in range(2500)))
    (*events, refused), beside = serve(engine, [[1], [2]], [explosive, shaped(regex="x{30}")])
    assert events and refused.code == FAILED_GRAMMAR and len(beside) == 31
    output = llm.generate("the", explosive, use_tqdm=False)[0].outputs[0]
    assert (output.text[:1], output.finish_reason, output.stop_reason) == ("x", "error", refused.message)


def test_a_peek_shows_the_resident_experts_once(engine):
    serve(engine, [], [])  # `LLM` returns before an idle engine has filled its empty slots
    assert engine.stats().expert_map is None
    engine.peek()
    per_layer, resident = engine.stats().expert_map
    cache = engine._runner.cache
    assert (per_layer, len(resident), sum(resident)) == (8, cache.layout.total, cache.slots)
    assert engine.stats().expert_map is None


def test_a_long_prompt_s_logprobs_take_no_more_memory_than_the_warm_up(wide):
    """8,192 rows of a real model's logits would be 4.6 GiB."""
    model, length = wide._runner._model, 8192 if ON_GPU else 1024
    torch.cuda.empty_cache()
    wide._runner._sampler.dummy_run(wide._runner._hidden, SAMPLERS[:32])  # as when the pool was sized
    held = torch.cuda.memory_reserved()
    fields = {"repetition_penalty": 1.1, "min_p": 0.1, "logprobs": 20}
    fields |= {"structured_outputs": StructuredOutputsParams(regex="[a-z]{99}")}
    params = [long(1, prompt_logprobs=20), *(long(30, temperature=t, **fields) for t in [0, 1] * 16)]
    with mock.patch.object(model, "logits", wraps=model.logits) as logits:
        scored, *others = serve(wide, random_prompts([length] + [8] * 32), params)
    assert len(scored[0].prompt_logprobs) == length and scored[0].prefill_seconds > 0
    assert {len(events) for events in others} == {30}
    assert max(len(call.args[0]) for call in logits.call_args_list) == sampler.LOGIT_ROWS
    assert torch.cuda.memory_reserved() - held <= 32 * MIB


def test_too_many_prompt_logprobs_are_refused(wide):
    with pytest.raises(RequestError, match="ask for fewer alternatives"):
        wide.add("0", [1] * 13_000, long(prompt_logprobs=20))


def test_an_overflow_ends_its_request_with_the_remedy_and_no_other(wide):
    bad, good = [1, OVERFLOWING, 2], [1, 2, 3]
    params = [long(), long(temperature=1, logprobs=2), long(prompt_logprobs=1), shaped(regex="a+")]
    midway = long(logit_bias={OVERFLOWING: 100})
    *at_once, (event, later), beside = serve(wide, [bad] * 4 + [good] * 2, [*params, midway, long(6)])
    assert event.token == OVERFLOWING and [len(updates) for updates in at_once] == [1] * 4
    for refused in [later, *(updates[0] for updates in at_once)]:
        assert refused.code == MODEL_FAULT and "--dtype bfloat16" in refused.message
    assert [event.finish_reason for event in beside] == [None] * 5 + ["length"]
