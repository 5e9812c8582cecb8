"""The files that make up a checkpoint."""

import os
from pathlib import Path

from rimuru.errors import StartupError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
VOCABULARIES = (TOKENIZER, "vocab.json")

# Everything that is fetched apart from the weights, as patterns.
SMALL_FILES = [
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    *VOCABULARIES,
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


def has_vocabulary(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in VOCABULARIES)


def no_config(model: str) -> StartupError:
    return StartupError(
        f"{model} has no {CONFIG}: give a model as transformers saves it, with safetensors weights"
    )
