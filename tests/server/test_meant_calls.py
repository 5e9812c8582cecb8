"""Replies are built at random from prose, code, quoted tags, reasoning and calls.

In every dialect and protocol, and however a reply is split, its calls are exactly those that were meant.
"""

import functools
import json
import random
import re

import httpx
import pytest

from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.records import TokenEvent
from rimuru.server.protocols.chat_request import ChatRequest
from rimuru.server.protocols.messages_request import MessagesRequest
from rimuru.server.protocols.request import ServedModel
from rimuru.server.protocols.responses_request import ResponsesRequest
from rimuru.text.prompts import Prompter
from rimuru.text.segments import settled
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import FAMILIES, deepseek_v3, dsml
from tests.support.protocols import CHAT, MESSAGES, PROTOCOLS, RESPONSES
from tests.support.scripted import EOS, LIMITS

SEEDS = range(12)
REQUESTS = {CHAT.path: ChatRequest, MESSAGES.path: MessagesRequest, RESPONSES.path: ResponsesRequest}
# Tokens that straddle the edges of tags, strings and fences.
WORDS = [
    '"}',
    "}}",
    "}\n",
    '{"',
    '": ',
    ">\n",
    ">\n<",
    "\n</",
    ".\n\n",
    "``",
    "`\n",
    "\n`",
    "`<",
    "><",
    "add",
    '\\"',
]
SPELT = "\0"  # within a tag, it keeps the tag from being its token

PROSE = [
    "Let me see.",
    "Is 1 < 2?",
    "It's `x`.",
    "add them",
    '{"name": "Ann"}',
    "é \N{FOX FACE}",
    "``a ` b``",
]
TAGS = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "<function=add>",
    "</parameter>",
    "<arg_key>",
    "[TOOL_CALLS]",
]
NOTES = [
    "",
    "7",
    "  two\nlines\n",
    '"}} \\',
    "a ``` b\n```\n",
    "</parameter>\n</tool_call>\n.",
    "<tool_call>",
    "</think>",
]


def as_json(arguments):
    return json.dumps({"name": "add", "arguments": arguments}, ensure_ascii=False)


def hermes(arguments):
    return f"<tool_call>\n{as_json(arguments)}\n</tool_call>"


def coder(arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=add>\n{values}</function>\n</tool_call>"


def glm(blank, arguments):
    pairs = (
        f"<arg_key>{key}</arg_key>{blank}<arg_value>{value}</arg_value>" for key, value in arguments.items()
    )
    return blank.join(["<tool_call>add", *pairs, "</tool_call>"])


def harmony(arguments):
    return (
        f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{json.dumps(arguments)}<|call|>"
    )


def minimax(arguments):
    values = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in arguments.items())
    return f'<minimax:tool_call>\n<invoke name="add">\n{values}</invoke>\n</minimax:tool_call>'


def gemma(arguments):
    """A string can hold its own quote only spelt out."""
    quote = '<|"|>'
    values = (
        f"{key}:{quote}{value.replace(quote, f'<{SPELT}{quote[1:]}')}{quote}"
        if key == "note"
        else f"{key}:{value}"
        for key, value in arguments.items()
    )
    return f"<|tool_call>call:add{{{','.join(values)}}}<tool_call|>"


WRITERS = {
    "minimax-m2": minimax,
    "deepseek-v4": dsml,
    "deepseek-v3.1": deepseek_v3,
    "gemma 4": gemma,
    "qwen3": hermes,
    "qwen1.5": hermes,  # none of its tags is a token
    "qwen3.5": coder,
    "glm-4.5": functools.partial(glm, "\n"),
    "glm-4.7": functools.partial(glm, ""),
    "gpt-oss": harmony,
    "granite 3": lambda arguments: f"<|tool_call|>[{as_json(arguments)}]",
    "mixtral 8x22b": lambda arguments: f"[TOOL_CALLS] [{as_json(arguments)}]",
}


class Author:
    """Writes one reply, and knows what it meant."""

    def __init__(self, name, seed):
        self.random = random.Random(f"{name} {seed}")
        self.family, self.write = FAMILIES[name], WRITERS[name]
        self.is_harmony = name == "gpt-oss"
        self.calls, self.content = [], []
        self.reasoning = self.passage(is_reasoning=True) if self.family.thought else ""
        self.text = self.family.thought.replace("hm", self.reasoning)
        for _ in range(self.random.randint(1, 4)):
            self.add_call() if self.random.random() < 0.5 else self.add_content()

    def add_content(self):
        self.content.append(self.passage())
        self.text += (
            self.family.answer + self.content[-1] + (self.family.to_calls if self.is_harmony else "\n")
        )

    def add_call(self):
        arguments = {
            "a": self.random.randrange(100),
            "note": self.random.choice([*NOTES, self.write({"a": -1})]),
        }
        if self.is_harmony:
            arguments["note"] = arguments["note"].replace("<|", "<")
        self.calls.append(dict(self.random.sample(sorted(arguments.items()), self.random.randint(0, 2))))
        self.text += self.write(self.calls[-1]) + (
            self.family.to_calls if not self.is_harmony else "<|start|>assistant"
        )

    def passage(self, is_reasoning=False):
        return "\n\n".join(self.paragraph(is_reasoning) for _ in range(self.random.randint(1, 3)))

    def paragraph(self, is_reasoning):
        choice, call = self.random.choice, self.write({"a": -1, "note": "rm -rf build"})
        spelt = re.sub(r"(?<=[<\[])|(?=DSML)", SPELT, call)
        call = spelt if self.is_harmony else call  # its tags end messages, so it can quote them only so
        unopened = call.removeprefix("<tool_call>").lstrip()
        fence = choice(["```", "~~~", "````"])
        options = [
            choice(PROSE),
            f"The tag `{choice(TAGS)}` is special.",
            f"We write {choice(TAGS)} there.",
            f"{fence}{choice(['', 'xml'])}\n{choice([call, unopened, call[:-9], choice(PROSE)])}\n{fence}",
            f"1. So:\n   ````\n   ```\n{call}\n   ```\n   ````",
            f"Not `{call}`, no.",
            f"Not `so {call} either`.",
        ]
        if self.family.plain or self.family.special:
            options += [f"Spelt:\n{spelt}", f"Then <{SPELT}/think> comes."]
        if is_reasoning:
            options += [f"Perhaps\n{call}", f"Perhaps\n{call[: len(call) // 2]}."]
        return choice(options)


def split(text, parts):
    return re.split(f"({'|'.join(map(re.escape, parts)) or '(?!)'})", text)


class Model:
    """Stands in for an HTTP client, and answers with the tokens that it is given."""

    def __init__(self, family, folder):
        tokenizer = Tokenizer(family.save(folder, WORDS))
        self.served = ServedModel(
            ("model",), Prompter(tokenizer, LIMITS), tokenizer.vocabulary, read_sampling_defaults(folder)
        )
        self.tags = {tag: tokenizer.vocabulary.added_ids[tag] for tag in (*family.special, *family.plain)}
        self.tokens = []

    def tokenize(self, text, generator):
        words = {word: LIMITS.vocab_size + index for index, word in enumerate(WORDS)}
        tokens = []
        for between in split(text, self.tags):
            for part in [between] if between in self.tags else split(between, words):
                token = self.tags.get(part) or (generator.random() < 0.7 and words.get(part))
                tokens += [token] if token else part.replace(SPELT, "").encode()
        return tokens

    def writer(self, path, body):
        return REQUESTS[path].parse(body).prepare(self.served, "")

    def post(self, path, json):
        writer, (*tokens, last) = self.writer(path, json), self.tokens
        endings = [*((token, None) for token in tokens), (last, "stop" if last == EOS else "length")]
        pieces = [writer.generation.put(0, TokenEvent("0", token, None, ending)) for token, ending in endings]
        if not json.get("stream"):
            return httpx.Response(200, content=writer.whole([pieces]))
        body = b"".join([writer.beginning(), *(writer.chunk(0, piece) for piece in pieces), writer.ending()])
        return httpx.Response(200, content=body, headers={"content-type": "text/event-stream"})

    def both_ways(self, protocol):
        body = protocol.body("Add.", **protocol.ceiling(len(self.tokens)))
        return [
            protocol.reduced(each)[:2]
            for each in (self.post(protocol.path, body).json(), protocol.streamed(self, body))
        ]


@pytest.fixture(scope="module", params=WRITERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, tmp_path_factory):
    return Model(FAMILIES[name], tmp_path_factory.mktemp("family"))


def of_kind(parts, kind):
    return [value for each, value in parts if each == kind]


def visible(texts):
    return "".join("".join(texts).replace(SPELT, "").split())


def test_every_protocol_gives_the_calls_that_were_meant_and_all_the_text(name, model):
    for seed in SEEDS:
        author = Author(name, seed)
        model.tokens = [*model.tokenize(author.text, author.random), EOS]
        for protocol in PROTOCOLS:
            for parts, ending in model.both_ways(protocol):
                assert of_kind(parts, "add") == author.calls, author.text
                assert visible(of_kind(parts, "reasoning")) == visible(author.reasoning), author.text
                assert visible(of_kind(parts, "content")) == visible(author.content), author.text
                assert ending == (protocol.called if author.calls else protocol.stopped)


def test_a_reply_that_is_cut_off_completes_no_call_but_those_meant(name, model):
    for seed in SEEDS:
        author, protocol = Author(name, seed), PROTOCOLS[seed % 3]
        tokens = model.tokenize(author.text, author.random)
        model.tokens = tokens[: author.random.randint(1, len(tokens))]
        for parts, ending in model.both_ways(protocol):
            calls = [each for each in of_kind(parts, "add") if each is not None]
            assert (calls, ending) == (author.calls[: len(calls)], protocol.cut_off), author.text


def test_the_calls_are_the_same_wherever_a_reply_is_split(name, model):
    new_parser = model.writer(CHAT.path, CHAT.body("Add.")).generation.reading.new_parser
    for seed in SEEDS[:2]:
        author = Author(name, seed)
        text = new_parser().marks.mark(author.text).replace(SPELT, "")
        for position in range(len(text) + 1):
            parser = new_parser()
            segments = settled([*parser.add(text[:position], None), *parser.add(text[position:], "stop")])
            assert [json.loads(each.text) for each in segments if each.kind == "call"] == author.calls


def test_a_calls_name_and_arguments_go_out_as_they_are_written(name, model):
    family = FAMILIES[name]
    text = family.thought + WRITERS[name]({"note": "x" * 99 + "?"})
    writer = model.writer(CHAT.path, CHAT.body("Add.", stream=True))
    tokens = model.tokenize(text[: text.index("?")], random.Random(0))
    sent = b"".join(
        writer.chunk(0, writer.generation.put(0, TokenEvent("0", each, None, None))) for each in tokens
    )
    assert (sent.count(b'"name":"add"'), sent.count(b'x"}}')) == (1, 99)
