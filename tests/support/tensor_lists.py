"""Reads lists of a release's tensors, which have a pattern of names, a type and a shape on each line."""

import json
import re
from pathlib import Path

from rimuru.checkpoint.safetensors.headers import StoredTensor


def expanded(pattern):
    """As a shell would."""
    if not (braces := re.search(r"{(.*?)}", pattern)):
        return [pattern]
    choices = braces[1].split(",")
    if ".." in braces[1]:
        first, last, *step = map(int, braces[1].split(".."))
        choices = range(first, last + 1, *step)
    return [name for choice in choices for name in expanded(pattern.replace(braces[0], str(choice), 1))]


def listed_tensors(path):
    return {
        name: StoredTensor(name, Path(), dtype, tuple(json.loads(shape)), 0, 0)
        for pattern, dtype, shape in (line.split("\t") for line in path.read_text().splitlines()[1:])
        for name in expanded(pattern)
    }
