"""Opens a model by its name, whichever format its files have."""

from typing import Any

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.gguf.files import find_gguf, find_on_hub
from rimuru.checkpoint.gguf.source import GgufModel
from rimuru.checkpoint.hub import OnlyGguf
from rimuru.checkpoint.source import ModelSource


def open_model(
    model: str, revision: str | None = None, overrides: dict[str, Any] | None = None
) -> ModelSource:
    if (files := find_gguf(model, revision)) is None:
        try:
            return Checkpoint(model, revision, overrides)
        except OnlyGguf:
            files = find_on_hub(model, None, revision)
    return GgufModel(model, files, overrides)
