"""Datasets and traces, and the requests that are made of them."""

import json
import random
import re

import numpy as np
import pytest

from rimuru.bench.errors import BenchError
from rimuru.bench.texts import PromptWriter
from rimuru.bench.token_runs import TokenRuns
from rimuru.bench.traces import Arrival, read_trace
from rimuru.bench.workloads import LoadOptions, Workloads
from rimuru.text.sharegpt import read_conversations
from rimuru.utils.data_files import DataFileError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:59.5000000,700,10\n2023-11-17 00:00:01.7500000,30,2\n"
MOONCAKE = (
    '{"timestamp": 9000, "input_length": 700, "output_length": 10}\n'
    '{"timestamp": 11250, "input_length": 30, "output_length": 2}\n'
)
RECORD = '{"conversations": [{"from": "human", "value": "Olá"}, {"from": "gpt", "value": "a\\nb"}]}'


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "data"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        AZURE.replace(",", "\t").encode("utf-16"),
        AZURE.replace(",", "; ").lower().replace("\n", "\n;;\n\n"),
        "n,GeneratedTokens,ContextTokens,TIMESTAMP\n"
        "1,2,30,2024-01-01T01:00:02.25+01:00\n2,10,700,2024-01-01 00:00:00",
        MOONCAKE,
        MOONCAKE.upper().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        json.dumps([*map(json.loads, MOONCAKE.splitlines())], indent=1),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(saved, content):
    assert read_trace(saved(content)) == [Arrival(0, 700, 10), Arrival(2.25, 30, 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE.replace("Context", "In"), "line 1: the header needs one column ContextTokens"),
        (AZURE.replace("700", "1,700"), "line 2: this row has 4 values"),
        (AZURE.replace("700", "1.000"), "line 2: ContextTokens is '1.000'"),
        (AZURE.replace(",30,2", ",30"), "line 3: this row has 2 values"),
        (AZURE.replace(",30,2", ",30,0"), "line 3: GeneratedTokens is '0'"),
        (AZURE.replace(",30,2", ',"30,2'), "line 3: this is not CSV"),
        (AZURE.replace(":01.7500000", ""), "line 3: TIMESTAMP is '2023-11-17 00:00'"),
        (AZURE.replace("2023-11-17", "11/17/2023"), "line 3: TIMESTAMP"),
        (
            AZURE.replace("2023-11-17", "2032-11-17"),
            "line 3: this time is more than 31 days after that of line 2",
        ),
        (AZURE.encode() + b"\xff", "line 4: this is not Unicode"),
        (MOONCAKE[:-9], "line 2: this is not JSON"),
        (MOONCAKE.replace("11250", "NaN"), "line 2: timestamp is nan"),
        (MOONCAKE.replace(": 30", ": true"), "line 2: input_length is True"),
        (MOONCAKE.replace("10}", '10, "hash_ids": [1]}'), "line 1: hash_ids is [1]: give 2"),
        (MOONCAKE.replace("2}", '2, "Timestamp": 1}'), "line 2: this cannot be read"),
        (RECORD, "line 1: timestamp is missing"),
        (HEADER, "holds no requests"),
        ("", "holds no requests"),
    ],
)
def test_a_damaged_trace_is_named_with_its_line(saved, content, message):
    with pytest.raises(DataFileError, match=re.escape(message)):
        read_trace(saved(content))


@pytest.mark.parametrize(
    "content",
    [
        f"[{RECORD},{RECORD}]",
        f"[{RECORD}]\n[{RECORD}]",
        f"[\r\n{RECORD},\r\n\r\n{RECORD}\r\n]\r\n".encode("utf-8-sig"),
        f"{RECORD}\n\n{RECORD.replace('human', 'User').replace('from', 'From')}".encode("utf-16"),
    ],
)
def test_conversations_read_alike_however_they_were_saved(saved, content):
    assert read_conversations(saved(content)) == [[("user", "Olá"), ("assistant", "a\nb")]] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"[\n{RECORD},\n{RECORD[:50]}", "line 3: this is not JSON"),
        (f"[\n{RECORD},\n{RECORD}", "line 3: this is not JSON (Expecting ',' delimiter"),
        (f"[\n{RECORD}\n{RECORD}]", "line 3: this is not JSON (Expecting ',' delimiter"),
        (f"[{RECORD},\n7]", "record 2 of the list on line 1: a record must be a JSON object"),
        (f'{RECORD}\n{{"messages": []}}', 'line 2: this record has no list "conversations"'),
        (RECORD + "\n" + RECORD.replace('"Olá"', "null"), 'line 2: turn 1 has no text under "value"'),
        (RECORD.replace("Olá", "\\ud83d"), "line 1: turn 1 holds half of a surrogate pair"),
        (f"{RECORD}\n".encode() + RECORD.encode("latin-1"), "line 2: this is not Unicode"),
        ("[]", "holds no conversations"),
    ],
)
def test_a_damaged_dataset_is_named_with_its_line(saved, content, message):
    with pytest.raises(DataFileError, match=re.escape(message)):
        read_conversations(saved(content))


@pytest.fixture
def sharegpt(saved):
    """Turns are given by their lengths, and a character counts as a token."""

    def plan(conversations, **options):
        records = [
            {"conversations": [{"from": "x", "value": "a" * n} for n in each]} for each in conversations
        ]
        workloads = Workloads(LoadOptions(dataset_path=str(saved(json.dumps(records))), **options), len)
        return [case.phases[0].arrivals for case in workloads.cases("sharegpt")], workloads.notes

    return plan


def test_sharegpt_is_shuffled_then_filtered_and_repeated_if_short(sharegpt):
    kept = [(4, 4), (1024, 1024), (5, 2043), (9, 8, 3000)]
    pairs = [*kept, (3, 9), (9, 3), (1025, 4), (1024, 1025)]
    (arrivals,), notes = sharegpt([(), (50,), *pairs], num_prompts=6)
    random.Random(0).shuffle(pairs)
    order = [pair[:2] for pair in pairs if pair in kept]
    assert [(each.prompt_tokens, each.output_tokens) for each in arrivals] == order + order[:2]
    assert {each.seconds for each in arrivals} == {0}
    assert "Only 4 conversations" in notes[0]
    with pytest.raises(BenchError, match="No conversation"):
        sharegpt([(3, 3)])


@pytest.mark.parametrize(("burstiness", "variation"), [(None, 1), (0.25, 2), (100, 0.1)])
def test_gaps_have_the_rate_and_the_burstiness_asked_for(sharegpt, burstiness, variation):
    loads, _ = sharegpt([(4, 4)], num_prompts=5000, request_rate="8, 0.5", burstiness=burstiness)
    for arrivals, rate in zip(loads, (8, 0.5), strict=True):
        gaps = np.diff([each.seconds for each in arrivals])
        assert gaps.mean() == pytest.approx(1 / rate)
        assert gaps.std() * rate == pytest.approx(variation, rel=0.07)


def test_a_trace_is_cut_and_stretched_to_a_rate(saved):
    path = saved(HEADER + "".join(f"2024-01-01 00:00:{second:02},5,5\n" for second in (0, 1, 8, 59)))
    (case,) = Workloads(LoadOptions(trace_path=str(path), num_prompts=3, request_rate="2"), len).cases(
        "trace"
    )
    assert (case.name, [each.seconds for each in case.phases[0].arrivals]) == ("trace@2", [0, 0.125, 1])


def test_prompts_share_the_blocks_that_the_trace_names_within_one_case():
    writer = PromptWriter(TokenRuns(8192, fresh=True), None)
    writer.begin("trace")
    first, second = (writer.write(Arrival(0, 600, 1, blocks)).text.split() for blocks in ((7, 8), (7, 9)))
    assert (len(first), first[:512]) == (600, second[:512])
    assert first[512] != second[512]
    writer.begin("trace")
    assert writer.write(Arrival(0, 600, 1, (7, 8))).text.split()[0] != first[0]


def test_prompts_stay_new_when_they_outnumber_the_vocabulary():
    runs = TokenRuns(50, fresh=True)
    assert len({tuple(runs.new_prompt(2)) for _ in range(500)}) == 500
