"""A model in a folder or on the Hugging Face hub. Only `Checkpoint.open` imports torch."""

import os
import reprlib
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from rimuru.checkpoint.end_tokens import read_end_tokens
from rimuru.checkpoint.file_names import (
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    SINGLE_FILE,
    VOCABULARIES,
    has_vocabulary,
    no_config,
    refuse_gguf,
)
from rimuru.checkpoint.hub import Snapshot
from rimuru.checkpoint.json_files import damaged, read_object
from rimuru.checkpoint.safetensors.headers import read_headers
from rimuru.checkpoint.safetensors.layout import is_unused, plan_layout
from rimuru.checkpoint.safetensors.packing import narrow_formats
from rimuru.checkpoint.shards import check_shard
from rimuru.checkpoint.source import WHOLE, Shard, Weights
from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues
from rimuru.models.overrides import apply_overrides
from rimuru.models.registry import read_spec
from rimuru.models.schemes import Scheme, read_scheme, scheme_title, unsupported
from rimuru.models.spec import ModelSpec


class Checkpoint:
    """A `ModelSource`. Making one finds the model and reads its config.

    That fixes the folder and the commit, so every process that gets a copy reads the same files.
    `overrides` are merged into the config.
    """

    def __init__(
        self, model: str, revision: str | None = None, overrides: dict[str, Any] | None = None
    ) -> None:
        self._name = model
        self._snapshot = None
        if os.path.isdir(folder := os.path.expanduser(model)):
            if revision is not None:
                raise StartupError(f"{model} is a folder, which has no revisions: leave the revision out")
            self._folder = Path(folder).absolute()
            refuse_gguf(model, (path.name for path in self._folder.glob("*")))
        else:
            _check_hub_name(model)
            self._snapshot = Snapshot.find(model, revision)
            self._folder = self._snapshot.folder
        if not os.path.lexists(self._folder / CONFIG):
            raise no_config(model)
        config = apply_overrides(read_object(self._folder / CONFIG), {} if overrides is None else overrides)
        if modelopt := ConfigValues(read_object(self._folder / MODELOPT_CONFIG)).get("quantization"):
            title = scheme_title(modelopt if isinstance(modelopt, dict) else {})
            raise unsupported(f"the checkpoint is quantised with {title} (see its {MODELOPT_CONFIG})")
        self._spec, self._scheme = read_spec(config), read_scheme(ConfigValues(config))
        if self._scheme is not None:
            self._narrow_formats(self._scheme)
        self._config_end = ConfigValues(config).get("eos_token_id")
        config.require_all_read()

    @property
    def name(self) -> str:
        return self._name

    def spec(self) -> ModelSpec:
        return self._spec

    def end_tokens(self) -> frozenset[int]:
        return read_end_tokens(self._folder, self._config_end, self._spec.vocab_size)

    def tokenizer_folder(self) -> Path:
        if not has_vocabulary(self._folder):
            raise StartupError(
                f"{self._folder} has no tokenizer (none of {', '.join(VOCABULARIES)}): "
                "add the tokenizer's files from the model's release"
            )
        return self._folder

    def open(self, shard: Shard = WHOLE) -> Weights:
        from rimuru.checkpoint.safetensors.reader import FileWeights

        check_shard(self._spec, shard)
        tensors = read_headers(self._weight_files())
        return FileWeights(tensors, plan_layout(self._spec, self._scheme, shard, tensors))

    def _narrow_formats(self, scheme: Scheme) -> None:
        """If the tensors' names are at hand."""
        if os.path.isfile(self._folder / SINGLE_FILE):
            names = list(read_headers([self._folder / SINGLE_FILE]))
        elif os.path.isfile(self._folder / INDEX):
            names = list(_weight_map(self._folder / INDEX))
        else:
            return
        self._spec = narrow_formats(self._spec, scheme, [n for n in names if not is_unused(n, self._spec)])

    def _weight_files(self) -> list[Path]:
        # Where both are at hand, transformers too takes the single file.
        indexed = not os.path.isfile(self._folder / SINGLE_FILE) and not self._obtain([INDEX])
        names = _indexed_files(self._folder / INDEX, self._spec) if indexed else [SINGLE_FILE]
        absent = self._obtain(names)
        if absent and indexed:
            raise StartupError(
                f"{self._name} lacks {len(absent)} of the {len(names)} files that {INDEX} names, "
                f"first {absent[0]!r}: use a complete copy of the model"
            )
        if absent:
            raise StartupError(
                f"{self._name} has neither {SINGLE_FILE} nor {INDEX}: use a release with safetensors "
                "weights, since pickled (.bin, .pt) and GGUF files are never read"
            )
        return [self._folder / name for name in names]

    def _obtain(self, names: list[str]) -> list[str]:
        """Brings the files into the folder. Returns the names of those that the model does not have."""
        absent = [name for name in names if not os.path.isfile(self._folder / name)]
        return self._snapshot.fetch(absent) if absent and self._snapshot else absent


def _check_hub_name(model: str) -> None:
    if "gguf" in model.lower() and (model.lower().endswith(".gguf") or ":" in model):  # or OWNER/X-GGUF:Q4_0
        raise unsupported(f"{model} is in the GGUF format")
    if os.path.isfile(os.path.expanduser(model)):
        raise StartupError(
            f"{model} is a file: give the folder that holds {CONFIG} and the safetensors files"
        )
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise StartupError(
            f"there is no folder {model!r}: give a folder that holds {CONFIG}, or a hub name like OWNER/MODEL"
        ) from None


def _weight_map(index: Path) -> dict[str, Any]:
    files = read_object(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise damaged(index, "has no weight_map")
    return files


def _indexed_files(index: Path, spec: ModelSpec) -> list[str]:
    """The files that hold a tensor which the model uses."""
    files = _weight_map(index)
    for name in files.values():
        if not (isinstance(name, str) and name.isprintable() and name.endswith(".safetensors")):
            raise damaged(index, f"names {reprlib.repr(name)}, which is not a safetensors file")
    for name in set(files.values()):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise damaged(index, f"names {name!r}, which is outside the checkpoint")
    return sorted({name for tensor, name in files.items() if not is_unused(tensor, spec)})
