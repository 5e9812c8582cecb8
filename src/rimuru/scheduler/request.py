"""A request as the scheduler holds it, and the check that its prompt can be served."""

from collections.abc import Sequence

from rimuru.errors import RequestError
from rimuru.records import Limits


def check_prompt(prompt: Sequence[int], limits: Limits) -> None:
    """Refuses a prompt that could never be served."""
    check_length(len(prompt), limits.max_model_len, limits.pool_tokens)
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < limits.vocab_size:
            raise RequestError(
                f"The prompt holds token id {token}: this model's ids run from 0 to {limits.vocab_size - 1}",
                param="prompt",
            )


def check_length(length: int, max_model_len: int, pool_tokens: int) -> None:
    """Refuses an empty prompt, and one that leaves no room for a token of reply."""
    if length == 0:
        raise RequestError("The prompt is empty: send at least one token", param="prompt")
    if length < min(max_model_len, pool_tokens):
        return
    if pool_tokens < max_model_len:
        limit = f"the memory pool holds at most {pool_tokens} tokens"
        remedy = "give the server more memory"
    else:
        limit = f"the maximum context length is {max_model_len} tokens"
        remedy = "raise --max-model-len if the model allows it"
    raise RequestError(
        f"The prompt has {length} tokens, but {limit} for a prompt and its reply together: "
        f"shorten the prompt, or {remedy}",
        param="prompt",
        code="context_length_exceeded",
    )
