"""Makes a profile by reading conversations as prompts, replies included. Nothing is generated."""

import logging
import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from tqdm import tqdm

from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig
from rimuru.engine.engine import Engine
from rimuru.errors import EngineError, RequestError, StartupError
from rimuru.experts.profiles.profile import Profile
from rimuru.records import Limits, Refused, TokenEvent
from rimuru.sampling import SamplingParams
from rimuru.text.chat import Chat
from rimuru.text.messages import read_turns
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

CONVERSATION_TOKENS = 2048  # of each at most, so that a few long ones do not make the profile
_CHARACTERS_PER_TOKEN = 64  # far more than any text has; what lies beyond is not even tokenised

Conversation = list[tuple[str, str]]


def record_profile(
    source: ModelSource, config: EngineConfig, conversations: list[Conversation], tokens: int
) -> Profile:
    longest = min(CONVERSATION_TOKENS, source.spec().max_positions - 1)
    prompts = _prompts(source, conversations, longest, tokens)
    # A cached prefix would not be routed, nor counted.
    config = replace(config, max_model_len=longest + 1, enable_prefix_caching=False, kv_offloading_size=0)
    config = replace(config, speculation=False, speculative_config=None)
    config = replace(config, language_model_only=True, mmproj=None)
    with closing(Engine(source, config, recording=True)) as engine:
        if (room := engine.limits.pool_tokens - 1) < max(map(len, prompts)):
            logger.warning("The pool is small, so only the first %d tokens of a conversation are read", room)
        _read(engine, [prompt[:room] for prompt in prompts])
        profile = engine.profiles.learnt()
    assert profile is not None
    return profile


def _prompts(
    source: ModelSource, conversations: list[Conversation], longest: int, tokens: int
) -> list[list[int]]:
    prompts: list[list[int]] = []
    refusals: list[str] = []
    for number, encoded in _shuffled_and_encoded(source, conversations, longest):
        if isinstance(encoded, RequestError):
            refusals.append(f"conversation {number}: {encoded}")
            continue
        prompts.append(encoded[:tokens])
        if (tokens := tokens - len(prompts[-1])) == 0:
            break
    if not prompts:
        raise StartupError(f"No conversation of the dataset can be read: give another. See {refusals[0]}")
    if refusals:
        logger.warning("Conversations left out: %d, such as %s", len(refusals), refusals[0])
    logger.info(
        "Reading %d of %d conversations, up to %d tokens of each", len(prompts), len(conversations), longest
    )
    return prompts


def _shuffled_and_encoded(
    source: ModelSource, conversations: list[Conversation], longest: int
) -> Iterator[tuple[int, list[int] | RequestError]]:
    """A file may be sorted by topic, so its start is no fair sample. Numbers count from 1."""
    tokenizer = Tokenizer(source.tokenizer_folder())
    prompter = Prompter(tokenizer, Limits(source.spec().vocab_size, longest, longest))

    def encode(turns: Conversation) -> list[int]:
        if not any(text.strip() for _, text in turns):
            raise RequestError("it has no text")
        if tokenizer.template:
            messages = [{"role": role, "content": text} for role, text in turns]
            whole = prompter.exchange(Chat(turns=read_turns(messages), ending="none")).text
        else:
            whole = "\n\n".join(text for _, text in turns)
        start = whole[: longest * _CHARACTERS_PER_TOKEN]
        if not (ids := tokenizer.encode(start, add_special_tokens=not tokenizer.template)):
            raise RequestError("it has no tokens")
        return ids[:longest]

    for index in random.Random(0).sample(range(len(conversations)), len(conversations)):
        try:
            yield index + 1, encode(conversations[index])
        except RequestError as error:
            yield index + 1, error


def _read(engine: Engine, prompts: list[list[int]]) -> None:
    for index, prompt in enumerate(prompts):
        engine.add(str(index), prompt, SamplingParams(temperature=0, max_tokens=1))
    with tqdm(total=sum(map(len, prompts)), desc="Routing", unit="token", mininterval=1) as progress:

        def count(events: list[TokenEvent] | Refused) -> None:
            if isinstance(events, Refused):
                raise EngineError(events.message)
            progress.update(sum(len(prompts[int(event.request_id)]) for event in events))

        while engine.step(count):
            pass
