"""The prompts that `LLM` takes, under vLLM's names."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class MultiModalData(TypedDict):
    image: Any  # one of Pillow's or a URL, or a list of them


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[MultiModalData]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # only shown in the result
    multi_modal_data: NotRequired[MultiModalData]
    cache_salt: NotRequired[str]


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
