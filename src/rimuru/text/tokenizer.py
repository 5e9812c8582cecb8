"""A checkpoint's tokenizer and chat template."""

import inspect
import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rimuru.checkpoint.file_names import has_vocabulary
from rimuru.errors import RequestError, StartupError
from rimuru.text import deepseek_v4, templates
from rimuru.text.escaping import Escaper
from rimuru.text.surrogates import mended
from rimuru.text.tokenizer_files import checkpoint_templates, given_templates, load_tokenizer
from rimuru.text.vocabulary import Vocabulary


class Tokenizer:
    """Several threads may use one at once."""

    def __init__(self, folder: Path, given: Mapping[str, str] | None = None) -> None:
        """`given` comes from `read_template`, and takes the place of the checkpoint's templates."""
        if not has_vocabulary(folder):
            raise StartupError(f"{folder} has no tokenizer: add the model's tokenizer.json to it")
        try:
            self.pretrained = load_tokenizer(folder)
            backend = self.pretrained.backend_tokenizer
            # transformers would otherwise clear these on the first call, racing with other threads.
            backend.no_truncation()
            backend.no_padding()
            backend.decode(backend.encode("Some faults show only in use.").ids)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in tokenizers is not even an `Exception`
            raise StartupError(
                f"The tokenizer in {folder} cannot be loaded ({error}): "
                "check its tokenizer.json and tokenizer_config.json"
            ) from error
        if not isinstance(self.pretrained.model_max_length, int | float):
            self.pretrained.model_max_length = sys.maxsize  # it limits nothing here, but is compared
        self.vocabulary = Vocabulary(backend)
        named = dict(given or checkpoint_templates(folder) or deepseek_v4.own_templates(folder))
        self._plain_template = named.get("default", named.get("tool_use", ""))
        self.template = named.get("tool_use", self._plain_template)
        self.pretrained.chat_template = named if len(named) > 1 else self.template or None
        self.escaper = Escaper(backend, "".join(named.values()))
        self._special_tokens = self.pretrained.special_tokens_map
        # Gemma 4 repeats itself without this token, but some of its tokenizers leave it to the chat template.
        self._needed_first = self.pretrained.bos_token_id if "<|turn>" in self.vocabulary.added_ids else None
        arguments = inspect.signature(self.pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Releases the GIL while it works."""
        tokens = self.pretrained.encode(mended(text), add_special_tokens=add_special_tokens, verbose=False)
        if add_special_tokens and self._needed_first is not None and tokens[:1] != [self._needed_first]:
            tokens.insert(0, self._needed_first)
        return tokens

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        variables: Mapping[str, Any],
        ending: str,
    ) -> str:
        """The text holds the template's markup, and escapes all other. `ending` is as in `Chat`."""
        if not self.template:
            raise RequestError(
                "This model has no chat template: send a plain prompt instead (/v1/completions or "
                "LLM.generate), use the model's instruction-tuned version, or give --chat-template",
                param="messages",
            )
        self.check_variables(variables)
        escape = self.escaper.escape
        given = {
            **self._special_tokens,
            "documents": None,
            **{name: each if _is_word(each) else escape(each) for name, each in variables.items()},
            "messages": list(map(self.escaper.message, messages)),
            "tools": escape(tools) or None,
            "add_generation_prompt": ending == "ask",
        }
        render = templates.render_unfinished if ending == "continue" else templates.render
        try:
            return render(self.template if tools else self._plain_template, given)
        except templates.TemplateFailure as error:
            cause = self.escaper.unescape(str(error))[:500]
            raise RequestError(
                f"The model's chat template refused these messages: {cause}", param="messages"
            ) from error

    def describe(self) -> dict[str, Any]:
        """Under the keys of tokenizer_config.json, but as it is in use."""
        added = self.pretrained.added_tokens_decoder
        return {
            **self._special_tokens,
            "tokenizer_class": type(self.pretrained).__name__,
            "added_tokens_decoder": {str(index): token.__getstate__() for index, token in added.items()},
            "chat_template": self.pretrained.chat_template,
        }

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if taken := sorted(self._reserved.intersection(variables)):
            raise RequestError(
                f"chat_template_kwargs cannot set {reprlib.repr(taken[0])}: "
                "give only the template's own variables, such as enable_thinking",
                param="chat_template_kwargs",
            )


def _is_word(value: Any) -> bool:
    """A setting such as "think", which a template compares and must find unchanged."""
    return isinstance(value, str) and value.isidentifier()


def read_template(given: str) -> dict[str, str]:
    """The templates in the value of --chat-template, by name. Each is known to compile."""
    named = given_templates(given)
    for source in named.values():
        if source.lstrip().lower().startswith(("```", "<!doctype html")):  # which would begin every prompt
            raise StartupError(
                "--chat-template is a web page, or lies in Markdown's code fence: save the raw template alone"
            )
        try:
            templates.check_syntax(source)
        except templates.TemplateFailure as error:
            raise StartupError(f"--chat-template is not a valid template ({error}): correct it") from None
        if "messages" not in source:
            raise StartupError("--chat-template never uses `messages`: give the model's chat template")
    return named
