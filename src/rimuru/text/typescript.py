"""A tool's parameters for gpt-oss, whose template writes them as TypeScript.

It would write `any` for a reference, for most unions and for a list of objects. But it copies a `type` that
is a list of one text, so each parameter's type is written here.
"""

import json
from collections import Counter, defaultdict
from typing import Any

from rimuru.text.fields import Json
from rimuru.text.references import References

_MAX_DEPTH = 48
_MAX_COPIES = 8  # of any schema, which references could multiply without end. Then it goes by its name
_PLAIN = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean", "null": "null"}

_Trail = tuple[str, ...]  # the way to a schema: each reference that was followed, and "" for any other step


def printable_parameters(parameters: Json) -> Json:
    """A union of objects is shown as one object with all their fields."""
    writer = TypeWriter(parameters)
    root, trail = writer.resolved(parameters, ("#",))
    variants = [writer.resolved(each, trail)[0] for each in options_of(root)]
    fields: dict[str, Json] = defaultdict(lambda: {"anyOf": []})
    for variant in (root, *variants):
        for name, schema in part_of(variant, "properties", dict).items():
            fields[name]["anyOf"].append(schema)
    properties = {}
    for name, union in fields.items():
        schema, inner = writer.resolved(union if union["anyOf"][1:] else union["anyOf"][0], trail)
        shown: Json = {
            "description": str(schema.get("description") or ""),
            "type": [writer.type(schema, inner)],
        }
        if "default" in schema:  # the template adds a choice's default to a string without converting it
            is_choice = bool(schema.get("enum"))
            shown |= {
                "enum": is_choice,
                "default": str(schema["default"]) if is_choice else schema["default"],
            }
        properties[name] = shown
    required = _required(root) | set.intersection(*map(_required, variants or [root]))
    return {"type": "object", "properties": properties, "required": sorted(required)}


class TypeWriter:
    def __init__(self, root: Json) -> None:
        self._references = References(root)
        self._copies: Counter[int] = Counter()

    def resolved(self, schema: Any, trail: _Trail) -> tuple[Json, _Trail]:
        """With its `$ref` and `allOf` merged into it."""
        if not isinstance(schema, dict) or len(trail) > _MAX_DEPTH or self._copies[id(schema)] == _MAX_COPIES:
            return {}, trail
        self._copies[id(schema)] += 1
        own, bases = dict(schema), part_of(schema, "allOf", list)
        own.pop("allOf", None)
        if (reference := part_of(schema, "$ref", str)) and reference not in trail:
            target = self._references.target(reference)
            if self._copies[id(target)] < _MAX_COPIES:
                del own["$ref"]
                bases, trail = [target, *bases], (*trail, reference)
        merged: Json = {}
        properties: Json = {}
        required: dict[str, None] = {}
        for each in (*(self.resolved(base, (*trail, ""))[0] for base in bases), own):
            merged |= each
            properties |= part_of(each, "properties", dict)
            required |= dict.fromkeys(map(str, part_of(each, "required", list)))
        return merged | {"properties": properties, "required": list(required)}, trail

    def type(self, schema: Json, trail: _Trail) -> str:
        """Of a schema that is `resolved`."""
        if reference := part_of(schema, "$ref", str):
            return reference.rpartition("/")[2].strip("#") or "object"
        if values := [schema["const"]] if "const" in schema else part_of(schema, "enum", list):
            options = [json.dumps(value, ensure_ascii=False) for value in values]
        elif options_of(schema) and not schema.get("properties"):
            options = [self._inner(each, trail) for each in options_of(schema)]
        else:
            implied = "object" if schema.get("properties") else "array" if "items" in schema else ""
            kinds = part_of(schema, "type", list) or [schema.get("type", implied)]
            options = [self._of_kind(kind, schema, trail) for kind in dict.fromkeys(map(str, kinds))]
        return " | ".join(dict.fromkeys(options + ["null"] * (schema.get("nullable") is True)))

    def _of_kind(self, kind: str, schema: Json, trail: _Trail) -> str:
        if kind == "array":
            if first := part_of(schema, "prefixItems", list):
                return f"[{', '.join(self._inner(each, trail) for each in first)}]"
            item = self._inner(schema.get("items"), trail)
            return f"({item})[]" if " | " in item else f"{item}[]"
        if kind != "object":
            return _PLAIN.get(kind, "any")
        lines, required = [], _required(schema)
        for name, each in schema["properties"].items():
            field, inner = self.resolved(each, (*trail, ""))
            if field.get("description"):
                lines.append(f"// {field['description']}")
            lines.append(f"{name}{'' if name in required else '?'}: {self.type(field, inner)},")
        if values := part_of(schema, "additionalProperties", dict):
            lines.append(f"[key: string]: {self._inner(values, trail)},")
        return "\n".join(["{", *lines, "}"]) if lines else "object"

    def _inner(self, schema: Any, trail: _Trail) -> str:
        return self.type(*self.resolved(schema, (*trail, "")))


def part_of(schema: Json, key: str, kind: type) -> Any:
    """Empty where it is absent or malformed, since a schema that is only shown is never refused."""
    return value if isinstance(value := schema.get(key), kind) else kind()


def options_of(schema: Json) -> list[Any]:
    return part_of(schema, "anyOf", list) or part_of(schema, "oneOf", list)


def _required(schema: Json) -> set[str]:
    return set(map(str, part_of(schema, "required", list)))
