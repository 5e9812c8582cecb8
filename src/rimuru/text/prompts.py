"""Turns what a user sends into prompts that the engine is known to accept."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from rimuru.errors import RequestError
from rimuru.images import PromptImage
from rimuru.records import Limits
from rimuru.sampling import SamplingParams, StructuredOutputsParams, check_truncation, refusal
from rimuru.scheduler.request import check_length, check_prompt
from rimuru.text.chat import Chat, Ending, Tool
from rimuru.text.detection import detect_dialect
from rimuru.text.dialects import Exchange, TagDialect
from rimuru.text.gemma import GemmaDialect
from rimuru.text.images.placing import (
    interleaved,
    refuse_unread,
    split_at_marks,
    split_at_placeholders,
    with_marks,
)
from rimuru.text.images.reading import ANYONE, ImageReader, Reader
from rimuru.text.images.settings import ImageSettings
from rimuru.text.infill import Gap, find_infill_tokens
from rimuru.text.messages import read_turns
from rimuru.text.surrogates import mended
from rimuru.text.tokenizer import Tokenizer

_SLICE_CHARACTERS = 1 << 16
_CUT_TOKENS = 256  # after a cut in a text, more than differ from those of the whole


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None  # None where the user gave token ids, or had the start cut off
    is_chat: bool  # a chat's reply is a new text; any other continues the prompt
    end_of_turn: int | str | None = None  # the template's, where the tokenizer's end token is another
    images: tuple[PromptImage, ...] = ()

    @property
    def image_bytes(self) -> int:
        return sum(len(image.pixels) for image in self.images)

    def ending(self, params: SamplingParams) -> SamplingParams:
        """A model that was tuned from a base model often lists only the base model's end token."""
        if self.end_of_turn is None or params.ignore_eos:
            return params
        if isinstance(self.end_of_turn, str):
            return _with_stops(params, strings=[self.end_of_turn])
        return _with_stops(params, tokens=[self.end_of_turn])


class PromptTooLong(RequestError):
    def __init__(self, message: str, length: int, limit: int) -> None:
        """`length` is an estimate where the text was too long to count."""
        super().__init__(message, param="prompt", code="context_length_exceeded")
        self.length = length
        self.limit = limit


class Prompter:
    """Several threads may use one at once."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: Limits,
        template_defaults: Mapping[str, Any] | None = None,
        image_settings: ImageSettings | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self._dialect = detect_dialect(tokenizer)
        self._infill_tokens = find_infill_tokens(tokenizer.vocabulary.added_ids)
        self._template_defaults = template_defaults or {}
        settings = image_settings or ImageSettings()
        self._images = (
            ImageReader(limits.images, settings) if limits.images and settings.most_images else None
        )
        self.reads_images = self._images is not None
        self.token_limit = min(limits.max_model_len, limits.pool_tokens)
        self.cached_page_tokens = limits.cached_page_tokens

    def completion(self, prompt: Any, add_special_tokens: bool = True, keep: int | None = None) -> Prompt:
        """Text gets the tokenizer's special tokens. Token ids get none. `keep` is as in `encode`."""
        if isinstance(prompt, str):
            tokens = self._checked(self.encode(prompt, add_special_tokens, keep))
            return Prompt(tokens, None if len(tokens) == keep else mended(prompt), is_chat=False)
        is_list = isinstance(prompt, list | tuple)
        if is_list:  # before any pass over millions of ids, which would hold the GIL
            prompt = prompt[-keep:] if keep else prompt
            self._check_length(len(prompt))
        if not is_list or not all(map(_is_integer, kinds := set(map(type, prompt)))):
            raise refusal("prompt", prompt, "a string or a list of token ids")
        tokens = list(prompt if kinds == {int} else map(int, prompt))
        return Prompt(self._checked(tokens), None, is_chat=False)

    def with_images(
        self, prompt: Prompt, sources: Sequence[object], keep: int | None, reader: Reader
    ) -> Prompt:
        """For a completion that has a placeholder for each image."""
        if self._images is None:
            raise RequestError("This model reads only text: leave out multi_modal_data", param="prompt")
        runs = split_at_placeholders(prompt.tokens, self._images.format.tokens, len(sources))
        tokens, images = self._interleaved(runs, sources, keep, reader)
        return prompt._replace(tokens=self._checked(tokens), images=images)

    def infill(
        self, gap: Gap, param: str, add_special_tokens: bool = True, keep: int | None = None
    ) -> Prompt:
        """`param` is the field that asked for it."""
        if self._infill_tokens is None:
            raise RequestError(
                f"This model has no fill-in-the-middle tokens, so it cannot take {param}: serve a code model "
                "such as Qwen3-Coder, or send only the text before the cursor to /v1/completions",
                param=param,
            )
        if keep is not None:
            raise RequestError(
                "truncate_prompt_tokens would cut off the token that opens the prefix: send less text",
                param="truncate_prompt_tokens",
            )
        tokenizer = self._tokenizer
        text = self._infill_tokens.prompt(gap, tokenizer.vocabulary.added_ids, tokenizer.escaper.escape)
        return Prompt(self._checked(self.encode(text, add_special_tokens)), None, is_chat=False)

    def ending_middle(self, params: SamplingParams) -> SamplingParams:
        """A model may go on from a middle to the next file, with no end token between."""
        if self._infill_tokens is None or params.ignore_eos:
            return params
        ids = self._tokenizer.vocabulary.added_ids
        return _with_stops(params, tokens=[ids[name] for name in self._infill_tokens.known(ids)])

    def chat(
        self,
        messages: object,
        template_variables: Mapping[str, Any],
        form: StructuredOutputsParams | None = None,
        tools: Sequence[Tool] = (),
        ending: Ending = "ask",
        keep: int | None = None,
        reader: Reader = ANYONE,
    ) -> Prompt:
        """For `LLM`, whose replies hold their reasoning, without the opener where the prompt had that."""
        # Such a form has no room for reasoning, which a regex or a grammar may spell out.
        if form and (form.json or form.json_object or form.choice) and not form.after_tokens:
            template_variables = {"enable_thinking": False, **template_variables}
        turns = read_turns(messages)
        if ending == "continue" and turns[-1].role != "assistant":
            raise RequestError("continue_final_message needs the assistant's message last", "messages")
        chat = Chat(turns=turns, tools=list(tools), variables=template_variables, ending=ending)
        if isinstance(self._dialect, TagDialect):
            self._dialect.restore_openers(chat, self._template_defaults)
        return self.converse(chat, keep, reader)[0]

    def converse(
        self, chat: Chat, keep: int | None = None, reader: Reader = ANYONE
    ) -> tuple[Prompt, Exchange]:
        exchange, sources = self._exchange(chat)
        try:
            tokens, images = self._encode_marked(exchange.text, sources, False, keep, reader)
            self._checked(tokens)
        except RequestError as error:
            error.param = "messages"
            raise
        text = None if len(tokens) == keep or (keep and sources) else self._readable(exchange.text)
        return Prompt(tokens, text, chat.ending != "continue", self._dialect.end_of_turn, images), exchange

    def tokens_of(self, chat: Chat, add_special_tokens: bool, keep: int | None, reader: Reader) -> list[int]:
        """As with `encode`, they may be too many for a prompt."""
        exchange, sources = self._exchange(chat)
        return self._encode_marked(exchange.text, sources, add_special_tokens, keep, reader)[0]

    def exchange(self, chat: Chat) -> Exchange:
        return self._exchange(chat)[0]

    def check(self, params: SamplingParams) -> None:
        """The checks that depend on the model."""
        params.check_tokens(self._limits.vocab_size)

    def kept_tokens(self, truncation: object, room: int | None) -> int | None:
        """How many tokens of a prompt's end are kept, if not all. `room` is what the reply asks for."""
        if (keep := check_truncation(truncation)) != -1:
            return keep
        return self.token_limit - (room if room and room < self.token_limit else 1)

    def encode(self, text: str, add_special_tokens: bool, keep: int | None = None) -> list[int]:
        """The result may be too long for a prompt, but not by far. With `keep`, only so many last tokens."""
        if keep and keep <= self.token_limit:
            start, count = len(text), 0
            while start and count <= 2 * keep + _CUT_TOKENS:
                start, end = max(0, start - _SLICE_CHARACTERS), start
                count += len(self._tokenizer.encode(text[start:end], False))
            return self._tokenizer.encode(text[start:], add_special_tokens)[-keep:]
        self._refuse_if_far_too_long(text)
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, tokens: list[int]) -> str:
        """With the special tokens."""
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._limits.vocab_size:
            raise refusal("tokens", tokens, f"this model's ids, from 0 to {self._limits.vocab_size - 1}")
        return self._tokenizer.vocabulary.backend.decode(tokens, skip_special_tokens=False)

    def _exchange(self, chat: Chat) -> tuple[Exchange, list[object]]:
        """Its text has a mark for each image that it shows. Also gives the images' sources."""
        refuse_unread(chat, sees=self._images is not None)
        sources: list[object] = []
        if self._images is not None:
            numbers = bool({**self._template_defaults, **chat.variables}.get("add_vision_id"))
            chat, sources = with_marks(chat, isinstance(self._dialect, GemmaDialect), numbers)
        return self._dialect.exchange(chat, self._template_defaults), sources

    def _encode_marked(
        self, text: str, sources: list[object], add_special_tokens: bool, keep: int | None, reader: Reader
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        texts, numbers = split_at_marks(text) if sources else ([text], [])
        if not numbers:
            return self.encode(text, add_special_tokens, keep), ()
        if not keep:
            self._refuse_if_far_too_long(text)
        runs = [self.encode(each, add_special_tokens and not index, keep) for index, each in enumerate(texts)]
        return self._interleaved(runs, [sources[number] for number in numbers], keep, reader)

    def _interleaved(
        self, runs: list[list[int]], sources: Sequence[object], keep: int | None, reader: Reader
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """With `keep` it reads from the end, as far as that goes. As with `encode`, it may give too many."""
        assert self._images is not None
        images: list[PromptImage] = []
        total = 0  # of the images, and with `keep` of the text after them
        for image in self._images.read(sources, reader, backwards=bool(keep)):
            total += image.tokens + (len(runs[-1 - len(images)]) if keep else 0)
            # One that reaches beyond the limit is cut off or refused, so its pixels need not be held.
            images.append(image if total <= self.token_limit else dataclasses.replace(image, pixels=b""))
            if keep and total >= keep:
                break
            if total > 2 * self.token_limit:
                raise PromptTooLong(
                    f"{len(images)} of the images take {total} tokens, far more than fit in the limit of "
                    f"{self.token_limit} for a prompt and its reply together: send fewer, or smaller ones",
                    sum(map(len, runs)) + total * len(sources) // len(images),
                    self.token_limit,
                )
        in_order = images[::-1] if keep else images
        return interleaved(runs[-1 - len(images) :], in_order, self._images.format.tokens, keep)

    def _readable(self, text: str) -> str:
        """An image is shown as its opener, one placeholder and its closer."""
        if self._images is not None:
            text = self.decode(list(self._images.format.tokens)).join(split_at_marks(text)[0])
        return mended(self._tokenizer.escaper.unescape(text))

    def _checked(self, tokens: list[int]) -> list[int]:
        self._check_length(len(tokens))
        check_prompt(tokens, self._limits)
        return tokens

    def _check_length(self, length: int) -> None:
        try:
            check_length(length, self._limits.max_model_len, self._limits.pool_tokens)
        except RequestError as error:
            raise (PromptTooLong(str(error), length, self.token_limit) if length else error) from None

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenising takes hundreds of bytes a character, so a huge text is first counted in slices.

        Cutting changes a slice's count by a few tokens in hundreds at most, hence the margin.
        """
        if len(text) <= max(_SLICE_CHARACTERS, 8 * self.token_limit):
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            end = min(start + _SLICE_CHARACTERS, len(text))
            count += len(self._tokenizer.encode(text[start:end], False))
            if count > 2 * self.token_limit:
                characters = len(self._tokenizer.escaper.unescape(text))
                raise PromptTooLong(
                    f"The prompt has {characters} characters, far more than fit in the limit of "
                    f"{self.token_limit} tokens for a prompt and its reply together: shorten the prompt",
                    count * len(text) // end,
                    self.token_limit,
                )


def split_batch(prompts: object) -> list[Any]:
    """One prompt, or a list of them, as a list of them. A list that starts with a number is one prompt."""
    if isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Integral)):
        return list(prompts)
    return [prompts]


def _with_stops(
    params: SamplingParams, strings: Sequence[str] = (), tokens: Sequence[int] = ()
) -> SamplingParams:
    """A copy that is not checked again, since the limits are on the stops that the request brings."""
    params = copy.copy(params)
    params.stop = [*params.stop_strings, *strings] or None
    params.stop_token_ids = [*(params.stop_token_ids or ()), *tokens] or None
    return params


def _is_integer(kind: type) -> bool:
    return issubclass(kind, Integral) and kind is not bool
