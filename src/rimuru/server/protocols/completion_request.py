"""`POST /v1/completions`."""

from collections.abc import Iterator
from typing import Any

from pydantic import SkipValidation

from rimuru.errors import RequestError
from rimuru.sampling import SamplingParams, refusal
from rimuru.server.protocols.choices_writer import CompletionWriter
from rimuru.server.protocols.request import ChoicesRequest, ServedModel
from rimuru.server.protocols.request_fields import Whole
from rimuru.text.infill import Gap
from rimuru.text.prompts import Prompt, split_batch

MAX_CHOICES = 1024  # of all prompts together
DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    suffix: str = ""
    logprobs: Whole = None
    add_special_tokens: bool = True

    def prepare(self, model: ServedModel, owner: str) -> CompletionWriter:
        if self.output_config.effort is not None:
            raise RequestError(
                "output_config.effort needs a chat: leave it out", param="output_config.effort"
            )
        ceiling = self.ceiling(zero_allowed=self.echo)  # evaluation harnesses score a text with 0
        fields = self.sampling() | {"logprobs": self.logprobs, "structured_outputs": self.form()}
        params = model.params(1 if ceiling == 0 else ceiling or DEFAULT_MAX_TOKENS, **fields)
        if self.echo and params.logprobs is not None:
            params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)
        if self.suffix:
            if self.echo:
                raise RequestError("echo cannot show a prompt that has a suffix: leave it out", param="echo")
            params = model.prompter.ending_middle(params)
        batch = split_batch(self.prompt)
        if not 1 <= len(batch) <= MAX_CHOICES:
            raise refusal("prompt", self.prompt, f"one prompt, or a list of 1 to {MAX_CHOICES}")
        if len(batch) * params.n > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts is over {MAX_CHOICES}: ask for fewer", "n")
        reading = self._reading(model)._replace(prompt_only=ceiling == 0)
        generation = model.generation(self._prompts(model, batch, params), params, reading)
        return CompletionWriter(generation, model.name, model.vocabulary, self._extras(), self.echo)

    def _prompts(self, model: ServedModel, batch: list[Any], params: SamplingParams) -> Iterator[Prompt]:
        keep = self._keep(model, params.max_tokens)
        for index, prompt in enumerate(batch):
            model.check_room(len(batch) * params.n)
            try:
                yield self._prompt(model, prompt, keep)
            except RequestError as error:
                if len(batch) > 1:
                    error.args = (f"Prompt at index {index}: {error}",)
                raise

    def _prompt(self, model: ServedModel, prompt: Any, keep: int | None) -> Prompt:
        if not self.suffix:
            return model.prompter.completion(prompt, self.add_special_tokens, keep)
        if not isinstance(prompt, str):
            raise refusal("prompt", prompt, "a string, since there is a suffix")
        return model.prompter.infill(Gap(prompt, self.suffix), "suffix", self.add_special_tokens, keep)
