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
# Bare texts that are no string where the schema allows another type, as the reader would take them for that.
# The lexer never goes back, so a string must also part from a list or an object by its second character.
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_SCALARS = {"null": "null|None", "boolean": "[tT]rue|[fF]alse", "integer": _NUMBER, "number": _NUMBER}
_OPENINGS = {"array": r'\[\s*["\[\]{0-9tfn-]', "object": r'\{\s*["}]'}
# After a negated beginning. With any text in its place, llguidance would search long for a way on.
_ANY_BYTES = r"(~/[^\s\S]/)"


def arguments_schema(tool: Tool) -> Json:
    return {"type": "object", **(tool.parameters or {"additionalProperties": False})}


class Arguments:
    """One tool's."""

    _KEY_CHARACTER = r'[^\x00-\x1f"\\<>]'  # of a key that the schema does not name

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
        if any(rules_of_the_whole(each) or len(_keys(each)) > _AT_ONCE for each in self._variants):
            return grammar.json(schema, schema.root)

        def member(key: str, value: Json) -> str:
            return " ".join([grammar.terminal(rf'"\"" {key} "\": "'), grammar.json(schema, value)])

        def spelt(name: str) -> str:
            return quoted(json.dumps(name, ensure_ascii=False)[1:-1])

        objects = (self._members(each, member, spelt, ", ") for each in self._variants)
        return grammar.rule(*(f'"{{" {members} "}}"' for members in objects))

    def as_tags(self, syntax: TaggedSyntax) -> str:
        grammar = self._grammar
        for rule in (rule for each in self._variants for rule in rules_of_the_whole(each)):
            self._schema.pass_over(*rule)

        def member(key: str, value: Json) -> str:
            before, after = syntax.key
            return f"{grammar.literal(before)} {self._closed(key, after)} {self._bare_value(value, syntax)}"

        keys = {key for each in self._variants for key in _keys(each)} if len(self._variants) > 1 else ()
        is_ambiguous = not syntax.json_opening and any(map(self._is_ambiguous, keys))
        return grammar.rule(
            *(self._members(each, member, quoted, "", is_ambiguous) for each in self._variants)
        )

    def _is_ambiguous(self, key: str) -> bool:
        """Whether it depends on the variant if this argument's bare text is a string."""
        values = (self._schema.variants(member_of(each, key)) for each in self._variants)
        types = {frozenset().union(*map(types_of, variants)) for variants in values if variants}
        return len(types) > 1 and any("string" in each for each in types)

    def _members(
        self,
        variant: Variant,
        member: Callable[[str, Json], str],
        spelt: Callable[[str], str],
        separator: str,
        constants_first: bool = False,
    ) -> str:
        """`member` writes one from a terminal for its key and the schema of its value.

        With `constants_first`, the reader learns which variant it is before it must give a value its type.
        """
        required, keys, extra = required_of(variant), _keys(variant), None
        if self._schema.variants(rest := member_of(variant, None)):
            others = f" & ~({' | '.join(map(spelt, keys))})" if keys else ""
            extra = member(f"(/{self._KEY_CHARACTER}+/{others})", rest)
        members = {key: member_of(variant, key) for key in keys}
        values = {key: self._schema.variants(members[key]) for key in keys}
        leading = [key for key in required if constants_first and all(map(values_of, values[key]))][:_AT_ONCE]
        keys = [key for key in keys if key not in leading and (key in required or values[key])]
        groups = [leading] * bool(leading) + [
            keys[at : at + _AT_ONCE] for at in range(0, len(keys) or 1, _AT_ONCE)
        ]
        grammar, later, later_needed = self._grammar, "", False  # at least one member of the later groups
        for group in reversed(groups):
            written = {key: member(spelt(key), members[key]) for key in group}
            needed = [written.pop(key) for key in group if key in required]
            more = extra if group is groups[-1] else None
            run = grammar.any_order(needed, [*written.values()], more, separator)
            if run and later:
                then = grammar.rule(f"{grammar.literal(separator)} {later}") + "?" * (not later_needed)
                run = grammar.rule(f"{run} {then}", *([] if needed else [later]))
            later, later_needed = run or later, later_needed or bool(needed)
        return later if later_needed else grammar.rule(*filter(None, [later]), '""')

    def _bare_value(self, value: Json, syntax: TaggedSyntax) -> str:
        """A string as it is, and anything else as JSON."""
        grammar, (before, after) = self._grammar, syntax.value
        variants = self._schema.variants(value)
        # Where nothing tells a value's type, any text is some value.
        types = set().union(*map(types_of, variants)) if value or syntax.json_opening else {"string"}
        if not types:
            raise self._schema.refusal("requires an argument that can have no value: correct it")
        options = []
        if others := sorted(types - {"string"}):
            rest = [{"allOf": [*each, {"type": others}]} for each in variants if types_of(each) != {"string"}]
            part = {"anyOf": rest} if "string" in types else value
            opening = grammar.literal(syntax.json_opening)
            options.append(f"{opening} {grammar.json(self._schema, part)} {grammar.literal(after)}")
        if syntax.json_opening:
            if "string" in types:
                options.append(f"{grammar.literal(before)} {self._text_before(after, variants, [])}")
            return grammar.rule(*options)
        if "string" in types:
            barred = [f"/\\s*{_OPENINGS[kind]}/ {_ANY_BYTES}" for kind in others if kind in _OPENINGS]
            # Nor may a string go on where a scalar's closer would begin.
            going_on = f"({quoted(after[0])} {_ANY_BYTES})?"
            barred += [f"/\\s*({_SCALARS[kind]})\\s*/ {going_on}" for kind in others if kind in _SCALARS]
            options.append(self._text_before(after, variants, barred))
        return f"{grammar.literal(before)} {grammar.rule(*options)}"

    def _text_before(self, closer: str, variants: list[Variant], barred: list[str]) -> str:
        """An unescaped string of any of the variants, and its closer."""
        texts = " | ".join(self._text(each, barred) for each in variants if "string" in types_of(each))
        if not self._grammar.split_at_token(closer)[1]:
            texts = f"({texts}) & ~({ANY_TEXT} {quoted(closer)} {_ANY_BYTES})"
        return self._closed(f"({texts})", closer)

    def _text(self, variant: Variant, barred: list[str]) -> str:
        if (values := values_of(variant)) is not None:
            demands = [f"({' | '.join(quoted(each) for each in values if isinstance(each, str))})"]
        else:
            demands = [ANY_TEXT, *(f"~({each})" for each in barred)]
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
        grammar = self._grammar
        spelt, rest = grammar.split_at_token(closer)
        return f"{grammar.terminal(f'{text} {quoted(spelt)}')} {grammar.literal(rest)}"


def _keys(variant: Variant) -> list[str]:
    declared = dict.fromkeys(key for part in variant for key in part.get("properties", ()))
    return list(declared | required_of(variant))


def rules_of_the_whole(variant: Variant) -> list[tuple[str, object]]:
    """Those that cannot be held one argument at a time."""
    return [(key, part[key]) for part in variant for key in _OF_THE_WHOLE if key in part]
