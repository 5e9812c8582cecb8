"""The syntaxes in which models write tool calls: how to read one, and a grammar that forces one."""

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import from_json

from rimuru.text.chat import Call, Tool
from rimuru.text.fields import Json
from rimuru.text.grammar import ANY_TEXT, Grammar, arguments_schema

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^\s<>]+)>")
# A value ends only where another parameter or the end of the call follows, so it may hold the tag itself.
_PARAMETER = re.compile(
    r"\s*<parameter=([^\n<>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>\s*\Z))", re.DOTALL
)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template prints them
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class WrittenCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


def written_call(name: object, arguments: object) -> WrittenCall:
    """Raises `ValueError` unless the call could come back to us in a conversation's history."""
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}", strict=False)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("not a call")
    from_json(json.dumps([name, arguments]), allow_inf_nan=False)
    return WrittenCall(name, json.dumps(arguments, ensure_ascii=False))


@dataclass(frozen=True)
class Syntax(ABC):
    openers: tuple[str, ...]
    closer: str | None  # None where the calls run to the end of the reply

    @abstractmethod
    def read(self, body: str, tools: Mapping[str, Tool]) -> tuple[list[WrittenCall], str]:
        """The calls, and any text after them. Raises `ValueError` or `RecursionError` if there are none."""

    @abstractmethod
    def ends_in_a_value(self, body: str) -> bool:
        """Whether a closer after `body` would be part of an argument."""

    @abstractmethod
    def rule(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        """Matches one call or more."""


@dataclass(frozen=True)
class JsonSyntax(Syntax):
    """Objects with `name` and `arguments`: each between tags, or all in a list after one marker."""

    def read(self, body: str, tools: Mapping[str, Tool]) -> tuple[list[WrittenCall], str]:
        body = body.lstrip()
        value, end = json.JSONDecoder(strict=False).raw_decode(body)  # models leave newlines unescaped
        calls = value if isinstance(value, list) else [value]
        if not calls or not all(isinstance(call, dict) for call in calls):
            raise ValueError("not a call")
        return [
            written_call(call.get("name"), call.get("arguments", call.get("parameters")) or {})
            for call in calls
        ], body[end:]

    def ends_in_a_value(self, body: str) -> bool:
        position = 0
        while (start := body.find('"', position)) >= 0:
            if not (string := _STRING.match(body, start)):
                return True
            position = string.end()
        return False

    def rule(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        call = grammar.rule(
            *(
                " ".join(
                    [
                        grammar.literal(f'{{"name": "{tool.name}", "arguments": '),
                        grammar.json(arguments_schema(tool), strict=tool.strict),
                        '"}"',
                    ]
                )
                for tool in tools
            )
        )
        opener = grammar.literal(self.openers[0])
        if self.closer is None:
            return grammar.rule(f'{opener} " "? "[" {grammar.repeated(call, ", ", parallel)} "]"')
        tagged = grammar.rule(f'{opener} "\\n" {call} "\\n" {grammar.literal(self.closer)}')
        return grammar.repeated(tagged, "\n", parallel)

    def write(self, calls: Sequence[Call]) -> str:
        """For templates that leave earlier calls out."""
        objects = [{"name": call.name, "arguments": call.arguments} for call in calls]
        if self.closer is None:
            return self.openers[0] + json.dumps(objects, ensure_ascii=False)
        texts = (json.dumps(each, ensure_ascii=False) for each in objects)
        return "\n".join(f"{self.openers[0]}\n{text}\n{self.closer}" for text in texts)


@dataclass(frozen=True)
class XmlSyntax(Syntax):
    """`<function=NAME>` around `<parameter=KEY>` blocks, whose values are bare text."""

    def read(self, body: str, tools: Mapping[str, Tool]) -> tuple[list[WrittenCall], str]:
        if not (function := _FUNCTION.match(body)):
            raise ValueError("not a call")
        schema = arguments_schema(tools[function[1]]) if function[1] in tools else {}
        properties = _properties(schema)
        arguments, position = {}, function.end()
        while parameter := _PARAMETER.match(body, position):
            key, position = parameter[1], parameter.end()
            arguments[key] = _typed(parameter[2], _types(properties.get(key), schema))
        if body[position:].strip() != "</function>":
            raise ValueError("not a call")
        return [written_call(function[1], arguments)], ""

    def ends_in_a_value(self, body: str) -> bool:
        return body.rfind("<parameter=") > body.rfind("</parameter>")

    def rule(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        assert self.closer is not None
        text = grammar.rule(f'{ANY_TEXT} "\\n</parameter>"', lazy=True)
        call = grammar.rule(*(self._function_rule(grammar, tool, text) for tool in tools))
        opener, closer = grammar.literal(self.openers[0]), grammar.literal(self.closer)
        return grammar.repeated(grammar.rule(f'{opener} "\\n" {call} "\\n" {closer}'), "\n", parallel)

    def _function_rule(self, grammar: Grammar, tool: Tool, text: str) -> str:
        schema = arguments_schema(tool)
        required = schema.get("required")
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        parts = [grammar.literal(f"<function={tool.name}>")]
        for key, declared in _properties(schema).items():
            declared = declared if isinstance(declared, dict) else {}
            words = _resolved(declared, schema).get("enum")
            if words and isinstance(words, list) and all(isinstance(word, str) for word in words):
                value = grammar.rule(*(grammar.literal(f"{word}\n</parameter>") for word in words))
            elif "string" in (_types(declared, schema) or {"string"}):
                value = text
            else:
                value = f'{grammar.json(definitions | declared, strict=tool.strict)} "\\n</parameter>"'
            head = grammar.literal(f"\n<parameter={key}>\n")
            parts.append(
                f"({head} {value})" + ("" if isinstance(required, list) and key in required else "?")
            )
        return " ".join([*parts, '"\\n</function>"'])


def _properties(schema: Json) -> Json:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _resolved(schema: Any, root: Json) -> Json:
    """Follows one reference within the tool's own schema."""
    if isinstance(schema, dict) and isinstance(path := schema.get("$ref"), str):
        schema = root
        for step in path.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _types(schema: Any, root: Json, nested: bool = False) -> set[str]:
    """Empty where the schema does not say."""
    schema = _resolved(schema, root)

    def listed(key: str) -> list[Any]:
        value = schema.get(key, [])
        return value if isinstance(value, list) else [value]

    types = {name for name in listed("type") if isinstance(name, str)}
    types.update(_JSON_TYPES.get(type(value), "null") for value in listed("enum") + listed("const"))
    for option in [] if nested else listed("anyOf") + listed("oneOf") + listed("allOf"):
        types |= _types(option, root, nested=True)
    return types | {"integer"} if "number" in types else types


def _typed(text: str, types: set[str]) -> Any:
    """Text that may be a string stays one, unless it spells another of the types."""
    with contextlib.suppress(ValueError):
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
        if not isinstance(value, str) and (
            "string" not in types or _JSON_TYPES.get(type(value), "null") in types
        ):
            return value
    return text
