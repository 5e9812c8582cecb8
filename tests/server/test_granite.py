"""Real weights in float32, with fewer than half the experts in the pool, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.serving import ROOT, metric, serving

openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERT_BYTES = 24 * 32 * 3 * 1024 * 512 * 4
CONVERSATIONS = ROOT.parent / "shared" / "data" / "sharegpt.json"
REPLY_TOKENS = 24


@pytest.fixture(scope="module")
def url():
    with serving(
        GRANITE, "--device", "cpu", "--dtype", "float32", "--pool-memory", "2GiB", timeout=1500
    ) as url:
        yield url


def ask(url, question):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(
            model=GRANITE, messages=messages, temperature=0, max_tokens=REPLY_TOKENS, logprobs=True
        )


def test_it_answers_with_most_experts_on_the_host(url):
    assert "Paris" in ask(url, "What is the capital of France?").choices[0].message.content
    assert metric(url, "rimuru:pool_bytes", holder="experts") < EXPERT_BYTES / 2
    assert metric(url, "rimuru:expert_uses_total", lane="fetch") > 0


@pytest.mark.skipif(not CONVERSATIONS.exists(), reason="needs the ShareGPT sample")
def test_greedy_tokens_equal_transformers_on_real_prompts(url):
    firsts = (record["conversations"][0]["value"] for record in json.loads(CONVERSATIONS.read_text()))
    questions = [text for text in firsts if len(text) < 400][:20]
    with ThreadPoolExecutor(len(questions)) as clients:
        answers = list(clients.map(lambda question: ask(url, question), questions))

    tokenizer = AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    oracle = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    replies = oracle.generate(**batch, do_sample=False, max_new_tokens=REPLY_TOKENS)[
        :, -REPLY_TOKENS:
    ].tolist()

    assert len(answers) == 20
    for answer, mask, reply in zip(answers, batch["attention_mask"], replies, strict=True):
        if tokenizer.eos_token_id in reply:
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (mask.sum(), len(reply))
        tokens = [bytes(entry.bytes).decode(errors="replace") for entry in answer.choices[0].logprobs.content]
        assert tokens == [tokenizer.decode([token]) for token in reply]
