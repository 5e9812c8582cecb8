"""A chat template for DeepSeek-V4, whose releases have a Python encoder in its place.

The markup is written here. The fixed sentences that the model was trained on differ by release, so they come
from the string constants in its encoder, which is parsed and never run.
"""

import ast
import contextlib
import json
import logging
from importlib import resources
from pathlib import Path
from typing import Any

from rimuru.checkpoint import file_names as names
from rimuru.checkpoint.json_files import read_object
from rimuru.errors import StartupError
from rimuru.text.escaping import END_THINK, THINK
from rimuru.text.syntax import DSML
from rimuru.utils.units import MIB, format_size

logger = logging.getLogger(__name__)

MAX_ENCODER_BYTES = MIB

_SCHEMAS = "{tool_schemas}"
_PLACEHOLDERS = {"{dsml_token}": DSML, "{thinking_start_token}": THINK, "{thinking_end_token}": END_THINK}
_OWN_INSTRUCTIONS = f"""## Tools

To use tools, finish any reasoning and then write a block like this, with an invoke for each call:

<{DSML}tool_calls>
<{DSML}invoke name="TOOL">
<{DSML}parameter name="A_STRING" string="true">the text as it is</{DSML}parameter>
<{DSML}parameter name="ANY_OTHER_VALUE" string="false">its JSON</{DSML}parameter>
</{DSML}invoke>
</{DSML}tool_calls>

These are the tools, one on each line. Keep to their names and schemas.

{_SCHEMAS}
"""


def own_templates(folder: Path) -> dict[str, str]:
    """As `checkpoint_templates`. Empty for any other family."""
    if read_object(folder / names.CONFIG).get("model_type") != "deepseek_v4":
        return {}
    constants = _constants(folder / names.DEEPSEEK_ENCODER)
    instructions = constants.get("TOOLS_TEMPLATE")
    if not isinstance(instructions, str) or _SCHEMAS not in instructions:
        instructions = _OWN_INSTRUCTIONS
        logger.warning(
            "The model's own wording for tools and for efforts of reasoning is not in %s, so Rimuru "
            "describes tools itself: copy that file from DeepSeek's release, or give --chat-template",
            folder / names.DEEPSEEK_ENCODER,
        )
    # The first release has a sentence for its highest effort alone.
    efforts = constants.get(
        "REASONING_EFFORT_PROMPTS", {"high": "", "max": constants.get("REASONING_EFFORT_MAX")}
    )
    is_table = isinstance(efforts, dict) and all(
        isinstance(each, str) for each in (*efforts, *efforts.values())
    )
    return {"default": template(instructions, efforts if is_table else {})}


def template(instructions: str = _OWN_INSTRUCTIONS, efforts: dict[str, str] | None = None) -> str:
    """`efforts` has the text that begins the prompt, by level."""
    for placeholder, text in _PLACEHOLDERS.items():
        instructions = instructions.replace(placeholder, text)
    before, _, after = instructions.partition(_SCHEMAS)
    values = {"tools_before": before, "tools_after": after, "efforts": efforts or {}}
    settings = (
        f"{{%- set {name} = {json.dumps(each, ensure_ascii=False)} -%}}" for name, each in values.items()
    )
    return "".join(settings) + (resources.files("rimuru.text") / "deepseek_v4.jinja").read_text("utf-8")


def _constants(path: Path) -> dict[str, Any]:
    """The literals that a module assigns at its top level. Empty where there is no such file."""
    if not path.is_file():
        return {}
    try:
        if path.stat().st_size > MAX_ENCODER_BYTES:
            raise ValueError(f"it is over {format_size(MAX_ENCODER_BYTES)}")
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise StartupError(
            f"{path} cannot be read ({error}): replace it with an intact copy, or give --chat-template"
        ) from None
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    constants[name] = ast.literal_eval(value)
    return constants
