"""Writes grammars in llguidance's Lark form."""

import json
import re
import time
from collections.abc import Mapping

from rimuru.errors import RequestError
from rimuru.sampling import StructuredOutputsParams
from rimuru.text.fields import Json
from rimuru.text.structured.gbnf import is_gbnf, to_lark
from rimuru.text.structured.patterns import ANYTHING
from rimuru.text.structured.schema import MAX_SECONDS, Schema

MAX_CHARACTERS = 1 << 22

ANY_TEXT = f"/{ANYTHING}/"
# Left free to choose its spacing, a model that is pushed off its course writes blanks without end.
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BOUNDED_SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


class Grammar:
    """Each method returns an expression for use in later rules."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        """A marker that is a token of its own must be generated as that token, and not be spelt out."""
        self.tokens = marker_tokens
        self._marker = re.compile(f"({'|'.join(map(re.escape, marker_tokens)) or '(?!)'})")
        self._names: dict[str, str] = {}  # of the rules, by all that follows the name
        self._declared: list[str] = []  # what stands for each rule that was named before it was written
        self._characters, self.deadline = 0, time.thread_time() + MAX_SECONDS

    def text(self, *starts: str) -> str:
        rules = [name + rest for rest, name in self._names.items()]
        rules += [f"declared{number}: {rule}" for number, rule in enumerate(self._declared)]
        return "\n".join([f"start: {' | '.join(starts)}", *rules])

    def declare(self) -> str:
        """Names a rule that may refer to itself. `complete` must follow."""
        self._declared.append("")
        return f"declared{len(self._declared) - 1}"

    def complete(self, declared: str, *alternatives: str) -> None:
        self._declared[int(declared.removeprefix("declared"))] = self.rule(*alternatives)

    def rule(self, *alternatives: str, lazy: bool = False) -> str:
        return self._define("rule", f"{'[lazy]' * lazy}: {' | '.join(alternatives)}")

    def terminal(self, expression: str) -> str:
        return self._define("TEXT", f" : {expression}")

    def literal(self, text: str) -> str:
        parts = filter(None, self._marker.split(text))
        return " ".join(f"<[{self.tokens[part]}]>" if part in self.tokens else quoted(part) for part in parts)

    def split_at_token(self, markup: str) -> tuple[str, str]:
        """What is spelt out before its first token, and the rest."""
        spelt = self._marker.split(markup, maxsplit=1)[0]
        return spelt, markup.removeprefix(spelt)

    def repeated(self, item: str, separator: str, several: bool) -> str:
        return f"{item} ({self.literal(separator)} {item})*" if several else item

    def any_order(self, required: list[str], optional: list[str], extra: str | None, separator: str) -> str:
        """One or more of up to 64 items, each at most once, and `extra` any number of times. Empty for none.

        A rule's parameter has a bit for each item that has been written.
        """
        items = required + optional
        more, rest = f"more{len(self._names)}", f"rest{len(self._names)}"
        choices = [f"{item} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, item in enumerate(items)]
        choices += [f"{extra} {rest}::_"] if extra else []
        if not choices:
            return ""
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if extra else f" %if not(is_ones([0:{len(items)}]))"
        self._names[f"::_ : {' | '.join(choices)}"] = more
        self._names[f'::_ : ""{may_end} | {self.literal(separator)} {more}::_{may_go_on}'] = rest
        return self.rule(f"{more}::0x0")

    def json(self, schema: Schema, part: Json, spacing: Json = _FIXED_SPACING) -> str:
        options = spacing | {"lenient": not schema.strict}
        return self.rule(f"%json {json.dumps(schema.standalone(part) | {'x-guidance': options})}")

    def answer(self, form: StructuredOutputsParams) -> str:
        if form.choice is not None:
            return self.terminal(" | ".join(map(quoted, form.choice)))
        if form.regex is not None:
            return self.rule(regex(form.regex))
        if form.grammar is not None:
            return self.rule(f"%lark {{\n{lark_of(form)}\n}}")
        source = json.loads(form.json) if isinstance(form.json, str) else {"type": "object"}
        schema = Schema(source, form.strict, "structured_outputs", self.deadline)
        return self.json(schema, schema.root, _BOUNDED_SPACING)

    def _define(self, prefix: str, rest: str) -> str:
        self._characters += len(rest) * (rest not in self._names)
        if self._characters > MAX_CHARACTERS:
            message = (
                f"The schemas make a grammar of over {MAX_CHARACTERS >> 20} MiB: send fewer or smaller ones"
            )
            raise RequestError(message, param="tools")
        return self._names.setdefault(rest, f"{prefix}{len(self._names)}")


def lark_of(form: StructuredOutputsParams) -> str:
    if form.grammar is None:
        grammar = Grammar({})
        return grammar.text(grammar.answer(form))
    text = form.grammar.removeprefix("\N{BYTE ORDER MARK}")
    return to_lark(text) if is_gbnf(text) else text


def quoted(text: str) -> str:
    """Lark's strings are JSON's, but for DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(source: str) -> str:
    """A slash or a line's end would close Lark's literal."""
    codes = {"/": r"\x2f", "\n": r"\n", "\r": r"\r"}
    escaped = re.sub(r"(?s)\\?[/\n\r]|\\.", lambda match: codes.get(match[0][-1], match[0]), source)
    return f"/{escaped}/" if source else '""'
