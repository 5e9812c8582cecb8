"""`POST /v1/messages`: Anthropic's Messages API."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rimuru.errors import RequestError
from rimuru.server.protocols.client_tools import messages_tool
from rimuru.server.protocols.messages_writer import MessagesWriter
from rimuru.server.protocols.request import ConversationRequest, ServedModel
from rimuru.text.chat import (
    MAX_MESSAGES,
    Call,
    Chat,
    Media,
    Tool,
    ToolChoice,
    Turn,
    joined,
    open_turn,
)
from rimuru.text.fields import ByType, Fields, Items, Json, Other, notice_skipped
from rimuru.text.messages import FEW_PARTS, file_part


class _Block(Fields):
    LABELS: ClassVar[tuple[str, ...]] = ("cache_control", "citations", "signature", "caller", "toolset_name")


class TextBlock(_Block):
    type: Literal["text"]
    text: str


class ImageSource(Fields):
    LABELS: ClassVar = ("file_id",)

    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class ImageBlock(_Block):
    type: Literal["image"]
    source: ImageSource

    def part(self) -> Media:
        is_inline = self.source.type == "base64"
        return Media("image", f"data:;base64,{self.source.data}" if is_inline else self.source.url)


class Source(ImageSource):
    content: str | Items[Annotated[TextBlock | ImageBlock | Other, ByType()]] = ""


class DocumentBlock(_Block):
    type: Literal["document"]
    source: Source
    title: str = ""
    context: str = ""


class SearchResultBlock(_Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: Items[TextBlock]


class CompactionBlock(_Block):
    """The summary that took the place of earlier turns."""

    LABELS: ClassVar = (*_Block.LABELS, "encrypted_content")

    type: Literal["compaction"]
    content: str = ""


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolReferenceBlock(_Block):
    """What a client's own search among its deferred tools finds. Here every tool is shown from the start."""

    type: Literal["tool_reference"]
    tool_name: str


Readable = (
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | CompactionBlock | ToolReferenceBlock | Other
)


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Readable, ByType()]] = ""
    is_error: bool = False


Block = Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Block, ByType()]]


class ClientTool(Fields):
    LABELS: ClassVar = ("cache_control", "eager_input_streaming")

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class TypedTool(Other):
    """One that Anthropic defines, and that either it or the client runs."""

    name: str = ""


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        return ToolChoice(
            "required" if self.type == "any" else self.type, None, not self.disable_parallel_tool_use
        )


class MessagesRequest(ConversationRequest):
    # In this protocol a model thinks only when asked, and clients read the first block as the answer.
    DEFAULT_EFFORT: ClassVar = "none"

    messages: Annotated[Items[InputMessage], FEW_PARTS] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Annotated[ClientTool | TypedTool, ByType()]] = []
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)

    def prepare(self, model: ServedModel, owner: str) -> MessagesWriter:
        generation = self._generation(model, self.chat(), self.ceiling(zero_allowed=True))
        return MessagesWriter(generation, model.name)

    def chat(self) -> Chat:
        if sum(len(_blocks(message.content)) for message in self.messages) > MAX_MESSAGES:
            raise RequestError(f"messages has over {MAX_MESSAGES} blocks: send fewer", param="messages")
        turns: list[Turn] = []
        for message in self.messages:
            _add_message(turns, message)
        tools = []
        for tool in self.tools:
            if isinstance(tool, ClientTool):
                tools.append(Tool(tool.name, tool.description, tool.input_schema, tool.strict))
            elif function := messages_tool(tool.type, tool.name):
                tools.append(function)
        last = turns[-1] if turns else None
        is_begun = last is not None and last.role == "assistant" and not last.calls
        if last and is_begun and not (last.text.strip() or last.reasoning):
            is_begun = False
            turns.pop()
        return self._chat(turns, tools, self.tool_choice.choice(), is_begun)


def _blocks(content: str | list) -> list[Block]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


def _add_message(turns: list[Turn], message: InputMessage) -> None:
    for block in _blocks(message.content):
        if isinstance(block, ToolResultBlock):
            parts = _parts(block.content)
            turns.append(
                Turn("tool", ["[error]", *parts] if block.is_error else parts, call_id=block.tool_use_id)
            )
        elif isinstance(block, ToolUseBlock):
            open_turn(turns, "assistant").calls.append(Call(block.id, block.name, block.input))
        elif isinstance(block, ThinkingBlock):
            turn = open_turn(turns, "assistant")
            turn.reasoning = joined(turn.reasoning, block.thinking)
        elif isinstance(block, Other) and message.role == "assistant":
            notice_skipped("block", block.type)  # redacted thinking, and the work of hosted tools
        elif message.role == "system" or _is_reminder(turns, message, block):
            turns.append(Turn("system", _parts([block])))
        else:
            open_turn(turns, message.role).parts += _parts([block])


def _is_reminder(turns: list[Turn], message: InputMessage, block: Block) -> bool:
    """As a user's turn it would end the tool loop in a template's eyes, which then drops its reasoning."""
    if not (message.role == "user" and isinstance(block, TextBlock)):
        return False
    last = next((turn for turn in reversed(turns) if turn.role != "system"), None)
    return last is not None and last.role == "tool" and block.text.lstrip().startswith("<system-reminder>")


def _parts(content: str | list) -> list[str | Media]:
    parts: list[str | Media] = []
    for block in _blocks(content):
        if isinstance(block, TextBlock):
            parts.append(block.text)
        elif isinstance(block, ImageBlock):
            parts.append(block.part())
        elif isinstance(block, CompactionBlock):
            parts.append(block.content)
        elif isinstance(block, ToolReferenceBlock):
            parts.append(f"The tool {block.tool_name} is ready to be called.")
        elif isinstance(block, SearchResultBlock):
            parts += [block.title, block.source, *_parts(block.content)]
        elif isinstance(block, DocumentBlock):
            heading = joined(block.title, block.context)
            parts += ([heading, ""] if heading else []) + _read(block.source)
        else:
            parts.append(Media(block.type[:60]))
    return parts


def _read(source: Source) -> list[str | Media]:
    if source.type == "content":
        return _parts(source.content)
    if source.type == "base64":
        return [file_part(f"data:{source.media_type};base64,{source.data}", kind="document")]
    return [source.data if source.type == "text" else Media("document")]
