"""Reads a conversation in the form of OpenAI's chat API, which `LLM.chat` takes too."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rimuru.errors import RequestError
from rimuru.text.chat import MAX_MESSAGES, Call, Media, Turn, decode_arguments
from rimuru.text.fields import ByType, Fields, Items, Json

_MEDIA = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}


class TextPart(Fields):
    LABELS: ClassVar = ("cache_control",)

    type: Literal["text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class MediaPart(Fields):
    LABELS: ClassVar = (*_MEDIA, "file", "cache_control")

    type: Literal["image_url", "input_audio", "audio_url", "video_url", "file"]


class CalledFunction(Fields):
    LABELS: ClassVar = ("parsed_arguments",)

    name: str
    arguments: str | Json = ""


class ToolCall(Fields):
    LABELS: ClassVar = ("index",)

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    LABELS: ClassVar = ("annotations", "parsed", "cache_control")
    NEUTRAL: ClassVar = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | RefusalPart | MediaPart, ByType()]] | None = None
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise RequestError(f"a {self.role} message needs content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning or self.reasoning_content):
            raise RequestError("only the assistant's messages can have tool_calls or reasoning")
        return self

    def turn(self, where: str) -> Turn:
        content = self.content or self.refusal
        parts: list[str | Media] = (
            [content]
            if isinstance(content, str)
            else [
                Media(_MEDIA.get(part.type, part.type)) if isinstance(part, MediaPart) else part.text
                for part in content
            ]
        )
        calls = []
        for index, call in enumerate(self.tool_calls):
            arguments = call.function.arguments
            if isinstance(arguments, str):
                arguments = decode_arguments(f"{where}.tool_calls[{index}].function.arguments", arguments)
            calls.append(Call(call.id, call.function.name, arguments))
        role = "system" if self.role == "developer" else self.role
        return Turn(
            role, parts, self.name, self.reasoning or self.reasoning_content, calls, self.tool_call_id
        )


class Conversation(Fields):
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)

    def turns(self) -> list[Turn]:
        return [message.turn(f"messages[{index}]") for index, message in enumerate(self.messages)]


def read_turns(messages: Any) -> list[Turn]:
    """For Python's callers, whose lists may be tuples and whose messages may be any mapping."""
    if isinstance(messages, list | tuple):
        messages = [dict(each) if isinstance(each, Mapping) else each for each in messages]
    return Conversation.parse({"messages": messages}).turns()
