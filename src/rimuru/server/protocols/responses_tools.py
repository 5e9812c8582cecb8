"""The Responses API's kinds of tool, as the plain functions that models know."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from rimuru.server.protocols.client_tools import RESPONSES_TOOLS, pass_over
from rimuru.text.chat import Tool, joined
from rimuru.text.fields import ByType, Fields, Items, Json, Other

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


class DefinedTool(Fields):
    """One that the protocol defines. A search brings its own description and parameters."""

    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]
    environment: Json | None = None
    execution: str | None = None
    description: str | None = None
    parameters: Json | None = None

    def function(self) -> Tool | None:
        """None where the server would run it."""
        if self.type == "tool_search":
            return Tool(self.type, self.description, self.parameters) if self.execution == "client" else None
        return (
            RESPONSES_TOOLS[self.type] if (self.environment or {}).get("type", "local") == "local" else None
        )


class NamedTool(Fields):
    LABELS: ClassVar = ("server_label",)

    type: str
    name: str = ""
    namespace: str | None = None


ResponsesTool = ResponsesFunction | CustomTool | DefinedTool | Namespace | Other


class ToolOrigin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False
    is_defined: bool = False  # by the protocol, which has an item of its own for a call

    def defined_call(self, arguments: Json) -> Json:
        """The fields of that item. A client cannot read one that lacks any, so those come empty."""
        if self.name == "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        if self.name == "apply_patch":
            empty = {"path": ""} if arguments.get("type") == "delete_file" else {"path": "", "diff": ""}
            return {"type": "apply_patch_call", "operation": {"type": "update_file"} | empty | arguments}
        if self.name == "shell":
            return {"type": "shell_call", "action": {"commands": []} | arguments}
        return {
            "type": "local_shell_call",
            "action": {"command": [], "env": {}} | arguments | {"type": "exec"},
        }


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten(tools: list, within: Namespace | None = None) -> list[tuple[Tool, ToolOrigin]]:
    flat = []
    namespace = within.name if within else None
    for tool in tools:
        if isinstance(tool, DefinedTool) and (function := tool.function()):
            flat.append((function, ToolOrigin(function.name, is_defined=True)))
        elif isinstance(tool, DefinedTool | Other):
            pass_over(tool.type)
        elif isinstance(tool, Namespace):
            flat += flatten(tool.tools, tool)
        else:
            name = flat_name(tool.name, namespace)
            # The namespace's own description comes once, with its first tool.
            description = joined(within.description if within and not flat else "", tool.description or "")
            if isinstance(tool, CustomTool):
                flat.append(
                    (Tool(name, description, _text_parameter(tool)), ToolOrigin(tool.name, namespace, True))
                )
            else:
                plain = Tool(name, description or None, tool.parameters, tool.strict)
                flat.append((plain, ToolOrigin(tool.name, namespace)))
    return flat


def _text_parameter(tool: CustomTool) -> Json:
    description = "The tool's input, as plain text."
    if tool.format is not None and tool.format.definition:
        description += f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
    parameter = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_INPUT: parameter}, "required": [CUSTOM_INPUT]}
