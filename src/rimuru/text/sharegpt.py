"""Conversations in ShareGPT's format: records like `{"conversations": [{"from": ..., "value": ...}]}`."""

import re
import reprlib
from pathlib import Path
from typing import Any

from rimuru.utils.data_files import DataFileError, damaged, json_records, read_text

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")


def read_conversations(path: Path | str) -> list[list[tuple[str, str]]]:
    """Every record's turns as (role, text), in the file's order. A conversation may have no turns.

    People are `user` and models `assistant`. Any other role, such as `system`, is kept, in lower case.
    """
    path = Path(path)
    conversations = []
    for place, record in json_records(path, read_text(path)):
        if not isinstance(turns := record.get("conversations"), list):
            raise damaged(path, place, 'this record has no list "conversations": give a ShareGPT file')
        try:
            conversations.append([_read_turn(number, turn) for number, turn in enumerate(turns, 1)])
        except ValueError as error:
            raise damaged(path, place, f"{error}: repair or remove this record") from None
    if not conversations:
        raise DataFileError(f"{path} holds no conversations: give a ShareGPT file")
    return conversations


def _read_turn(number: int, turn: Any) -> tuple[str, str]:
    for key in ("from", "value"):
        if not isinstance(turn, dict) or not isinstance(turn.get(key), str):
            raise ValueError(f'turn {number} has no text under "{key}"')
    try:
        turn["value"].encode()
    except UnicodeEncodeError:
        raise ValueError(f"turn {number} holds half of a surrogate pair") from None
    role = turn["from"].strip().lower()
    if not re.fullmatch(r"[a-z][a-z0-9_ -]*", role):
        raise ValueError(f"turn {number} is from {reprlib.repr(turn['from'])}, not a role like human or gpt")
    return _ROLES.get(role, role), turn["value"]
