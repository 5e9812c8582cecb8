"""Reads a conversation in the form of OpenAI's chat API, which `LLM.chat` takes too."""

import base64
import codecs
import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rimuru.errors import RequestError
from rimuru.text.chat import MAX_MESSAGES, Call, Media, Role, Tool, Turn, decode_arguments, joined
from rimuru.text.fields import ByType, Fields, Items, Json

MAX_PARTS = 30_000

_TEXT_TYPES = re.compile(
    r"text/.+|application/(.+\+|x-)?(json|xml|yaml|toml|javascript|sql|sh)", re.IGNORECASE
)
_MEDIA = {
    **dict.fromkeys(("image_url", "input_image", "image", "image_pil"), "image"),
    "image_embeds": "image embedding",
    **dict.fromkeys(("audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("file", "input_file"), "file"),
    **dict.fromkeys(("video_url", "input_video", "video"), "video"),
}
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


def _limit_parts(messages: Any) -> Any:
    level, count = messages if isinstance(messages, list) else [], 0
    while level:
        objects = (each for each in level if isinstance(each, dict))
        sources = [each for one in objects for each in (one, one.get("source")) if isinstance(each, dict)]
        lists = (each.get(key) for each in sources for key in ("content", "tool_calls", "output", "summary"))
        level = [part for parts in lists if isinstance(parts, list) for part in parts]
        if (count := count + len(level)) > MAX_PARTS:
            raise RequestError(f"the messages have over {MAX_PARTS} parts in all: join some, or send fewer")
    return messages


# Marks any protocol's list of messages. Parts are counted before an object is made of each.
FEW_PARTS = BeforeValidator(_limit_parts)


class TextPart(Fields):
    LABELS: ClassVar = ("cache_control", "annotations", "logprobs")

    type: Literal["text", "input_text", "output_text"] = "text"
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ThinkingPart(Fields):
    LABELS: ClassVar = ("signature", "closed", "cache_control")

    type: Literal["thinking"]
    text: str = Field(alias="thinking")


class MediaPart(Fields):
    LABELS: ClassVar = (*_MEDIA, "cache_control", "detail", "uuid")

    type: Literal[*_MEDIA]  # type: ignore[valid-type]
    file: Json = {}
    image_url: Any = None  # a URL, or an object with one
    image: Any = None  # as transformers and vLLM take it from Python
    image_pil: Any = None
    url: Any = None

    def part(self) -> str | Media:
        data, name = (str(self.file.get(key) or "") for key in ("file_data", "filename"))
        if self.type == "file":
            return file_part(data, name)
        given = next(
            (each for each in (self.image_url, self.image, self.image_pil) if each is not None), self.url
        )
        return Media(_MEDIA[self.type], given.get("url") if isinstance(given, dict) else given)


def _typed(part: Any) -> Any:
    """A part may be a bare string, and a medium's key may stand for its type."""
    if isinstance(part, dict) and "type" not in part:
        return part | {"type": next((key for key in _MEDIA if key in part), "text")}
    return {"text": part} if isinstance(part, str) else part


_Part = Annotated[TextPart | RefusalPart | ThinkingPart | MediaPart, ByType(), BeforeValidator(_typed)]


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

    role: str = Field(min_length=1, max_length=256)
    content: str | Items[_Part] | None = None
    name: str | None = None
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and _ROLES.get(self.role) not in ("assistant", "tool"):
            raise RequestError(f"a {self.role} message needs content")
        if self.role != "assistant" and (self.tool_calls or self.reasoning or self.reasoning_content):
            raise RequestError("only the assistant's messages can have tool_calls or reasoning")
        return self

    def turn(self, where: str) -> Turn:
        content = self.content or self.refusal
        parts: list[str | Media] = [content] if isinstance(content, str) else []
        thoughts = []
        for part in () if isinstance(content, str) else content:
            if isinstance(part, ThinkingPart) and self.role == "assistant":
                thoughts.append(part.text)
            else:
                parts.append(part.part() if isinstance(part, MediaPart) else part.text)
        if self.role not in _ROLES:  # templates raise on a role that they do not know, or drop its message
            parts.insert(0, f"{self.role}:")
        calls = []
        for index, call in enumerate(self.tool_calls):
            arguments = call.function.arguments
            if isinstance(arguments, str):
                arguments = decode_arguments(f"{where}.tool_calls[{index}].function.arguments", arguments)
            calls.append(Call(call.id, call.function.name, arguments))
        reasoning = self.reasoning or self.reasoning_content or joined(*thoughts)
        return Turn(_ROLES.get(self.role, "user"), parts, self.name, reasoning, calls, self.tool_call_id)


class Conversation(Fields):
    messages: Annotated[Items[Message], FEW_PARTS] = Field(min_length=1, max_length=MAX_MESSAGES)

    def turns(self) -> list[Turn]:
        return [message.turn(f"messages[{index}]") for index, message in enumerate(self.messages)]


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(Fields):
    LABELS: ClassVar = ("cache_control",)

    type: Literal["function"] = "function"
    function: Function


class Toolbox(Fields):
    tools: Items[FunctionTool] = []

    def declared_tools(self) -> list[Tool]:
        functions = (tool.function for tool in self.tools)
        return [Tool(each.name, each.description, each.parameters, each.strict) for each in functions]


def read_turns(messages: Any) -> list[Turn]:
    """For Python's callers, whose lists may be tuples and whose messages may be any mapping."""
    if isinstance(messages, list | tuple):
        messages = [dict(each) if isinstance(each, Mapping) else each for each in messages]
    return Conversation.parse({"messages": messages}).turns()


def file_part(url: str, name: str = "", kind: str = "file") -> str | Media:
    """The text in a Base64 data URL, after the file's name. Any other file is media."""
    header, _, payload = url.partition(";base64,")
    if _TEXT_TYPES.fullmatch(header.removeprefix("data:").partition(";")[0][:100]):
        with contextlib.suppress(ValueError):
            data = base64.b64decode(payload)
            encoding = "utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"
            return joined(name, data.decode(encoding))
    return Media("image", url) if header[:11].lower() == "data:image/" else Media(kind)
