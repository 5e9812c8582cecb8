"""`POST /invocations`, to which Amazon SageMaker sends every request."""

from typing import Any

from rimuru.server.protocols.chat_request import ChatRequest
from rimuru.server.protocols.completion_request import CompletionRequest


class InvocationRequest(ChatRequest):
    """A chat, or a completion if the body has no `messages`."""

    @classmethod
    def parse(cls, fields: object) -> Any:
        is_chat = isinstance(fields, dict) and fields.get("messages")
        return (ChatRequest if is_chat else CompletionRequest).parse(fields)
