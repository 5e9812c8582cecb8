"""One commit of a model on the Hugging Face hub, in the hub's own cache. The cache is asked first."""

import glob
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_session,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from rimuru.checkpoint.download_progress import HiddenBar, tracking_download
from rimuru.checkpoint.file_names import (
    CONFIG,
    GENERATION_CONFIG,
    SMALL_FILES,
    TEMPLATE,
    TEMPLATE_JSON,
    TOKENIZER_CONFIG,
    has_only_gguf,
    has_vocabulary,
    no_config,
)
from rimuru.checkpoint.json_files import MAX_JSON_BYTES, read_object
from rimuru.checkpoint.partial_downloads import discard_partial_downloads
from rimuru.checkpoint.safetensors.headers import take_opening
from rimuru.errors import StartupError
from rimuru.utils.units import format_size

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 20
_HEADERS_AT_ONCE = 8
# httpx's or httpx2's, whichever this version of the hub's client is built on.
_NetworkError = errors.HTTPError


class OnlyGguf(StartupError):
    pass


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
            return cls(repo, _download_small_files(repo, revision))
        # Staying at the cached commit keeps the weights that are already there.
        snapshot = cls(repo, Path(config).parent)
        if not snapshot._has_small_files():
            try:
                _download_small_files(repo, snapshot.commit)
            except StartupError as error:
                logger.warning("Going on with the cached files, though some may be missing: %s", error)
        return snapshot

    @classmethod
    def cached(cls, repo: str, revision: str | None) -> "Snapshot | None":
        """Where the cache has the revision. It asks nothing of the hub."""
        root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
        with _explained(repo, revision):
            ref = root / "refs" / (name := revision or constants.DEFAULT_REVISION)
            folder = root / "snapshots" / (ref.read_text().strip() if os.path.isfile(ref) else name)
        return cls(repo, folder) if os.path.isdir(folder) else None

    @classmethod
    def newest(cls, repo: str, revision: str | None) -> "Snapshot":
        """Notes in the cache which commit the revision is now, and downloads no file."""
        with _explained(repo, revision):
            folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[]))
            folder.mkdir(parents=True, exist_ok=True)
        return cls(repo, folder)

    @property
    def commit(self) -> str:
        return self.folder.name

    def file_sizes(self) -> dict[str, int]:
        return list_sizes(self.repo, self.commit)

    def cached_listing(self) -> dict[str, int]:
        """As `file_sizes`, if the cache holds the commit's list of files."""
        files = read_object(self._tree).get("files", {})
        return {name: file["size"] for name, file in files.items()}

    def read(self, name: str, offset: int, length: int) -> bytes:
        """Part of a file, which is not cached."""
        with self._stream(name, offset, offset + length) as response:
            skipped = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skipped + length:
                    break
        return bytes(data[skipped : skipped + length])

    def openings(self, names: Sequence[str]) -> list[bytes]:
        """The start of each safetensors file, to the end of its header."""

        def read(name: str) -> bytes:
            with self._stream(name, 0, 2 * MAX_JSON_BYTES) as response:
                return take_opening(response.iter_bytes())

        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as threads:
            return list(threads.map(read, names))

    def fetch(self, names: Sequence[str]) -> None:
        with _explained(self.repo, self.commit):
            files = _list_files(self.repo, self.commit)
            discard_partial_downloads(self.folder)
            needed = self._require_disk([files[name] for name in names])
            with tracking_download(self.folder.parents[1] / "blobs", needed):
                snapshot_download(
                    self.repo,
                    revision=self.commit,
                    cache_dir=self.folder.parents[2],
                    allow_patterns=[glob.escape(name) for name in names],
                    tqdm_class=HiddenBar,
                )

    @property
    def _tree(self) -> Path:
        return self.folder.parents[1] / "trees" / f"{self.commit}.json"

    @contextmanager
    def _stream(self, name: str, start: int, stop: int) -> Iterator[Any]:
        """Streamed, so that a mirror which knows no ranges does not send the whole file."""
        url = hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with (
            _explained(self.repo, self.commit),
            get_session().stream("GET", url, headers=headers, timeout=_ANSWER_SECONDS) as response,
        ):
            hf_raise_for_status(response)
            yield response

    def _has_small_files(self) -> bool:
        try:
            snapshot_download(
                self.repo, revision=self.commit, allow_patterns=SMALL_FILES, local_files_only=True
            )
        except errors.LocalEntryNotFoundError:
            return False
        if self._tree.is_file():
            return True  # that check was exact, since the cache holds the commit's list of files
        # Other tools may store none, and fetch only what they need. A file that is known to be absent counts.
        settled = [
            try_to_load_from_cache(self.repo, name, revision=self.commit)
            for name in (GENERATION_CONFIG, TOKENIZER_CONFIG)
        ]
        has_template = any((self.folder / name).is_file() for name in (TEMPLATE, TEMPLATE_JSON))
        return (
            None not in settled
            and has_vocabulary(self.folder)
            and (has_template or "chat_template" in read_object(self.folder / TOKENIZER_CONFIG))
        )

    def _require_disk(self, files: list[RepoFile]) -> int:
        """Returns the bytes that are still to be downloaded."""
        blobs = self.folder.parents[1] / "blobs"  # named by content, so another commit may have brought some
        needed = sum(file.size for file in files if not (file.lfs and (blobs / file.lfs.sha256).exists()))
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise StartupError(
                f"downloading {self.repo} needs {format_size(needed)} of disk, but {self.folder.parents[2]} "
                f"has {format_size(free)} free: make room, or point HF_HUB_CACHE at a larger disk"
            )
        logger.info("Downloading %s of %s", format_size(needed), self.repo)
        return needed


def list_sizes(repo: str, revision: str | None) -> dict[str, int]:
    with _explained(repo, revision):
        return {name: file.size for name, file in _list_files(repo, revision).items()}


def _list_files(repo: str, revision: str | None) -> dict[str, RepoFile]:
    hub = HfApi()
    # Of the requests that begin a download, only this one takes a time-out. Mirrors leave its sizes out.
    commit = hub.model_info(repo, revision=revision, timeout=_ANSWER_SECONDS).sha
    entries = hub.list_repo_tree(repo, revision=commit, recursive=True)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


def _download_small_files(repo: str, revision: str | None) -> Path:
    with _explained(repo, revision):
        if has_only_gguf(files := _list_files(repo, revision)):
            raise OnlyGguf(f"{repo} has only GGUF files: give it with a tag, as in {repo}:Q4_K_M")
        if CONFIG not in files:
            raise no_config(repo)
        return Path(
            snapshot_download(repo, revision=revision, allow_patterns=SMALL_FILES, tqdm_class=HiddenBar)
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
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, _NetworkError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise StartupError(
            f"{repo!r} is not a folder, is not wholly cached, and cannot be fetched from the hub "
            f"({cause}): check the name, the network and HF_HUB_OFFLINE"
        ) from None
    except (OSError, RuntimeError) as error:  # the Xet client reports its failures as RuntimeError
        raise StartupError(
            f"{repo} could not be downloaded into the hub's cache ({error}): "
            "check that HF_HUB_CACHE is writable and has room, and start again"
        ) from None
