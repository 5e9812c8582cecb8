"""Regular expressions: from a schema's dialect, which is JavaScript's, to llguidance's."""

import re

ANYTHING = "(?s:.*)"
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOST = r"[a-zA-Z\d]+([.-][a-zA-Z\d]+)*"
# The formats that llguidance knows. It has them only for JSON's strings, so these serve for bare text.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d+[YMWD])*(\d+[YMWD]|T(\d+[HMS])+)",
    "hostname": _HOST,
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_HOST}",
    "ipv4": r"\.".join([r"(25[0-5]|(2[0-4]|1\d|[1-9])?\d)"] * 4),
    "ipv6": r"([\da-fA-F]{0,4}:){2,7}[\da-fA-F]{0,4}",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:[\w.~:/?#@!$&'()*+,;=%\[\]-]*",
}

_ESCAPE = r"\\(?:[dDwWsSnrtfv]|[^\w<>]|_|x[\da-fA-F]{2}|u(?![dD][89a-fA-F])[\da-fA-F]{4}|[pP]\{[\w=]+\})"
_GROUP = r"\((?:\?(?:[ims]*:|P?<\w+>)|(?!\?))"
_PART = re.compile(
    rf"{_ESCAPE}|\[\^?+(?:{_ESCAPE}|[^\\\[\]])++\]|\(\?i\)|{_GROUP}|\{{\d+(?:,\d*)?\}}|[^\\\[({{]", re.DOTALL
)
_ASCII = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}


def whole_match(pattern: str) -> str | None:
    """A regex for the texts in which `pattern` is found. None if it has a lookaround or the like."""
    parts = _PART.findall(pattern)
    if "".join(parts) != pattern:
        return None
    flags = parts.pop(0) if parts[:1] == ["(?i)"] else ""
    parts = _unanchored(parts)
    if "^" in parts or "$" in parts:
        return None
    return flags + re.sub(r"(?s)\\.", lambda match: _ASCII.get(match[0], match[0]), "".join(parts))


def _unanchored(parts: list[str]) -> list[str]:
    """Anchors remain where they do not stand at an end of the pattern."""
    options: list[list[str]] = [[]]
    depth, items = 0, [0]  # of each option: its parts and groups at the top level
    for part in parts:
        if part == "|" and not depth:
            options.append([])
            items.append(0)
        else:
            options[-1].append(part)
            items[-1] += not depth
            depth += (part[0] == "(" and part[-1] != ")") - (part == ")")
    result = []
    for option, count in zip(options, items, strict=True):
        if count == 1 and option[-1] == ")":
            result += ["|", option[0], *_unanchored(option[1:-1]), ")"]
        else:
            option = option[1:] if option[:1] == ["^"] else [ANYTHING, *option]
            result += ["|", *(option[:-1] if option[-1:] == ["$"] else [*option, ANYTHING])]
    return result[1:]
