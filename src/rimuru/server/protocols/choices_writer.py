"""Writes replies in OpenAI's two completion formats, whole or as chunks."""

import time
from abc import abstractmethod
from typing import ClassVar, NamedTuple

from rimuru.errors import RimuruError
from rimuru.server.errors import openai_error
from rimuru.server.generation import Generation, Usage
from rimuru.server.protocols.logprobs import Scored, chat_logprobs, completion_logprobs, prompt_logprobs
from rimuru.server.protocols.writer import Writer, event, new_id, to_json
from rimuru.text.detokenizer import Detokenizer
from rimuru.text.fields import Json
from rimuru.text.prompts import Prompt
from rimuru.text.reply import Piece
from rimuru.text.segments import settled, text_of
from rimuru.text.vocabulary import Vocabulary

_DONE = b"data: [DONE]\n\n"


class ChoiceExtras(NamedTuple):
    """What a request asks for beside the text."""

    last_usage: bool  # a stream's last chunk counts the tokens
    running_usage: bool  # so does every other
    prompt_logprobs: bool
    token_ids: bool


class ChoicesWriter(Writer):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, generation: Generation, model_name: str, vocabulary: Vocabulary, extras: ChoiceExtras
    ) -> None:
        self.generation = generation
        self._vocabulary = vocabulary
        self._extras = extras
        self._begun: set[int] = set()
        self._written_tokens = 0
        self._head = {
            "id": new_id(self.ID_PREFIX),
            "object": self.CHUNK_OBJECT,
            "created": int(time.time()),
            "model": model_name,
        }
        if extras.last_usage:
            self._head["usage"] = None

    def whole(self, replies: list[list[Piece]]) -> bytes:
        choices = [self._choice(index, pieces, True, False) for index, pieces in enumerate(replies)]
        usage = _usage(self.generation.usage())
        body = {**self._head, "object": self.WHOLE_OBJECT, "choices": choices, "usage": usage}
        return to_json(body | self._about_all())

    def chunk(self, index: int, piece: Piece) -> bytes:
        self._written_tokens += not self.generation.reading.prompt_only
        is_first = index not in self._begun
        is_held = self.generation.reading.new_parser is not None and not piece.segments
        if is_held and not (is_first or piece.finish_reason or piece.logprobs or self._extras.token_ids):
            return b""
        body = {**self._head, "choices": [self._choice(index, [piece], is_first, True)]}
        if not self._begun:
            body |= self._about_all()
        self._begun.add(index)
        if self._extras.running_usage:
            body["usage"] = _usage(self.generation.usage()._replace(reply=self._written_tokens, reasoning=0))
        return event(body)

    def ending(self) -> bytes:
        if not self._extras.last_usage:
            return _DONE
        return event({**self._head, "choices": [], "usage": _usage(self.generation.usage())}) + _DONE

    def failure(self, error: RimuruError) -> bytes:
        return event(openai_error(error)) + _DONE

    @abstractmethod
    def _choice(self, index: int, pieces: list[Piece], is_first: bool, is_chunk: bool) -> Json: ...

    def _about_all(self) -> Json:
        """Fields beside `choices`, in a whole reply or its first chunk."""
        return {}

    def _about_prompt(self, index: int) -> Json:
        tokens, scores = self.generation.prompts[index].tokens, None
        if self._extras.prompt_logprobs:
            scores = prompt_logprobs(self._vocabulary, tokens, self.generation.prompt_logprobs[index])
        return {"prompt_logprobs": scores, "prompt_token_ids": tokens if self._extras.token_ids else None}

    def _about_tokens(self, pieces: list[Piece], is_chunk: bool) -> Json:
        if self._extras.token_ids:
            return {"token_ids": [piece.token for piece in pieces]}
        return {} if is_chunk else {"token_ids": None}


class CompletionWriter(ChoicesWriter):
    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(
        self,
        generation: Generation,
        model_name: str,
        vocabulary: Vocabulary,
        extras: ChoiceExtras,
        echo: bool,
    ) -> None:
        super().__init__(generation, model_name, vocabulary, extras)
        self._echoes = [self._echo(prompt) if echo else ("", []) for prompt in generation.prompts]

    def _choice(self, index: int, pieces: list[Piece], is_first: bool, is_chunk: bool) -> Json:
        prompt = index // self.generation.params.n
        echoed, offsets = self._echoes[prompt]
        reason = pieces[-1].finish_reason
        pieces = [] if self.generation.reading.prompt_only else pieces
        text = (echoed if is_first else "") + "".join([piece.text for piece in pieces])
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": reason}
        if self.generation.params.logprobs is not None:
            scored = [Scored(piece.token, len(echoed) + piece.offset, piece.logprobs) for piece in pieces]
            if is_first and offsets:
                tokens = self.generation.prompts[prompt].tokens
                scored[:0] = map(Scored, tokens, offsets, self.generation.prompt_logprobs[prompt])
            choice["logprobs"] = completion_logprobs(self._vocabulary, scored)
        if is_first:
            choice |= self._about_prompt(prompt)
        return choice | self._about_tokens(pieces, is_chunk)

    def _echo(self, prompt: Prompt) -> tuple[str, list[int]]:
        """The prompt's text, and where each token starts in it."""
        detokenizer = Detokenizer(self._vocabulary)
        texts, offsets, length = [], [], 0
        for token in prompt.tokens:
            text = detokenizer.add(token)
            if token in self._vocabulary.special:
                label = self._vocabulary.label(token)  # the user wrote it, or else the tokenizer added it
                text = label if prompt.text is None or prompt.text.startswith(label, length) else ""
            texts.append(text)
            offsets.append(length)
            length += len(text)
        return "".join(texts) + detokenizer.flush() if prompt.text is None else prompt.text, offsets


class ChatWriter(ChoicesWriter):
    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self,
        generation: Generation,
        model_name: str,
        vocabulary: Vocabulary,
        extras: ChoiceExtras,
        echoed: str,
    ) -> None:
        super().__init__(generation, model_name, vocabulary, extras)
        self._echoed = echoed
        self._calls = [0] * generation.size  # written so far, for each choice

    def _choice(self, index: int, pieces: list[Piece], is_first: bool, is_chunk: bool) -> Json:
        segments = [segment for piece in pieces for segment in piece.segments]
        segments = segments if is_chunk else list(settled(segments))
        message: Json = {"role": "assistant"} if is_first else {}
        if reasoning := text_of(segments, "reasoning"):
            message["reasoning"] = message["reasoning_content"] = reasoning
        for segment in segments:
            if segment.kind == "call":
                function = {"name": segment.name, "arguments": segment.text}
                call: Json = {"id": new_id("call_"), "type": "function", "function": function}
                if is_chunk:
                    call["index"] = self._calls[index]
                message.setdefault("tool_calls", []).append(call)
                self._calls[index] += 1
            elif segment.kind in ("arguments", "call_end"):
                more = {"index": self._calls[index] - 1, "function": {"arguments": ""}}
                message.setdefault("tool_calls", [more])[-1]["function"]["arguments"] += segment.text
        content = (self._echoed if is_first else "") + text_of(segments, "content")
        if not is_chunk:
            message |= {"content": None if self._calls[index] and not content else content, "refusal": None}
        elif content or not (reasoning or self._calls[index]):
            message["content"] = content
        logprobs = None
        if self.generation.params.logprobs is not None:
            logprobs = {"content": chat_logprobs(self._vocabulary, pieces), "refusal": None}
        reason = pieces[-1].finish_reason
        if is_chunk:
            reason = self.generation.replies[index].streamed_reason(reason)
        return {
            "index": index,
            "delta" if is_chunk else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[index] else reason,
            **self._about_tokens(pieces, is_chunk),
        }

    def _about_all(self) -> Json:
        return self._about_prompt(0)


def _usage(usage: Usage) -> Json:
    counts = {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.reply,
        "total_tokens": usage.prompt + usage.reply,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
    if usage.reasoning:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning}
    return counts
