"""Writes grammars in llguidance's Lark form."""

import json
import re
from collections.abc import Mapping

from rimuru.sampling import StructuredOutputsParams
from rimuru.text.chat import Tool
from rimuru.text.fields import Json

ANY_TEXT = "/(?s:.*)/"
# Left free to choose its spacing, a model that is pushed off its course writes blanks without end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Each method returns an expression for use in later rules."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        """A marker that is a token of its own must be generated as that token, and not be spelt out."""
        self._tokens = marker_tokens
        self._marker = re.compile(f"({'|'.join(map(re.escape, marker_tokens)) or '(?!)'})")
        self._rules: list[str] = []

    def text(self, *starts: str) -> str:
        return "\n".join([f"start: {' | '.join(starts)}", *self._rules])

    def rule(self, *alternatives: str, lazy: bool = False) -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * lazy}: {' | '.join(alternatives)}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else quoted(part)
            for part in self._marker.split(text)
            if part
        )

    def repeated(self, item: str, separator: str, several: bool) -> str:
        return f"{item} ({quoted(separator)} {item})*" if several else item

    def json(self, schema: Json, strict: bool = True) -> str:
        """Unless it is strict, keywords that llguidance lacks are passed over, and are no error."""
        options = _SPACING if strict else _SPACING | {"lenient": True, "coerce_one_of": True}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def answer(self, form: StructuredOutputsParams) -> str:
        if form.choice is not None:
            return self.rule(*map(quoted, form.choice))
        if form.regex is not None:
            return self.rule(f"/{_escaped(form.regex)}/" if form.regex else '""')
        if form.grammar is not None:
            return self.rule(f"%lark {{\n{form.grammar}\n}}")
        return self.json(json.loads(form.json) if isinstance(form.json, str) else {"type": "object"})


def arguments_schema(tool: Tool) -> Json:
    return {"type": "object", **(tool.parameters or {"additionalProperties": False})}


def quoted(text: str) -> str:
    """Lark's strings are JSON's, but for DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _escaped(regex: str) -> str:
    """A slash or a line's end would close Lark's literal."""
    codes = {"/": r"\x2f", "\n": r"\n", "\r": r"\r"}
    return re.sub(r"(?s)\\?[/\n\r]|\\.", lambda match: codes.get(match[0][-1], match[0]), regex)
