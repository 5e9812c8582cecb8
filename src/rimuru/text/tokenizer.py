"""A checkpoint's tokenizer and chat template."""

import codecs
import inspect
import re
import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rimuru.errors import RequestError, StartupError
from rimuru.text import templates
from rimuru.text.escaping import Escaper
from rimuru.text.tokenizer_files import fit_for_transformers
from rimuru.text.vocabulary import Vocabulary
from rimuru.utils.units import MIB, format_size

MAX_TEMPLATE_BYTES = MIB
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


class Tokenizer:
    """Several threads may use one at once."""

    def __init__(self, folder: Path, template: str | None = None) -> None:
        """`template` takes the place of the checkpoint's."""
        # Imported here so that the server can do it on a thread, while the engine loads.
        from transformers import AutoTokenizer

        # Given a config alone, transformers would make up an empty tokenizer.
        if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
            raise StartupError(f"{folder} has no tokenizer: add the model's tokenizer.json to it")
        try:
            with fit_for_transformers(folder) as clean:
                self.pretrained = AutoTokenizer.from_pretrained(
                    clean, trust_remote_code=False, local_files_only=True
                )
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
        self.escaper = Escaper(backend)
        if template is not None:
            self.pretrained.chat_template = template
        self._plain_template, self.template = _templates(self.pretrained.chat_template, folder)
        self._special_tokens = self.pretrained.special_tokens_map
        arguments = inspect.signature(self.pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Releases the GIL while it works."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt holds a lone surrogate at character {error.start}: send valid Unicode",
                param="prompt",
            ) from None
        return self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        variables: Mapping[str, Any],
        ending: str,
    ) -> str:
        """The text holds the template's special tokens, and escapes all others. `ending` is as in `Chat`."""
        if not self.template:
            raise RequestError(
                "This model has no chat template: send a plain prompt instead (/v1/completions or "
                "LLM.generate), use the model's instruction-tuned version, or give --chat-template",
                param="messages",
            )
        self.check_variables(variables)
        messages, tools, variables = self.escaper.escape([messages, tools, variables])
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": ending == "ask"}
        render = templates.render_unfinished if ending == "continue" else templates.render
        try:
            source = self.template if tools else self._plain_template
            return render(source, {**self._special_tokens, "documents": None, **variables, **given})
        except templates.TemplateFailure as error:
            cause = self.escaper.unescape(str(error))[:500]
            raise RequestError(
                f"The model's chat template refused these messages: {cause}", param="messages"
            ) from error

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if taken := sorted(self._reserved.intersection(variables)):
            raise RequestError(
                f"chat_template_kwargs cannot set {reprlib.repr(taken[0])}: "
                "give only the template's own variables, such as enable_thinking",
                param="chat_template_kwargs",
            )


def read_template(given: str) -> str:
    """`given` is the value of --chat-template: a file's path, or the template itself."""
    text = given
    if not any(mark in given for mark in ("{{", "{%")):
        try:
            with open(given, "rb") as file:
                data = file.read(MAX_TEMPLATE_BYTES + 1)
            if len(data) > MAX_TEMPLATE_BYTES:
                raise ValueError(f"it is over {format_size(MAX_TEMPLATE_BYTES)}")
            text = data.decode("utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig")
        except (OSError, ValueError) as error:
            raise StartupError(
                f"--chat-template {given[:200]!r} cannot be read ({error}): give a Jinja file in UTF-8"
            ) from None
    try:
        templates.check_syntax(text)
    except templates.TemplateFailure as error:
        raise StartupError(f"--chat-template is not a valid template ({error}): correct it") from None
    if "messages" not in text:
        raise StartupError("--chat-template never uses `messages`: give the model's chat template")
    return re.sub(r"(?<=[%#]})\s+\Z", "", text)  # an editor's blank lines would end every prompt


def _templates(found: Any, folder: Path) -> tuple[str, str]:
    """For conversations without tools, and with them. Empty where there is none."""
    named: dict[str, Any] = found if isinstance(found, dict) else {"default": "" if found is None else found}
    plain: Any = named.get("default", named.get("tool_use", ""))
    chosen = plain, named.get("tool_use", plain)
    if not all(isinstance(source, str) and len(source) <= MAX_TEMPLATE_BYTES for source in chosen):
        raise StartupError(
            f"The chat template in {folder} is not a text of at most {format_size(MAX_TEMPLATE_BYTES)}: "
            "correct it, or give --chat-template"
        )
    return chosen
