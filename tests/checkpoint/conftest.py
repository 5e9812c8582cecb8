import functools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_tiny


@dataclass
class Saved:
    """A test's own copy of a tiny checkpoint, and the transformers model that it was saved from."""

    folder: Path
    model: torch.nn.Module

    @property
    def path(self):
        return str(self.folder)

    def tensors(self):
        return {name: tensor.clone() for name, tensor in load_file(self.folder / "model.safetensors").items()}

    def store(self, tensors):
        save_file(tensors, self.folder / "model.safetensors")

    def split(self, file_of):
        """Replaces the single file by an index and the files that `file_of(tensor name)` gives."""
        tensors = self.tensors()
        files = {name: file_of(name) for name in tensors}
        for file in set(files.values()):
            save_file({name: tensors[name] for name in tensors if files[name] == file}, self.folder / file)
        (self.folder / "model.safetensors").unlink()
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}, indent=2))

    def edit(self, file, **changes):
        path = self.folder / file
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="session")
def _original(tmp_path_factory):
    @functools.cache
    def save(family, **options):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_tiny(family, folder, **options)

    return save


@pytest.fixture
def saved(_original, tmp_path_factory):
    def copy(family="qwen3_moe", **options):
        folder, model = _original(family, **options)
        return Saved(shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "model"), model)

    return copy
