"""Translates GBNF, llama.cpp's form of grammar, into llguidance's Lark."""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from rimuru.sampling import refusal

_TOKEN = re.compile(
    r"""\s+|\#.*|(?P<rule>[\w-]+)\s*::=|(?P<name>[\w-]+)|"(?P<text>(?:[^"\\]|\\.)*+)"|"""
    r"(?P<set>\[(?:[^\]\\]|\\.)*+\]|\.)|(?P<sign>[()|*+?]|\{[\d\s,]+\})|(?P<stray>.{1,20})"
)


def is_gbnf(grammar: str) -> bool:
    return re.search(r"(?m)^[ \t]*root\s*::=", grammar) is not None


def to_lark(grammar: str) -> str:
    """Rules that lead to no recursion become terminals, which are far quicker to follow."""
    rules: dict[str, list[re.Match[str]]] = {}
    body = None
    for token in _TOKEN.finditer(grammar):
        if token["rule"]:
            body = rules[token["rule"]] = []
        elif token["stray"] or (token.lastgroup and body is None):
            raise refusal("structured_outputs.grammar", token[0], "GBNF's rules, strings and sets there")
        elif token.lastgroup and body is not None:
            body.append(token)
    uses = {name: {token["name"] for token in body if token["name"]} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()).difference(rules):
        raise refusal("structured_outputs.grammar", min(missing), "only rules that it defines")
    names = {name: f"rule{index}" for index, name in enumerate(rules)}
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # it still yields all that no cycle blocks
        sorter.prepare()
    while ready := sorter.get_ready():
        names |= {name: names[name].upper() for name in ready}
        sorter.done(*ready)
    lines = (
        f"{names[name]}: {' '.join(_item(each, names) for each in body)}" for name, body in rules.items()
    )
    return "\n".join([f"start: {names['root']}", *lines])


def _item(token: re.Match[str], names: dict[str, str]) -> str:
    if token["name"]:
        return names[token["name"]]
    if token["sign"]:
        return "".join(token["sign"].split())
    if token["text"] == "":
        return '""'
    # The escapes are a regex's own. Any other mark is given by its code, unless a set is built of it.
    plain = r"\w" if token["text"] else r"\w^\-"
    inner = token["text"] or token["set"][1:-1]
    inner = re.sub(rf"\\[nrtxuU]|\\(.)|([^{plain}])", _coded, inner)
    return f"/{inner}/" if token["text"] else "/(?s:.)/" if token["set"] == "." else f"/[{inner}]/"


def _coded(match: re.Match[str]) -> str:
    return rf"\x{{{ord(character):x}}}" if (character := match[1] or match[2]) else match[0]
