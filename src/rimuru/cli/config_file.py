"""vLLM's `--config FILE`: flags as a YAML mapping. No error here quotes a line, which may hold a key.

Values go to their flags as they were written. YAML's own types would turn the revision `0123` into 83, and
the key `1_000` into 1000.
"""

import argparse
import difflib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rimuru.cli.values import ExactParser, MergeObjects
from rimuru.cli.vllm_flags import FOREIGN_DEST, respell
from rimuru.utils.data_files import DataFileError, damaged, read_settings

FLAG = "--config"
_FORM = "write each setting as `name: value`, such as `max-model-len: 32K`"
_TAG = "tag:yaml.org,2002:"
_TRUE_WORDS = ("true", "yes", "on")
_VARIABLE = re.compile(r"\$(\{\w+[:}]|[A-Z_][A-Z0-9_]*(/|$))")


class ConfigFileParser(ExactParser):
    """If it has the flag, the file's settings come first, and the command line's replace them."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if FLAG in self._option_string_actions:
            namespace = namespace or argparse.Namespace()
            finder = ExactParser(prog=self.prog, add_help=False)
            finder.add_argument(FLAG, type=Path, action="append", default=[])
            paths = finder.parse_known_args(args)[0].config
            try:
                if len(paths) > 1:
                    raise DataFileError(f"{FLAG} is given {len(paths)} times: join the files")
                for path in paths:
                    self._take_file(path, args, namespace)
            except DataFileError as error:
                self.exit(2, f"{self.prog}: error: {error}\n")
        return super().parse_known_args(args, namespace)

    def _take_file(self, path: Path, words: list[str], namespace: argparse.Namespace) -> None:
        typed = (self._option_string_actions.get(word.partition("=")[0]) for word in words)
        replaced = {_subject(each) for each in typed if each and not isinstance(each, MergeObjects)}
        seen: dict[tuple[object, str], int] = {}
        for key, value in _settings(path):
            line = key.start_mark.line + 1
            name, dot, keys = key.value.strip().partition(".")
            flag = "--" + name.lower().replace("_", "-").removeprefix("--")
            try:
                action = self._action_for(flag)
                if (identity := (_subject(action), keys)) in seen:
                    raise ValueError(f"line {seen[identity]} sets it too: keep one of them")
                seen[identity] = line
                if value.tag != _TAG + "null" and _subject(action) not in replaced:
                    self._apply(action, flag, dot + keys, value, namespace)
                    action.required = False
                elif value.value == "":
                    raise ValueError("it has no value: give one, or take the line out")
            except (ValueError, argparse.ArgumentError) as error:
                raise damaged(
                    path, f"line {line}", f"{name[:80]}: {getattr(error, 'message', error)}"
                ) from None

    def _action_for(self, flag: str) -> argparse.Action:
        (model,) = self._get_positional_actions()
        known = self._option_string_actions | {"--model": model}
        del known[FLAG], known["--help"]
        if flag not in known:
            likely = difflib.get_close_matches(flag, known, n=1, cutoff=0.75)
            remedy = f"did you mean {likely[0][2:]}?" if likely else "use a flag's long name"
            raise ValueError(f"there is no such setting: {remedy}")
        return known[flag]

    def _apply(
        self, action: argparse.Action, flag: str, keys: str, node: yaml.Node, namespace: argparse.Namespace
    ) -> None:
        is_switch = node.tag == _TAG + "bool"
        takes_json = action.metavar == "JSON" or action.dest == FOREIGN_DEST
        if keys and not takes_json:
            raise ValueError("it takes no JSON object: leave out the dot and what follows it")
        if action.nargs == 0:
            if not is_switch:
                raise ValueError("it is a switch: give true or false, without quotes")
            if node.value.lower() not in _TRUE_WORDS:
                flag = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
            if switch := self._option_string_actions.get(flag):  # one with no opposite is off by default
                switch(self, namespace, [], flag)
            return
        if action.nargs == "?" and is_switch:
            return  # the flag without a value, which asks for the default
        if keys:
            texts = [next(respell([f"{flag}{keys}={json.dumps(_data(node))}"])).partition("=")[2]]
        elif action.nargs == "+" and isinstance(node, yaml.SequenceNode) and node.value:
            texts = [_text(each, takes_json) for each in node.value]
        else:
            texts = [_text(node, takes_json)]
        if any(map(_VARIABLE.match, texts)):  # or a variable's name would become the API key
            raise ValueError("variables are not expanded: write the value out, or give it as a flag")
        values = [self._get_value(action, text) for text in texts]
        for value in values:
            self._check_value(action, value)
        action(self, namespace, values if action.nargs in ("+", 1) else values[0], flag)


def _subject(action: argparse.Action) -> object:
    """What a flag sets, whatever its spelling."""
    return action if action.dest == FOREIGN_DEST else action.dest


def _settings(path: Path) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
    text = read_settings(path)
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
                problem = "aliases (*) and tags (!) are not read: write the value out, in quotes if need be"
                raise damaged(path, f"line {event.start_mark.line + 1}", problem)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}"
        raise damaged(
            path, place, f"this is not one YAML document: indent with spaces, and {_FORM}"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise DataFileError(f"{path} has a control character, or is nested too deeply: {_FORM}") from None
    if not isinstance(root, yaml.MappingNode):
        raise DataFileError(f"{path} holds no settings: {_FORM}")
    for key, value in root.value:
        if not isinstance(key, yaml.ScalarNode):
            raise damaged(path, f"line {key.start_mark.line + 1}", _FORM)
        yield key, value


def _text(node: yaml.Node, takes_json: bool) -> str:
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else node.value.strip()
    if not takes_json:
        raise ValueError("this is a list or a mapping, which it does not take: give one value, in quotes")
    return json.dumps(_data(node))


def _data(node: yaml.Node) -> Any:
    """Numbers are JSON's, so `1e6` is one, as it is not in PyYAML."""
    if isinstance(node, yaml.SequenceNode):
        return list(map(_data, node.value))
    if isinstance(node, yaml.MappingNode):
        data = {_text(key, takes_json=False): _data(value) for key, value in node.value}
        if len(data) < len(node.value):
            raise ValueError("it has a key twice: keep one of them")
        return data
    if node.tag == _TAG + "null" and not node.value:
        raise ValueError(f"line {node.start_mark.line + 1} has no value: give one, or take the line out")
    if node.tag in (_TAG + "bool", _TAG + "null"):
        return None if node.tag == _TAG + "null" else node.value.lower() in _TRUE_WORDS
    text = _text(node, takes_json=False)
    with suppress(ValueError):
        if not node.style:
            return json.loads(text)
    return text
