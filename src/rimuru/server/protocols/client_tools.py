"""Tools that a protocol defines and the client runs. Their makers' models know them; ours must be told."""

import re
from collections.abc import Sequence

from rimuru.errors import RequestError
from rimuru.text.chat import Tool
from rimuru.text.fields import Json, notice_skipped

_TEXT, _WHOLE = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def _tool(name: str, description: str, required: Sequence[str], **properties: Json) -> Tool:
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(required)})


def _editor(purpose: str, more: Sequence[str], inserted: str, **properties: Json) -> Tool:
    """`inserted` names the parameter that holds the text of an `insert`."""
    description = (
        f"{purpose} `view` lists a folder or shows a file; `view_range` is a first and a last line. "
        "`create` writes `file_text`. `str_replace` changes `old_str`, which must occur exactly once, to "
        f"`new_str`. `insert` puts `{inserted}` after the line `insert_line`, where 0 is the top."
    )
    return _tool(
        "",
        description,
        ["command"] if "old_path" in properties else ["command", "path"],
        command=_TEXT | {"enum": ["view", "create", "str_replace", "insert", *more]},
        **dict.fromkeys(["path", "file_text", "old_str", "new_str", inserted], _TEXT),
        insert_line=_WHOLE,
        view_range={"type": "array", "items": _WHOLE},
        **properties,
    )


# By a pattern of their types, whose dates are versions. The first that matches counts.
_MESSAGES_TOOLS = {
    r"bash_\d+": _tool(
        "",
        "Runs `command` in a Bash session that keeps its state between calls. `restart` starts a new one.",
        [],
        command=_TEXT,
        restart={"type": "boolean"},
    ),
    r"text_editor_(20241022|20250124)": _editor("Reads and edits files.", ["undo_edit"], "new_str"),
    r"text_editor_20250429": _editor("Reads and edits files.", [], "new_str"),
    r"text_editor_\d+": _editor("Reads and edits files.", [], "insert_text"),
    r"memory_\d+": _editor(
        "Keeps notes between conversations, under /memories. `rename` moves `old_path` to `new_path`.",
        ["delete", "rename"],
        "insert_text",
        old_path=_TEXT,
        new_path=_TEXT,
    ),
}
# By their types. The parameters are the fields of a call's `action` or `operation`.
RESPONSES_TOOLS = {
    "shell": _tool(
        "shell",
        "Runs each of `commands` in a shell, and gives its output and exit code.",
        ["commands"],
        commands=_TEXTS,
        timeout_ms=_WHOLE,
        max_output_length=_WHOLE,
    ),
    "local_shell": _tool(
        "local_shell",
        'Runs a program. `command` is its name and its arguments, such as ["bash", "-lc", "ls"].',
        ["command"],
        command=_TEXTS,
        working_directory=_TEXT,
        timeout_ms=_WHOLE,
        env={"type": "object", "additionalProperties": _TEXT},
    ),
    "apply_patch": _tool(
        "apply_patch",
        "Creates, updates or deletes the file at `path`. To create one, start every line of `diff` with +. "
        "To update one, start each hunk with a line @@, and each of its lines with a space (kept), "
        "- (removed) or + (added). Give about three kept lines around a change, and no line numbers.",
        ["type", "path"],
        type=_TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
        path=_TEXT,
        diff=_TEXT,
    ),
}


def messages_tool(kind: str, name: str) -> Tool | None:
    for pattern, tool in _MESSAGES_TOOLS.items():
        if re.fullmatch(pattern, kind):
            return tool._replace(name=name)
    pass_over(kind)
    return None


def pass_over(kind: str) -> None:
    """For a tool that the model cannot be given. A client does without one that the server would have run."""
    if kind.startswith(("computer", "browser_toolset")):
        raise RequestError(
            f"The tool {kind[:60]!r} is not supported, since the model cannot be told its actions: "
            "take it out of tools, or declare it as a function",
            param="tools",
        )
    notice_skipped("hosted tool", kind)
