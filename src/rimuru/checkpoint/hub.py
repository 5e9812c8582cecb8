"""One commit of a model on the Hugging Face hub, in the hub's own cache. The cache is asked first."""

import glob
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub import HfApi, errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile

from rimuru.errors import StartupError
from rimuru.units import format_size

logger = logging.getLogger(__name__)

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")

_SMALL_FILES = [
    CONFIG,
    INDEX,
    *VOCABULARIES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


@dataclass(frozen=True)
class Snapshot:
    repo: str
    folder: Path  # CACHE/REPO/snapshots/COMMIT

    @classmethod
    def find(cls, repo: str, revision: str | None) -> "Snapshot":
        """Has the config, the index and the tokenizer's files, as far as the repository does."""
        with _explained(repo, revision):
            config = try_to_load_from_cache(repo, CONFIG, revision=revision)
            if not isinstance(config, str):
                return cls(
                    repo, Path(snapshot_download(repo, revision=revision, allow_patterns=_SMALL_FILES))
                )
        # Staying at the cached commit keeps the weights that are already there.
        snapshot = cls(repo, Path(config).parent)
        if not snapshot._has_small_files():
            try:
                snapshot._download(_SMALL_FILES)
            except StartupError as error:
                logger.warning("Going on with the cached files, though some may be missing: %s", error)
        return snapshot

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads those of `names` that are not cached. Downloads nothing if the repository lacks one."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        if not missing:
            return
        with _explained(self.repo, self.folder.name):
            entries = HfApi().list_repo_tree(self.repo, revision=self.folder.name, recursive=True)
            files = [entry for entry in entries if isinstance(entry, RepoFile) and entry.path in missing]
        if len(files) < len(missing):
            return
        self._require_disk(files)
        self._download([glob.escape(name) for name in missing])

    def _has_small_files(self) -> bool:
        try:
            # Exact where the cache holds the commit's list of files. Not every tool stores one.
            self._snapshot(_SMALL_FILES, local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return False
        return has_vocabulary(self.folder) and (self.folder / "tokenizer_config.json").is_file()

    def _require_disk(self, files: list[RepoFile]) -> None:
        blobs = self.folder.parents[1] / "blobs"  # by content, so another commit may have brought some
        needed = sum(
            file.size
            for file in files
            if not (blobs / (file.lfs.sha256 if file.lfs else file.blob_id)).exists()
        )
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise StartupError(
                f"downloading {self.repo} needs {format_size(needed)} of disk, but {self.folder.parents[2]} "
                f"has {format_size(free)} free: make room, or point HF_HUB_CACHE at a larger disk"
            )
        logger.info("Downloading %s of %s", format_size(needed), self.repo)

    def _download(self, patterns: list[str]) -> None:
        with _explained(self.repo, self.folder.name):
            self._snapshot(patterns, local_files_only=False)

    def _snapshot(self, patterns: list[str], local_files_only: bool) -> None:
        snapshot_download(
            self.repo,
            revision=self.folder.name,
            cache_dir=self.folder.parents[2],
            allow_patterns=patterns,
            local_files_only=local_files_only,
        )


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise StartupError(
            f"{repo} is gated: accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{repo!r} is neither a folder nor a model on the hub: check the name, "
            "and for a private model run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(
            f"{repo} has no revision {revision!r}: give one of its branches, tags or commits"
        ) from None
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx.HTTPError) as error:
        raise StartupError(
            f"{repo!r} is not a folder, is not wholly cached, and cannot be fetched from the hub "
            f"({error.__cause__ or error}): check the name, the network and HF_HUB_OFFLINE"
        ) from None
    except OSError as error:
        raise StartupError(
            f"{repo} cannot be stored in the hub's cache ({error}): "
            "make room, or point HF_HUB_CACHE at a writable disk"
        ) from None
