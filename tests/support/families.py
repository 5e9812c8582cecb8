"""Small chat templates with each family's habits, and the text in which each family calls `add` twice."""

import json
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from rimuru.text import deepseek_v4
from tests.support.scripted import save_tokenizer

PUBLISHED = Path(__file__).parents[3] / "shared" / "models" / "templates"
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
GLM_TAGS = (*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
GEMMA = ("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')

ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "note": {"type": "string"}},
        "required": ["a"],
    },
}
# A string that holds its own closing tag, and begins with indentation.
NOTE = "  é</tool_call>\n7"
ARGUMENTS = [{"a": 1}, {"a": 2, "note": NOTE}]

_ONE = '{"name": "add", "arguments": {"a": 1}}'
_SECOND = '{"a": 2, "note": "  é</tool_call>\\n7"}'
_TWO = f'{{"name": "add", "arguments": {_SECOND}}}'
_JSON_CALLS = f"<tool_call>\n{_ONE}\n</tool_call>\n<tool_call>\n{_TWO}\n</tool_call>"
_XML_CALLS = (
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n"
    f"<parameter=note>\n{NOTE}\n</parameter>\n</function>\n</tool_call>"
)
_GLM45_CALLS = (
    "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>\n"
    "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n"
    f"<arg_key>note</arg_key>\n<arg_value>{NOTE}</arg_value>\n</tool_call>"
)
_HARMONY_CALLS = (
    '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>'
    f"<|start|>assistant to=functions.add<|channel|>commentary json<|message|>{_SECOND}"
)

_JSON_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"
_XML_CALL = (
    "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
)
_GLM45_CALL = (
    "<tool_call>{{ call.function.name }}\n{% for key, value in call.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}</arg_value>\n{% endfor %}</tool_call>"
)
_MISTRAL_CALL = (
    "{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    "[TOOL_CALLS]{{ call | tojson }}"
)
_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}OPENING{% endif %}"


def _template(call, ending=""):
    """Like Qwen's, it raises on a late system message, and shows reasoning since the user last spoke."""
    reasoning = (
        "{% if message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "<think>{{ message.reasoning_content }}</think>{% endif %}"
    )
    return (
        "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for message in messages %}"
        "{% if message.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}"
        f"[{{{{ message.role }}}}]{reasoning if ending else ''}{{{{ message.content }}}}"
        f"{{% for call in message.tool_calls %}}{call}{{% endfor %}};;{{% endfor %}}"
        f"{{% if add_generation_prompt %}}[assistant]{ending}{{% endif %}}"
    )


class Family(NamedTuple):
    template: str | Path
    calls: str
    thought: str = ""  # how it reasons "hm"
    answer: str = ""  # what comes before its content
    to_calls: str = "\n"  # what comes between its content and its calls
    special: tuple = ()
    plain: tuple = ()

    def save(self, folder, words=()):
        template = self.template.read_text() if isinstance(self.template, Path) else self.template
        return save_tokenizer(folder, template, self.special, self.plain, words)

    def reply(self):
        """It reasons "hm" if it can, says "Adding." and makes its calls."""
        return f"{self.thought}{self.answer}Adding.{self.to_calls}{self.calls}"


_qwen3 = Family(
    _template(_JSON_CALL, _OFF.replace("OPENING", "")), _JSON_CALLS, "<think>\nhm\n</think>\n\n", plain=TAGS
)
_qwen35 = Family(
    _template(_XML_CALL, _OFF.replace("OPENING", "<think>\n")), _XML_CALLS, "hm\n</think>\n\n", plain=TAGS
)
_instruct = Family(_template(_JSON_CALL), _JSON_CALLS, plain=TAGS)
_glm45 = Family(
    _template(_GLM45_CALL, "{{ '\\n<think></think>' if enable_thinking is false }}"),
    _GLM45_CALLS,
    "\n<think>hm</think>\n",
    plain=GLM_TAGS,
)
_glm47 = Family(
    _template(_GLM45_CALL.replace("\n", ""), "{{ '</think>' if enable_thinking is false else '<think>' }}"),
    _GLM45_CALLS.replace("\n<", "<"),
    "hm</think>",
    to_calls="",
    plain=GLM_TAGS,
)
_gpt_oss = Family(
    "{{ tools | tojson }} Reasoning: {{ reasoning_effort }}{% for message in messages %}"
    "<|start|>{{ message.role }}<|channel|>{{ message.thinking }}<|message|>{{ message.content }}"
    "{{ message.tool_calls[0] | tojson if message.tool_calls }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    _HARMONY_CALLS,
    "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
    "<|end|><|start|>assistant",
    special=HARMONY,
)
_MINIMAX_CALLS = (
    '<minimax:tool_call>\n<invoke name="add">\n<parameter name="a">1</parameter>\n</invoke>\n'
    '<invoke name="add">\n<parameter name="a">2</parameter>\n'
    f'<parameter name="note">{NOTE}</parameter>\n</invoke>\n</minimax:tool_call>'
)
_minimax = Family(
    _template(_JSON_CALL.replace("tool_call", "minimax:tool_call"), "<think>\n"),
    _MINIMAX_CALLS,
    "hm\n</think>\n\n",
    plain=(*TAGS[:2], "<minimax:tool_call>", "</minimax:tool_call>"),
)
_gemma4 = Family(
    "{% if tools %}[tools]{{ tools }}{% endif %}{% for message in messages %}"
    "<|turn>{{ message.role | replace('assistant', 'model') }}\n"
    "{% if message.reasoning and message.tool_calls %}"
    "<|channel>thought\n{{ message.reasoning }}\n<channel|>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}<|tool_call>{{ call.function }}<tool_call|>{% endfor %}"
    "<turn|>{% endfor %}{% if add_generation_prompt %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}",
    f'<|tool_call>call:add{{a:1}}<tool_call|><|tool_call>call:add{{a:2,note:<|"|>{NOTE}<|"|>}}<tool_call|>',
    "<|channel>thought\nhm\n<channel|>",
    to_calls="",
    special=GEMMA,
)


def wide(text):
    """With the bars and spaces of DeepSeek's tokens."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


def dsml(*calls, name="add"):
    def parameter(key, value):
        is_text = isinstance(value, str)
        opening = wide(f'<|DSML|parameter name="{key}" string="{json.dumps(is_text)}">')
        return opening + (value if is_text else json.dumps(value)) + wide("</|DSML|parameter>\n")

    invocations = (
        wide(f'<|DSML|invoke name="{name}">\n')
        + "".join(starmap(parameter, call.items()))
        + wide("</|DSML|invoke>\n")
        for call in calls
    )
    return wide("<|DSML|tool_calls>\n") + "".join(invocations) + wide("</|DSML|tool_calls>")


def deepseek_v3(*calls, name="add", fenced=False):
    form = f"function<|tool~sep|>{name}\n```json\n@\n```" if fenced else f"{name}<|tool~sep|>@"
    texts = (
        wide(f"<|tool~call~begin|>{form}<|tool~call~end|>").replace("@", json.dumps(call, ensure_ascii=False))
        for call in calls
    )
    return wide("<|tool~calls~begin|>") + ("\n" * fenced).join(texts) + wide("<|tool~calls~end|>")


_THINKS = "{% set enable_thinking = enable_thinking | default(true) %}"  # as the other families do unasked
_deepseek_v4 = Family(
    _THINKS + deepseek_v4.template(),
    dsml(*ARGUMENTS),
    "hm</think>",
    to_calls="\n\n",
    special=(wide("|DSML|"),),
    plain=TAGS[:2],
)
# Like the releases', these show no tools. The first takes arguments as text, and the second shows no calls.
_deepseek_v31 = Family(
    wide(
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% if message.tool_calls %}"
        "<|tool~calls~begin|>{% for call in message.tool_calls %}<|tool~call~begin|>{{ call.function.name }}"
        "<|tool~sep|>{{ call.function.arguments }}<|tool~call~end|>{% endfor %}<|tool~calls~end|>{% endif %}"
        ";;{% endfor %}[assistant]"
    ),
    deepseek_v3(*ARGUMENTS),
    plain=tuple(
        wide(f"<|tool~{name}|>") for name in ("calls~begin", "calls~end", "call~begin", "call~end", "sep")
    ),
)
_deepseek_v3 = _deepseek_v31._replace(
    template=wide("{# <|tool~calls~begin|> ``` #}")
    + "{% for message in messages %}[{{ message.role }}]{{ message.content }};;{% endfor %}[assistant]",
    calls=deepseek_v3(*ARGUMENTS, fenced=True),
)

FAMILIES = {
    "qwen3": _qwen3,
    "qwen3.5": _qwen35,
    "qwen3-next, granite 4": _instruct,
    "gpt-oss": _gpt_oss,
    "glm-4.5": _glm45,
    "glm-4.7": _glm47,
    "gemma 4": _gemma4,
    "minimax-m2": _minimax,
    "deepseek-v4": _deepseek_v4,
    "deepseek-v3.1": _deepseek_v31,
    "deepseek-v3": _deepseek_v3,
    "granite 3": Family(
        "{% if tools %}Use <|tool_call|> with {{ tools | tojson }}{% endif %}"
        "{% for message in messages %}[{{ message.role }}]{{ message.content }};;{% endfor %}[assistant]",
        f"<|tool_call|>[{_ONE}, {_TWO}]",
        special=("<|tool_call|>",),
    ),
    "mixtral 8x22b": Family(
        _template(_MISTRAL_CALL), f"[TOOL_CALLS] [{_ONE}, {_TWO}]", special=("[TOOL_CALLS]",)
    ),
    "mixtral 8x7b": Family(
        "{% for message in messages %}{% if message.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{{ message.content }};;{% endfor %}",
        _JSON_CALLS,
    ),
    "qwen1.5": Family(
        "{% for message in messages %}[{{ message.role }}]{{ message.content }};;{% endfor %}[assistant]",
        _JSON_CALLS,
    ),
    "published qwen3": _qwen3._replace(template=PUBLISHED / "Qwen3.jinja"),
    "published qwen3.5": _qwen35._replace(template=PUBLISHED / "Qwen3.5.jinja"),
    "published qwen3.6": _qwen35._replace(template=PUBLISHED / "Qwen3.6.jinja"),
    "published qwen3 instruct": _instruct._replace(template=PUBLISHED / "Qwen3-Instruct-2507.jinja"),
    "published glm-4.5": _glm45._replace(template=PUBLISHED / "GLM-4.5.jinja"),
    "published glm-4.7": _glm47._replace(template=PUBLISHED / "GLM-4.7-Flash.jinja"),
    "published glm-5": _glm47._replace(template=PUBLISHED / "GLM-5.2.jinja"),
    "published nemotron nano": _qwen35._replace(template=PUBLISHED / "Nemotron-3-Nano.jinja"),
    "published nemotron": _qwen35._replace(template=PUBLISHED / "Nemotron-3-Super.jinja"),
    "published gpt-oss": _gpt_oss._replace(template=PUBLISHED / "gpt-oss.jinja"),
    "published gemma 4": _gemma4._replace(
        template=PUBLISHED / "google-gemma-4-31B-it.jinja",
        special=(*GEMMA, "<|tool_response>"),
    ),
}
