"""Tells a model's dialect from its chat template."""

from rimuru.text.dialects import (
    TAGGED_JSON,
    TAGGED_XML,
    Dialect,
    GraniteDialect,
    MistralDialect,
    PlainDialect,
    TagDialect,
)
from rimuru.text.harmony import CHANNEL, HarmonyDialect
from rimuru.text.tokenizer import Tokenizer


def detect_dialect(tokenizer: Tokenizer) -> Dialect:
    template = tokenizer.template
    if CHANNEL in template:
        return HarmonyDialect(tokenizer)
    if "<|tool_call|>" in template:
        return GraniteDialect(tokenizer)
    if "[TOOL_CALLS]" in template:
        return MistralDialect(tokenizer)
    if "<tool_call>" in template and "<arg_key>" not in template:  # GLM's tags hold a syntax of its own
        return TagDialect(tokenizer, TAGGED_XML if "<function=" in template else TAGGED_JSON)
    return PlainDialect(tokenizer)
