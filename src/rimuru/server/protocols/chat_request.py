"""`POST /v1/chat/completions`."""

from typing import Annotated, ClassVar, Literal

from rimuru.errors import RequestError
from rimuru.sampling import MAX_LOGPROBS, StructuredOutputsParams, whole_number
from rimuru.server.protocols.choices_request import ChoicesRequest
from rimuru.server.protocols.choices_writer import ChatWriter
from rimuru.server.protocols.request import ServedModel, Thinking, Whole
from rimuru.text.chat import Chat, Effort, Tool, ToolChoice
from rimuru.text.fields import ByType, Fields, Items, Json
from rimuru.text.messages import Conversation


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(Fields):
    LABELS: ClassVar = ("cache_control",)

    type: Literal["function"] = "function"
    function: Function


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Reasoning(Fields):
    """The Responses API's, which some clients send to the chat route too."""

    LABELS: ClassVar = ("summary", "generate_summary")

    effort: Effort | None = None


class ChatFields(Conversation):
    """Those that make the prompt."""

    tools: Items[FunctionTool] = []
    tool_choice: Literal["none", "auto", "required"] | Annotated[FunctionTool | AllowedTools, ByType()] = (
        "auto"
    )
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: Json = {}
    documents: Items[Json] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self, form: StructuredOutputsParams | None = None) -> Chat:
        if self.continue_final_message and (
            self.add_generation_prompt or self.messages[-1].role != "assistant"
        ):
            raise RequestError(
                "continue_final_message needs the assistant's message last, and no add_generation_prompt",
                param="continue_final_message",
            )
        effort = self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)
        functions = (tool.function for tool in self.tools)
        asks = self.add_generation_prompt is not False
        return Chat(
            turns=self.turns(),
            tools=[Tool(each.name, each.description, each.parameters, each.strict) for each in functions],
            choice=self._choice(),
            effort=self.thinking.effort(effort) if self.thinking else effort,
            form=form,
            variables=({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
            ending="continue" if self.continue_final_message else "ask" if asks else "none",
        )

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, FunctionTool):
            return ToolChoice("required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)


class ChatRequest(ChoicesRequest, ChatFields):
    NEUTRAL: ClassVar = {
        **ChoicesRequest.NEUTRAL,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "chat_template": (),
        "add_special_tokens": (False,),
        "include_reasoning": (True,),
    }

    max_completion_tokens: Whole = None
    logprobs: bool = False
    top_logprobs: Whole = 0

    def prepare(self, model: ServedModel) -> ChatWriter:
        alternatives = whole_number("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if alternatives and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        ceilings = {"max_tokens": self.max_tokens, "max_completion_tokens": self.max_completion_tokens}
        params = model.params(ceilings, logprobs=alternatives if self.logprobs else None, **self._sampling())
        chat = self.chat(self._form())
        last = chat.turns[-1]
        return ChatWriter(
            model.chat(chat, params, self._reading(model)),
            model.name,
            model.vocabulary,
            self.stream_options.usage_report(),
            echoed=last.text if self.echo and last.role == "assistant" else "",
        )
