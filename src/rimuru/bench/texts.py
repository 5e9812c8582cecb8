"""Prompts as text, which every server takes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from rimuru.bench.errors import BenchError
from rimuru.bench.token_runs import TokenRuns
from rimuru.bench.traces import Arrival
from rimuru.checkpoint.gguf.files import find_gguf
from rimuru.checkpoint.gguf.source import GgufModel
from rimuru.checkpoint.hub import Snapshot
from rimuru.checkpoint.standin.source import word
from rimuru.errors import StartupError
from rimuru.records import BLOCK_TOKENS

_FEWEST_WORDS = 100


class DrawnPrompt(NamedTuple):
    text: str
    expected: list[str] | None  # the words of the right reply, where they are known


def load_tokenizer(name: str, revision: str | None) -> Tokenizer:
    """`name` is a tokenizer.json, its folder, a GGUF file or a model on the hub."""
    remedy = "give --tokenizer a tokenizer.json, its folder or a name on the hub"
    try:
        path = Path(os.path.expanduser(name))
        if files := find_gguf(name, revision):
            path = GgufModel(name, files).tokenizer_folder()
        elif not os.path.exists(path):
            if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.lower().endswith(".json"):
                raise StartupError("there is no such file or folder")
            path = Snapshot.find(name, revision).folder
        tokenizer = Tokenizer.from_str(
            (path / "tokenizer.json" if path.is_dir() else path).read_text("utf-8-sig")
        )
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in tokenizers is not even an `Exception`
        raise BenchError(f"The tokenizer of {name} cannot be loaded ({error}): {remedy}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def one_token_words(tokenizer: Tokenizer) -> list[str]:
    """The plain words that are a single token after a space, so that N of them make N tokens."""
    pieces = sorted(tokenizer.get_vocab(with_added_tokens=False).items(), key=lambda item: item[1])
    matches = (re.fullmatch(r"[Ġ▁]?([A-Za-z][A-Za-z0-9]+)", piece) for piece, _ in pieces)
    candidates = list(dict.fromkeys(match[1] for match in matches if match))
    # Some tokenizers treat the start of a text apart, so each word is tried after another.
    alone = len(tokenizer.encode("a", add_special_tokens=False))
    encoded = tokenizer.encode_batch_fast([f"a {text}" for text in candidates], add_special_tokens=False)
    words = [text for text, tokens in zip(candidates, encoded, strict=True) if len(tokens) == alone + 1]
    if len(words) < _FEWEST_WORDS:
        raise BenchError(
            f"The tokenizer has only {len(words)} whole words, too few to write prompts in: check --tokenizer"
        )
    return words


class PromptWriter:
    """Writes prompts in `words`, of which `runs` draws the indices. None stands for a stand-in's words."""

    def __init__(self, runs: TokenRuns, words: Sequence[str] | None) -> None:
        self._runs = runs
        self._words = words
        self._openings: dict[int, tuple[int, int]] = {}  # by the name of a block

    def begin(self, case: str) -> None:
        self._runs.begin(case)
        self._openings.clear()

    def write(self, arrival: Arrival) -> DrawnPrompt:
        if self._words is None:
            tokens = self._tokens(arrival)
            reply = self._runs.run_from(tokens[-1] + 1, arrival.output_tokens)
            return DrawnPrompt(" ".join(map(word, tokens)), [*map(word, reply)])
        if arrival.text is None:
            return DrawnPrompt("".join(f" {self._words[token]}" for token in self._tokens(arrival)), None)
        # The word in front keeps a prompt that was sent before out of the prefix cache.
        return DrawnPrompt(f" {self._words[self._runs.new_opening()[0]]} {arrival.text}", None)

    def _tokens(self, arrival: Arrival) -> list[int]:
        if not arrival.blocks:
            return self._runs.new_prompt(arrival.prompt_tokens)
        tokens = []
        for block in arrival.blocks:
            if block not in self._openings:
                self._openings[block] = self._runs.new_opening()
            tokens += self._runs.prompt(self._openings[block], BLOCK_TOKENS)
        return tokens[: arrival.prompt_tokens]
