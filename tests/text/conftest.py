import functools
import itertools

import pytest

from rimuru.records import TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.text.chat import Chat, Tool
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.reply import Reading, Reply
from rimuru.text.segments import settled
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import ADD, FAMILIES, PUBLISHED
from tests.support.scripted import EOS, LIMITS, save_tokenizer, user


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))


class Speaker:
    """A family's prompts, and its replies as a user gets them."""

    def __init__(self, family, folder):
        self.family = family
        self.tokenizer = Tokenizer(family.save(folder))
        self.prompter = Prompter(self.tokenizer, LIMITS)

    def exchange(self, messages=None, tools=(ADD,), **fields):
        tools = [Tool(**tool) for tool in tools]
        return self.prompter.exchange(Chat(turns=read_turns(messages or user("hi")), tools=tools, **fields))

    def parsed(self, exchange, text, cuts=(), ending="stop"):
        """Every tag in `text` is its token. It is split at `cuts`, for which a tag is one character."""
        parser = exchange.new_parser()
        text = parser.marks.mark(text)
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
        return merged(
            [*(each for piece in pieces for each in parser.add(piece, None)), *parser.add("", ending)]
        )

    def reply(self, exchange, text, reason="stop", **params):
        """The merged segments and the finish reason, when the model writes `text` token by token."""
        reading = Reading(exchange.new_parser)
        prompt = self.prompter.chat(user("hi"), {})
        reply = Reply(self.tokenizer.vocabulary, prompt, SamplingParams(**params), reading)
        *tokens, last = self.tokenizer.encode(text, False) + [EOS] * (reason == "stop")
        segments = []
        for token, ending in [*((token, None) for token in tokens), (last, reason)]:
            piece = reply.add(TokenEvent("0", token, None, ending))
            segments += piece.segments
            if piece.finish_reason:
                return merged(segments), piece.finish_reason
        raise AssertionError("the reply did not end")


def merged(segments):
    runs = [
        (kind, list(run)) for kind, run in itertools.groupby(settled(segments), lambda segment: segment.kind)
    ]
    return [
        each
        for kind, run in runs
        for each in (
            [(call.name, call.text) for call in run]
            if kind == "call"
            else [(kind, "".join(s.text for s in run))]
        )
    ]


@pytest.fixture(scope="session")
def speaker_of(tmp_path_factory):
    @functools.cache
    def speaker_of(name):
        if name.startswith("published") and not PUBLISHED.exists():
            pytest.skip("needs the published templates")
        return Speaker(FAMILIES[name], tmp_path_factory.mktemp("family"))

    return speaker_of


@pytest.fixture(params=FAMILIES)
def speaker(request, speaker_of):
    return speaker_of(request.param)
