"""Rimuru serves Mixture-of-Experts models on GPUs that are too small for them."""

from typing import TYPE_CHECKING

from rimuru.inputs import PromptType, TextPrompt, TokensPrompt
from rimuru.outputs import CompletionOutput, RequestOutput
from rimuru.sampling import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from rimuru.llm.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> "type[LLM]":
    """`LLM` is imported on first use, because it takes seconds and most commands never need it."""
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rimuru.llm.llm import LLM

    return LLM
