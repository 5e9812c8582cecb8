"""`POST /v1/chat/completions`, and `POST /invocations`, to which Amazon SageMaker sends every request."""

from typing import Annotated, Any, Literal

from rimuru.errors import RequestError
from rimuru.sampling import MAX_LOGPROBS, whole_number
from rimuru.server.protocols.choices_writer import ChatWriter
from rimuru.server.protocols.completion_request import CompletionRequest
from rimuru.server.protocols.request import ChoicesRequest, ConversationRequest, ServedModel
from rimuru.server.protocols.request_fields import Whole
from rimuru.text.chat import Chat, ToolChoice
from rimuru.text.fields import ByType, Fields, Items
from rimuru.text.messages import Conversation, FunctionTool, Toolbox


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ChatRequest(ChoicesRequest, ConversationRequest, Conversation, Toolbox):
    tool_choice: Literal["none", "auto", "required"] | Annotated[FunctionTool | AllowedTools, ByType()] = (
        "auto"
    )
    logprobs: bool = False
    top_logprobs: Whole = 0

    def prepare(self, model: ServedModel, owner: str) -> ChatWriter:
        alternatives = whole_number("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if alternatives and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        chat = self.chat()
        last = chat.turns[-1]
        return ChatWriter(
            self._generation(model, chat, self.ceiling(), logprobs=alternatives if self.logprobs else None),
            model.name,
            model.vocabulary,
            self._extras(),
            echoed=last.text if self.echo and last.role == "assistant" else "",
        )

    def chat(self) -> Chat:
        return self._chat(self.turns(), self.declared_tools(), self._choice())

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, FunctionTool):
            return ToolChoice("required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolChoice(choice.allowed_tools.mode, names)
        return ToolChoice(choice)


class InvocationRequest(ChatRequest):
    """A chat, or a completion if the body has no `messages`."""

    @classmethod
    def parse(cls, fields: object) -> Any:
        is_chat = isinstance(fields, dict) and fields.get("messages")
        return (ChatRequest if is_chat else CompletionRequest).parse(fields)
