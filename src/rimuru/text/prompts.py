"""Turns what a user sends into prompts that the engine is known to accept."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from rimuru.errors import RequestError
from rimuru.records import Limits
from rimuru.sampling import SamplingParams, refusal
from rimuru.scheduler.request import check_length, check_prompt
from rimuru.text.messages import plain_messages
from rimuru.text.tokenizer import Tokenizer

_SLICE_CHARACTERS = 1 << 16


class Prompt(NamedTuple):
    tokens: list[int]
    text: str | None  # None where the user gave token ids
    is_chat: bool  # a chat's reply is a new text; any other continues the prompt


class Prompter:
    """Several threads may use one at once."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self.token_limit = min(limits.max_model_len, limits.pool_tokens)

    def completion(self, prompt: Any) -> Prompt:
        """Text gets the tokenizer's special tokens. Token ids are left as they are."""
        if isinstance(prompt, str):
            return Prompt(self._encode(prompt, add_special_tokens=True), prompt, is_chat=False)
        is_list = isinstance(prompt, list | tuple)
        if is_list:  # before any pass over millions of ids, which would hold the GIL
            check_length(len(prompt), self._limits.max_model_len, self._limits.pool_tokens)
        if not is_list or not all(map(_is_integer, set(map(type, prompt)))):
            raise refusal("prompt", prompt, "a string or a list of token ids")
        tokens = list(map(int, prompt))
        check_prompt(tokens, self._limits)
        return Prompt(tokens, None, is_chat=False)

    def chat(self, messages: object, template_variables: Mapping[str, Any]) -> Prompt:
        text = self._tokenizer.render(plain_messages(messages), template_variables)
        try:
            return Prompt(self._encode(text, add_special_tokens=False), text, is_chat=True)
        except RequestError as error:
            raise RequestError(str(error), param="messages", code=error.code) from None

    def check(self, params: SamplingParams) -> None:
        """The checks that depend on the model."""
        for token in params.stop_token_ids or ():
            if token >= self._limits.vocab_size:
                wanted = f"this model's ids, from 0 to {self._limits.vocab_size - 1}"
                raise refusal("stop_token_ids", token, wanted)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > max(_SLICE_CHARACTERS, 8 * self.token_limit):
            self._refuse_if_far_too_long(text)
        tokens = self._tokenizer.encode(text, add_special_tokens)
        check_prompt(tokens, self._limits)
        return tokens

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenising takes hundreds of bytes a character, so a huge text is first counted in slices.

        Cutting changes a slice's count by a few tokens in hundreds at most, hence the margin.
        """
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self._tokenizer.encode(text[start : start + _SLICE_CHARACTERS], False))
            if count > 2 * self.token_limit:
                raise RequestError(
                    f"The prompt has {len(text)} characters, far more than fit in the limit of "
                    f"{self.token_limit} tokens for a prompt and its reply together: shorten the prompt",
                    param="prompt",
                    code="context_length_exceeded",
                )


def split_batch(prompts: object) -> list[Any]:
    """One prompt, or a list of them, as a list of them. A list that starts with a number is one prompt."""
    if isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], Integral)):
        return list(prompts)
    return [prompts]


def _is_integer(kind: type) -> bool:
    return issubclass(kind, Integral) and kind is not bool
