"""The files that make up a checkpoint."""

import os
from collections.abc import Iterable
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
MODELOPT_CONFIG = "hf_quant_config.json"
PROCESSOR = "processor_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
VOCABULARY = "vocab.json"
MERGES = "merges.txt"
VOCABULARIES = (TOKENIZER, VOCABULARY)
TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
DEEPSEEK_ENCODER = "encoding/encoding_dsv4.py"  # only its constants are read

# Everything that is fetched apart from the weights.
SMALL_FILES = [
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    PROCESSOR,
    IMAGE_PROCESSOR,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    *VOCABULARIES,
    MERGES,
    TEMPLATE,
    TEMPLATE_JSON,
    TOOL_TEMPLATE,
    DEEPSEEK_ENCODER,
]


def has_vocabulary(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in VOCABULARIES)


def has_only_gguf(files: Iterable[str]) -> bool:
    """`files` are the names of those that a model consists of. Safetensors go first where it has both."""
    endings = {os.path.splitext(name)[1].lower() for name in files}
    return ".gguf" in endings and ".safetensors" not in endings


def no_config(model: str) -> StartupError:
    return StartupError(f"{model} has no {CONFIG}: give a model as transformers saves it, or a GGUF file")
