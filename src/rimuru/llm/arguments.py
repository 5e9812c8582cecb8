"""Reads the arguments of `LLM.generate` and `LLM.chat`, in the forms that vLLM takes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams, refusal
from rimuru.text.chat import Ending
from rimuru.text.prompts import Prompt


def params_for_each(
    given: object, count: int, priority: object, changes: Mapping[str, Any], ceiling: int | None
) -> list[SamplingParams]:
    """Copies, which checks again any field that was assigned after construction."""
    each = _for_each("sampling_params", given, count)
    if not all(isinstance(params, SamplingParams) for params in each):
        raise refusal("sampling_params", given, "one SamplingParams, or a list with one for each prompt")
    copies = []
    for params, rank in zip(each, _for_each("priority", priority, count), strict=True):
        params = dataclasses.replace(params, **changes, **({} if rank is None else {"priority": rank}))
        if ceiling:
            params = dataclasses.replace(params, max_tokens=min(params.max_tokens or ceiling, ceiling))
        copies.append(params)
    return copies


def check_each(
    noun: str,
    read: Callable[[object, SamplingParams], tuple[Prompt, SamplingParams]],
    inputs: Sequence[object],
    each: list[SamplingParams],
) -> list[tuple[Prompt, SamplingParams]]:
    checked: list[tuple[Prompt, SamplingParams]] = []
    try:
        for given, params in zip(inputs, each, strict=True):
            checked.append(read(given, params))
    except RequestError as error:
        if len(inputs) > 1:
            error.args = (f"{noun} at index {len(checked)}: {error}",)
        raise
    return checked


def prompt_fields(prompt: object) -> Mapping[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    if not set() < set(prompt) - {"cache_salt", "multi_modal_data"} <= {"prompt", "prompt_token_ids"}:
        raise refusal("prompt", prompt, 'either {"prompt": text} or {"prompt_token_ids": ids}')
    return prompt


def images_of(data: object) -> Sequence[object]:
    if not (data is None or (isinstance(data, Mapping) and set(data) <= {"image"})):
        raise refusal(
            "multi_modal_data", data, 'only {"image": one or a list}, since video and audio are not read'
        )
    given = data.get("image", ()) if data else ()
    return given if isinstance(given, list | tuple) else [given]


def tokenization_options(given: Mapping[str, Any] | None, *known: str) -> dict[str, Any]:
    if not set(given or ()) <= set(known):
        raise refusal("tokenization_kwargs", given, f"only {' and '.join(known)}")
    return dict(given or {})


def prompt_ending(adds_prompt: bool | None, continues: bool) -> Ending:
    if adds_prompt and continues:
        raise refusal("add_generation_prompt", adds_prompt, "False, since continue_final_message is set")
    return "continue" if continues else "ask" if adds_prompt or adds_prompt is None else "none"


def refuse_adapters(lora_request: object) -> None:
    if lora_request is not None:
        raise refusal("lora_request", lora_request, "None, and a model into which the adapter is merged")


def _for_each(name: str, given: object, count: int) -> list[Any]:
    each = list(given) if isinstance(given, Sequence) else [given] * count
    if len(each) != count:
        raise refusal(name, given, f"one for all, or a list of {count}, one for each prompt")
    return each
