"""Real weights in float32, with fewer than half the experts in the pool."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.scripted import user
from tests.support.serving import ROOT, metric, serving

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERT_BYTES = 24 * 32 * 3 * 1024 * 512 * 4
CONVERSATIONS = ROOT.parent / "shared" / "data" / "sharegpt.json"
REPLY_TOKENS = 24
WEATHER = {"name": "get_weather", "description": "Gives the temperature in a city."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_QUESTION, WEATHER_RESULT = "What is the temperature in Oslo?", '{"celsius": 17}'


class Capital(BaseModel):
    city: str
    continent: Literal["Asia", "Europe"]


@pytest.fixture(scope="module")
def url():
    with serving(
        GRANITE, "--device", "cpu", "--dtype", "float32", "--pool-memory", "2GiB", timeout=1500
    ) as url:
        yield url


@pytest.fixture
def openai_api(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as api:
        yield api


@pytest.fixture
def anthropic_api(url):
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as api:
        yield api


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
    questions = [text for text in firsts if len(text) < 400][:10]
    with ThreadPoolExecutor(len(questions)) as clients:
        answers = list(clients.map(lambda question: ask(url, question), questions))

    tokenizer = AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    oracle = AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    replies = oracle.generate(**batch, do_sample=False, max_new_tokens=REPLY_TOKENS)[
        :, -REPLY_TOKENS:
    ].tolist()

    assert len(answers) == 10
    for answer, mask, reply in zip(answers, batch["attention_mask"], replies, strict=True):
        if tokenizer.eos_token_id in reply:
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (mask.sum(), len(reply))
        tokens = [bytes(entry.bytes).decode(errors="replace") for entry in answer.choices[0].logprobs.content]
        assert tokens == [tokenizer.decode([token]) for token in reply]


def test_openais_client_makes_a_tool_round_trip(openai_api):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    fields = {"model": GRANITE, "tools": tools, "temperature": 0, "max_tokens": 40}
    messages = user(WEATHER_QUESTION)
    with openai_api.chat.completions.stream(messages=messages, **fields) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER_RESULT}]
    assert "17" in openai_api.chat.completions.create(messages=messages, **fields).choices[0].message.content


def test_anthropics_client_makes_a_round_trip_with_a_forced_call(anthropic_api):
    tools = [WEATHER | {"input_schema": CITY}]
    fields = {"model": GRANITE, "tools": tools, "extra_body": {"temperature": 0}, "max_tokens": 40}
    messages = user(WEATHER_QUESTION)
    choice = {"type": "tool", "name": "get_weather"}
    (call,) = anthropic_api.messages.create(messages=messages, tool_choice=choice, **fields).content
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER_RESULT}
    messages += [{"role": "assistant", "content": [call]}, *user([result])]
    with anthropic_api.messages.stream(messages=messages, **fields) as stream:
        assert "17" in stream.get_final_text()


def test_an_answer_is_bound_to_a_schema_in_each_protocol(openai_api, anthropic_api):
    messages = user("What is the capital of France?")
    fields = {"model": GRANITE, "extra_body": {"temperature": 0}}
    asked = fields | {"messages": messages, "max_tokens": 40}
    with ThreadPoolExecutor() as clients:
        chat = clients.submit(openai_api.chat.completions.parse, response_format=Capital, **asked)
        message = clients.submit(anthropic_api.messages.parse, output_format=Capital, **asked)
        response = openai_api.responses.parse(
            input=messages, text_format=Capital, max_output_tokens=40, **fields
        )
    answers = [
        chat.result().choices[0].message.parsed,
        message.result().parsed_output,
        response.output_parsed,
    ]
    assert answers == [Capital(city="Paris", continent="Europe")] * 3
