"""Random schemas, and a tiny model that is steered at random: every strict reply that stops is valid."""

import decimal
import json
import random
from collections import Counter
from contextlib import closing

import jsonschema
import pytest

from rimuru import SamplingParams, StructuredOutputsParams
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.errors import RequestError
from rimuru.records import Refused
from rimuru.text.chat import Chat
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.reply import Reading, Reply
from rimuru.text.segments import settled, text_of
from rimuru.text.tokenizer import Tokenizer
from tests.support.scripted import EOS, user
from tests.support.speaking import CLOSERS, SYNTAXES, chat_with, object_of, save_speaker

SEED, SCHEMAS, CHOICES = 0, 8, 3


def draw_leaf(rng):
    low = rng.choice([0, 1, -1, 0.25, -1.5, 10])
    ends = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): low + rng.choice([0.05, 0.5, 3]),
    }
    constants = ["a b", "7", "null", 'é"', 7, 0.5, None, True, [1], {"k": "v"}, ""]
    return rng.choice(
        [
            {"type": "number", **ends},
            {
                "type": "integer",
                "exclusiveMinimum": low,
                "maximum": low + 20,
                "multipleOf": rng.randint(1, 5),
            },
            {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 4)},
            {"type": "string", "pattern": rng.choice([r"^\d{1,2}$", "^(a|b/c)$", r"^\w-?$", "^nul+$", "x"])},
            {"type": rng.sample(["string", "boolean", "null", "integer"], 2), "maxLength": 2, "minimum": 50},
            {"type": "string"},
            {"enum": rng.sample(constants, 3)},
            {"const": rng.choice(constants)},
        ]
    )


def draw_value(rng, depth):
    match rng.randrange(9) if depth else None:
        case 0:
            return {"type": "array", "items": draw_value(rng, depth - 1), "minItems": 1, "maxItems": 2}
        case 1:
            return draw_object(rng, depth - 1)
        case 2:
            return {"anyOf": [draw_value(rng, depth - 1) for _ in range(2)]}
        case 3:
            return {"oneOf": [{"$ref": "#/$defs/leaf"}, draw_value(rng, depth - 1)]}
        case 4:
            return {"$ref": "#/$defs/leaf"}
    return draw_leaf(rng)


def draw_object(rng, depth, **fixed):
    keys = rng.sample(["a", "b c", "é", "ab"], rng.randint(1, 3))
    return object_of(
        [*fixed, *keys[: rng.randint(1, 2)]], **fixed, **{key: draw_value(rng, depth) for key in keys}
    )


def draw_schema(rng):
    tagged = {"oneOf": [draw_object(rng, 1, kind={"const": kind}) for kind in "xy"]}
    return rng.choice([draw_object(rng, 2), draw_object(rng, 1), tagged]) | {
        "$defs": {"leaf": draw_leaf(rng)}
    }


def draw_chat(rng, schema):
    effort, way = (
        rng.choice([None, None, "none"]),
        rng.choice(["required", "required", "auto", "answer", "both"]),
    )
    form = StructuredOutputsParams(json=schema)
    if way == "answer":
        return Chat(turns=read_turns(user("hi")), form=form, effort=effort)
    return chat_with(
        schema, True, way.replace("both", "auto"), form=form if way == "both" else None, effort=effort
    )


def draw_bias(rng, tokenizer):
    """Towards all that ends a value, a call, reasoning or the reply, each with a strength of its own."""
    vocabulary = tokenizer.vocabulary
    closers = range(270, 270 + len(CLOSERS))
    eager = [*closers, *b'"}],x', *vocabulary.added_ids.values(), EOS]
    return {token: rng.uniform(2, 7) for token in eager} | dict.fromkeys(b" \t\r", -3)


def exactly(text):
    return json.loads(text, parse_float=decimal.Decimal)


@pytest.mark.parametrize("name", SYNTAXES)
def test_every_strict_reply_that_stops_is_valid(name, tmp_path):
    rng, tokenizer = (
        random.Random(f"{SEED} {name}"),
        Tokenizer(save_speaker(name, tmp_path, num_hidden_layers=1)),
    )
    config = EngineConfig(
        device="cpu", dtype="float32", pool_memory=16 << 20, max_model_len=4096, cpu_threads=0
    )
    replies, outcomes = {}, Counter()

    def emit(update):
        if isinstance(update, Refused):
            outcomes[update.message] += 1
        for event in [] if isinstance(update, Refused) else update:
            *_, reply, pieces = replies[event.request_id]
            pieces.append(reply.add(event))

    with closing(Engine(Checkpoint(str(tmp_path)), config)) as engine:
        prompter = Prompter(tokenizer, engine.limits)
        for number in range(SCHEMAS):
            chat = draw_chat(rng, schema := draw_schema(rng))
            try:
                prompt, exchange = prompter.converse(chat)
            except RequestError as error:
                outcomes[str(error)] += CHOICES
                continue
            for choice in range(CHOICES):
                seed, bias = rng.getrandbits(32), draw_bias(rng, tokenizer)
                params = exchange.bind(
                    SamplingParams(seed=seed, max_tokens=180, logit_bias=bias, temperature=1.5)
                )
                reply = Reply(tokenizer.vocabulary, prompt, params, Reading(exchange.new_parser))
                replies[f"{number}.{choice}"] = chat, schema, reply, []
                engine.add(f"{number}.{choice}", prompt.tokens[-8:], params)
        while engine.step(emit):
            pass

    for chat, schema, reply, pieces in replies.values():
        if not pieces or pieces[-1].finish_reason != "stop":
            continue
        segments = list(settled(segment for piece in pieces for segment in piece.segments))
        texts = [segment.text for segment in segments if segment.kind == "call"]
        assert texts or chat.choice.mode != "required", segments
        for text in texts or [text_of(segments, "content")] * bool(chat.form):
            jsonschema.Draft202012Validator(exactly(json.dumps(schema))).validate(exactly(text))
            outcomes["valid"] += 1
        reply.verifier.verify()  # and the product's own check takes what is valid
    assert outcomes.pop("valid") >= SCHEMAS * CHOICES / 4
    assert [message for message in outcomes if "options that may overlap" not in message] == []
