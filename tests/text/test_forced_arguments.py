"""In every syntax, a forced call's grammar takes its schema's values, in any order, and no others."""

import functools
import json
import logging

import pytest

from rimuru.errors import RequestError
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.support.families import FAMILIES, deepseek_v3, dsml
from tests.support.scripted import LIMITS
from tests.support.speaking import allows, chat_with, object_of

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
CAT = object_of(["kind", "lives"], kind={"const": "cat"}, lives=INTEGER)
DOG = object_of(["kind"], kind={"const": "dog"}, trick=TEXT)
LIST = {"$defs": {"list": {"type": "array", "items": INTEGER}}}


def one(schema):
    return object_of(["a"], a=schema)


def values(*each):
    return [{"a": value} for value in each]


# The parameters, arguments that fit, and arguments that do not.
CASES = {
    "root oneOf": (
        {"oneOf": [CAT, {"$ref": "#/$defs/dog"}], "$defs": {"dog": DOG}},
        [{"lives": 9, "kind": "cat"}, {"kind": "dog", "trick": "sit"}],
        [{}, {"kind": "dog", "lives": 9}],
    ),
    "root $ref": ({"$ref": "#/$defs/cat", "$defs": {"cat": CAT}}, [{"kind": "cat", "lives": 1}], [{}]),
    "const": (one({"const": "on"}), values("on"), values("off", "on ")),
    "$ref to a property": (
        object_of(["a"], origin=object_of(["x"], x=INTEGER), a={"$ref": "#/properties/origin"}),
        values({"x": 1}),
        values({"y": 1}),
    ),
    "order": (
        object_of(["a", "c"], a=INTEGER, b=TEXT, c=TEXT),
        [{"c": "x", "b": "", "a": 1}, {"c": "x", "a": 1}, {"a": 1, "b": "y\n<z>", "c": "x"}],
        [{"c": "x", "b": ""}, {"a": 1, "c": "x", "d": "x"}],
    ),
    "length": (one(TEXT | {"minLength": 2, "maxLength": 3}), values("ab", "é\né"), values("a", "abcd")),
    "pattern": (
        one(TEXT | {"pattern": r"^\d+/x$|(^y)|z"}),
        values("12/x", "yes", "azb"),
        values("1/xa", "ay"),
    ),
    "long": (one({"type": ["string", "null"], "maxLength": 50_000}), values("a\n<b>", None), []),
    "as good as unbounded": (one(TEXT | {"maxLength": 2**63 - 1}), values("a"), []),
    "format": (one(TEXT | {"format": "date"}), values("2024-02-09"), values("today")),
    "optional enum": (
        one({"anyOf": [{"enum": ["red", "blue"]}, {"type": "null"}]}),
        values("red", None),
        values("green"),
    ),
    "text or number": (
        one({"anyOf": [TEXT | {"maxLength": 2}, INTEGER | {"minimum": 10}]}),
        values("5x", 100),
        values(5, "abc"),
    ),
    "text or anything": (
        one({"type": ["string", "null", "integer", "array", "object"], "minimum": 10, "items": INTEGER}),
        values("5x", "nullable", "[a]", "{a}", "", None, 100, [1, 2], [], {"k": [1]}),
        values(5, ["x"]),
    ),
    "free keys": ({"additionalProperties": INTEGER}, [{}, {"x": 1, "y": 2}], [{"x": "no"}]),
    "recursion": (
        object_of(name=TEXT, a={"anyOf": [{"$ref": "#"}, {"enum": ["end"]}]}),
        values({"a": {"name": "x"}}, "end"),
        values({"b": 1}),
    ),
    "oneOf behind a $ref": (
        one({"oneOf": [INTEGER, {"$ref": "#/$defs/list"}]}) | LIST,
        values(1, [1, 2]),
        values(["x"]),
    ),
    "propertyNames": (
        one({"type": "object", "propertyNames": TEXT, "additionalProperties": INTEGER}),
        values({"x": 1}),
        values({"x": "y"}),
    ),
    "open range": (
        one({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}),
        values(0.001, 0.5),
        values(0, 0.6),
    ),
    "int64": (one(INTEGER | {"minimum": 0, "maximum": 2**63 - 1}), values(1234567890123456789), values(-1)),
    "older drafts": (
        one(
            {
                "type": "array",
                "items": [INTEGER | {"minimum": 0, "exclusiveMinimum": True}],
                "additionalItems": False,
            }
        ),
        values([1]),
        values([0], [1, 1]),
    ),
    "counted items": (
        one({"type": "array", "prefixItems": [TEXT], "items": INTEGER, "minItems": 2, "maxItems": 3}),
        values(["x", 1], ["", 1, 2]),
        values([], ["x"], [1, 1], ["x", 1, 2, 3]),
    ),
    "listed containers": (one({"enum": [[1, "x"], {"k": None}]}), values([1, "x"], {"k": None}), values([1])),
    "many": (
        object_of(["p3", "p99"], **{f"p{index}": INTEGER for index in range(100)}),
        [{"p3": 1, "p70": 1, "p99": 1}],
        [{"p3": 1}],
    ),
    "many, all optional": (
        object_of(**{f"p{index}": INTEGER for index in range(130)}),
        [{}, {"p3": 1}, {"p129": 1}, {"p3": 1, "p129": 1}],
        [{"p130": 1}],
    ),
}
UNHELD = {
    "pattern": ({"type": "array", "items": TEXT | {"pattern": "^(?!-)[a-z-]+$"}}, ["a"], [1]),
    "pattern of text": (TEXT | {"pattern": r"\bword", "maxLength": 2}, "a", "abc"),
    "uniqueItems": ({"type": "array", "uniqueItems": True, "items": TEXT}, ["a"], [1]),
    "propertyNames": ({"type": "object", "propertyNames": {"enum": ["x"]}}, {"x": 1}, []),
    "oneOf": ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, []),
    "enum": (INTEGER | {"enum": [1234567890123456789]}, 1234567890123456789, []),
    "$ref": ({"$ref": "other.json", "type": "array"}, [], {}),
}


def tagged(opening, member, closing):
    def write(arguments):
        texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in arguments.items()}
        return opening + "".join(member.format(*pair) for pair in texts.items()) + closing

    return write


def in_json(before, after):
    return lambda arguments: before + json.dumps(arguments, ensure_ascii=False) + after


def braced(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{braced(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(braced, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


WRITERS = {
    "gemma 4": lambda arguments: f"<|tool_call>call:f{braced(arguments)}<tool_call|>",
    "qwen3": in_json('<tool_call>\n{"name": "f", "arguments": ', "}\n</tool_call>"),
    "qwen3.5": tagged(
        "<tool_call>\n<function=f>", "\n<parameter={}>\n{}\n</parameter>", "\n</function>\n</tool_call>"
    ),
    "minimax-m2": tagged(
        '<minimax:tool_call>\n<invoke name="f">',
        '\n<parameter name="{}">{}</parameter>',
        "\n</invoke>\n</minimax:tool_call>",
    ),
    "deepseek-v4": functools.partial(dsml, name="f"),
    "deepseek-v3": functools.partial(deepseek_v3, name="f", fenced=True),
    "glm-4.7": tagged("<tool_call>f", "<arg_key>{}</arg_key><arg_value>{}</arg_value>", "</tool_call>"),
    "gpt-oss": in_json(
        "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>", ""
    ),
    "granite 3": in_json('<|tool_call|>[{"name": "f", "arguments": ', "}]"),
}


@pytest.fixture(scope="module", params=WRITERS)
def takes(request, tmp_path_factory):
    """`takes(chat)(arguments)` says whether the chat's grammar allows that call."""
    tokenizer = Tokenizer(FAMILIES[request.param].save(tmp_path_factory.mktemp("family")))
    prompter, write = Prompter(tokenizer, LIMITS), WRITERS[request.param]

    def takes(chat):
        grammar = prompter.exchange(chat).form.grammar
        return lambda arguments: allows(tokenizer, grammar, write(arguments))

    takes.text = lambda chat: functools.partial(allows, tokenizer, prompter.exchange(chat).form.grammar)
    takes.write = write
    return takes


@pytest.mark.parametrize("case", CASES)
def test_a_forced_call_takes_exactly_the_schema_s_values(takes, case):
    parameters, right, wrong = CASES[case]
    fits = takes(chat_with(parameters, strict=True))
    assert [each for each in right if not fits(each)] == []
    assert [each for each in wrong if fits(each)] == []


def test_where_a_union_leaves_the_type_of_bare_text_open_its_constants_come_first(takes):
    fits = takes(
        chat_with({"oneOf": [CAT, object_of(["kind"], kind={"const": "dog"}, lives=TEXT)]}, strict=True)
    )
    assert fits({"kind": "dog", "lives": "9"}) and fits({"kind": "cat", "lives": 9})
    assert fits({"lives": "9", "kind": "dog"}) == (takes.write({"a": "9"}) != takes.write({"a": 9}))


def test_no_argument_comes_twice(takes):
    text = takes.write({"a": 1, "Z": 2})
    fits = takes.text(chat_with(object_of(a=INTEGER, Z=INTEGER)))
    assert fits(text) and not fits(text.replace("Z", "a"))


@pytest.mark.parametrize("case", UNHELD)
def test_a_rule_that_no_grammar_holds_is_passed_over_unless_the_tool_is_strict(takes, case):
    schema, right, wrong = UNHELD[case]
    fits = takes(chat_with(one(schema)))
    assert fits({"a": right}) and not fits({"a": wrong})
    with pytest.raises((RequestError, AssertionError), match=r"cannot be enforced|look-?around"):
        takes(chat_with(one(schema), strict=True))({})


def test_a_rule_that_is_passed_over_is_logged_once(takes, caplog):
    pattern = f"(?={id(takes.write)})"
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            takes(chat_with(one(TEXT | {"pattern": pattern})))
    assert [pattern in record.getMessage() for record in caplog.records] == [True]


def test_a_strict_tool_that_is_not_forced_is_bound_wherever_a_call_begins(takes):
    fits, good, bad = takes.text(chat_with(one(INTEGER), True, "auto")), *map(takes.write, values(1, "x"))
    assert fits(good) and not fits(bad)
    if "<function=" in good:
        assert fits(good.replace("<tool_call>", "So:")) and not fits(bad.replace("<tool_call>", "So:"))
        assert fits(f"I write `<tool_call>` first.\n{good}\nDone.")


def test_a_schema_that_nests_without_bound_is_refused_by_name(takes):
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(2000)} | {"2000": INTEGER}
    doubling = {"allOf": [{"anyOf": [INTEGER, TEXT]}] * 20}
    for parameters in (object_of(a={"$ref": "#/$defs/0"}) | {"$defs": chain}, object_of(a=doubling)):
        with pytest.raises(RequestError, match=r"over (1024 forms|64 references)") as caught:
            takes(chat_with(parameters))
        assert caught.value.param == "tools"
