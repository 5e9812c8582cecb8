"""`POST /v1/completions`."""

from typing import ClassVar

from pydantic import SkipValidation

from rimuru.errors import RequestError
from rimuru.sampling import refusal
from rimuru.server.protocols.choices_request import ChoicesRequest
from rimuru.server.protocols.choices_writer import CompletionWriter
from rimuru.server.protocols.request import ServedModel, Whole
from rimuru.text.prompts import split_batch

MAX_CHOICES = 1024  # of all prompts together
DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest):
    NEUTRAL: ClassVar = {**ChoicesRequest.NEUTRAL, "suffix": ("",), "prompt_embeds": ()}

    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    logprobs: Whole = None
    add_special_tokens: bool = True

    def prepare(self, model: ServedModel) -> CompletionWriter:
        # Evaluation harnesses score a text this way. The engine makes one token, which nobody sees.
        prompt_only = self.echo and type(self.max_tokens) is int and self.max_tokens == 0
        ceiling = 1 if prompt_only else DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        fields = self._sampling() | {"logprobs": self.logprobs, "structured_outputs": self._form()}
        params = model.params({"max_tokens": ceiling}, **fields)
        if self.echo and params.logprobs is not None:
            params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)
        batch = split_batch(self.prompt)
        if not 1 <= len(batch) <= MAX_CHOICES:
            raise refusal("prompt", self.prompt, f"one prompt, or a list of 1 to {MAX_CHOICES}")
        if len(batch) * params.n > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts is over {MAX_CHOICES}: ask for fewer", "n")
        prompts = [model.prompter.completion(prompt, self.add_special_tokens) for prompt in batch]
        return CompletionWriter(
            model.generation(prompts, params, self._reading(model)),
            model.name,
            model.vocabulary,
            self.stream_options.usage_report(),
            echo=self.echo,
            prompt_only=prompt_only,
            with_prompt_logprobs=self.prompt_logprobs is not None,
        )
