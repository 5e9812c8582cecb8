"""Tells a model's dialect from its chat template."""

from rimuru.text.deepseek import DeepSeekV3Dialect, DeepSeekV4Dialect
from rimuru.text.dialects import Dialect, GraniteDialect, MistralDialect, PlainDialect, TagDialect
from rimuru.text.escaping import END_THINK, THINK
from rimuru.text.gemma import GemmaDialect
from rimuru.text.harmony import CHANNEL, HarmonyDialect
from rimuru.text.syntax import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    DSML,
    GEMMA4,
    GLM45,
    GLM47,
    HERMES,
    MINIMAX_M2,
    QWEN3_CODER,
)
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
    if DSML in template and "tool_calls>" in template:  # other versions name the group otherwise
        return DeepSeekV4Dialect(tokenizer)
    # Models distilled from R1 have its template, but not its tokens for calls.
    if (opener := DEEPSEEK_V3.openers[0]) in template and opener in tokenizer.vocabulary.added_ids:
        return DeepSeekV3Dialect(tokenizer, DEEPSEEK_V3 if "```" in template else DEEPSEEK_V31)
    if MINIMAX_M2.openers[0] in template:
        return TagDialect(tokenizer, MINIMAX_M2)
    if "</arg_key><arg_value>" in template:
        return TagDialect(tokenizer, GLM47, opening=THINK, closing=END_THINK)
    if "<arg_key>" in template:
        return TagDialect(tokenizer, GLM45, opening=f"\n{THINK}")
    if "<tool_call>" in template:
        return TagDialect(tokenizer, QWEN3_CODER if "<function=" in template else HERMES)
    return PlainDialect(tokenizer)
