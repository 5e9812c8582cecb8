"""The items of a conversation in the Responses API, and the turns that they make."""

import base64
import contextlib
from typing import Annotated, ClassVar, Literal

from rimuru.errors import RequestError
from rimuru.server.protocols.responses_tools import CUSTOM_INPUT, ResponsesTool, flat_name, flatten
from rimuru.text.chat import Call, Media, Turn, decode_arguments, joined, open_turn
from rimuru.text.fields import ByType, Fields, Items, Json, Other, notice_skipped
from rimuru.text.messages import FEW_PARTS, RefusalPart, file_part


class _Item(Fields):
    LABELS: ClassVar[tuple[str, ...]] = (
        "id",
        "status",
        "phase",
        "annotations",
        "logprobs",
        "parsed",
        "parsed_arguments",
    )


class ItemText(_Item):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class ItemFile(Fields):
    LABELS: ClassVar = ("file_id", "file_url", "detail")

    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""


class ItemImage(Fields):
    LABELS: ClassVar = ("file_id", "detail")

    type: Literal["input_image"]
    image_url: str | Json = ""  # some clients nest it, as for chat


Content = str | Items[Annotated[ItemText | ItemFile | ItemImage | RefusalPart | Other, ByType()]]


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Items[ItemText] = []
    summary: Items[ItemText] = []
    encrypted_content: str = ""

    def text(self) -> str:
        own = ""
        with contextlib.suppress(ValueError):  # another server's is really encrypted
            own = base64.b64decode(self.encrypted_content, validate=True).decode()
        content, summary = (joined(*(part.text for part in parts)) for parts in (self.content, self.summary))
        return content or own or summary


class CallItem(_Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def call(self, where: str) -> Call:
        if self.type == "custom_tool_call":
            arguments = {CUSTOM_INPUT: self.input}
        else:
            arguments = decode_arguments(f"{where}.arguments", self.arguments)
        return Call(self.call_id, flat_name(self.name, self.namespace), arguments)


class ClientCallItem(_Item):
    """Of a tool that the protocol defines. One of the last three fields holds the arguments."""

    LABELS: ClassVar = (*_Item.LABELS, "environment", "execution")

    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str = ""
    action: Json = {}
    operation: Json = {}
    arguments: Json = {}

    def call(self, where: str) -> Call:
        action = {
            name: value for name, value in self.action.items() if name != "type" and value not in (None, {})
        }
        return Call(self.call_id, self.type.removesuffix("_call"), action or self.operation or self.arguments)


class OutputItem(_Item):
    LABELS: ClassVar = (*_Item.LABELS, "name", "namespace")

    type: Literal[
        "function_call_output",
        "custom_tool_call_output",
        "local_shell_call_output",
        "apply_patch_call_output",
    ]
    id: str = ""  # a local shell's output may name its call here
    call_id: str = ""
    status: str = ""
    output: Content = ""

    def parts(self) -> list[str | Media]:
        if not (self.call_id or self.id):
            raise RequestError(f"An item of the type {self.type} needs a call_id", param="input")
        if self.type == "apply_patch_call_output":
            return [f"[{self.status}]", *filter(None, _parts(self.output))]
        return _parts(self.output)


class ShellOutcome(Fields):
    type: Literal["exit", "timeout"]
    exit_code: int = 0


class CommandOutput(Fields):
    LABELS: ClassVar = ("created_by",)

    stdout: str = ""
    stderr: str = ""
    outcome: ShellOutcome

    def text(self) -> str:
        end = "[timed out]" if self.outcome.type == "timeout" else f"[exit code {self.outcome.exit_code}]"
        return "\n".join(filter(None, [self.stdout, self.stderr and f"[stderr]\n{self.stderr}", end]))


class ShellOutputItem(_Item):
    LABELS: ClassVar = (*_Item.LABELS, "max_output_length")

    type: Literal["shell_call_output"]
    call_id: str
    output: Items[CommandOutput]


class ToolsItem(_Item):
    LABELS: ClassVar = (*_Item.LABELS, "role", "execution")

    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: Items[Annotated[ResponsesTool, ByType()]]


Item = (
    MessageItem | ReasoningItem | CallItem | ClientCallItem | OutputItem | ShellOutputItem | ToolsItem | Other
)


class ItemList(Fields):
    input: Annotated[Items[Annotated[Item, ByType()]], FEW_PARTS]


def add_item(turns: list[Turn], where: str, item: Item) -> None:
    if isinstance(item, MessageItem):
        if item.role == "system" or item.role == "developer":
            turns.append(Turn("system", _parts(item.content)))
        else:
            open_turn(turns, item.role).parts += _parts(item.content)
    elif isinstance(item, ReasoningItem):
        if text := item.text():
            turn = open_turn(turns, "assistant")
            turn.reasoning = joined(turn.reasoning, text)
    elif isinstance(item, CallItem | ClientCallItem):
        open_turn(turns, "assistant").calls.append(item.call(where))
    elif isinstance(item, OutputItem):
        turns.append(Turn("tool", item.parts(), call_id=item.call_id or item.id))
    elif isinstance(item, ShellOutputItem):
        turns.append(Turn("tool", [each.text() for each in item.output], call_id=item.call_id))
    elif isinstance(item, ToolsItem):
        if item.type == "tool_search_output":
            names = ", ".join(tool.name for tool, _ in flatten(item.tools)) or "none"
            turns.append(Turn("tool", [f"Tools that are ready to be called: {names}"], call_id=item.call_id))
    elif item.type in ("item_reference", "compaction"):
        raise RequestError(f"{where} stands for items that this server never stored: send them", param=where)
    else:
        notice_skipped("item", item.type)


def _parts(content: str | list) -> list[str | Media]:
    return [content] if isinstance(content, str) else list(map(_part, content))


def _part(part: ItemText | ItemFile | ItemImage | RefusalPart | Other) -> str | Media:
    if isinstance(part, ItemImage):
        return Media(
            "image", part.image_url if isinstance(part.image_url, str) else part.image_url.get("url")
        )
    if isinstance(part, ItemFile):
        return file_part(part.file_data, part.filename)
    return Media(part.type[:60].removeprefix("input_")) if isinstance(part, Other) else part.text
