"""`rimuru serve` and `LLM` on a tiny checkpoint, against transformers."""

import json
import re

import httpx
import pytest
import torch

from rimuru import LLM, SamplingParams
from tests.support.checkpoints import save_tiny
from tests.support.protocols import AGENT, PROTOCOLS, say_in_two, whole
from tests.support.scripted import events, user
from tests.support.serving import launched, metric, serving

CONTEXT = 64
POOL_BYTES = 4 << 20
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny("qwen3_moe", folder)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny[0], device="cpu", dtype="float32", pool_memory=POOL_BYTES, max_model_len=CONTEXT) as llm:
        yield llm


@pytest.fixture(scope="module")
def http(tiny):
    flags = ["--device", "cpu", "--dtype", "float32", "--pool-memory", "4MiB", "--max-model-len", CONTEXT]
    with serving(tiny[0], *flags) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


def test_offline_tokens_and_logprobs_are_transformers(tiny, llm):
    for result in llm.generate(["the river", [5, 6, 7]], SamplingParams(**GREEDY, logprobs=2)):
        (output,) = result.outputs
        tokens = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
        best = tiny[1](tokens).logits[0, -12:].log_softmax(-1).max(-1)
        assert output.token_ids == best.indices.tolist()
        ours = [table[token].logprob for token, table in zip(output.token_ids, output.logprobs, strict=True)]
        assert ours == pytest.approx(best.values.tolist(), abs=1e-3)
        assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("fields", [GREEDY, GREEDY | {"temperature": 1.5, "top_p": 0.9, "seed": 0}])
def test_the_server_says_what_the_offline_api_does(llm, http, fields):
    (expected,) = llm.chat(user("Name a river."), SamplingParams(**fields))[0].outputs
    body = {"messages": user("Name a river."), "stream": True, **fields}
    chunks = events(http.post("/v1/chat/completions", json=body))
    assert len(chunks) == 12
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == expected.text


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": (1 << 63) - 1, "top_k": (1 << 31) - 1, "seed": (1 << 64) - 1, "temperature": 100},
        {"max_tokens": CONTEXT, "top_p": 1e-300, "seed": -(1 << 63), "temperature": 1e-40, "logprobs": 20},
    ],
)
def test_the_engine_takes_the_ends_of_every_range_and_stops_at_the_context_limit(http, fields):
    answer = http.post("/v1/completions", json={"prompt": [5] * 60, "ignore_eos": True, **fields}).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", CONTEXT)


def choices_of(http, **fields):
    response = http.post("/v1/completions", json={"prompt": "the river", "max_tokens": 40, **fields})
    assert response.status_code == 200, response.text
    return [choice["text"] for choice in response.json()["choices"]]


def test_seeded_choices_differ_from_each_other_and_come_again(http):
    fields = {"temperature": 2, "n": 3, "max_tokens": 8, "ignore_eos": True}
    texts = choices_of(http, seed=0, **fields)
    assert len({*texts, *choices_of(http, seed=1, **fields)}) == 6
    assert choices_of(http, seed=0, **fields) == texts


@pytest.mark.parametrize("fields", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-9}])
def test_a_tiny_temperature_or_top_p_is_greedy(http, fields):
    assert choices_of(http, **GREEDY | {"temperature": 1, "seed": 0} | fields) == choices_of(http, **GREEDY)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-z]{2}"}, r"[0-9]{3}-[a-z]{2}"),
        ({"choice": ["Nile", "Po"]}, "Nile|Po"),
        ({"choice": ['"\x7f\\']}, r'"\x7f\\'),
        ({"json": {"type": "string", "pattern": "^[a-c]{2}$"}}, '"[a-c]{2}"'),
    ],
)
def test_each_choice_of_a_random_model_takes_the_form(http, form, pattern):
    texts = choices_of(http, structured_outputs=form, n=3, seed=0)
    assert [bool(re.fullmatch(pattern, text)) for text in texts] == [True] * 3, texts


def test_a_json_object_is_one(http):
    closing = http.post("/tokenize", json={"prompt": "}", "add_special_tokens": False}).json()["tokens"][-1]
    (text,) = choices_of(http, response_format={"type": "json_object"}, logit_bias={closing: 100}, seed=0)
    assert json.loads(text) == {}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("form", "cause"),
    [({"regex": "(a"}, "regex"), ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems")],
)
def test_a_form_that_does_not_compile_is_a_400(http, form, cause, stream):
    body = {"prompt": "a", "structured_outputs": form, "stream": stream, "n": 2}
    response = http.post("/v1/completions", json=body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_a_hybrid_reuses_nine_tenths_of_the_prompt_before_in_a_ten_turn_tool_loop(agent, tmp_path):
    """The scripted model writes the turns, and the real cache is asked for each prompt."""
    save_tiny("qwen3_5_moe", tmp_path)
    flags = ["--device", "cpu", "--pool-memory", "64MiB", "--chat-template", AGENT.template]
    with (
        serving(tmp_path, *flags, "--hf-overrides", '{"max_position_embeddings": 8192}') as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as real,
    ):
        for protocol in PROTOCOLS:
            rules = protocol.path + "Be brief. " * 150  # a hybrid keeps no state for a short prompt
            body, before = protocol.body(say_in_two(20), system=rules), 0
            for turn in range(11):
                answer = whole(real, protocol, body | protocol.ceiling(1))
                assert protocol.cached(answer) >= 0.9 * before
                before = protocol.reduced(answer)[2][0]
                protocol.add_turn(body, whole(agent, protocol, body), f"result {turn}", f"reminder {turn}")


def test_what_one_message_writes_to_the_cache_the_next_reads(http):
    body = {"messages": user("Name a river."), "cache_salt": "its own"}
    count = http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    first, second = (http.post("/v1/messages", json=body | {"max_tokens": 1}).json()["usage"] for _ in "ab")
    assert first["cache_read_input_tokens"] == second["cache_creation_input_tokens"] == 0
    assert first["cache_creation_input_tokens"] == second["cache_read_input_tokens"] > 0
    assert first["input_tokens"] == second["input_tokens"] == count - second["cache_read_input_tokens"]


def test_the_pool_is_reported(http):
    assert 0 < metric(str(http.base_url).rstrip("/"), "rimuru:pool_bytes", holder="experts") <= POOL_BYTES


def test_an_unknown_architecture_stops_the_start_with_one_message(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "abacus"}')
    with launched(tmp_path) as server:
        assert server.process.wait(120) == 1
        _, message = server.log.splitlines()
        assert message.startswith("rimuru: error: ")
        assert "abacus" in message
