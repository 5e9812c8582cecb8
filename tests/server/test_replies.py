import json
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from tests.support.scripted import BOS, CACHED_TOKENS, EOS, events, say, user

CRAB = [b"\xf0\x9f", b"\xa6", b"\x80"]


class Completions:
    path = "/v1/completions"

    def body(self, order, **fields):
        return {"prompt": order, **fields}

    def text(self, choice):
        return choice["text"]


class Chat:
    path = "/v1/chat/completions"

    def body(self, order, **fields):
        return {"messages": user(order), **fields}

    def text(self, choice):
        return (choice.get("delta") or choice["message"])["content"]


both_routes = pytest.mark.parametrize("route", [Completions(), Chat()], ids=["completions", "chat"])


def told(client, route, **fields):
    """What the engine was given."""
    answer = client.post(route.path, json=route.body("tell;", **{"max_tokens": 1000, **fields})).json()
    return json.loads(route.text(answer["choices"][0]))


@both_routes
@pytest.mark.parametrize(
    ("script", "fields", "pieces", "reason"),
    [
        (["hi"], {}, ["h", "i", ""], "stop"),
        ([], {}, [""], "stop"),
        (["hi"], {"max_tokens": 1}, ["h"], "length"),
        (["red E", "ND", "! blue"], {"stop": ["END!"]}, ["red ", "", ""], "stop"),
        (["red E", "ND"], {"stop": "END!", "max_tokens": 2}, ["red ", "END"], "length"),
        (["red E", "ND"], {"stop": "END!"}, ["red ", "", "END"], "stop"),
        (["red E", "ND"], {"stop": "END", "max_tokens": 2}, ["red ", ""], "stop"),
        (["red E", "x"], {"stop": "END!"}, ["red ", "Ex", ""], "stop"),
        (
            ["red E", "ND", "! blue"],
            {"stop": "END!", "include_stop_str_in_output": True},
            ["red ", "", "END!"],
            "stop",
        ),
        (["a", BOS], {"skip_special_tokens": False}, ["a", "<s>", ""], "stop"),
        (["abc"], {"stop_token_ids": [ord("b")]}, ["a", ""], "stop"),
        (["a", EOS, "b"], {"ignore_eos": True, "max_tokens": 3}, ["a", "", "b"], "length"),
        (CRAB, {}, ["", "", "\N{CRAB}", ""], "stop"),
        (CRAB, {"max_tokens": 2}, ["", "\N{REPLACEMENT CHARACTER}"], "length"),
        (["\N{LINE SEPARATOR}"], {}, ["", "", "\N{LINE SEPARATOR}", ""], "stop"),
    ],
)
def test_a_stream_has_a_chunk_for_each_token_and_equals_the_whole_reply(
    client, route, script, fields, pieces, reason
):
    response = client.post(route.path, json=route.body(say(*script), stream=True, **fields))
    chunks = [chunk["choices"][0] for chunk in events(response)]
    assert response.text.isascii()
    assert list(map(route.text, chunks)) == pieces
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(pieces) - 1) + [reason]

    whole = client.post(route.path, json=route.body(say(*script), **fields)).json()
    (choice,) = whole["choices"]
    assert (route.text(choice), choice["finish_reason"]) == ("".join(pieces), reason)
    assert whole["usage"]["completion_tokens"] == len(pieces)


@both_routes
def test_usage_comes_in_one_last_chunk_and_only_when_asked(client, route):
    def stream(options):
        return events(
            client.post(route.path, json=route.body(say("hi"), stream=True, stream_options=options))
        )

    *tokens, last = stream({"include_usage": True})
    assert [chunk["usage"] for chunk in tokens] == [None] * 3
    assert last["choices"] == []
    assert last["usage"] == client.post(route.path, json=route.body(say("hi"))).json()["usage"]
    for options in ({}, None, {"include_usage": False}, {"include_usage": None}):
        assert ["usage" in chunk for chunk in stream(options)] == [False] * 3


@both_routes
def test_sampling_fields_reach_the_engine(client, route):
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 0, "stop": ["\n"], "stop_token_ids": [3]}
    fields |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5, "min_p": 0.1}
    fields |= {"min_tokens": 2, "logit_bias": {"5": -100}}
    assert fields.items() <= told(client, route, **fields).items()
    assert 0 < told(client, route, top_p=0)["top_p"] < 1e-6


@both_routes
@pytest.mark.parametrize(
    ("fields", "form"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
            {"json": "{}"},
        ),
        ({"structured_outputs": {"json": {"type": "object"}}}, {"json": '{"type":"object"}'}),
        ({"structured_outputs": {"choice": ["a"]}, "response_format": {"type": "text"}}, {"choice": ["a"]}),
        ({"guided_json": "{}"}, {"json": "{}"}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
    ],
)
def test_each_way_to_ask_for_a_form_reaches_the_engine(client, route, fields, form):
    given = told(client, route, **fields)["structured_outputs"]
    assert given.pop("strict") == ("json_schema" not in fields.get("response_format", ()))
    assert {name: value for name, value in given.items() if value is not None} == form


@both_routes
def test_each_of_n_choices_has_its_own_seed_and_the_prompt_counts_once(client, route):
    body = route.body("tell;", n=3, seed=5, max_tokens=1000)
    whole = client.post(route.path, json=body).json()
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2]
    texts = list(map(route.text, whole["choices"]))
    given = list(map(json.loads, texts))
    assert given[0]["seed"] == 5
    assert len({each["seed"] for each in given}) == 3
    assert whole["usage"]["prompt_tokens"] == len(given[0]["prompt"])
    assert whole["usage"]["prompt_tokens_details"]["cached_tokens"] == CACHED_TOKENS
    assert whole["usage"]["completion_tokens"] == sum(len(text) + 1 for text in texts)

    streamed = ["", "", ""]
    for chunk in events(client.post(route.path, json=body | {"stream": True})):
        (choice,) = chunk["choices"]
        streamed[choice["index"]] += route.text(choice) + (choice["finish_reason"] or "")
    assert streamed == [f"{text}stop" for text in texts]


@both_routes
def test_usage_may_be_asked_for_in_every_chunk(client, route):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(client.post(route.path, json=route.body(say("hi"), stream=True, stream_options=options)))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


@pytest.mark.parametrize("prompt", [say("hi"), [BOS, *say("hi").encode()]], ids=["text", "ids"])
def test_echo_puts_the_prompt_and_its_logprobs_before_every_choice(client, prompt):
    order = say("hi")
    opening = "" if prompt == order else "<s>"  # shown only where the user gave it
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "n": 2}
    for choice in client.post(Completions.path, json=body).json()["choices"]:
        assert choice["text"] == f"{opening}{order}hi"
        assert choice["logprobs"]["tokens"] == ["<s>", *order, "h", "i", "</s>"]
        assert choice["logprobs"]["token_logprobs"] == [None, *[-3.0] * len(order), -2.0, -2.0, -2.0]
        assert choice["logprobs"]["text_offset"] == [0, *range(len(opening), len(opening + order) + 3)]
    chunks = [
        chunk["choices"][0] for chunk in events(client.post(Completions.path, json=body | {"stream": True}))
    ]
    second = [chunk for chunk in chunks if chunk["index"] == 1]
    assert "".join(chunk["text"] for chunk in second) == choice["text"]
    for name, values in choice["logprobs"].items():
        assert [value for chunk in second for value in chunk["logprobs"][name]] == values


def test_echo_with_no_tokens_scores_the_prompt_alone(client):
    answer = client.post(
        Completions.path, json={"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 0}
    ).json()
    (choice,) = answer["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("ab", [None, -3.0, -3.0])
    assert (choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", 0)


def test_prompt_logprobs_come_in_vllms_shape(client):
    answer = client.post(Completions.path, json={"prompt": "a", "prompt_logprobs": 1}).json()
    assert answer["choices"][0]["prompt_logprobs"] == [
        None,
        {
            "97": {"logprob": -3.0, "rank": 5, "decoded_token": "a"},
            "120": {"logprob": -0.25, "rank": 1, "decoded_token": "x"},
        },
    ]
    answer = client.post(Chat.path, json=Chat().body(say(), prompt_logprobs=0)).json()
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]


def test_a_chat_may_continue_and_echo_its_last_message(client):
    messages = [*user(say("le")), {"role": "assistant", "content": "Ni"}]
    answer = client.post(Chat.path, json={"messages": messages, "continue_final_message": True, "echo": True})
    assert answer.json()["choices"][0]["message"]["content"] == "Nile"


def test_tokenize_gives_what_the_engine_would_get_and_detokenize_undoes_it(client):
    for route in (Completions(), Chat()):
        answer = client.post("/tokenize", json=route.body("tell;")).json()
        assert (answer["tokens"], answer["count"]) == (told(client, route)["prompt"], len(answer["tokens"]))
    tokens = client.post("/tokenize", json={"prompt": "é</s>", "add_special_tokens": False}).json()["tokens"]
    assert client.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "é</s>"}
    for path, body in (
        ("/tokenize", {}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": [10**30]}),
    ):
        assert client.post(path, json=body).status_code == 400


def test_the_version_is_the_packages(client):
    assert client.get("/version").json() == {"version": metadata.version("rimuru")}


@both_routes
def test_null_and_neutral_values_mean_the_default(client, route):
    nulls = dict.fromkeys(
        ["stop", "temperature", "n", "tools", "logprobs", "stream", "model", "seed", "top_k"]
    )
    neutral = {"n": 1, "repetition_penalty": 1.0, "presence_penalty": 0, "logit_bias": {}, "user": ""}
    assert told(client, route, **nulls) == told(client, route, **neutral) == told(client, route)


def test_max_tokens_defaults_to_16_for_a_completion_and_to_no_ceiling_for_a_chat(client):
    answer = client.post(Completions.path, json={"prompt": "forever;", "max_tokens": None}).json()
    assert answer["choices"][0]["text"] == "a" * 16
    assert told(client, Chat(), max_tokens=None)["max_tokens"] is None
    assert told(client, Chat(), max_tokens=900, max_completion_tokens=800)["max_tokens"] == 800


def test_prompts_reach_the_engine_with_one_bos_or_untouched(client):
    assert told(client, Completions())["prompt"] == [BOS, *b"tell;"]
    assert told(client, Completions(), prompt=list(b"tell;"))["prompt"] == list(b"tell;")
    chat = told(client, Chat(), chat_template_kwargs={"opening": "So"})
    assert chat["prompt"] == [BOS, *b"[user]tell;\n[assistant]So"]


@pytest.mark.parametrize("encode", [str, lambda text: [BOS, *text.encode()]], ids=["text", "ids"])
def test_each_of_several_prompts_gets_its_own_choice(client, encode):
    orders = [say("long"), say("b")]
    body = {"prompt": list(map(encode, orders))}
    whole = client.post(Completions.path, json=body).json()
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == [(0, "long"), (1, "b")]
    prompt_tokens = sum(1 + len(order) for order in orders)
    assert whole["usage"] == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 7,
        "total_tokens": prompt_tokens + 7,
        "prompt_tokens_details": {"cached_tokens": 2 * CACHED_TOKENS},
    }

    texts = ["", ""]
    for chunk in events(client.post(Completions.path, json=body | {"stream": True})):
        (choice,) = chunk["choices"]
        texts[choice["index"]] += choice["text"] + (choice["finish_reason"] or "")
    assert texts == ["longstop", "bstop"]


def test_chat_logprobs_carry_each_tokens_raw_bytes(client):
    body = Chat().body(say(*CRAB), logprobs=True, top_logprobs=3, max_tokens=3)
    entries = client.post(Chat.path, json=body).json()["choices"][0]["logprobs"]["content"]
    assert [bytes(entry["bytes"]) for entry in entries] == CRAB
    assert entries[0]["logprob"] == -2.0
    assert [(other["token"], other["logprob"]) for other in entries[0]["top_logprobs"]] == [
        ("x", -0.25),
        (r"bytes:\xf0\x9f", -2.0),
        ("token_id:269", -9999.0),
    ]
    chunks = events(client.post(Chat.path, json=body | {"stream": True}))
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == entries


@pytest.mark.parametrize(("count", "others"), [(0, {}), (1, {"x": -0.25})])
def test_completion_logprobs_always_hold_the_chosen_token(client, count, others):
    answer = client.post(Completions.path, json={"prompt": say("red E", "ND"), "logprobs": count}).json()
    tokens = ["red E", "ND", "</s>"]
    assert answer["choices"][0]["logprobs"] == {
        "tokens": tokens,
        "token_logprobs": [-2.0] * 3,
        "top_logprobs": [{**others, token: -2.0} for token in tokens],
        "text_offset": [0, 5, 7],
    }


def test_streams_side_by_side_keep_their_own_text(client):
    def stream(text):
        body = {"prompt": say(text), "stream": True, "max_tokens": 500}
        return "".join(
            chunk["choices"][0]["text"] for chunk in events(client.post(Completions.path, json=body))
        )

    texts = [f"{index} é " * 20 for index in range(32)]
    with ThreadPoolExecutor(len(texts)) as threads:
        assert list(threads.map(stream, texts)) == texts
