"""A damaged dataset, trace, profile or size is read to something sound, or refused with a message."""

import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rimuru.bench.traces import read_trace
from rimuru.errors import RimuruError
from rimuru.experts.profiles.file import read_profile
from rimuru.text.sharegpt import read_conversations
from rimuru.utils.units import parse_size
from tests.experts.test_profile_file import LINES
from tests.fuzzing.mutations import damaged_lines, examples, spliced

SHAREGPT = [{"conversations": [{"from": "human", "value": "Hi é"}, {"from": "gpt", "value": "Yes?"}]}] * 2
MOONCAKE = [
    {"timestamp": time, "input_length": 600, "output_length": 20, "hash_ids": [0, time]} for time in (5, 9)
]
AZURE = (
    b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.98,5,7\n0001-01-01T00:00:00+23:59,1,2\n"
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzzed") / "file"

    def read(reader, content):
        """None if it is refused."""
        path.write_bytes(content)
        try:
            return reader(path)
        except RimuruError as error:
            assert re.match(
                rf"{re.escape(str(path))}(, (record .+ on )?line \d+:| holds no| is a profile of)", str(error)
            )
            assert len(str(error)) < 1000
            return None

    return read


@examples(150)
@given(damaged_lines(SHAREGPT) | spliced(json.dumps(SHAREGPT, indent=1).encode()))
def test_sharegpt(read, content):
    for turns in read(read_conversations, content) or ():
        assert all(type(role) is str and text.encode().decode() == text for role, text in turns)


@examples(200)
@given(damaged_lines(MOONCAKE) | spliced(AZURE) | spliced(AZURE.replace(b"0001-01", b"2023-11")))
def test_traces(read, content):
    if arrivals := read(read_trace, content):
        times = [arrival.seconds for arrival in arrivals]
        assert times == sorted(times) and times[0] == 0 and math.isfinite(times[-1])
        assert all(arrival.prompt_tokens > 0 and arrival.output_tokens > 0 for arrival in arrivals)


@examples(150)
@given(damaged_lines([json.loads(line) for line in LINES]))
def test_profiles(read, content):
    if profile := read(read_profile, content):
        layers, experts, per_token = profile.model.shape
        assert sorted(profile.order) == list(range(layers * experts))
        assert profile.probabilities.sum() == pytest.approx(layers * per_token, abs=0.02)


@examples(200)
@given(
    st.text(max_size=6) | spliced("1.5 GiB", [*"09.,-e_ \nkKiB\N{KELVIN SIGN}\N{FULLWIDTH DIGIT ONE}", ""])
)
def test_sizes(text):
    try:
        assert parse_size(text) >= 0
    except ValueError as error:
        assert "is not a size" in str(error)
