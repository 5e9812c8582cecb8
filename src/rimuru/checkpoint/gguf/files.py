"""Finds the GGUF file, or the parts of a split one, that a model's name stands for."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from rimuru.checkpoint.faults import damaged, unreadable
from rimuru.checkpoint.file_names import has_only_gguf
from rimuru.checkpoint.gguf.header import MAGIC, GgufFile, Header, read_header
from rimuru.checkpoint.hub import Snapshot, list_sizes
from rimuru.errors import StartupError

_DEFAULT_TAG = "Q4_K_M"
_OLLAMA_PREFIX, _OLLAMA_NO_TAG = "hf.co/", "latest"
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
# Vision towers, draft models and importance matrices, which releases put beside the model, and macOS's notes.
_NO_MODEL = re.compile(
    r"mmproj|(^|/)((mtp|eagle3|dflash|dspark)-|\._)|(^|[/.])imatrix[^/.]*\.gguf$", re.IGNORECASE
)
_CHOICES_SHOWN = 40
_PROJECTORS = "*[mM][mM][pP][rR][oO][jJ]*.[gG][gG][uU][fF]"
_EXACT = re.compile(r"f16|f32", re.IGNORECASE)
_PROJECTOR_WORDS = re.compile(r"mmproj|model|b?f16|f32|q8_0|\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class GgufFiles:
    folder: Path
    sizes: dict[str, int]  # of each part in turn, by its name within the folder
    snapshot: Snapshot | None = None  # from which they can be fetched
    listed: dict[str, int] = field(default_factory=dict)  # all of its files, as far as they are known

    def projectors(self) -> list["GgufFiles"]:
        """The mmproj files that may be the model's, with the most exact first."""
        model, folder, sizes = next(iter(self.sizes)), self.folder, self.listed
        if self.snapshot is None:  # a folder may hold several models, so the names must not disagree
            if len(self.sizes) > 1 and "/" not in model and not any(folder.glob(_PROJECTORS)):
                folder = folder.parent  # of the one that a release keeps a split file in
            beside = [*folder.glob(_PROJECTORS), *(self.folder / model).parent.glob(_PROJECTORS)]
            sizes = _sizes(folder, (path for path in beside if _stem(path.name) in _letters(model)))
        names = [name for name in sizes if fnmatch(name, _PROJECTORS) and not Path(name).name.startswith(".")]
        names.sort(
            key=lambda name: (-len(_stem(name)), not _EXACT.search(name), "bf16" not in name.lower(), name)
        )
        return [GgufFiles(folder, {name: sizes[name]}, self.snapshot) for name in names]

    def headers(self) -> Header:
        """The first part's metadata, and the tensors of all."""
        first, *others = headers = [read_header(self.file(self.folder / name)) for name in self.sizes]
        for number, (name, header) in enumerate(zip(self.sizes, headers, strict=True)):
            place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
            if place != (number, len(headers)):
                raise StartupError(
                    f"{self.folder / name} has split.no {place[0]!r:.20} and split.count {place[1]!r:.20}, "
                    "which its name does not match: keep the parts' names, NAME-00001-of-0000N.gguf and on"
                )
        tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        counts = {len(tensors), sum(len(header.tensors) for header in headers)}
        if others and counts != {first.metadata.get("split.tensors.count")}:
            raise damaged(self.folder / next(iter(self.sizes)), "and its other parts are of different models")
        return Header(first.metadata, tensors)

    def file(self, path: Path) -> GgufFile:
        name = path.relative_to(self.folder).as_posix()
        remote = None if os.path.isfile(path) else self.snapshot
        read = partial(_read, path) if remote is None else partial(remote.read, name)
        return GgufFile(path, self.sizes[name], read)

    def download(self) -> None:
        absent = [name for name in self.sizes if not os.path.isfile(self.folder / name)]
        if absent and self.snapshot:
            self.snapshot.fetch(absent)


def find_gguf(model: str, revision: str | None) -> GgufFiles | None:
    """None for any other kind of model, and for a hub name without a tag whose files are not in the cache."""
    path = Path(os.path.expanduser(model)).absolute()
    place, _, tag = model.rpartition(":")
    if os.path.isfile(path):
        if path.suffix.lower() != ".gguf" and _read(path, 0, len(MAGIC)) != MAGIC:  # Ollama's have no suffix
            return None
        sizes = _sizes(path.parent, map(path.with_name, _parts(path.name)))
        found = GgufFiles(path.parent, _whole(model, sizes, path.name))
    elif os.path.isdir(path):
        if not has_only_gguf(sizes := _sizes_under(path)):
            return None
        found = GgufFiles(path, _chosen(model, sizes, None))
    elif place and tag and os.path.isdir(folder := Path(os.path.expanduser(place)).absolute()):
        found = GgufFiles(folder, _chosen(model, _sizes_under(folder), tag))
    else:
        return _by_hub_name(model, revision)
    if revision is not None:
        raise StartupError(f"{model} is on this machine, and has no revisions: leave the revision out")
    return found


def find_on_hub(repo: str, tag: str | None, revision: str | None) -> GgufFiles:
    """A cached model stays at its commit, and takes no request."""
    if cached := Snapshot.cached(repo, revision):
        known = _known_sizes(cached)
        if any(set(_parts(name)) <= known.keys() for name in _matching(known, tag)):
            return GgufFiles(cached.folder, _chosen(repo, known, tag), cached, known)
        # A newer commit would leave behind the files that are there already.
        if _matching(sizes := cached.file_sizes(), tag):
            return GgufFiles(cached.folder, _chosen(repo, sizes, tag), cached, sizes)
    sizes = _chosen(repo, listed := list_sizes(repo, revision), tag)
    newest = Snapshot.newest(repo, revision)
    return GgufFiles(newest.folder, sizes, newest, listed)


def named_file(name: str | os.PathLike[str]) -> GgufFiles:
    if not os.path.isfile(path := Path(name).expanduser().absolute()):
        raise StartupError(f"there is no file {os.fspath(name)!r}: check its path")
    return GgufFiles(path.parent, _sizes(path.parent, [path]))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _stem(projector: str) -> str:
    """What its name says of its model. Many say nothing."""
    return _letters(_PROJECTOR_WORDS.sub("", Path(projector).name))


def _by_hub_name(model: str, revision: str | None) -> GgufFiles | None:
    """OWNER/REPO, OWNER/REPO:TAG, or OWNER/REPO/FILE.gguf. Ollama's users put a prefix before it."""
    is_ollamas, model = model.startswith(_OLLAMA_PREFIX), model.removeprefix(_OLLAMA_PREFIX)
    repo, _, tag = model.partition(":")
    if named := not tag and model.lower().endswith(".gguf"):
        repo, tag = "/".join(model.split("/")[:2]), "/".join(model.split("/")[2:])
    try:
        validate_repo_id(repo)
    except HFValidationError:
        repo = ""
    if named and (not repo or not tag or os.path.isdir(repo)):
        raise StartupError(
            f"there is no file {model!r}: check its path, or give a hub name like OWNER/REPO:TAG"
        )
    if "/" not in repo:
        return None
    if tag or is_ollamas:
        return find_on_hub(repo, None if tag in ("", _OLLAMA_NO_TAG) else tag, revision)
    cached = Snapshot.cached(repo, revision)
    return find_on_hub(repo, None, revision) if cached and has_only_gguf(_known_sizes(cached)) else None


def _known_sizes(snapshot: Snapshot) -> dict[str, int]:
    return snapshot.cached_listing() | _sizes_under(snapshot.folder)


def _whole(model: str, sizes: dict[str, int], name: str) -> dict[str, int]:
    parts = _parts(name)
    if absent := [part for part in parts if part not in sizes]:
        raise StartupError(
            f"{model} lacks {len(absent)} of its {len(parts)} parts, first {absent[0]!r}: "
            "put all of them in one folder"
        )
    return {part: sizes[part] for part in parts}


def _parts(name: str) -> list[str]:
    """Of the file that `name` is any part of."""
    if (match := _PART.fullmatch(name)) is None or not int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def _models(names: Iterable[str]) -> dict[str, str]:
    """A part of each, by its name without the number and the suffix."""
    own = sorted(name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(name))
    return {match[1] if (match := _PART.fullmatch(name)) else name[: -len(".gguf")]: name for name in own}


def _matching(names: Iterable[str], tag: str | None) -> list[str]:
    models = _models(names)
    if tag is None and len(models) == 1:
        return [*models.values()]
    wanted = re.escape(next(iter(_models([tag or ""])), tag or _DEFAULT_TAG))
    # From the closest match on. Unsloth's UD-Q4_K_M is another recipe than the Q4_K_M beside it.
    for pattern in (rf"^{wanted}$", rf"(?<!UD)[-_./]{wanted}$", rf"[-_./]{wanted}$", rf"[-_./]{wanted}[-./]"):
        if found := [name for stem, name in models.items() if re.search(pattern, stem, re.IGNORECASE)]:
            return found
    return []


def _chosen(model: str, sizes: dict[str, int], tag: str | None) -> dict[str, int]:
    if len(found := _matching(sizes, tag)) == 1:
        return _whole(model, sizes, found[0])
    if not (choices := list(_models(found or sizes))):
        raise StartupError(f"{model} has no GGUF file of a model: check its name, or give it without a tag")
    shown = ", ".join(choices[:_CHOICES_SHOWN]) + " and more" * (len(choices) > _CHOICES_SHOWN)
    raise StartupError(
        f"{model} has {len(found) or 'no'} GGUF files for the tag {tag or _DEFAULT_TAG!r}: "
        f"after a colon, give the end of one of these names: {shown}"
    )


def _sizes_under(folder: Path) -> dict[str, int]:
    """Releases keep a split file in a folder of its own."""
    return _sizes(folder, [*folder.glob("*"), *folder.glob("*/*.gguf")])


def _sizes(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if os.path.isfile(path)
    }


def _read(path: Path, offset: int, length: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise unreadable(path, error) from None
