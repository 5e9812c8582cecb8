"""Models without experts, against transformers. On a machine with a GPU these run on it, with graphs on."""

import httpx
import pytest
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoModelForCausalLM, AutoTokenizer

from rimuru import LLM, SamplingParams
from rimuru.cli.main import main
from rimuru.errors import StartupError
from tests.support.checkpoints import DENSE
from tests.support.engines import full_logprobs, harsh_engine, oracle_errors, random_prompts, run
from tests.support.quantised import PROJECTIONS, Gptq, save_quantised
from tests.support.serving import eventually, metric, serving

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, REPLIES = random_prompts([1, 17, 70]), [full_logprobs(count) for count in (20, 5, 9)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in DENSE),
        ("llama", {"memory_policy": "resident"}),
        ("llama", {"memory_policy": "threshold", "expert_loading": "stream"}),
        ("qwen3", {"expert_loading": "demand", "cpu_threads": 1, "kv_offloading_size": 0.01}),
    ],
)
def test_a_dense_model_is_exact_whatever_is_asked_of_its_experts(tiny, family, settings):
    folder, oracle = tiny(family)
    with harsh_engine(folder, pool_memory=4 << 20, max_num_batched_tokens=32, **settings) as engine:
        events, stats = run(engine, PROMPTS, REPLIES), engine.stats()
    assert oracle_errors(oracle, PROMPTS, events).max() < 1e-3
    assert stats.pool_bytes["experts"] == sum(stats.expert_uses.values()) == 0


def test_a_quantised_release(tmp_path):
    oracle = save_quantised("qwen3", tmp_path, Gptq(), PROJECTIONS, intermediate_size=96)
    with harsh_engine(tmp_path, pool_memory=4 << 20, max_num_batched_tokens=32) as engine:
        assert oracle_errors(oracle, PROMPTS, run(engine, PROMPTS, REPLIES)).max() < 1e-3


def test_requests_that_outgrow_the_pool_take_turns(tiny):
    (folder, oracle), prompts = tiny("llama"), random_prompts([150] * 3)
    with harsh_engine(folder, pool_memory=400 << 10, max_num_batched_tokens=256) as engine:
        events = run(engine, prompts, full_logprobs(40))
        assert engine.limits.pool_tokens < 3 * 190
    assert oracle_errors(oracle, prompts, events).max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization": "int8"}, "rounds only routed experts"),
        ({"save_expert_profile": "profile.json"}, "has no experts"),
        ({"memory_policy": "fixed", "resident_experts": 4}, "--resident-experts"),
    ],
)
def test_settings_that_need_experts_are_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause), harsh_engine(tiny("llama")[0], **settings):
        pass


def test_it_is_planned(tiny, capsys):
    assert main(["plan", str(tiny("qwen3")[0])]) == 0
    assert "the model is dense" in capsys.readouterr().out


def test_it_is_served_and_watched(tiny):
    with serving(tiny("llama")[0], "--pool-memory", "4MiB") as url, httpx.Client(trust_env=False) as client:
        body = {"prompt": "the river", "max_tokens": 5, "ignore_eos": True}
        for _ in range(2):  # the second sees the map of experts that the first asked for
            assert client.get(f"{url}/dashboard.json").raise_for_status().json()["experts"] == []
            assert client.post(f"{url}/v1/completions", json=body).json()["usage"]["completion_tokens"] == 5
        eventually(lambda: metric(url, "vllm:generation_tokens_total") == 10)
        assert client.get(f"{url}/dashboard.json").raise_for_status().json()["experts"] == []


@pytest.mark.real_model
def test_smollm2_answers_as_it_does_in_transformers():
    try:
        snapshot_download(SMOLLM, allow_patterns="config.json")
    except HfHubHTTPError as error:
        pytest.skip(f"this hub or mirror does not list the model: {error}")
    chat = [{"role": "user", "content": "What is the capital of Norway? Réponds en 3 mots 🙂"}]
    with LLM(SMOLLM, dtype="float32", pool_memory="256MiB", max_num_batched_tokens=32) as llm:
        (result,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=12, logprobs=0))
    prompt = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(chat, add_generation_prompt=True)
    assert result.prompt_token_ids == prompt["input_ids"]
    (reply,), oracle = result.outputs, AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    with torch.inference_mode():
        logits = oracle(torch.tensor([result.prompt_token_ids + reply.token_ids[:-1]])).logits[0]
    best = logits[-len(reply.token_ids) :].log_softmax(-1).max(-1)
    assert reply.token_ids == best.indices.tolist()
    found = [step[token].logprob for step, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    assert found == pytest.approx(best.values.tolist(), abs=1e-3)
    assert "Oslo" in reply.text
