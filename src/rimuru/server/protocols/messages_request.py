"""`POST /v1/messages`: Anthropic's Messages API."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams, StructuredOutputsParams
from rimuru.server.protocols.messages_writer import MessagesWriter
from rimuru.server.protocols.request import GenerationRequest, ServedModel, Thinking, Whole
from rimuru.text.chat import (
    MAX_MESSAGES,
    Call,
    Chat,
    Effort,
    Media,
    Tool,
    ToolChoice,
    Turn,
    joined,
    open_turn,
)
from rimuru.text.fields import ByType, Fields, Items, Json, Other, notice_skipped


class _Block(Fields):
    LABELS: ClassVar = ("cache_control", "citations", "signature", "caller", "toolset_name")


class TextBlock(_Block):
    type: Literal["text"]
    text: str


class DocumentBlock(_Block):
    type: Literal["document"]
    source: Json
    title: str = ""
    context: str = ""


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


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | DocumentBlock | ToolReferenceBlock | Other, ByType()]] = ""
    is_error: bool = False


Block = TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | Other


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


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesFields(Fields):
    """Those that make the prompt."""

    LABELS: ClassVar = ("metadata", "service_tier", "cache_control")

    messages: Items[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[TextBlock] = ""
    tools: Items[Annotated[ClientTool | Other, ByType()]] = []
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    chat_template_kwargs: Json = {}

    def chat(self) -> Chat:
        turns = [Turn("system", [_part(block) for block in _blocks(self.system)])] if self.system else []
        if sum(len(_blocks(message.content)) for message in self.messages) > MAX_MESSAGES:
            raise RequestError(f"messages has over {MAX_MESSAGES} blocks: send fewer", param="messages")
        for message in self.messages:
            _add_message(turns, message)
        tools = []
        for tool in self.tools:
            if isinstance(tool, Other):
                notice_skipped("hosted tool", tool.type)
            else:
                tools.append(Tool(tool.name, tool.description, tool.input_schema, tool.strict))
        effort = self.output_config.effort
        schema = self.output_config.format or self.output_format
        is_begun = turns and turns[-1].role == "assistant" and not turns[-1].calls
        if is_begun and not turns[-1].text.strip():
            is_begun = False
            turns.pop()
        return Chat(
            turns=turns,
            tools=tools,
            choice=self.tool_choice.choice(),
            # In this protocol a model thinks only when asked, and clients read the first block as the answer.
            effort=self.thinking.effort(effort) if self.thinking else effort or "none",
            form=StructuredOutputsParams(json=schema.definition) if schema else None,
            variables=self.chat_template_kwargs,
            ending="continue" if is_begun else "ask",
        )


class MessagesRequest(GenerationRequest, MessagesFields):
    max_tokens: Whole = None
    stop_sequences: Items[str] = []

    def prepare(self, model: ServedModel) -> MessagesWriter:
        try:
            SamplingParams(stop=self.stop_sequences)
        except RequestError as error:
            raise RequestError(f"stop_sequences: {error}") from None
        params = model.params({"max_tokens": self.max_tokens}, stop=self.stop_sequences, **self._sampling())
        return MessagesWriter(model.chat(self.chat(), params), model.name)


def _blocks(content: str | list) -> list[Block]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content


def _add_message(turns: list[Turn], message: InputMessage) -> None:
    for block in _blocks(message.content):
        if isinstance(block, ToolResultBlock):
            parts = [_part(each) for each in _blocks(block.content)]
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
            turns.append(Turn("system", [_part(block)]))
        else:
            open_turn(turns, message.role).parts.append(_part(block))


def _is_reminder(turns: list[Turn], message: InputMessage, block: Block) -> bool:
    """As a user's turn it would end the tool loop in a template's eyes, which then drops its reasoning."""
    if not (message.role == "user" and isinstance(block, TextBlock)):
        return False
    last = next((turn for turn in reversed(turns) if turn.role != "system"), None)
    return last is not None and last.role == "tool" and block.text.lstrip().startswith("<system-reminder>")


def _part(block: Block | ToolReferenceBlock) -> str | Media:
    if isinstance(block, TextBlock):
        return block.text
    if isinstance(block, ToolReferenceBlock):
        return f"The tool {block.tool_name} is ready to be called."
    if isinstance(block, DocumentBlock) and block.source.get("type") == "text":
        return joined(block.title, block.context, str(block.source.get("data", "")))
    return Media(block.type[:60])
