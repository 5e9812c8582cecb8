"""Judges the settings that were written for vLLM, whether they came as flags or as arguments of `LLM`."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rimuru.errors import StartupError
from rimuru.foreign_flags import REFUSED, Foreign

logger = logging.getLogger(__name__)

HUB_VARIABLES = {"download_dir": "HF_HUB_CACHE", "hf_token": "HF_TOKEN"}
# Short forms for keys of --speculative-config.
SPECULATIVE_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_VALUES = {
    "dtype": {"half": "float16", "float": "float32"},
    "quantization": {
        "auto_awq": "awq",
        "auto_gptq": "gptq",
        "gpt_oss_mxfp4": "mxfp4",
        "experts_int8": "int8",
    },
}


class ForeignSetting(NamedTuple):
    spelling: str
    value: Any  # None or False where it asks for nothing
    entry: Foreign


def with_own_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with our names for vLLM's values."""
    own: dict[str, Any] = {
        name: ours[value] for name, ours in _VALUES.items() if (value := str(given.get(name))) in ours
    }
    if isinstance(limits := given.get("limit_mm_per_prompt"), dict) and limits.get("image") == 0:
        own["language_model_only"] = True
    short = {key: given[name] for name, key in SPECULATIVE_KEYS.items() if name in given}
    if short and isinstance(whole := given.get("speculative_config", {}), dict):
        return {**given, **own, "speculative_config": whole | short}
    return {**given, **own}


def judge(given: Sequence[ForeignSetting], model: str, revision: str | None) -> None:
    """Names every refused setting at once, so that a script is mended in one go."""
    own = {"tokenizer": model, "tokenizer_revision": revision or "main"}
    if refused := [each for each in given if each.entry in REFUSED and not _is_harmless(each, own)]:
        raise StartupError("; ".join(map(_refusal, refused)))
    for spelling, reason in {each.spelling: each.entry.reason for each in given}.items():
        logger.warning("Ignoring %s: %s", spelling, reason)


def _is_harmless(setting: ForeignSetting, own: Mapping[str, str]) -> bool:
    spelling, value, entry = setting
    if value is None or value is False or value == []:
        return True
    if str(value) == own.get(spelling.lstrip("-").replace("-", "_")):
        return True
    return set(value if isinstance(value, dict) else [str(value).lower()]) <= set(entry.harmless.split())


def _refusal(setting: ForeignSetting) -> str:
    spelling, value, entry = setting
    harmless = [] if value is True else entry.harmless.split()
    others = f", or give {' or '.join(harmless)}" if harmless else ""
    return f"{spelling} is refused, since {entry.reason}: {entry.remedy}{others}"
