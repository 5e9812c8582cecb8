"""Reads a tokenizer's files and chat templates.

transformers is handed their contents and never the folder. It would open whatever paths the settings name,
and let the class that they name replace the rules in tokenizer.json.
"""

import codecs
import io
import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from rimuru.checkpoint import file_names as names
from rimuru.checkpoint.json_files import read_object
from rimuru.errors import StartupError
from rimuru.utils.units import MIB, format_size

MAX_TOKEN_ID = 1 << 24
MAX_TEMPLATE_BYTES = MIB

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "add_prefix_space")


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer, without a template. Damaged files may raise anything."""
    # Imported here so that the server can do it on a thread, while the engine loads.
    from transformers import PreTrainedTokenizerFast

    config = read_object(folder / names.TOKENIZER_CONFIG)
    text = path.read_text("utf-8-sig") if (path := folder / names.TOKENIZER).is_file() else None
    stored = {} if text is None else json.loads(text)
    if "added_tokens_decoder" not in config:  # as saved before that key held them all
        known = {token["content"] for token in stored.get("added_tokens", ())}
        ids = read_object(folder / names.ADDED_TOKENS)
        config["added_tokens_decoder"] = {ids[each]: {"content": each} for each in ids.keys() - known}
        config |= read_object(folder / names.SPECIAL_TOKENS)
    settings = {key: config[key] for key in _SETTINGS if key in config} | _tokens(config)
    if text is None:
        return _from_merges(folder, config, settings)
    _refuse_vast_ids(stored["model"]["vocab"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(text), **settings)


def _from_merges(folder: Path, config: dict[str, Any], settings: dict[str, Any]) -> Any:
    """These files hold no rules for splitting text, so the class must bring them."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    name = (
        config.get("tokenizer_class")
        or TOKENIZER_MAPPING_NAMES[read_object(folder / names.CONFIG)["model_type"]]
    )
    if (kind := tokenizer_class_from_name(name)) is None:
        raise ValueError(f"{name} is custom code, which is never run")
    _refuse_vast_ids(vocabulary := read_object(folder / names.VOCABULARY))
    lines = (folder / names.MERGES).read_text("utf-8-sig").split("\n")
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    pretrained = kind(
        vocab=vocabulary, merges=merges, add_bos_token=bool(config.get("add_bos_token")), **settings
    )
    if pattern := config.get("pretokenize_regex"):
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        pretrained.backend_tokenizer.pre_tokenizer[0] = split
    return pretrained


def _tokens(config: dict[str, Any]) -> dict[str, Any]:
    """The added tokens, and those that templates know by a name such as `bos_token`."""

    def text(token: Any) -> Any:
        return token["content"] if isinstance(token, dict) else token

    extra = config.get("extra_special_tokens") or {}
    named = {
        key: text(token)
        for key, token in (config | extra if isinstance(extra, dict) else config).items()
        if key.endswith("_token") and isinstance(token, str | dict | None)
    }
    listed = [*(config.get("additional_special_tokens") or ()), *(extra if isinstance(extra, list) else ())]
    special = [*named.values(), *map(text, listed)]
    added = {}
    for key, token in config["added_tokens_decoder"].items():
        flags = {"special": text(token) in special} | {
            flag: token[flag] for flag in _TOKEN_FLAGS if flag in token
        }
        added[int(key)] = tokenizers.AddedToken(text(token), **flags)
    return named | {"added_tokens_decoder": added, "extra_special_tokens": list(map(text, listed))}


def _refuse_vast_ids(ids: Any) -> None:
    """tokenizers takes time and memory for every id up to the highest, used or not."""
    if isinstance(ids, dict) and max(ids.values(), default=0) > MAX_TOKEN_ID:
        raise ValueError(f"it has a token whose id is above {MAX_TOKEN_ID}")


def checkpoint_templates(folder: Path) -> dict[str, str]:
    """By name, as transformers has them: `default`, and perhaps `tool_use`. Empty where there is none."""
    paths = {"default": folder / names.TEMPLATE, "tool_use": folder / names.TOOL_TEMPLATE}
    try:
        found: Any = {name: _read_text(path) for name, path in paths.items() if path.exists()}
        for name in (names.TOKENIZER_CONFIG, names.TEMPLATE_JSON):
            found = found or read_object(folder / name).get("chat_template")
        return _by_name(found) if found else {}
    except (OSError, ValueError) as error:
        raise StartupError(
            f"The chat template in {folder} cannot be read ({error}): correct it, or give --chat-template"
        ) from None


def given_templates(given: str) -> dict[str, str]:
    """`given` is the value of --chat-template: a file's path, or the template itself."""
    try:
        found: Any = given if "{{" in given or "{%" in given else _read_text(Path(given).expanduser())
        if re.search(r'\A\s*(\{\s*)?"|"chat_template"\s*:', found):  # a JSON file, or the string from one
            found = json.loads(found)
            found = found.get("chat_template") if isinstance(found, dict) else found
        return _by_name(found)
    except (OSError, ValueError, RuntimeError) as error:
        raise StartupError(
            f"--chat-template {given[:200]!r} cannot be read ({error}): "
            "give a Jinja file in UTF-8, or a JSON file with a chat_template"
        ) from None


def _read_text(path: Path) -> str:
    """Windows PowerShell's `>` writes UTF-16."""
    with path.open("rb") as start:
        is_wide = start.peek(2)[:2] in (codecs.BOM_LE, codecs.BOM_BE)
        file = io.TextIOWrapper(start, "utf-16" if is_wide else "utf-8-sig")
        return file.read(MAX_TEMPLATE_BYTES + 1)


def _by_name(found: Any) -> dict[str, str]:
    if isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {str(each.get("name")): each.get("template") for each in found}
    named = found if isinstance(found, dict) else {"default": found}
    used = {name: named[name] for name in ("default", "tool_use") if name in named}
    if not used or not all(
        isinstance(each, str) and len(each) <= MAX_TEMPLATE_BYTES for each in used.values()
    ):
        raise ValueError(f"the template is not a text of at most {format_size(MAX_TEMPLATE_BYTES)}")
    # An editor's blank lines would end every prompt.
    return {name: re.sub(r"(?<=[%#]})\s+\Z", "", source) for name, source in used.items()}
