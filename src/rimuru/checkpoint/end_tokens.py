"""The tokens that end a reply. Published models spread them over three files, which often disagree."""

import reprlib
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

# By `eos_token`, the tokens that end a turn or its tool calls, which some checkpoints list nowhere.
_COMPANIONS = {
    "<|return|>": ("<|call|>",),  # Harmony
    **dict.fromkeys(("<eos>", "<turn|>"), ("<turn|>", "<|tool_response>")),  # Gemma 4
}


def read_end_tokens(folder: Path, config_end: Any, vocab_size: int) -> frozenset[int]:
    """`config_end` is the language model's `eos_token_id`."""
    generation = folder / GENERATION_CONFIG
    named = [(folder / CONFIG, config_end), (generation, read_object(generation).get("eos_token_id"))]
    tokens: set[int] = set()
    for path, value in (*named, *_tokenizer_ends(folder)):
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int and 0 <= token < vocab_size for token in ids):
            raise damaged(
                path, f"gives the end token as {reprlib.repr(value)}, but ids run from 0 to {vocab_size - 1}"
            )
        tokens.update(ids)
    return frozenset(tokens)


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
        try:
            ids = _token_ids(name, read_object(folder / name))
            if text in ids:
                return [(folder / name, ids.get(end)) for end in (text, *_COMPANIONS.get(text, ()))]
        except (AttributeError, LookupError, TypeError, ValueError):
            raise damaged(folder / name, "does not list its tokens as a tokenizer's files do") from None
    raise damaged(path, f"gives the end token as {reprlib.repr(text)}, which is not in the vocabulary")


def _token_ids(name: str, content: dict[str, Any]) -> dict[str, Any]:
    if name == TOKENIZER_CONFIG:
        return {token["content"]: int(key) for key, token in content.get("added_tokens_decoder", {}).items()}
    if name != TOKENIZER:
        return content
    vocabulary = content.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # a unigram model lists (piece, score)
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return vocabulary | {token["content"]: token["id"] for token in content.get("added_tokens", [])}
