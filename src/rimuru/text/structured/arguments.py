"""Grammars for a call's arguments, which may come in any order: as a JSON object, or each between tags."""

import json
from collections.abc import Callable

from rimuru.text.chat import Tool
from rimuru.text.fields import Json
from rimuru.text.structured.lark import ANY_TEXT, Grammar, quoted, regex
from rimuru.text.structured.patterns import FORMATS, whole_match
from rimuru.text.structured.schema import Schema, Variant, member_of, required_of, types_of, values_of
from rimuru.text.syntax import TaggedSyntax

_AT_ONCE = 64  # arguments whose order is free
_OF_THE_WHOLE = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
# Bare texts that are read as another type, where the schema allows that type.
_LOOKALIKES = {
    "null": "null|None",
    "boolean": "[tT]rue|[fF]alse",
    "integer": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r'\[\s*((["\[{0-9-]|true|false|null)(?s:.*))?\]',
    "object": r'\{\s*("(?s:.*))?\}',
}


def arguments_schema(tool: Tool) -> Json:
    return {"type": "object", **(tool.parameters or {"additionalProperties": False})}


class Arguments:
    """One tool's."""

    def __init__(self, grammar: Grammar, tool: Tool) -> None:
        self._grammar, self._schema = (
            grammar,
            Schema(arguments_schema(tool), tool.strict, "tools", grammar.deadline),
        )
        self._variants = self._schema.variants({"allOf": [self._schema.root, {"type": ["object"]}]})
        if not self._variants:
            raise self._schema.refusal(f"allows no arguments at all for {tool.name}: describe an object")

    def as_json(self) -> str:
        grammar, schema = self._grammar, self._schema
        if any(_rules_of_the_whole(each) or len(_keys(each)) > _AT_ONCE for each in self._variants):
            return grammar.json(schema, schema.root)

        def member(key: str, value: Json) -> str:
            return " ".join([grammar.terminal(rf'"\"" {key} "\": "'), grammar.json(schema, value)])

        def spelt(name: str) -> str:
            return quoted(json.dumps(name, ensure_ascii=False)[1:-1])

        objects = (self._members(each, member, spelt, ", ") for each in self._variants)
        return grammar.rule(*(f'"{{" {members} "}}"' for members in objects))

    def as_tags(self, syntax: TaggedSyntax) -> str:
        grammar = self._grammar
        for rule in (rule for each in self._variants for rule in _rules_of_the_whole(each)):
            self._schema.pass_over(*rule)

        def member(key: str, value: Json) -> str:
            before, after = syntax.key
            return f"{grammar.literal(before)} {self._closed(key, after)} {self._bare_value(value, syntax)}"

        return grammar.rule(*(self._members(each, member, quoted, "") for each in self._variants))

    def _members(
        self,
        variant: Variant,
        member: Callable[[str, Json], str],
        spelt: Callable[[str], str],
        separator: str,
    ) -> str:
        """`member` writes one from a terminal for its key and the schema of its value."""
        required, keys, extra = required_of(variant), _keys(variant), None
        if self._schema.variants(rest := member_of(variant, None)):
            others = f" & ~({' | '.join(map(spelt, keys))})" if keys else ""
            extra = member(rf'(/[^\x00-\x1f"\\<>]+/{others})', rest)
        members = {key: member_of(variant, key) for key in keys}
        keys = [key for key in keys if key in required or self._schema.variants(members[key])]
        runs = []
        for first in range(0, len(keys) or 1, _AT_ONCE):
            run = {key: member(spelt(key), members[key]) for key in keys[first : first + _AT_ONCE]}
            needed = [run.pop(key) for key in list(run) if key in required]
            is_last = first + _AT_ONCE >= len(keys)
            runs.append(
                self._grammar.any_order(needed, [*run.values()], extra if is_last else None, separator)
            )
        return " ".join(runs)

    def _bare_value(self, value: Json, syntax: TaggedSyntax) -> str:
        """A string as it is, and anything else as JSON."""
        grammar, (before, after) = self._grammar, syntax.value
        variants = self._schema.variants(value)
        types = set().union(*map(types_of, variants)) if value else {"string"}  # any text is some value
        if not types:
            raise self._schema.refusal("requires an argument that can have no value: correct it")
        options = []
        if others := sorted(types - {"string"}):
            rest = [{"allOf": [*each, {"type": others}]} for each in variants if types_of(each) != {"string"}]
            part = {"anyOf": rest} if "string" in types else value
            options.append(f"{grammar.json(self._schema, part)} {grammar.literal(after)}")
        if "string" in types:
            kinds = {"integer" if kind == "number" else kind for kind in others}
            barred = [regex(rf"\s*({_LOOKALIKES[kind]})\s*") for kind in sorted(kinds)]
            texts = " | ".join(self._text(each, barred) for each in variants if "string" in types_of(each))
            unclosed = (
                "" if after.strip() in grammar.tokens else f" & ~({ANY_TEXT} {quoted(after)} {ANY_TEXT})"
            )
            options.append(self._closed(f"(({texts}){unclosed})", after))
        return f"{grammar.literal(before)} {grammar.rule(*options)}"

    def _text(self, variant: Variant, barred: list[str]) -> str:
        if (values := values_of(variant)) is not None:
            demands = [f"({' | '.join(quoted(each) for each in values if isinstance(each, str))})"]
        else:
            demands = [ANY_TEXT, *(f"~{each}" for each in barred)]
        for part in variant:
            if "minLength" in part or "maxLength" in part:
                demands.append(f"/(?s:.){{{part.get('minLength', 0)},{part.get('maxLength', '')}}}/")
            patterns = [part["pattern"]] if "pattern" in part else []
            for pattern in patterns + ([f"^({FORMATS[part['format']]})$"] if "format" in part else []):
                if (whole := whole_match(pattern)) is None:
                    self._schema.pass_over("pattern", pattern)
                else:
                    demands.append(regex(whole))
        return f"({' & '.join(demands)})"

    def _closed(self, text: str, closer: str) -> str:
        """A terminal takes all that it can, so it must include a closer that is spelt out."""
        grammar, tag = self._grammar, closer.strip()
        spelt, token, rest = closer.partition(tag) if tag in grammar.tokens else (closer, "", "")
        return f"{grammar.terminal(f'{text} {quoted(spelt)}')} {grammar.literal(token + rest)}"


def _keys(variant: Variant) -> list[str]:
    declared = dict.fromkeys(key for part in variant for key in part.get("properties", ()))
    return list(declared | required_of(variant))


def _rules_of_the_whole(variant: Variant) -> list[tuple[str, object]]:
    """Those that cannot be held one argument at a time."""
    return [(key, part[key]) for part in variant for key in _OF_THE_WHOLE if key in part]
