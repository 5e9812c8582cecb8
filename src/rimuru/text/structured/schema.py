"""Rewrites a JSON schema so that llguidance holds it exactly, and finds the rules that it cannot hold."""

import functools
import itertools
import json
import logging
import math
import re
import reprlib
import time
from typing import Any

from rimuru.errors import RequestError
from rimuru.text.fields import Json
from rimuru.text.references import References
from rimuru.text.structured.patterns import FORMATS, whole_match

logger = logging.getLogger(__name__)

# Of one object. llguidance's compiler recurses over them, and its parser awaits the optional ones at once.
MAX_PROPERTIES, MAX_OPTIONAL = 3000, 1024
MAX_VARIANTS = 1024
MAX_DEPTH = 64
MAX_SECONDS = 3  # of CPU time, for all the schemas of one request
_EXACT = 1 << 53  # llguidance reads every number as a double

# One way to satisfy a schema: all of these, which have no `$ref`, `allOf`, `anyOf` or `oneOf`.
Variant = list[Json]

TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_UNHELD = re.compile(
    r"not|if|contains|uniqueItems|propertyNames|dependen(cies|tRequired|tSchemas)"
    r"|unevaluated(Items|Properties)|\$(dynamic|recursive)Ref"
)


class Schema:
    """`root` has only keywords that restrict, and every `$ref` in it names one of `_definitions`."""

    def __init__(self, source: Json, strict: bool, param: str, deadline: float) -> None:
        """`param` is the field of the request that brought it. `deadline` is by `time.thread_time`."""
        self.strict, self._param, self._deadline = strict, param, deadline
        self._source = References(source)
        self._definitions: dict[str, Json] = {}
        self._references: dict[str, str] = {}  # the source's, and what stands for each
        self._unions: list[Json] = []  # those with a `oneOf`
        self.root = self._rewritten(source)
        while pending := list(self._references.items())[len(self._definitions) :]:
            self._definitions |= {name: self._rewritten(self._target(ref)) for ref, name in pending}
        for union in self._unions:
            self._settle(union)

    def standalone(self, part: Json) -> Json:
        """`part` with the definitions that it needs."""
        needed, texts = {}, [json.dumps(part)]
        while texts:
            for name in re.findall(r'"\$ref": "(#/\$defs/\d+)"', texts.pop()):
                if name in self._definitions and name not in needed:
                    needed[name] = self._definitions[name]
                    texts.append(json.dumps(needed[name]))
        return part | {"$defs": {name.removeprefix("#/$defs/"): each for name, each in needed.items()}}

    def variants(self, part: Json, path: tuple[str, ...] = ()) -> list[Variant]:
        """A value fits `part` if it fits one of these. A `oneOf` that is still there counts as `anyOf`."""
        self._check_time()
        if len(path) > MAX_DEPTH:
            raise self.refusal(
                f"leads through over {MAX_DEPTH} references and unions to one value: flatten it"
            )
        name = part.get("$ref", "")
        inner = functools.partial(self.variants, path=(*path, name))
        factors = [[[{key: value for key, value in part.items() if key not in _COMBINING}]]]
        factors += map(inner, part.get("allOf", ()))
        for options in filter(None, map(part.get, ("anyOf", "oneOf"))):
            factors.append([variant for each in options for variant in inner(each)])
        if name:
            factors.append([] if name in path else inner(self._definitions[name]))
        if math.prod(map(len, factors)) > MAX_VARIANTS:
            raise self.refusal(f"has unions that give one value over {MAX_VARIANTS} forms: merge some")
        variants = [list(itertools.chain(*parts)) for parts in itertools.product(*factors)]
        return [variant for variant in variants if types_of(variant)]

    def pass_over(self, keyword: str, value: object) -> None:
        rule = f"{keyword}: {reprlib.repr(value)}"
        if self.strict:
            raise self.refusal(f"has a rule that cannot be enforced ({rule}): take it out, or drop strict")
        _notice(rule)

    def refusal(self, fault: str) -> RequestError:
        return RequestError(f"A schema {fault}", param=self._param)

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise self.refusal(f"takes over {MAX_SECONDS} seconds to turn into a grammar: send less")

    def _target(self, reference: str) -> Any:
        if (node := self._source.target(reference)) is None:
            self.pass_over("$ref", reference)
        return {} if node is None else node

    def _rewritten(self, source: Any) -> Json:
        if not isinstance(source, dict):
            if not isinstance(source, bool):
                self.pass_over("schema", source)
            return {"enum": []} if source is False else {}
        part: Json = {}
        for key, value in _in_todays_draft(source).items():
            if (rewritten := self._keyword(key, value, source)) is None:
                self.pass_over(key, value)
            part |= rewritten or {}
        if "patternProperties" in source and "patternProperties" not in part:
            part.pop("additionalProperties", None)
        keys = part.get("properties", {}).keys()
        if len(keys) > MAX_PROPERTIES or len(keys - part.get("required", ())) > MAX_OPTIONAL:
            limits = f"{MAX_PROPERTIES} properties, or over {MAX_OPTIONAL} optional ones"
            raise self.refusal(f"has an object with over {limits}: declare fewer")
        for key in () if self.strict else _unheld_counts(part):
            self.pass_over(key, part.pop(key))
        if "oneOf" in part:
            self._unions.append(part)
        _include_ends(part)
        return part

    def _keyword(self, key: str, value: Any, source: Json) -> Json | None:
        """What stands for it, which is nothing if it restricts nothing. None if no grammar can hold it."""
        match key, value:
            case "$ref", str():
                return {key: self._references.setdefault(value, f"#/$defs/{len(self._references)}")}
            case "items" | "additionalProperties", _:
                return {key: self._rewritten(value)}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems", [_, *_]:
                return {key: [self._rewritten(each) for each in value]}
            case "properties" | "patternProperties", dict():
                # llguidance refuses patterns that overlap.
                if (
                    key != "properties"
                    and not self.strict
                    and (len(value) > 1 or None in map(whole_match, value))
                ):
                    return None
                return {key: {name: self._rewritten(each) for name, each in value.items()}}
            case "type", _:
                names = value if isinstance(value, list) else [value]
                return {key: names} if names and all(name in TYPES.values() for name in names) else None
            case ("const", _) | ("enum", list()):
                is_exact = []
                json.loads(
                    json.dumps(value), parse_int=lambda text: is_exact.append(abs(int(text)) <= _EXACT)
                )
                return {key: value} if all(is_exact) else None
            case "required", list() if all(isinstance(name, str) for name in value):
                return {key: list(dict.fromkeys(value))}
            case "pattern", str() if self.strict or whole_match(value) is not None:
                return {key: value}
            case "format", str() if value in FORMATS:
                return {key: value}
            case "format", _ if "string" not in str(source.get("type", "string")):
                return {}
            case _, int() | float() if key in _BOUNDS and abs(value) > _EXACT:
                return {} if value * _BOUNDS[key] > 0 else None  # such as int64's, left to the final check
            case _, int() | float() if key in _BOUNDS or key == "multipleOf":
                return {key: value}
            case _, int() | float() if key in _COUNTS and value >= 0 == value % 1:
                return {key: int(value)} if (value < 1 << 30 if key.startswith("max") else value) else {}
            case ("uniqueItems", False) | ("unevaluatedItems" | "unevaluatedProperties", True):
                return {}
            case "propertyNames", _ if self._rewritten(value) in ({}, {"type": ["string"]}):
                return {}
        known = (*_COMBINING, *_BOUNDS, *_COUNTS, "enum", "required", "pattern", "format", "properties")
        return None if key in known or _UNHELD.fullmatch(key) else {}

    def _settle(self, union: Json) -> None:
        """A `oneOf` is an `anyOf` if its options are apart, which llguidance cannot see behind a `$ref`."""
        options = map(self.variants, union["oneOf"])
        if not all(itertools.starmap(self._are_apart, itertools.combinations(options, 2))):
            self.pass_over("oneOf", "options that may overlap")
        union["allOf"] = [*union.get("allOf", ()), {"anyOf": union.pop("oneOf")}]

    def _are_apart(self, one: list[Variant], other: list[Variant], depth: int = 0) -> bool:
        """True only if no value fits both."""
        for first, second in itertools.product(one, other):
            self._check_time()
            if not (types := types_of(first + second)):
                continue
            if types != {"object"} or depth == 3:
                return False
            keys = required_of(first + second)
            members = ([self.variants(member_of(each, key)) for each in (first, second)] for key in keys)
            if not any(self._are_apart(ours, theirs, depth + 1) for ours, theirs in members):
                return False
        return True


def values_of(variant: Variant) -> list[Any] | None:
    """None unless it lists them."""
    lists = [part["enum"] for part in variant if "enum" in part]
    lists += [[part["const"]] for part in variant if "const" in part]
    return [value for value in lists[0] if all(value in each for each in lists[1:])] if lists else None


def types_of(variant: Variant) -> set[str]:
    """Whole numbers are "integer", and only the others "number"."""
    types = set(TYPES.values())
    if (values := values_of(variant)) is not None:
        types = {
            "integer" if type(each) is float and each.is_integer() else TYPES[type(each)] for each in values
        }
    for names in (part["type"] for part in variant if "type" in part):
        types &= {*names, "integer"} if "number" in names else {*names}
    return types


def required_of(variant: Variant) -> dict[str, None]:
    return dict.fromkeys(key for part in variant for key in part.get("required", ()))


def member_of(variant: Variant, key: str | None) -> Json:
    """The schema of a property; with None, of those that are not declared. Patterns are not heeded."""
    rests: list[Json] = [
        {} if "patternProperties" in part else part.get("additionalProperties", {}) for part in variant
    ]
    schemas = [part.get("properties", {}).get(key, rest) for part, rest in zip(variant, rests, strict=True)]
    schemas = list(filter(None, schemas)) or [{}]
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


def _in_todays_draft(source: Json) -> Json:
    source = dict(source)
    if isinstance(source.get("items"), list):
        source |= {"prefixItems": source["items"] or [True], "items": source.get("additionalItems", True)}
    for key, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(source.get(flag), bool) and source.pop(flag) and key in source:
            source[flag] = source.pop(key)
    return source


def _unheld_counts(part: Json) -> list[str]:
    """llguidance counts optional properties only up to one, in a closed object.

    Elsewhere it refuses a strict schema, and for a lax one it would count only undeclared properties.
    """
    required = part.get("required", ())
    counts = {key: part[key] - len(required) for key in ("minProperties", "maxProperties") if key in part}
    is_closed = part.get("additionalProperties") == {"enum": []} and "patternProperties" not in part
    is_held = is_closed and all(count <= 1 for count in counts.values())
    return [*counts] if part.get("properties", {}).keys() - required and not is_held else []


def _include_ends(part: Json) -> None:
    """In a range narrower than 1, llguidance lets through a whole number that is an excluded end."""
    low: Any = part.get("exclusiveMinimum", part.get("minimum", -math.inf))
    high: Any = part.get("exclusiveMaximum", part.get("maximum", math.inf))
    if 0 < high - low < 1:
        digits = 6 - math.floor(math.log10(high - low))
        if part.pop("exclusiveMinimum", None) is not None:
            part["minimum"] = max(round(low + 10**-digits, digits), part.get("minimum", low))
        if part.pop("exclusiveMaximum", None) is not None:
            part["maximum"] = min(round(high - 10**-digits, digits), part.get("maximum", high))


@functools.lru_cache(maxsize=1024)
def _notice(rule: str) -> None:
    """Once, since clients send the same schemas with every request."""
    logger.warning(
        "A schema that is not strict has a rule that cannot be enforced, and is passed over: %s", rule
    )
