"""Whatever a model writes, its reply is read without an error, and each call could come back as history."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rimuru.text.chat import decode_arguments
from tests.fuzzing.mutations import examples, mutated, spliced
from tests.support.families import ADD, GLM_TAGS, HARMONY

SPLINTERS = [
    *GLM_TAGS,
    *HARMONY,
    *'\n "\\{}[]<>,:=é\0',
    *("", "\\ud800", "NaN", "1e999", "9" * 5000, "[" * 300, "[" * 5000, "null", "True", " to="),
    *("<function=add>", "</function>", "<parameter=a>", "</parameter>", "<|tool_call|>", "[TOOL_CALLS]"),
]
SCHEMA_KEYS = ["$ref", "type", "enum", "const", "anyOf", "allOf", "properties", "required", "default"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss", "granite 3", "mixtral 8x22b", "glm-4.5"])
@examples(60)
@given(data=st.data())
def test_a_damaged_reply_reads_alike_however_it_is_cut(speaker_of, name, data):
    speaker = speaker_of(name)
    schema = data.draw(st.just(ADD["parameters"]) | mutated(ADD["parameters"], SCHEMA_KEYS))
    exchange = speaker.exchange(tools=[ADD | {"parameters": schema}])
    text = data.draw(spliced(speaker.family.reply(), SPLINTERS))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    ending = data.draw(st.sampled_from(["stop", "length"]))
    segments = speaker.parsed(exchange, text, ending=ending)
    assert speaker.parsed(exchange, text, cuts, ending) == segments
    for kind, written in segments:
        (kind + written).encode()
        if kind not in ("reasoning", "content"):
            assert decode_arguments("arguments", written) == json.loads(written)
