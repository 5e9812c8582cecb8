"""Real weights in Q4_K_M, as llama.cpp makes them. RIMURU_GRANITE_GGUF may name a file that it has made."""

import math
import os
import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from rimuru import LLM, SamplingParams
from tests.support import llama_cpp
from tests.support.serving import ROOT, serving

openai = pytest.importorskip("openai")
pytestmark = [llama_cpp.needs_llama_cpp, pytest.mark.real_model, pytest.mark.timeout(3600)]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHUNKS, LENGTH = 8, 512


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    if made := os.environ.get("RIMURU_GRANITE_GGUF"):
        return Path(made)
    folder = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    return llama_cpp.quantise(
        llama_cpp.convert(folder, tmp_path_factory.mktemp("g") / "m.gguf", kind="bf16"), "Q4_K_M"
    )


def test_it_answers_the_openai_client(path):
    with (
        serving(str(path), "--pool-memory", "512MiB", "--max-model-len", "1024") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as api,
    ):
        messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
        reply = api.chat.completions.create(model=str(path), messages=messages, temperature=0, max_tokens=40)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"


def test_its_perplexity_is_llama_cpps(path):
    """llama.cpp scores the second half of each chunk, and reads a special token's spelling as text."""
    page = ROOT / "docs" / "api.md"
    flags = "-m", path, "-f", page, "-c", LENGTH, "-b", LENGTH, "--chunks", CHUNKS, "--no-escape", "-t", 1
    result = llama_cpp.program("perplexity", *flags)
    theirs = float(re.search(rb"PPL = ([0-9.]+)", result.stdout + result.stderr)[1])
    tokens = llama_cpp.tokens(path, page.read_text(), "--no-parse-special")
    chunks = [tokens[start : start + LENGTH] for start in range(0, CHUNKS * LENGTH, LENGTH)]
    with LLM(path, pool_memory="1GiB", max_model_len=2 * LENGTH) as llm:
        outputs = llm.generate(
            [{"prompt_token_ids": each} for each in chunks], SamplingParams(max_tokens=1, prompt_logprobs=0)
        )
    scores = [
        output.prompt_logprobs[place][chunk[place]].logprob
        for chunk, output in zip(chunks, outputs, strict=True)
        for place in range(LENGTH // 2 + 1, LENGTH)
    ]
    ours = math.exp(-sum(scores) / len(scores))
    print(f"perplexity {ours:.4f} here and {theirs:.4f} in llama.cpp, over {len(scores)} tokens")
    assert ours == pytest.approx(theirs, rel=0.01)
