"""`POST /v1/responses`: OpenAI's Responses API."""

from typing import Annotated, Any, Literal

from pydantic import SkipValidation

from rimuru.errors import RequestError
from rimuru.sampling import MAX_LOGPROBS, refusal, whole_number
from rimuru.server.protocols.client_tools import RESPONSES_TOOLS
from rimuru.server.protocols.request import ConversationRequest, ServedModel
from rimuru.server.protocols.request_fields import Whole
from rimuru.server.protocols.responses_items import Item, ItemList, ToolsItem, add_item
from rimuru.server.protocols.responses_store import Transcript
from rimuru.server.protocols.responses_tools import NamedTool, ResponsesTool, flat_name, flatten
from rimuru.server.protocols.responses_writer import ResponseEvents, ResponsesWriter
from rimuru.text.chat import MAX_MESSAGES, ToolChoice, Turn
from rimuru.text.fields import ByType, Items, Json, Other
from rimuru.text.prompts import PromptTooLong

_ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


class ResponsesToolChoice(NamedTool):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = []


class ResponsesRequest(ConversationRequest):
    input: SkipValidation[str | Items[Annotated[Item, ByType()]]] = []  # read once references are resolved
    previous_response_id: str | None = None
    store: bool = True
    tools: Items[Annotated[ResponsesTool, ByType()]] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    include: Items[str] = []
    logprobs: bool = False
    top_logprobs: Whole = 0
    truncation: Literal["disabled", "auto"] = "disabled"  # either way, an overlong prompt is refused
    # Labels, which a response repeats.
    metadata: Json = {}
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def prepare(self, model: ServedModel, owner: str) -> ResponsesWriter:
        transcript = Transcript(model.store, owner, self.store)
        earlier, own = self._items(transcript)
        tools = flatten(self.tools)
        origins = {tool.name: origin for tool, origin in tools}
        turns: list[Turn] = []
        for index, item in enumerate(earlier + own, start=-len(earlier)):
            add_item(turns, f"input[{index}]" if index >= 0 else "previous_response_id", item)
            for tool, origin in flatten(item.tools) if isinstance(item, ToolsItem) else ():
                if tool.name not in origins:  # a search may find what was declared, or found before
                    origins[tool.name] = origin
                    tools.append((tool, origin))
        chat = self._chat(turns, [tool for tool, _ in tools], self._choice())
        alternatives = whole_number("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        is_scored = alternatives or self.logprobs or "message.output_text.logprobs" in self.include
        generation = self._generation(
            model, chat, self.ceiling(), logprobs=alternatives if is_scored else None
        )
        return ResponsesWriter(
            generation,
            model.vocabulary,
            self._events(model),
            transcript,
            origins,
            encode_reasoning="reasoning.encrypted_content" in self.include,
        )

    def overflow_events(self, model: ServedModel, error: PromptTooLong) -> bytes | None:
        """Codex shortens its history on this event, and gives up on a 400."""
        if not self.stream:
            return None
        events = self._events(model)
        return events.beginning() + events.failure(error)

    def _items(self, transcript: Transcript) -> tuple[list[Item], list[Item]]:
        """Those of the previous response's conversation, and the request's own."""
        given: Any = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        earlier = [] if self.previous_response_id is None else transcript.recall(self.previous_response_id)
        if not isinstance(given, list) or not (given or earlier or self.instructions):
            raise refusal("input", given, "a string or a list of items")
        if len(earlier) + len(given) > MAX_MESSAGES:
            raise RequestError(f"The conversation has over {MAX_MESSAGES} items: send fewer", param="input")
        own = [transcript.add_input(f"input[{index}]", item) for index, item in enumerate(given)]
        return ItemList.parse({"input": earlier}).input, ItemList.parse({"input": own}).input

    def _events(self, model: ServedModel) -> ResponseEvents:
        """A response repeats its request's settings."""
        params, choice = model.params(self.ceiling(), **self.sampling()), self.tool_choice
        repeated = (
            "instructions",
            "max_tool_calls",
            "metadata",
            "parallel_tool_calls",
            "previous_response_id",
            "prompt_cache_key",
            "safety_identifier",
            "store",
            "top_logprobs",
            "truncation",
        )
        shown = {"type"} if self.text.format.type != "json_schema" else None
        return ResponseEvents(
            {name: getattr(self, name) for name in repeated}
            | {name: getattr(params, name) for name in _ECHOED_SAMPLING}
            | {
                "model": model.name,
                "background": False,
                "service_tier": "default",
                "max_output_tokens": self.ceiling(),
                "reasoning": {"effort": self._effort(), "summary": None},
                "text": {
                    "format": self.text.format.model_dump(
                        include=shown, exclude={"json_schema"}, by_alias=True
                    )
                },
                "tools": [tool.model_dump() for tool in self.tools if not isinstance(tool, Other)],
                "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            }
        )

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice)
        if choice.type == "allowed_tools":
            return ToolChoice(choice.mode, list(filter(None, map(_function_name, choice.tools))))
        if (name := _function_name(choice)) is None:
            raise refusal(
                "tool_choice", choice.type, "a tool that the client runs, since none is hosted here"
            )
        return ToolChoice("required", [name], parallel=False)


def _function_name(tool: NamedTool) -> str | None:
    if tool.type in ("function", "custom"):
        return flat_name(tool.name, tool.namespace)
    return tool.type if tool.type in RESPONSES_TOOLS else None
