"""`POST /v1/responses`: OpenAI's Responses API, with nothing stored."""

import base64
import contextlib
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rimuru.errors import RequestError
from rimuru.sampling import StructuredOutputsParams, refusal
from rimuru.server.protocols.chat_request import Reasoning
from rimuru.server.protocols.choices_request import LABELS
from rimuru.server.protocols.request import GenerationRequest, ServedModel, Whole
from rimuru.server.protocols.responses_tools import CUSTOM_INPUT, NamedTool, ResponsesTool, flat_name, flatten
from rimuru.server.protocols.responses_writer import ResponseEvents, ResponsesWriter
from rimuru.text.chat import (
    MAX_MESSAGES,
    Call,
    Chat,
    Media,
    ToolChoice,
    Turn,
    decode_arguments,
    joined,
    open_turn,
)
from rimuru.text.fields import ByType, Fields, Items, Json, Other, notice_skipped
from rimuru.text.messages import RefusalPart
from rimuru.text.prompts import PromptTooLong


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


Content = str | Items[Annotated[ItemText | RefusalPart | Other, ByType()]]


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


class OutputItem(_Item):
    LABELS: ClassVar = (*_Item.LABELS, "name", "namespace")

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content = ""


class ToolsItem(_Item):
    LABELS: ClassVar = (*_Item.LABELS, "role")

    type: Literal["additional_tools"]
    tools: Items[Annotated[ResponsesTool, ByType()]]


Item = MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem | Other


class ResponsesToolChoice(NamedTool):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = []


class TextFormat(Fields):
    LABELS: ClassVar = ("name", "description", "strict")

    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")

    def form(self) -> StructuredOutputsParams | None:
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None
        if self.definition is None:
            raise RequestError("text.format of this type needs a schema", param="text.format.schema")
        return StructuredOutputsParams(json=self.definition)


class TextConfig(Fields):
    format: TextFormat = Field(default_factory=TextFormat)


class ResponsesRequest(GenerationRequest):
    LABELS: ClassVar = (*LABELS, "stream_options", "max_tool_calls")
    NEUTRAL: ClassVar = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled", "auto"),  # either way, an overlong prompt is refused
        "top_logprobs": (0,),
    }

    input: str | Items[Annotated[Item, ByType()]]
    instructions: str | None = None
    max_output_tokens: Whole = None
    tools: Items[Annotated[ResponsesTool, ByType()]] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextConfig = Field(default_factory=TextConfig)
    include: Items[str] = []
    chat_template_kwargs: Json = {}

    def prepare(self, model: ServedModel) -> ResponsesWriter:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include cannot give logprobs here: use /v1/chat/completions", param="include")
        params = model.params({"max_output_tokens": self.max_output_tokens}, **self._sampling())
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if len(items) > MAX_MESSAGES:
            raise RequestError(f"input has over {MAX_MESSAGES} items: send fewer", param="input")
        added = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
        tools = flatten(self.tools + added)
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        for index, item in enumerate(items):
            _add_item(turns, f"input[{index}]", item)
        chat = Chat(
            turns=turns,
            tools=[tool for tool, _ in tools],
            choice=self._choice(),
            effort=self.reasoning.effort,
            form=self.text.format.form(),
            variables=self.chat_template_kwargs,
        )
        return ResponsesWriter(
            model.chat(chat, params),
            self._events(model, temperature=params.temperature, top_p=params.top_p),
            {tool.name: origin for tool, origin in tools},
            encode_reasoning="reasoning.encrypted_content" in self.include,
        )

    def overflow_events(self, model: ServedModel, error: PromptTooLong) -> bytes | None:
        """Codex shortens its history on this event, and gives up on a 400."""
        events = self._events(model)
        return events.beginning() + events.failure(error) if self.stream else None

    def _events(self, model: ServedModel, **sampling: float) -> ResponseEvents:
        """A response repeats its request's settings."""
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools if not isinstance(tool, Other)]
        choice = self.tool_choice
        settings = {
            "model": model.name,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "tools": tools,
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        return ResponseEvents(settings | sampling)

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, None, self.parallel_tool_calls)
        if choice.type == "allowed_tools":
            own = [tool for tool in choice.tools if tool.type in ("function", "custom")]
            names = [flat_name(tool.name, tool.namespace) for tool in own]
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        if choice.type not in ("function", "custom"):
            raise refusal(
                "tool_choice", choice.type, "a function or a custom tool, since none is hosted here"
            )
        return ToolChoice("required", [flat_name(choice.name, choice.namespace)], parallel=False)


def _add_item(turns: list[Turn], where: str, item: Item) -> None:
    if isinstance(item, MessageItem):
        if item.role == "system" or item.role == "developer":
            turns.append(Turn("system", _parts(item.content)))
        else:
            open_turn(turns, item.role).parts += _parts(item.content)
    elif isinstance(item, ReasoningItem):
        if text := item.text():
            turn = open_turn(turns, "assistant")
            turn.reasoning = joined(turn.reasoning, text)
    elif isinstance(item, CallItem):
        open_turn(turns, "assistant").calls.append(item.call(where))
    elif isinstance(item, OutputItem):
        turns.append(Turn("tool", _parts(item.output), call_id=item.call_id))
    elif item.type in ("item_reference", "compaction"):
        raise RequestError(
            f"{where} stands for items that this server never stored: set store to false, and send them",
            param=where,
        )
    elif isinstance(item, Other):
        notice_skipped("item", item.type)


def _parts(content: str | list) -> list[str | Media]:
    if isinstance(content, str):
        return [content]
    return [
        Media(part.type[:60].removeprefix("input_")) if isinstance(part, Other) else part.text
        for part in content
    ]
