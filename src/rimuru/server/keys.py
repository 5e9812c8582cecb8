"""The API keys and their names. No error or log line here quotes the file, since any word may be a key."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from rimuru.utils.data_files import DataFileError, damaged, read_settings

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_NAME = re.compile(r"\w[\w.@+-]{0,63}")
# A bearer token's alphabet. Being long, a key is not mistaken for a name or a column's heading.
_KEY = re.compile(r"[A-Za-z0-9._~+/-]{16,1022}={0,2}")
_FORM = "write NAME KEY or NAME KEY admin, with spaces between"


class Caller(NamedTuple):
    """Keys of one name are one caller, with the same prefixes, stored responses and share."""

    name: str
    is_admin: bool = False


class Keyring:
    """Those of `--api-key` are called #1, #2 and so on, which no line of the file can be."""

    def __init__(self, given: Sequence[str] = (), file: Path | None = None) -> None:
        self.is_needed = bool(given or file)  # and stays so, whatever becomes of the file
        self._file = file
        self._given = {_digest(key.encode()): Caller(f"#{number}") for number, key in enumerate(given, 1)}
        self._take(_read_keys(file) if file else {})
        if file and not self._filed:
            raise DataFileError(f"{file} holds no key: {_FORM}")

    def find(self, key: bytes) -> Caller | None:
        """By its hash, so that the time taken says nothing about any key."""
        digest = _digest(key)
        return self._filed.get(digest) or self._given.get(digest)

    def may_administer(self, caller: Caller) -> bool:
        """Every caller may, unless the file marks some."""
        return caller.is_admin or not self._admins

    async def follow_file(self) -> NoReturn:
        """A change counts once two readings agree, so a file that is being written is not taken for whole."""
        last: dict[bytes, Caller] | str = self._filed
        settled = last
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before, last = last, await asyncio.to_thread(self._read_again)
            if last != before or last == settled:
                continue
            settled = last
            if isinstance(last, str):
                logger.error("The API keys stay as they were. %s", last)
            else:
                had_admins = self._admins
                self._take(last)
                if had_admins and not self._admins:
                    logger.warning("No key is marked admin any more, so every key may act as one")
                logger.info("Read %s again. Keys: %d, marked admin: %d", self._file, len(last), self._admins)

    def _take(self, filed: dict[bytes, Caller]) -> None:
        self._filed = filed
        self._admins = sum(caller.is_admin for caller in filed.values())

    def _read_again(self) -> dict[bytes, Caller] | str:
        """The keys, or what is wrong."""
        try:
            return _read_keys(self._file) if self._file else {}
        except DataFileError as error:
            return str(error)


def _read_keys(path: Path) -> dict[bytes, Caller]:
    callers: dict[bytes, Caller] = {}
    for number, line in enumerate(read_settings(path).split("\n"), 1):
        if not (words := re.split(r"(?:^|\s)#", line)[0].split()):
            continue
        name, key, marks = words[0], "".join(words[1:2]), [word.lower() for word in words[2:]]
        if not key or marks not in ([], ["admin"]):
            problem = _FORM
        elif not _NAME.fullmatch(name):
            problem = f"a name has 1 to 64 letters, digits or any of _.@+-: {_FORM}"
        elif not _KEY.fullmatch(key):
            problem = f"a key has 16 to 1,024 ASCII letters, digits or any of ._~+/-=, and no quotes: {_FORM}"
        elif (digest := _digest(key.encode())) in callers:
            problem = "an earlier line has the same key: give each line its own"
        else:
            callers[digest] = Caller(name, bool(marks))
            continue
        raise damaged(path, f"line {number}", problem)
    return callers


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
