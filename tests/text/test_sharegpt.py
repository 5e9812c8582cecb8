import json

import pytest

from rimuru.text.sharegpt import read_conversations
from rimuru.utils.data_files import DataFileError


def read(tmp_path, *roles):
    records = [{"conversations": [{"from": role, "value": "a"}]} for role in roles]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return [role for ((role, _),) in read_conversations(path)]


def test_roles_are_read_in_any_case_and_other_words_are_kept(tmp_path):
    assert read(tmp_path, " Human", "GPT", "function_call") == ["user", "assistant", "function_call"]


@pytest.mark.parametrize("role", ["human.", "\N{FULLWIDTH LATIN SMALL LETTER G}pt", ""])
def test_a_damaged_role_is_named_with_its_line(tmp_path, role):
    with pytest.raises(DataFileError, match=f"line 2: turn 1 is from {role!r}, not a role"):
        read(tmp_path, "human", role)
