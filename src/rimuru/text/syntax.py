"""Descriptions of the ways in which models write tool calls, for the reader and for the grammar.

Each tag is given with the blanks that the model's template writes around it. The grammar writes exactly
that, and the reader lets the blanks between tags vary.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from rimuru.text.chat import Call
from rimuru.text.escaping import END_THINK, THINK

# What opens reasoning and what closes it. Nothing else does, and a marker that is a token only as that token.
THINK_MARKERS = THINK, END_THINK
ANALYSIS_MARKERS = "<|channel|>analysis<|message|>", "<|end|>"  # Harmony's
CHANNEL_MARKERS = "<|channel>", "<channel|>"  # Gemma 4's


class Around(NamedTuple):
    before: str
    after: str


class JsonSyntax(NamedTuple):
    """Objects with `name` and `arguments`: each between tags, or all in a list after one marker."""

    openers: tuple[str, ...]
    closer: str | None  # None for a list

    @property
    def markers(self) -> list[str]:
        return [*self.openers, *filter(None, [self.closer])]

    def write(self, calls: Sequence[Call]) -> str:
        """For templates that leave earlier calls out."""
        objects = [{"name": call.name, "arguments": call.arguments} for call in calls]
        if self.closer is None:
            return self.openers[0] + json.dumps(objects, ensure_ascii=False)
        texts = (json.dumps(each, ensure_ascii=False) for each in objects)
        return "\n".join(f"{self.openers[0]}\n{text}\n{self.closer}" for text in texts)


class TaggedSyntax(NamedTuple):
    """The opener, the tool's name, a key and a value for each argument, `end`, and the closer.

    A string is bare text and any other value is JSON, so without `json_opening` only the tool's schema
    tells them apart.
    """

    name: Around
    key: Around
    value: Around
    end: str
    separator: str  # between two calls
    openers: tuple[str, ...] = ("<tool_call>",)
    closer: str = "</tool_call>"
    grouped: bool = False  # several calls may lie between one opener and its closer
    json_opening: str = ""  # stands in place of `value.before` where the value is no string
    inner_tokens: tuple[str, ...] = ()  # that are only a part of each tag

    @property
    def markers(self) -> list[str]:
        tags = (tag.strip() for tag in (*self.name, *self.key, *self.value, self.end))
        whole = (tag for tag in tags if len(tag) > 2 and tag.endswith(">"))
        return [*self.openers, self.closer, *whole, *self.inner_tokens]


class NamedSyntax(NamedTuple):
    """The opener; for each call the tool's name, its arguments as JSON and `end`; and the closer."""

    name: Around
    end: str
    separator: str
    openers: tuple[str, ...]
    closer: str

    @property
    def markers(self) -> list[str]:
        return [*self.openers, self.closer, *re.findall("<[^<>]+>", "".join([*self.name, self.end]))]

    def write(self, calls: Sequence[Call]) -> str:
        texts = (
            call.name.join(self.name) + json.dumps(call.arguments, ensure_ascii=False) + self.end
            for call in calls
        )
        return self.openers[0] + self.separator.join(texts) + self.closer


class BracedSyntax(NamedTuple):
    """The opener, `prefix`, the tool's name, its arguments and the closer.

    The arguments are JSON without blanks, but keys are bare, and a string lies unescaped between `quote`s.
    """

    openers: tuple[str, ...]
    prefix: str
    quote: str
    closer: str
    separator: str = ""

    @property
    def markers(self) -> list[str]:
        return [*self.openers, self.quote, self.closer]


BARE_KEY = r"""[^\x00-\x20"'\\<>:,{}\[\]]"""  # a character of a key. Any other key is written as in JSON

Syntax = JsonSyntax | TaggedSyntax | NamedSyntax | BracedSyntax

HERMES = JsonSyntax(("<tool_call>",), "</tool_call>")
GRANITE = JsonSyntax(("<|tool_call|>", "<tool_call>"), None)  # Granite 3.1 writes either
MISTRAL = JsonSyntax(("[TOOL_CALLS]",), None)
GEMMA4 = BracedSyntax(("<|tool_call>",), "call:", '<|"|>', "<tool_call|>")
QWEN3_CODER = TaggedSyntax(
    name=Around("\n<function=", ">"),
    key=Around("\n<parameter=", ">"),
    value=Around("\n", "\n</parameter>"),
    end="\n</function>\n",
    separator="\n",
)
MINIMAX_M2 = TaggedSyntax(
    name=Around('\n<invoke name="', '">'),
    key=Around('\n<parameter name="', '">'),
    value=Around("", "</parameter>"),
    end="\n</invoke>\n",
    separator="\n",
    openers=("<minimax:tool_call>",),
    closer="</minimax:tool_call>",
    grouped=True,
)
_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"


def deepseek_token(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', _SPACE)}{_BAR}>"


DSML = f"{_BAR}DSML{_BAR}"
DEEPSEEK_V4 = TaggedSyntax(
    name=Around(f'\n<{DSML}invoke name="', '">'),
    key=Around(f'\n<{DSML}parameter name="', '"'),
    value=Around(' string="true">', f"</{DSML}parameter>"),
    json_opening=' string="false">',
    end=f"\n</{DSML}invoke>\n",
    separator="\n",
    openers=(f"<{DSML}tool_calls>",),
    closer=f"</{DSML}tool_calls>",
    grouped=True,
    inner_tokens=(DSML,),
)
DEEPSEEK_V31 = NamedSyntax(
    name=Around(deepseek_token("tool call begin"), deepseek_token("tool sep")),
    end=deepseek_token("tool call end"),
    separator="",
    openers=(deepseek_token("tool calls begin"),),
    closer=deepseek_token("tool calls end"),
)
DEEPSEEK_V3 = DEEPSEEK_V31._replace(
    name=Around("function".join(DEEPSEEK_V31.name), "\n```json\n"),
    end=f"\n```{DEEPSEEK_V31.end}",
    separator="\n",
)
GLM45 = TaggedSyntax(
    name=Around("", ""),
    key=Around("\n<arg_key>", "</arg_key>"),
    value=Around("\n<arg_value>", "</arg_value>"),
    end="\n",
    separator="\n",
)
GLM47 = TaggedSyntax(
    name=Around("", ""),
    key=Around("<arg_key>", "</arg_key>"),
    value=Around("<arg_value>", "</arg_value>"),
    end="",
    separator="",
)
