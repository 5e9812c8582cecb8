"""Which files hold a checkpoint's weights, and what is in them, whether or not they are downloaded yet."""

import os
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rimuru.checkpoint.faults import damaged
from rimuru.checkpoint.file_names import INDEX, SINGLE_FILE
from rimuru.checkpoint.hub import Snapshot
from rimuru.checkpoint.json_files import read_object
from rimuru.checkpoint.safetensors.headers import StoredTensor, read_headers, unwrapped
from rimuru.errors import StartupError

# Without an index, these are the shards. Mistral's own copy of the weights and a LoRA may lie beside them.
_SHARD = re.compile(r"(?!\.|consolidated|adapter_)[^/]+\.safetensors")


@dataclass(frozen=True)
class WeightFiles:
    model: str  # as the user named it
    folder: Path
    snapshot: Snapshot | None

    def tensor_names(self) -> list[str]:
        """Empty if they cannot be known now. A plan needs no weights, and `find` will say what is wrong."""
        if self._has(INDEX) and not self._has(SINGLE_FILE):
            return list(self._weight_map())
        try:
            return list(self.headers(self.find(lambda tensor: True)))
        except StartupError:
            return []

    def find(self, is_used: Callable[[str], bool]) -> list[str]:
        """The files that hold a tensor which the model uses."""
        if self._has(SINGLE_FILE):  # where there is an index as well, transformers too takes this
            return [SINGLE_FILE]
        if not self._has(INDEX):
            listed = self._listing()
            if INDEX not in listed:
                return self._unindexed(listed)
            self.download([INDEX])
        return sorted({file for tensor, file in self._weight_map().items() if is_used(tensor)})

    def lost(self, is_used: Callable[[str], bool]) -> list[str]:
        """The files that a folder's index gives such tensors, but that it lacks."""
        if self.snapshot or self._has(SINGLE_FILE) or not self._has(INDEX):
            return []
        return [file for file in self.find(is_used) if not self._has(file)]

    def on_hub(self, files: list[str]) -> bool:
        """Whether any of them has yet to be downloaded."""
        return self.snapshot is not None and not all(map(self._has, files))

    def headers(self, files: list[str]) -> dict[str, StoredTensor]:
        """Those of files that are still on the hub are read there."""
        absent, remote = [file for file in files if not self._has(file)], {}
        sizes = self.snapshot.file_sizes() if absent and self.snapshot else {}
        if lost := [file for file in absent if file not in sizes]:
            raise StartupError(
                f"{self.model} lacks {len(lost)} of the {len(files)} files that its weights are in, "
                f"first {lost[0]!r}: use a complete copy of the model"
            )
        if absent and self.snapshot:
            for file, opening in zip(absent, self.snapshot.openings(absent), strict=True):
                remote[self.folder / file] = opening, sizes[file]
        return read_headers([self.folder / file for file in files], remote)

    def download(self, files: list[str]) -> bool:
        """Whether any had to be fetched."""
        absent = [file for file in files if not self._has(file)]
        if absent and self.snapshot:
            self.snapshot.fetch(absent)
        return bool(absent)

    def _has(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)

    def _listing(self) -> list[str]:
        """The hub is asked unless the cache holds a whole set of numbered shards."""
        own = sorted(path.name for path in self.folder.glob("*") if path.is_file())
        counts = [
            int(found[1]) for name in own if (found := re.search(r"-of-([0-9]{1,9})\.safetensors$", name))
        ]
        if self.snapshot is None or set(counts) == {len(counts)}:
            return own
        return sorted(self.snapshot.file_sizes())

    def _unindexed(self, listed: list[str]) -> list[str]:
        files = [SINGLE_FILE] if SINGLE_FILE in listed else list(filter(_SHARD.fullmatch, listed))
        if not files:
            raise StartupError(
                f"{self.model} has neither {SINGLE_FILE} nor shards of it: use a release with safetensors "
                "or GGUF weights, since pickled files (.bin, .pt) are never read"
            )
        return files

    def _weight_map(self) -> dict[str, str]:
        index = self.folder / INDEX
        files = read_object(index).get("weight_map")
        if not isinstance(files, dict) or not files:
            raise damaged(index, "has no weight_map")
        for name in files.values():
            if not (isinstance(name, str) and name.isprintable() and name.endswith(".safetensors")):
                raise damaged(index, f"names {reprlib.repr(name)}, which is not a safetensors file")
        for name in set(files.values()):
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise damaged(index, f"names {name!r}, which is outside the checkpoint")
        return {unwrapped(tensor): file for tensor, file in files.items()}
