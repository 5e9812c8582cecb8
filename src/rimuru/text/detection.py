"""Tells a model's dialect from its chat template."""

from rimuru.text.dialects import Dialect, GraniteDialect, MistralDialect, PlainDialect, TagDialect
from rimuru.text.gemma import GemmaDialect
from rimuru.text.harmony import CHANNEL, HarmonyDialect
from rimuru.text.parsing import THINK
from rimuru.text.syntax import GEMMA4, GLM45, GLM47, HERMES, MINIMAX_M2, QWEN3_CODER
from rimuru.text.tokenizer import Tokenizer


def detect_dialect(tokenizer: Tokenizer) -> Dialect:
    template = tokenizer.template
    if CHANNEL in template:
        return HarmonyDialect(tokenizer)
    if GEMMA4.openers[0] in template:
        return GemmaDialect(tokenizer)
    if "<|tool_call|>" in template:
        return GraniteDialect(tokenizer)
    if "[TOOL_CALLS]" in template:
        return MistralDialect(tokenizer)
    if MINIMAX_M2.openers[0] in template:
        return TagDialect(tokenizer, MINIMAX_M2)
    if "</arg_key><arg_value>" in template:
        return TagDialect(tokenizer, GLM47)
    if "<arg_key>" in template:
        return TagDialect(tokenizer, GLM45, opening=f"\n{THINK}")
    if "<tool_call>" in template:
        return TagDialect(tokenizer, QWEN3_CODER if "<function=" in template else HERMES)
    return PlainDialect(tokenizer)
