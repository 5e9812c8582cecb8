"""vLLM's `--speculative-config`, as far as it applies here."""

import logging
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from rimuru.errors import StartupError

logger = logging.getLogger(__name__)

MAX_DRAFTS = 7  # of one request in one step
_MOST_ASKED = 1 << 16
_NGRAM_NAMES = ("ngram", "ngram_gpu", "[ngram]")


@dataclass(frozen=True)
class SpeculativeConfig:
    """`None` leaves a choice to the engine, which makes it for each request and step."""

    method: Literal["mtp", "ngram"] | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None  # tokens that must match
    prompt_lookup_max: int | None = None  # and the most that are searched for

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self | None:
        """`None`, with a notice, for a method that Rimuru lacks."""
        given = {key: value for key, value in given.items() if value is not None}
        method, model = given.pop("method", None), given.pop("model", None)
        if (method or model) in _NGRAM_NAMES:
            method = "ngram"
        elif isinstance(method, str) and method.endswith("mtp") and model is None:
            method = "mtp"  # vLLM also has a name for each family's
        elif method is not None or model is not None:
            logger.warning(
                "Ignoring --speculative-config with %s: Rimuru drafts with the checkpoint's own head (mtp) "
                "or by lookup (ngram), which changes only the speed",
                reprlib.repr(model or method),
            )
            return None
        counts = {each.name: given.pop(each.name) for each in fields(cls) if each.name in given}
        for key, count in counts.items():
            if type(count) is not int or not 1 <= count <= _MOST_ASKED:
                raise StartupError(
                    f"{key} in --speculative-config is {reprlib.repr(count)}: use a whole number from 1, or "
                    "leave the flag out"
                )
        if counts.get("prompt_lookup_min", 1) > counts.get("prompt_lookup_max", _MOST_ASKED):
            raise StartupError(
                "prompt_lookup_min in --speculative-config is above prompt_lookup_max: lower it"
            )
        if counts.get("num_speculative_tokens", 1) > MAX_DRAFTS:
            logger.warning(
                "A request has at most %d drafts a step, whatever num_speculative_tokens is", MAX_DRAFTS
            )
            counts["num_speculative_tokens"] = MAX_DRAFTS
        for key in given:
            logger.warning(
                "Ignoring %s in --speculative-config: it changes only the speed", reprlib.repr(key)
            )
        return cls(method, **counts)
