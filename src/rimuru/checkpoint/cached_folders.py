"""Folders of small files that are made once, and kept in the user's cache."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from rimuru.errors import StartupError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rimuru"


def cached_folder(name: str, make_files: Callable[[], dict[str, str]]) -> Path:
    """`make_files` gives their texts by name. The folder appears whole or not at all."""
    cache = cache_folder()
    if (folder := cache / name).is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            unfinished = Path(scratch, name)
            for file, text in make_files().items():
                (unfinished / file).parent.mkdir(parents=True, exist_ok=True)
                (unfinished / file).write_text(text, "utf-8")
            unfinished.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # else another process finished first
            raise StartupError(
                f"Cannot write the model's tokenizer under {cache} ({error}): "
                "set XDG_CACHE_HOME to a folder that you can write to"
            ) from error
    return folder
