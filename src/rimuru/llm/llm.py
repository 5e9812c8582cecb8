"""The offline API: the engine in the caller's own process, with vLLM's method names."""

import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from tqdm import tqdm

from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.engine.factory import open_engine
from rimuru.engine.interface import SteppingEngine
from rimuru.errors import EngineError, RequestError, StartupError
from rimuru.inputs import PromptType
from rimuru.llm.arguments import (
    check_each,
    images_of,
    params_for_each,
    prompt_ending,
    prompt_fields,
    refuse_adapters,
    tokenization_options,
)
from rimuru.llm.caller import interrupt_deferred, own_torch_state
from rimuru.llm.choice import Choice, request_output
from rimuru.llm.settings import read_arguments
from rimuru.outputs import RequestOutput
from rimuru.records import Refused, TokenEvent
from rimuru.sampling import SamplingParams, refusal
from rimuru.text.images.reading import Reader
from rimuru.text.messages import Toolbox
from rimuru.text.prompts import Prompt, Prompter, split_batch
from rimuru.text.reply import Reading, Reply
from rimuru.text.tokenizer import Tokenizer, read_template

Conversation = Sequence[Mapping[str, Any]]
ParamsInput = SamplingParams | Sequence[SamplingParams] | None
ProgressBar = bool | Callable[..., tqdm]


class LLM:
    """A loaded model. Calls from several threads take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        hf_overrides: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are the flags of `rimuru serve`. A size is bytes, or a string such as "24GiB"."""
        config, own = read_arguments(os.fspath(model), revision, settings)
        self._image_settings = own.images()
        with own.hub_access():
            source = open_model(os.fspath(model), revision, hf_overrides)
            self._folder = folder = source.tokenizer_folder()
            template = own.chat_template
            self._tokenizer = Tokenizer(folder, None if template is None else read_template(str(template)))
            self._template_defaults = own.default_chat_template_kwargs
            try:
                self._tokenizer.check_variables(self._template_defaults)
            except RequestError as error:
                raise StartupError(f"default_chat_template_kwargs is refused: {error}") from None
            self._defaults = read_sampling_defaults(
                folder, str(own.generation_config), own.override_generation_config
            )
            with own_torch_state():
                engine = open_engine(source, config)
        self._engine: SteppingEngine | None = engine
        if config.tensor_parallel_size > 1:
            weakref.finalize(self, engine.close)  # the other ranks must not outlive an LLM that is dropped
        self._limits = engine.limits
        self._prompter = Prompter(
            self._tokenizer, engine.limits, self._template_defaults, self._image_settings
        )
        self._last_template: tuple[str, Prompter] | None = None  # that a call brought
        self._ids = map(str, itertools.count())
        self._turn = threading.RLock()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. Every prompt is checked before any is run."""
        refuse_adapters(lora_request)
        options = tokenization_options(tokenization_kwargs, "truncate_prompt_tokens", "add_special_tokens")
        adds_special = bool(options.pop("add_special_tokens", True))

        def read(given: object, params: SamplingParams) -> tuple[Prompt, SamplingParams]:
            fields = prompt_fields(given)
            content = fields.get("prompt_token_ids", fields.get("prompt"))
            params = dataclasses.replace(params, cache_salt=fields.get("cache_salt", params.cache_salt))
            keep, images = self._kept_tokens(params), images_of(fields.get("multi_modal_data"))
            prompt = self._prompter.completion(content, adds_special, None if images else keep)
            if images:
                prompt = self._prompter.with_images(prompt, images, keep, _reader(params))
            if "prompt" in fields and "prompt_token_ids" in fields:
                prompt = prompt._replace(text=fields["prompt"])
            return prompt, params

        batch = split_batch(prompts)
        each = self._params_for_each(sampling_params, len(batch), priority, options)
        return self._run(check_each("Prompt", read, batch, each), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsInput = None,
        use_tqdm: ProgressBar = True,
        *,
        lora_request: None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One result for each conversation, in order. Calls and reasoning stay in its text."""
        refuse_adapters(lora_request)
        if chat_template_content_format not in ("auto", "string"):
            raise refusal("chat_template_content_format", chat_template_content_format, "auto or string")
        ending = prompt_ending(add_generation_prompt, continue_final_message)
        declared = Toolbox.parse(
            {"tools": list(tools) if isinstance(tools, tuple) else tools}
        ).declared_tools()
        shown = [tool._replace(strict=False) for tool in declared]  # only `structured_outputs` binds a reply
        prompter = self._prompter if chat_template is None else self._prompter_for(chat_template)

        def read(given: object, params: SamplingParams) -> tuple[Prompt, SamplingParams]:
            form, keep = params.structured_outputs, self._kept_tokens(params)
            variables = chat_template_kwargs or {}
            return prompter.chat(given, variables, form, shown, ending, keep, _reader(params)), params

        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        batch: Sequence[object] = messages if is_batch else [messages]
        options = tokenization_options(tokenization_kwargs, "truncate_prompt_tokens")
        each = self._params_for_each(sampling_params, len(batch), priority, options)
        return self._run(check_each("Conversation", read, batch, each), use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's, which apply to a call that gives none."""
        return SamplingParams(**self._defaults.fields)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer."""
        return self._tokenizer.pretrained

    def sleep(self, level: int = 1) -> None:
        """Gives the GPU's memory back until `wake_up` or the next request. Needs `enable_sleep_mode`."""
        if level not in (1, 2):
            raise RequestError(f"level is {level!r}: use 1, or 2 to keep no weights in RAM", param="level")
        with self._turn, own_torch_state(), interrupt_deferred():
            self._open_engine().sleep(level, lambda _: None)  # no request is open between calls

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Weights and caches share one pool, so all of it wakes whatever the `tags`."""
        with self._turn, own_torch_state(), interrupt_deferred():
            self._open_engine().wake_up()

    def close(self) -> None:
        """Gives back the model's memory."""
        with self._turn:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_engine(self) -> SteppingEngine:
        if self._engine is None:
            raise EngineError("This LLM is closed, or its engine has failed: make a new one")
        return self._engine

    def _prompter_for(self, template: str) -> Prompter:
        with self._turn:
            if self._last_template is None or self._last_template[0] != template:
                try:
                    tokenizer = Tokenizer(self._folder, read_template(template))
                except StartupError as error:
                    raise RequestError(str(error), param="chat_template") from None
                prompter = Prompter(tokenizer, self._limits, self._template_defaults, self._image_settings)
                self._last_template = template, prompter
            return self._last_template[1]

    def _kept_tokens(self, params: SamplingParams) -> int | None:
        return self._prompter.kept_tokens(params.truncate_prompt_tokens, params.max_tokens)

    def _params_for_each(
        self, given: ParamsInput, count: int, priority: object, changes: Mapping[str, Any]
    ) -> list[SamplingParams]:
        given = self.get_default_sampling_params() if given is None else given
        return params_for_each(given, count, priority, changes, self._defaults.ceiling)

    def _reply(self, prompt: Prompt, params: SamplingParams) -> Reply:
        vocabulary = self._tokenizer.vocabulary
        shown = frozenset() if params.skip_special_tokens else vocabulary.special
        reading = Reading(shown_tokens=shown, include_stop=params.include_stop_str_in_output)
        return Reply(vocabulary, prompt, params, reading)

    def _run(
        self, checked: list[tuple[Prompt, SamplingParams]], use_tqdm: ProgressBar
    ) -> list[RequestOutput]:
        with self._turn, own_torch_state():
            self.wake_up()
            choices: dict[str, list[Choice]] = {}
            for prompt, params in checked:
                self._prompter.check(params)
                choices[next(self._ids)] = [
                    Choice(prompt, choice, self._reply(prompt, choice))
                    for choice in map(prompt.ending(params).for_choice, range(params.n))
                ]
            requests = {f"{key}.{i}": each for key in choices for i, each in enumerate(choices[key])}
            bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
            with bar(total=len(requests), desc="Generating", unit="reply") as progress:
                self._complete(self._open_engine(), requests, progress)
        return [request_output(key, each, self._tokenizer.vocabulary) for key, each in choices.items()]

    def _complete(self, engine: SteppingEngine, requests: dict[str, Choice], progress: tqdm) -> None:
        """However this ends, the engine is left with none of these requests."""
        unfinished: set[str] = set()
        try:
            for request_id, request in requests.items():
                with interrupt_deferred():
                    engine.add(request_id, request.prompt.tokens, request.params, request.prompt.images)
                    unfinished.add(request_id)
            while unfinished:
                with interrupt_deferred():
                    for event in self._step(engine):
                        if event.request_id in unfinished and requests[event.request_id].take(event, engine):
                            unfinished.remove(event.request_id)
                            progress.update()
        finally:
            if self._engine is not None:
                with interrupt_deferred():
                    for request_id in unfinished:
                        engine.abort(request_id)

    def _step(self, engine: SteppingEngine) -> list[TokenEvent | Refused]:
        updates: list[list[TokenEvent] | Refused] = []
        try:
            engine.step(updates.append)
        except BaseException:
            self.close()  # a step that was cut short leaves the engine in no known state
            raise
        return [event for update in updates for event in (update if isinstance(update, list) else [update])]


def _reader(params: SamplingParams) -> Reader:
    return Reader(ascii(params.cache_salt))
