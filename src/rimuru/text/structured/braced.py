"""The grammar for a call's arguments in a `BracedSyntax`. Only its scalars are left to llguidance's JSON."""

import json
import re
from typing import Any

from rimuru.text.chat import Tool
from rimuru.text.fields import Json
from rimuru.text.structured.arguments import Arguments, rules_of_the_whole
from rimuru.text.structured.lark import Grammar, quoted
from rimuru.text.structured.schema import TYPES, Variant, types_of, values_of
from rimuru.text.syntax import BARE_KEY, BracedSyntax

_SCALARS = {"null", "boolean", "integer", "number"}
_ENDLESS = 1 << 30


class BracedArguments(Arguments):
    _KEY_CHARACTER = BARE_KEY

    def __init__(self, grammar: Grammar, tool: Tool, syntax: BracedSyntax) -> None:
        super().__init__(grammar, tool)
        self._quote = syntax.quote
        self._rules: dict[str, str] = {}  # by the variants that they take, as JSON
        self._unwritten: list[tuple[str, list[Variant]]] = []

    def rule(self) -> str:
        root = self._named(self._variants)
        while self._unwritten:
            name, variants = self._unwritten.pop()
            if not (options := self._options(variants)):
                raise self._schema.refusal("requires an argument that can have no value: correct it")
            self._grammar.complete(name, *options)
        return root

    def _value(self, schema: Json) -> str:
        return self._named(self._schema.variants(schema))

    def _named(self, variants: list[Variant]) -> str:
        """Without repeats there are only so many variants, however a schema refers to itself."""
        variants = [list({json.dumps(part): part for part in each if part}.values()) for each in variants]
        if (key := json.dumps(variants)) not in self._rules:
            self._rules[key] = self._grammar.declare()
            self._unwritten.append((self._rules[key], variants))
        return self._rules[key]

    def _options(self, variants: list[Variant]) -> list[str]:
        grammar, options = self._grammar, []
        for variant in variants:
            types, values = types_of(variant), values_of(variant)
            if scalars := sorted(types & _SCALARS):
                options.append(grammar.json(self._schema, {"allOf": [*variant, {"type": scalars}]}))
            if values is not None:
                whole = (each for each in values if TYPES[type(each)] in types & {"array", "object"})
                options += [grammar.literal(self._written(each)) for each in whole]
                continue
            if "array" in types:
                options += self._array(variant)
            if "object" in types:
                for rule in rules_of_the_whole(variant):
                    self._schema.pass_over(*rule)
                members = self._members(variant, self._member, lambda key: quoted(_spelt(key)), ",")
                options.append(f'"{{" {members} "}}"')
        if any("string" in types_of(each) for each in variants):
            options.append(f"{grammar.literal(self._quote)} {self._text_before(self._quote, variants, [])}")
        return options

    def _member(self, key: str, value: Json) -> str:
        return " ".join([self._grammar.terminal(f'{key} ":"'), self._value(value)])

    def _array(self, variant: Variant) -> list[str]:
        """No option at all if no list fits."""
        least = max((part.get("minItems", 0) for part in variant), default=0)
        most = min((part.get("maxItems", _ENDLESS) for part in variant), default=_ENDLESS)
        listed = max([1, *(len(part.get("prefixItems", ())) for part in variant)])
        items = []  # a rule for each listed place, and one for all after them
        for place in range(min(listed + 1, most)):
            schemas = [[*part.get("prefixItems", ())[place:], part.get("items", {})][0] for part in variant]
            if not (variants := self._schema.variants({"allOf": schemas})):
                most = place
                break
            items.append(self._named(variants))
        if least > most:
            return []
        rest = ""
        if most > listed:
            counts = max(least - listed, 0), "" if most == _ENDLESS else most - listed
            rest = '("," {}){{{},{}}}'.format(items.pop(), *counts)
        for place, item in reversed(list(enumerate(items))):
            rest = self._grammar.rule(" ".join(['","' if place else "", item, rest])) + "?" * (place >= least)
        return [f'"[" {rest} "]"']

    def _written(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{_spelt(key)}:{self._written(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._written, value))}]"
        return self._quote + value + self._quote if isinstance(value, str) else json.dumps(value)


def _spelt(key: str) -> str:
    is_bare = re.fullmatch(f"{BARE_KEY}+( {BARE_KEY}+)*", key) and key == key.strip()
    return key if is_bare else json.dumps(key, ensure_ascii=False)
