"""Grammars that force tool calls."""

from collections.abc import Sequence

from rimuru.text.chat import Tool
from rimuru.text.grammar import ANY_TEXT, Grammar, arguments_schema
from rimuru.text.parameters import Parameter
from rimuru.text.syntax import JsonSyntax, Syntax, TaggedSyntax


def calls_rule(syntax: Syntax, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
    """Matches one call or more."""
    opener, closer = grammar.literal(syntax.openers[0]), grammar.literal(syntax.closer or "")
    if not isinstance(syntax, JsonSyntax):
        call = grammar.rule(*(_tagged_call(syntax, grammar, tool) for tool in tools))
        return grammar.repeated(grammar.rule(f"{opener} {call} {closer}"), syntax.separator, parallel)
    call = grammar.rule(*(_json_call(grammar, tool) for tool in tools))
    if syntax.closer is None:
        return grammar.rule(f'{opener} " "? "[" {grammar.repeated(call, ", ", parallel)} "]"')
    return grammar.repeated(grammar.rule(f'{opener} "\\n" {call} "\\n" {closer}'), "\n", parallel)


def _json_call(grammar: Grammar, tool: Tool) -> str:
    head = grammar.literal(f'{{"name": "{tool.name}", "arguments": ')
    return f'{head} {grammar.json(arguments_schema(tool), strict=tool.strict)} "}}"'


def _tagged_call(syntax: TaggedSyntax, grammar: Grammar, tool: Tool) -> str:
    schema = arguments_schema(tool)
    required, properties = schema.get("required"), schema.get("properties")
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    parts = [grammar.literal(tool.name.join(syntax.name))]
    closer = grammar.literal(syntax.value.after)
    for key, declared in properties.items() if isinstance(properties, dict) else ():
        declared = declared if isinstance(declared, dict) else {}
        words = declared.get("enum")
        if words and isinstance(words, list) and all(isinstance(word, str) for word in words):
            value = grammar.rule(*(grammar.literal(word + syntax.value.after) for word in words))
        elif "string" in Parameter(schema, key, {}).types:
            value = grammar.rule(f"{ANY_TEXT} {closer}", lazy=closer.startswith('"'))
        else:
            value = f"{grammar.json(definitions | declared, strict=tool.strict)} {closer}"
        head = grammar.literal(key.join(syntax.key) + syntax.value.before)
        parts.append(f"({head} {value})" + ("" if isinstance(required, list) and key in required else "?"))
    return " ".join([*parts, grammar.literal(syntax.end)])
