"""Checks and cleans a tokenizer's files before transformers reads them."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_TOKEN_ID = 1 << 24
# transformers would open whatever paths these hold. No published model needs them.
_KEYS_THAT_NAME_FILES = {
    "tokenizer_config.json": ("fast_tokenizer_files", "gguf_file", "vocab", "merges", "init_inputs"),
    "special_tokens_map.json": ("gguf_file", "vocab", "merges"),
    "config.json": ("configuration_files",),
}


@contextmanager
def fit_for_transformers(folder: Path) -> Iterator[Path]:
    """`folder`, or a copy without byte order marks. Raises `ValueError` if it is unsafe to load."""
    _refuse_named_files(folder)
    _refuse_vast_ids(folder)
    # transformers fails on a mark in a JSON file, and would put a template's into every prompt.
    marked = [path for path in folder.iterdir() if _is_marked(path)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path in marked:
                Path(scratch, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def _is_marked(path: Path) -> bool:
    if path.suffix not in (".json", ".jinja", ".txt") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _refuse_vast_ids(folder: Path) -> None:
    """tokenizers takes time and memory for every id up to the highest, used or not."""
    ids = _read_json(folder / "tokenizer.json").get("model", {}).get("vocab") or _read_json(
        folder / "vocab.json"
    )
    if isinstance(ids, dict) and max(ids.values(), default=0) > MAX_TOKEN_ID:
        raise ValueError(f"it has a token whose id is above {MAX_TOKEN_ID}")


def _refuse_named_files(folder: Path) -> None:
    for name, keys in _KEYS_THAT_NAME_FILES.items():
        settings = _read_json(folder / name)
        if key := next((key for key in keys if settings.get(key)), None):
            raise ValueError(f"{key} in {name} can name files outside the checkpoint, so remove it")
