"""Follows a JSON schema's `$ref`, alike for the prompt, the grammar and the reader of calls."""

import functools
import json
from typing import Any
from urllib.parse import unquote

from rimuru.text.fields import Json


class References:
    """Within one schema. Nothing is ever fetched."""

    def __init__(self, root: Json) -> None:
        self._root = root

    def target(self, reference: object) -> Any:
        """None if there is none."""
        if not isinstance(reference, str):
            return None
        base, is_path, path = reference.partition("#/")
        node: Any = self._named.get(base) if (base := base.removesuffix("#")) else self._root
        for step in unquote(path).split("/") if is_path else ():
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(step) if isinstance(node, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
        return node

    @functools.cached_property
    def _named(self) -> dict[str, Json]:
        """By `$id`, and by `$anchor` after a hash."""
        named: dict[str, Json] = {}

        def note(node: Json) -> Json:
            for prefix, key in (("", "$id"), ("#", "$anchor")):
                if isinstance(node.get(key), str):
                    named.setdefault(prefix + node[key], node)
            return node

        json.loads(json.dumps(self._root), object_hook=note)
        return named
