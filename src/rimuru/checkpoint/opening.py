"""Opens a model by its name, whichever format its files have."""

from typing import Any

from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.gguf.files import find_gguf, find_on_hub
from rimuru.checkpoint.gguf.source import GgufModel
from rimuru.checkpoint.hub import OnlyGguf
from rimuru.checkpoint.source import ModelSource
from rimuru.checkpoint.standin.source import PREFIX, StandIn
from rimuru.errors import StartupError


def open_model(
    model: str, revision: str | None = None, overrides: dict[str, Any] | None = None
) -> ModelSource:
    if model.startswith(PREFIX):
        if revision is not None:
            raise StartupError("A stand-in model has no revisions: drop --revision")
        if overrides:
            raise StartupError("A stand-in model has no config.json: drop --hf-overrides")
        return StandIn(model)
    if (files := find_gguf(model, revision)) is None:
        try:
            return Checkpoint(model, revision, overrides)
        except OnlyGguf:
            files = find_on_hub(model, None, revision)
    return GgufModel(model, files, overrides)
