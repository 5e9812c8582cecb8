"""A model in a folder or on the Hugging Face hub. Only `Checkpoint.open` imports torch."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from rimuru.blocks.draft_head import MARK
from rimuru.checkpoint.end_tokens import read_end_tokens
from rimuru.checkpoint.file_names import (
    CONFIG,
    MODELOPT_CONFIG,
    VOCABULARIES,
    has_vocabulary,
    no_config,
)
from rimuru.checkpoint.hub import Snapshot
from rimuru.checkpoint.json_files import read_object
from rimuru.checkpoint.safetensors.draft_head import HeadNames, with_rounded_head
from rimuru.checkpoint.safetensors.evidence import lacks_bitsandbytes, with_stored_extras
from rimuru.checkpoint.safetensors.files import WeightFiles
from rimuru.checkpoint.safetensors.headers import StoredTensor
from rimuru.checkpoint.safetensors.layout import is_unused, model_prefix, plan_layout
from rimuru.checkpoint.safetensors.packing import narrow_formats
from rimuru.checkpoint.safetensors.tower import tower_layout, tower_name, with_stored_tower
from rimuru.checkpoint.shards import check_shard
from rimuru.checkpoint.source import WHOLE, Shard, Weights
from rimuru.errors import StartupError
from rimuru.models.config_values import ConfigValues
from rimuru.models.overrides import apply_overrides
from rimuru.models.registry import read_spec
from rimuru.models.schemes import read_scheme, scheme_title
from rimuru.models.spec import ModelSpec


class Checkpoint:
    """A `ModelSource`. Making one finds the model, and reads its config and its tensors' names.

    That fixes the folder and the commit, so every process that gets a copy reads the same files.
    `overrides` are merged into the config.
    """

    def __init__(
        self, model: str, revision: str | None = None, overrides: dict[str, Any] | None = None
    ) -> None:
        self._name = model
        snapshot = None
        if os.path.isdir(folder := os.path.expanduser(model)):
            if revision is not None:
                raise StartupError(f"{model} is a folder, which has no revisions: leave the revision out")
            self._folder = Path(folder).absolute()
        else:
            _check_hub_name(model)
            snapshot = Snapshot.find(model, revision)
            self._folder = snapshot.folder
        if not os.path.lexists(self._folder / CONFIG):
            raise no_config(model)
        config = apply_overrides(_read_config(self._folder), {} if overrides is None else overrides)
        self._files = WeightFiles(model, self._folder, snapshot)
        names = self._files.tensor_names()
        stated = ConfigValues(config).mapping("quantization_config")
        if scheme_title(stated) == "bitsandbytes" and lacks_bitsandbytes(names):
            del config["quantization_config"]
        self._spec, self._scheme = read_spec(config), read_scheme(ConfigValues(config))
        self._spec = with_stored_tower(self._as_stored(self._spec, names), config, self._files, names)
        self._renamed: Callable[[str], str] = str
        self._config_end = ConfigValues(config).get("eos_token_id")
        self._overrides_end = "eos_token_id" in config.given
        config.require_all_read()

    @property
    def name(self) -> str:
        return self._name

    def spec(self) -> ModelSpec:
        return self._spec

    def with_draft_head(self, may_fetch: bool = True) -> Self | None:
        if self._spec.draft_head is None:
            return None
        stored, other = self._files.tensor_names(), copy.copy(self)
        other._renamed = renamed = HeadNames(
            f"{model_prefix(stored, self._spec)}layers.{self._spec.num_layers}."
        )
        if renamed.layer + MARK not in (names := list(map(renamed, stored))):
            return None
        other._scheme = self._scheme and renamed.in_scheme(self._scheme)
        spec = other._as_stored(self._spec.with_draft_head(), names)
        other._spec = spec = with_rounded_head(replace(spec, dense_format=self._spec.dense_format))
        files = other._used_files(lambda name: name.startswith(renamed.layer))
        if not may_fetch and self._files.on_hub(files) and not self._files.on_hub(self._used_files()):
            raise StartupError("it is in a file that has not been downloaded, which --speculation fetches")
        tensors = other._headers(files)
        own = {name: tensor for name, tensor in tensors.items() if name.startswith(renamed.layer)}
        plan_layout(spec, other._scheme, WHOLE, own, first_layer=spec.own_layers)
        return other

    def end_tokens(self) -> frozenset[int]:
        return read_end_tokens(self._folder, self._config_end, self._spec.vocab_size, self._overrides_end)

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
        tensors = self._headers(files := self._used_files())
        layout = plan_layout(self._spec, self._scheme, shard, tensors)  # so a refusal costs no download
        if self._files.download(files):
            tensors = self._headers(files)
            layout = plan_layout(self._spec, self._scheme, shard, tensors)
        return FileWeights(tensors, layout)

    def read_tower(self, out: Mapping[str, Any]) -> None:
        from rimuru.checkpoint.safetensors.reader import FileWeights

        assert self._spec.tower is not None
        self._files.download(files := self._files.find(lambda tensor: tower_name(tensor) is not None))
        tensors = self._files.headers(files)
        with closing(
            FileWeights(tensors, tower_layout(self._spec.tower, self._spec.family, tensors))
        ) as weights:
            for name, target in out.items():
                weights.read_dense(name, target.view(-1, target.shape[-1]))

    def _as_stored(self, spec: ModelSpec, names: list[str]) -> ModelSpec:
        used = {name for name in names if not is_unused(name, spec)}
        spec = with_stored_extras(spec, used)
        return narrow_formats(spec, self._scheme, used) if self._scheme is not None and used else spec

    def _used_files(self, among: Callable[[str], bool] = bool) -> list[str]:
        def is_used(tensor: str) -> bool:
            return among(name := self._renamed(tensor)) and not is_unused(name, self._spec)

        return self._files.find(is_used)

    def _headers(self, files: list[str]) -> dict[str, StoredTensor]:
        tensors = self._files.headers(files).items()
        return {self._renamed(name): tensor._replace(name=self._renamed(name)) for name, tensor in tensors}


def _read_config(folder: Path) -> dict[str, Any]:
    """NVIDIA's releases may state their scheme, or part of it, in a file of its own."""
    config = read_object(folder / CONFIG)
    if beside := ConfigValues(read_object(folder / MODELOPT_CONFIG)).mapping("quantization"):
        stated = ConfigValues(config).mapping("quantization_config")
        config["quantization_config"] = {"quant_method": "modelopt"} | beside | stated
    return config


def _check_hub_name(model: str) -> None:
    if os.path.isfile(os.path.expanduser(model)):
        raise StartupError(
            f"{model} is a file: give the folder that holds {CONFIG} and the weights, or a GGUF file"
        )
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise StartupError(
            f"there is no folder {model!r}: give a folder that holds {CONFIG}, a GGUF file, "
            "or a hub name like OWNER/MODEL or OWNER/REPO:Q4_K_M"
        ) from None
