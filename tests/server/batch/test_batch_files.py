import json

import pytest

from rimuru.server.batch.lines import read_lines
from rimuru.server.batch.results import ResultFile
from rimuru.utils.data_files import DataFileError

LINES = [
    {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": "é\u2028\x85."}}
    for name in "ab"
]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


def read(folder, data):
    (folder / "in.jsonl").write_bytes(data)
    return [line._replace(number=0) for line in read_lines(folder / "in.jsonl")]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", " \n\n").encode("utf-16"),
        TEXT.replace("\n", "\n\ufeff").encode(),
        TEXT.rstrip().replace('": ', '":').replace("POST", "post").replace("é", "\\u00e9").encode(),
    ],
    ids=["windows", "powershell", "joined", "respelt"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    clean = read(tmp_path, TEXT.encode())
    assert [json.loads(line.body) for line in clean] == [line["body"] for line in LINES]
    assert read(tmp_path, data) == clean


def test_two_batches_cannot_write_one_file(tmp_path):
    lines, path = read(tmp_path, TEXT.encode()), tmp_path / "out.jsonl"
    with ResultFile(path, lines, "0") as results:
        results.add(lines[0], None, None, {"message": "failed"})
    with ResultFile(path, lines, "0"):  # which replaces the file, to drop the failure
        assert path.read_bytes() == b""
        with pytest.raises(DataFileError, match="Another batch"):
            ResultFile(path, lines, "0")
