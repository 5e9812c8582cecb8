"""The tokens that end a reply. Published models spread them over three files, which often disagree."""

import logging
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rimuru.checkpoint.faults import damaged
from rimuru.checkpoint.file_names import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
)
from rimuru.checkpoint.json_files import read_object

logger = logging.getLogger(__name__)

# By `eos_token`, the tokens that end a turn or its tool calls, which some checkpoints list nowhere.
_COMPANIONS = {
    "<|return|>": ("<|call|>",),  # Harmony
    **dict.fromkeys(("<eos>", "<turn|>"), ("<turn|>", "<|tool_response>")),  # Gemma 4
}


def read_end_tokens(folder: Path, config_end: Any, vocab_size: int, is_overridden: bool) -> frozenset[int]:
    """`config_end` is the language model's `eos_token_id`, which the user may have overridden."""
    generation = folder / GENERATION_CONFIG
    in_config = _checked(folder / CONFIG, config_end, vocab_size)
    tokens = _checked(generation, read_object(generation).get("eos_token_id"), vocab_size)
    # Tools that save a model again write its class's default into the config. transformers never stops
    # there if the generation config names an end, so nobody notices that the id is ordinary text.
    may_be_stray = bool(tokens) and not is_overridden
    for path, value in _tokenizer_ends(folder):
        tokens |= _checked(path, value, vocab_size)
    if may_be_stray and (stray := _ordinary(folder, in_config - tokens)):
        logger.info("Replies do not end at %s, which only %s names and which is text", sorted(stray), CONFIG)
        in_config -= stray
    return frozenset(tokens | in_config)


def _checked(path: Path, value: Any, vocab_size: int) -> set[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and 0 <= token < vocab_size for token in ids):
        raise damaged(
            path, f"gives the end token as {reprlib.repr(value)}, but ids run from 0 to {vocab_size - 1}"
        )
    return set(ids)


def _ordinary(folder: Path, ids: set[int]) -> set[int]:
    """Those that the tokenizer does not list as added tokens, if it has such a list."""
    if not ids or not (added := read_object(folder / TOKENIZER).get("added_tokens")):
        return set()
    with _listing_tokens(folder / TOKENIZER):
        return ids - {token["id"] for token in added}


def _tokenizer_ends(folder: Path) -> list[tuple[Path, Any]]:
    """The id of the tokenizer's `eos_token` and of any that goes with it, and the file that gives each."""
    for path in (folder / TOKENIZER_CONFIG, folder / SPECIAL_TOKENS):
        if (token := read_object(path).get("eos_token")) is not None:
            break
    else:
        return []
    text = token.get("content") if isinstance(token, dict) else token
    # The tokenizer's own file is many megabytes, so it is parsed last.
    for name in (TOKENIZER_CONFIG, ADDED_TOKENS, *VOCABULARIES):
        with _listing_tokens(folder / name):
            ids = _token_ids(name, read_object(folder / name))
            if text in ids:
                return [(folder / name, ids.get(end)) for end in (text, *_COMPANIONS.get(text, ()))]
    raise damaged(path, f"gives the end token as {reprlib.repr(text)}, which is not in the vocabulary")


@contextmanager
def _listing_tokens(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged(path, "does not list its tokens as a tokenizer's files do") from None


def _token_ids(name: str, content: dict[str, Any]) -> dict[str, Any]:
    if name == TOKENIZER_CONFIG:
        return {token["content"]: int(key) for key, token in content.get("added_tokens_decoder", {}).items()}
    if name != TOKENIZER:
        return content
    vocabulary = content.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # a unigram model lists (piece, score)
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return vocabulary | {token["content"]: token["id"] for token in content.get("added_tokens", [])}
