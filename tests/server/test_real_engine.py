"""`rimuru serve` and `LLM` on a tiny checkpoint, against transformers."""

import httpx
import pytest
import torch

from rimuru import LLM, SamplingParams
from tests.support.checkpoints import save_tiny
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


def test_the_pool_is_reported(http):
    assert 0 < metric(str(http.base_url).rstrip("/"), "rimuru:pool_bytes", holder="experts") <= POOL_BYTES


def test_an_unknown_architecture_stops_the_start_with_one_message(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "abacus"}')
    with launched(tmp_path) as server:
        assert server.process.wait(120) == 1
        _, message = server.log.splitlines()
        assert message.startswith("rimuru: error: ")
        assert "abacus" in message
