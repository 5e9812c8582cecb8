"""`POST /invocations`, to which Amazon SageMaker sends every request."""

from typing import Any

from rimuru.server.protocols.chat_request import ChatRequest
from rimuru.server.protocols.completion_request import CompletionRequest
from rimuru.server.protocols.request import ChoicesRequest


class InvocationRequest(ChoicesRequest):
    """A chat if the body has `messages`, or else a completion. The fields here are those that they share."""

    @classmethod
    def parse(cls, fields: object) -> Any:
        is_chat = isinstance(fields, dict) and fields.get("messages")
        return (ChatRequest if is_chat else CompletionRequest).parse(fields)
