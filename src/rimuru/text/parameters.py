"""What a tool's schema says of one parameter, for syntaxes in which a string is written as bare text."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import from_json

from rimuru.text.fields import Json
from rimuru.text.references import References
from rimuru.text.structured.schema import TYPES

Types = frozenset[str]

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as a template prints them


class Parameter:
    def __init__(self, schema: Json, key: str, given: Mapping[str, str], is_json: bool | None = None) -> None:
        """`given` has the text of the call's earlier values, which may rule out branches of a union.

        `is_json` is what the model says of the value. It decides only among the types that the schema allows.
        """
        self._root, self._key, self._references = schema, key, References(schema)
        self._words: set[str] = set()  # the strings that it lists
        self.is_declared = False
        self.types = self._in_object(given) or self._in_object({}) or frozenset(TYPES.values())
        self.is_json = is_json
        if is_json is not None:
            self.types = (self.types - {"string"} if is_json else self.types & {"string"}) or self.types

    def value_of(self, text: str) -> Any:
        """Text that may be a string stays one, unless it spells another of the types."""
        try:
            value = from_json(PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
        except ValueError:
            return text
        if isinstance(value, str):
            return value if self.is_json else text
        if text in self._words and not self.is_json:
            return text
        if TYPES[type(value)] in self.types:
            return value
        if "string" in self.types:
            return text
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value

    def _in_object(self, given: Mapping[str, str]) -> Types:
        def own(schema: Json) -> Types:
            properties = _members(schema, "properties")
            self.is_declared |= self._key in properties
            for key, text in () if schema is self._root else given.items():
                listed = [
                    each if isinstance(each, str) else json.dumps(each)
                    for each in _constants(self._referred(properties.get(key)) or properties.get(key))
                ]
                if listed and text not in listed and PYTHON_WORDS.get(text) not in listed:
                    return frozenset()
            # A client's pattern could take without end to match, so every pattern's schema is a candidate.
            patterns = _members(schema, "patternProperties")
            others = {"anyOf": [*patterns.values(), schema.get("additionalProperties")]}
            declared = properties.get(self._key, others)
            return self._combined(declared, self._own_types, {})

        return self._combined(self._root, own, {})

    def _own_types(self, schema: Json) -> Types:
        self._words.update(each for each in _constants(schema) if isinstance(each, str))
        types = {TYPES[type(each)] for each in _constants(schema)}
        types = types or {name.lower() for name in _listed(schema, "type") if isinstance(name, str)}
        return frozenset(types | {"integer"} if "number" in types else types)

    def _combined(self, schema: Any, own: Callable[[Json], Types], seen: dict[int, Types]) -> Types:
        """Through references and combinations. Empty where the schema does not say."""
        if not isinstance(schema, dict):
            return frozenset()
        if id(schema) not in seen:
            seen[id(schema)] = frozenset()  # references may form a cycle
            demands = [
                self._combined(each, own, seen)
                for each in (self._referred(schema), *_listed(schema, "allOf"))
            ]
            for union in ("anyOf", "oneOf"):
                demands.append(
                    frozenset().union(*(self._combined(each, own, seen) for each in _listed(schema, union)))
                )
            if stated := [each for each in (own(schema), *demands) if each]:
                seen[id(schema)] = frozenset.intersection(*stated)
        return seen[id(schema)]

    def _referred(self, schema: Any) -> Any:
        return self._references.target(schema.get("$ref")) if isinstance(schema, dict) else None


def _members(schema: Json, keyword: str) -> Json:
    return schema[keyword] if isinstance(schema.get(keyword), dict) else {}


def _listed(schema: Json, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def _constants(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")
