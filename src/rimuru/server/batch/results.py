"""A batch's output file, which is also its only record of what is done.

A result's id is made from the model and from what its line asks. So the file itself tells whose it is.
"""

import fcntl
import json
import os
import reprlib
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from rimuru.server.batch.lines import BatchLine
from rimuru.text.fields import Json
from rimuru.utils.atomic import atomic_write
from rimuru.utils.data_files import DataFileError

_ID_PREFIX = "rimuru-"
_LINE_START = b'{"id":"' + _ID_PREFIX.encode()


class ResultFile:
    """Opening it keeps the replies that it holds. Failures and a line that a kill cut short go, to be redone.

    A file that holds anything else is refused, and left as it is. A pipe or a terminal is only written.
    """

    def __init__(self, path: Path, lines: list[BatchLine], model_digest: str) -> None:
        self._path, self._lines = path, lines
        self._prefix = f"{_ID_PREFIX}{model_digest}-"
        self._offsets: dict[str, int] = {}  # of each result in the file, by its line's digest
        self._is_stream = path.is_fifo() or path.is_char_device()
        if path.exists() and not (self._is_stream or path.is_file()):
            raise DataFileError(f"{path} is not a file: give -o a file's name")
        try:
            self._file = path.open("wb") if self._is_stream else self._locked()
            while not self._is_stream and not self._read():
                self._rewrite(self._offsets.values())
                self._file.close()
                self._file = self._locked()
        except OSError as error:
            raise DataFileError(f"Cannot write {path} ({error.strerror}): check the path") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def has(self, line: BatchLine) -> bool:
        return line.digest in self._offsets

    def add(self, line: BatchLine, status: int | None, body: Json | None, error: Json | None) -> None:
        """`status` is None for a line that reached no route."""
        response = status and {"status_code": status, "request_id": uuid.uuid4().hex, "body": body}
        result = {"id": self._prefix + line.digest, "custom_id": line.custom_id, "response": response}
        if not self._is_stream:
            self._offsets[line.digest] = self._file.seek(0, os.SEEK_END)
        # In ASCII, since some readers also end a line at U+2028.
        self._file.write(json.dumps(result | {"error": error}, separators=(",", ":")).encode() + b"\n")
        self._file.flush()

    def put_in_order(self) -> None:
        """The input's, which scripts that were written for vLLM count on. Nothing may be added after."""
        if self._is_stream:
            return
        offsets = [self._offsets[line.digest] for line in self._lines]
        try:
            if offsets != sorted(offsets):
                self._rewrite(offsets)
        except OSError as error:
            raise DataFileError(
                f"{self._path} has every result, but cannot be put in the input's order ({error.strerror}): "
                "match them by custom_id, or make room for a copy in its folder and run this again"
            ) from None

    def _locked(self) -> BinaryIO:
        file = self._path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):  # else it was just rewritten
                return file
        except BlockingIOError:
            pass
        file.close()
        raise DataFileError(f"Another batch is writing {self._path}: wait for it, or give -o another file")

    def _read(self) -> bool:
        """Finds the replies. Returns whether the file holds only those, each with its line's end."""
        wanted = {self._prefix + line.digest: line.digest for line in self._lines}
        self._offsets, is_clean, offset = {}, True, self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            result = _parsed(text)
            if result is None and not (text.isspace() or _is_cut_short(text, is_first=number == 1)):
                raise self._refusal(number, "is not a result of rimuru run-batch")
            is_reply = result is not None and result["error"] is None
            if result is not None and is_reply:
                if result["id"] not in wanted:
                    raise self._refusal(number, self._whose(result))
                if self._offsets.setdefault(wanted[result["id"]], offset) != offset:
                    raise self._refusal(number, "repeats an earlier result")
            is_clean = is_clean and is_reply and text.endswith(b"\n")
            offset += len(text)
        return is_clean

    def _whose(self, result: Json) -> str:
        if not result["id"].startswith(self._prefix):
            return "came from another model, or from settings that give other replies"
        return (
            f"answers a request ({reprlib.repr(result.get('custom_id'))}) that the input lacks or has changed"
        )

    def _refusal(self, number: int, problem: str) -> DataFileError:
        self._file.close()
        return DataFileError(
            f"Line {number} of {self._path} {problem}, so the file is left as it is: "
            "give -o another file, or remove this one"
        )

    def _rewrite(self, offsets: Iterable[int]) -> None:
        def texts() -> Iterator[bytes]:
            for offset in offsets:
                self._file.seek(offset)
                yield self._file.readline().rstrip() + b"\n"

        atomic_write(self._path, texts())


def _parsed(text: bytes) -> Json | None:
    try:
        result = json.loads(text)
    except (ValueError, RecursionError):
        return None
    is_result = isinstance(result, dict) and result.keys() == {"id", "custom_id", "response", "error"}
    return result if is_result and str(result["id"]).startswith(_ID_PREFIX) else None


def _is_cut_short(text: bytes, is_first: bool) -> bool:
    """A power cut may also leave zeros. With no result before it, a line needs the whole mark to be ours."""
    is_begun = not is_first and _LINE_START.startswith(text.rstrip(b"\0"))
    return not text.endswith(b"\n") and (is_begun or text.startswith(_LINE_START))
