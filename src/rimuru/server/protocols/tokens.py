"""The routes that only tokenise."""

from typing import Annotated

from pydantic import Field

from rimuru.errors import RequestError
from rimuru.server.protocols.chat_request import ChatRequest
from rimuru.server.protocols.messages_request import MessagesRequest
from rimuru.server.protocols.request import Query, ServedModel
from rimuru.text.chat import MAX_MESSAGES
from rimuru.text.fields import Items, Json
from rimuru.text.messages import FEW_PARTS, Message


class CountTokensRequest(Query, MessagesRequest):
    def answer(self, model: ServedModel) -> Json:
        keep, reader = self._keep(model, self.ceiling(zero_allowed=True)), model.reader_for(self.cache_salt)
        tokens = model.prompter.tokens_of(self.chat(), False, keep, reader)
        return {"input_tokens": len(tokens)}


class TokenizeRequest(Query, ChatRequest):
    prompt: str | None = None
    messages: Annotated[Items[Message], FEW_PARTS] = Field([], max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def answer(self, model: ServedModel) -> Json:
        if (self.prompt is None) == (not self.messages):
            raise RequestError("Give either prompt or messages", param="prompt")
        special = self.prompt is not None if self.add_special_tokens is None else self.add_special_tokens
        keep = self._keep(model, self.ceiling(zero_allowed=True))
        if self.prompt is None:
            tokens = model.prompter.tokens_of(self.chat(), special, keep, model.reader_for(self.cache_salt))
        else:
            tokens = model.prompter.encode(self.prompt, special, keep)
        names = list(map(model.vocabulary.backend.id_to_token, tokens)) if self.return_token_strs else None
        limit = model.prompter.token_limit
        return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": names}


class DetokenizeRequest(Query):
    tokens: Items[int]
    skip_special_tokens: bool = False

    def answer(self, model: ServedModel) -> Json:
        if len(self.tokens) > (most := 2 * model.prompter.token_limit):
            raise RequestError(f"tokens has over {most} ids: send fewer at once", param="tokens")
        skipped = model.vocabulary.special if self.skip_special_tokens else ()
        return {"prompt": model.prompter.decode([token for token in self.tokens if token not in skipped])}
