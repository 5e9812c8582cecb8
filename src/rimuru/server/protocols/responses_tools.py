"""The Responses API's kinds of tool, as the plain functions that models know."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from rimuru.text.chat import Tool, joined
from rimuru.text.fields import ByType, Fields, Items, Json, Other, notice_skipped

CUSTOM_INPUT = "input"  # the one parameter of a custom tool, which takes free text


class ResponsesFunction(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Fields):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Annotated[ResponsesFunction | CustomTool | Other, ByType()]]


class NamedTool(Fields):
    LABELS: ClassVar = ("server_label",)

    type: str
    name: str = ""
    namespace: str | None = None


ResponsesTool = ResponsesFunction | CustomTool | Namespace | Other


class Origin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten(tools: list, within: Namespace | None = None) -> list[tuple[Tool, Origin]]:
    flat = []
    namespace = within.name if within else None
    for tool in tools:
        if isinstance(tool, Other):
            notice_skipped("hosted tool", tool.type)
        elif isinstance(tool, Namespace):
            flat += flatten(tool.tools, tool)
        else:
            name = flat_name(tool.name, namespace)
            # The namespace's own description comes once, with its first tool.
            description = joined(within.description if within and not flat else "", tool.description or "")
            if isinstance(tool, CustomTool):
                flat.append(
                    (Tool(name, description, _text_parameter(tool)), Origin(tool.name, namespace, True))
                )
            else:
                plain = Tool(name, description or None, tool.parameters, tool.strict)
                flat.append((plain, Origin(tool.name, namespace)))
    return flat


def _text_parameter(tool: CustomTool) -> Json:
    description = "The tool's input, as plain text."
    if tool.format is not None and tool.format.definition:
        description += f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
    parameter = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_INPUT: parameter}, "required": [CUSTOM_INPUT]}
