"""Damage for files that are nearly right. For a long run, set RIMURU_FUZZ_FACTOR to 100 or so."""

import copy
import json
import math
import os

from hypothesis import settings
from hypothesis import strategies as st

_ODD_NUMBERS = [
    -1,
    0,
    1,
    2,
    3,
    33,
    64,
    1 << 20,
    1 << 31,
    1 << 63,
    10**400,
    0.5,
    4.0,
    1e300,
    math.inf,
    math.nan,
]
_ODD_TEXTS = ["", " ", "1", "a", "\0", "\ud800", "a\nb", "../a", "/", "a" * 300, "\N{SUPERSCRIPT TWO}"]
_SCALARS = st.sampled_from([None, True, False, *_ODD_NUMBERS, *_ODD_TEXTS])
_VALUES = st.one_of(
    _SCALARS,
    st.lists(_SCALARS | st.just([]) | st.just({}), max_size=2),
    st.dictionaries(st.sampled_from(_ODD_TEXTS), _SCALARS, max_size=2),
)
_SPLINTERS = [
    *(bytes([byte]) for byte in b'019-+.e"\\[]{},:;\t\r\n \0\xff'),
    *(b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"NaN", b"null", b"9" * 5000, b"[" * 5000),
]


def examples(count):
    return settings(max_examples=count * int(os.environ.get("RIMURU_FUZZ_FACTOR", 1)))


def _children(value):
    return list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []


@st.composite
def mutated(draw, document, keys=()):
    """The JSON value with up to three parts removed, replaced or added. It may also have `keys`."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        parent = document
        if not _children(parent):
            break
        key = draw(st.sampled_from(_children(parent)))
        while _children(parent[key]) and draw(st.integers(0, 5)):
            parent = parent[key]
            key = draw(st.sampled_from(_children(parent)))
        change = draw(st.sampled_from(["replace", "replace", "borrow", "remove", "add"]))
        if change == "remove":
            del parent[key]
        elif change == "borrow":
            parent[key] = copy.deepcopy(parent[draw(st.sampled_from(_children(parent)))])
        else:
            if change == "add" and keys and isinstance(parent, dict):
                key = draw(st.sampled_from(keys))
            parent[key] = copy.deepcopy(draw(_VALUES))
    return document


@st.composite
def spliced(draw, data, splinters=_SPLINTERS):
    """The bytes or text with up to three stretches overwritten."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 0, 1, 1, 2, 9, len(data)]))
        data = data[:start] + draw(st.sampled_from(splinters)) + data[end:]
    return data


def damaged_lines(records):
    """JSON Lines, damaged as values or as bytes."""

    def encode(records):
        return "".join(json.dumps(record) + "\n" for record in records).encode()

    return mutated(records).map(encode) | spliced(encode(records))
