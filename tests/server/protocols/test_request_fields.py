"""A field does the same in every protocol, under each of its names."""

import json

import pytest

from tests.support.families import ADD
from tests.support.protocols import AGENT, CHAT, MESSAGES, PROTOCOLS, RESPONSES, SCRIPT, told, whole
from tests.support.scripted import BOS, LIMITS, client_of, launched_scripted, say


class Completions:
    path = "/v1/completions"

    def body(self, order, **fields):
        return {"prompt": order, "max_tokens": 9000, **fields}

    def reduced(self, answer):
        (choice,), usage = answer["choices"], answer["usage"]
        return [("content", choice["text"])], None, (usage["prompt_tokens"], usage["completion_tokens"])


COMPLETIONS = Completions()
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.path)
each_route = pytest.mark.parametrize(
    "protocol", [COMPLETIONS, *PROTOCOLS], ids=lambda protocol: protocol.path
)

SCHEMA = {"type": "null"}
FORM = {"json": '{"type":"null"}'}
GBNF = 'root ::= "yes" | "no"'


def reply(client, protocol, order, **fields):
    parts, _, (_, tokens) = protocol.reduced(whole(client, protocol, protocol.body(order, **fields)))
    return parts, tokens


@each_route
def test_sampling_fields_reach_the_engine(agent, protocol):
    fields = {
        "temperature": 0.5,
        "top_p": 0.5,
        "top_k": 5,
        "min_p": 0.5,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.5,
        "logit_bias": {"5": 0.5},
        "allowed_token_ids": [5, 6],
        "seed": 5,
        "min_tokens": 5,
        "stop_token_ids": [BOS],
        "thinking_token_budget": 5,
    }
    given = told(agent, protocol, protocol.body("tell;", **fields))
    assert {name: given[name] for name in fields} == fields


@each_route
def test_llama_cpps_name_for_the_repetition_penalty(agent, protocol):
    assert told(agent, protocol, protocol.body("tell;", repeat_penalty=1.5))["repetition_penalty"] == 1.5
    both = protocol.body("tell;", repeat_penalty=1.5, repetition_penalty=1.2)
    assert agent.post(protocol.path, json=both).status_code == 400


@each_route
def test_every_name_of_the_limit_on_tokens_counts(agent, protocol):
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"):
        assert reply(agent, protocol, say("abcdef"), **{name: 3})[1] == 3, name
    assert reply(agent, protocol, say("abcdef"), n_predict=-1, max_tokens=5, max_output_tokens=4)[1] == 4


@each_route
def test_fields_about_the_replys_end_and_text(agent, protocol):
    for fields, text in [
        ({"stop": "c"}, "ab"),
        ({"stop_sequences": ["c"]}, "ab"),
        ({"stop": "b", "stop_sequences": ["c"]}, "a"),
        ({"stop": "c", "include_stop_str_in_output": True}, "abc"),
        ({"skip_special_tokens": False}, "abc<s>d"),
    ]:
        assert reply(agent, protocol, say("abc", BOS, "d"), **fields)[0] == [("content", text)], fields
    assert reply(agent, protocol, say("a"), ignore_eos=True, max_tokens=5)[1] == 5


@each_route
def test_every_way_to_ask_for_a_form_reaches_the_engine(client, protocol):
    for fields, form in [
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, FORM),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, FORM),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, FORM),
        ({"text": {"format": {"schema": SCHEMA}}}, FORM),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, FORM),
        ({"output_format": {"type": "json_schema", "schema": SCHEMA}}, FORM),
        ({"structured_outputs": {"json": SCHEMA}}, FORM),
        ({"guided_json": SCHEMA}, FORM),
        ({"json_schema": SCHEMA, "grammar": ""}, FORM),
        ({"guided_regex": ".*"}, {"regex": ".*"}),
        ({"guided_choice": ["a"]}, {"choice": ["a"]}),
        ({"guided_grammar": GBNF}, {"grammar": GBNF}),
        ({"grammar": GBNF}, {"grammar": GBNF}),
    ]:
        # Cut short of its end, the reply is not checked against the form.
        body = protocol.body("tell;", tools=None, ignore_eos=True, max_tokens=2000, **fields)
        given = told(client, protocol, body)["structured_outputs"]
        assert form.items() <= (given or {}).items(), fields
    two = client.post(protocol.path, json=protocol.body("tell;", grammar=GBNF, json_schema=SCHEMA))
    assert (two.status_code, "one of json_schema, grammar" in two.text) == (400, True)


@each_route
def test_a_salt_parts_the_cache(agent, protocol):
    salts = [
        told(agent, protocol, protocol.body("tell;", cache_salt=salt)).get("cache_salt")
        for salt in (None, "first", "second", "first")
    ]
    assert (len(set(salts)), salts[1]) == (3, salts[3])


@each_protocol
def test_every_name_of_the_thinking_budget_reaches_the_engine(agent, protocol):
    for fields in (
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"thinking_token_budget": 1024},
        {"thinking_budget": 1024},
        {"reasoning": {"max_tokens": 1024}, "thinking_token_budget": 2000},
    ):
        given = told(agent, protocol, protocol.body("tell;", **fields))
        assert given.get("thinking_token_budget") == 1024, fields


@each_protocol
def test_every_switch_of_thinking_works(agent, protocol):
    def is_off(**fields):
        prompt = told(agent, protocol, protocol.body("tell;", **{"thinking": None} | fields))["prompt"]
        return prompt.endswith("</think>\n\n")

    assert is_off(enable_thinking=False, thinking={"type": "adaptive"})
    assert is_off(reasoning={"enabled": False}, thinking={"type": "adaptive"})
    assert is_off(reasoning_effort="none", thinking={"type": "adaptive"})
    assert is_off(reasoning={"effort": "none"}, thinking={"type": "adaptive"})
    assert is_off(output_config={"effort": "none"}, thinking={"type": "adaptive"})
    assert is_off(thinking={"type": "disabled"})
    assert not is_off(enable_thinking=True)
    assert not is_off(reasoning={"enabled": True})
    assert not is_off(reasoning_effort="low")


@each_protocol
def test_fields_about_the_prompt(agent, protocol):
    def prompt(**fields):
        return told(agent, protocol, protocol.body("tell;") | fields)["prompt"]

    assert "First.\n\nSecond." in prompt(system="First.", instructions="Second.")
    assert prompt(add_generation_prompt=False).endswith("tell;;;")
    turns = "input" if protocol is RESPONSES else "messages"
    begun = [*protocol.body("tell;")[turns], {"role": "assistant", "content": "Ni"}]
    assert prompt(continue_final_message=True, **{turns: begun}).endswith("Ni")
    parts, _ = reply(agent, protocol, say(SCRIPT), parallel_tool_calls=False)
    assert [kind for kind, _ in parts].count(ADD["name"]) == 1


@each_protocol
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}], ids=str)
def test_reasoning_can_be_left_out_of_the_reply(agent, protocol, fields):
    body = protocol.body(say(AGENT.thought, "Yes."), **fields)
    for answer in (whole(agent, protocol, body), protocol.streamed(agent, body)):
        assert protocol.reduced(answer)[0] == [("content", "Yes.")]


@each_route
@pytest.mark.parametrize("length", [100, 1_000_000])
def test_a_prompt_can_be_cut_to_its_last_tokens(agent, protocol, length):
    full = told(agent, protocol, protocol.body("x" * 100 + "tell;"))["prompt"]
    body = protocol.body("x" * length + "tell;", truncate_prompt_tokens=40)
    assert told(agent, protocol, body)["prompt"] == full[-40:]


def test_a_prompt_can_be_cut_to_what_fits_beside_its_reply(agent):
    body = {"prompt": [97] * (LIMITS.pool_tokens + 5), "truncate_prompt_tokens": -1, "max_tokens": 3}
    assert whole(agent, COMPLETIONS, body)["usage"]["total_tokens"] == LIMITS.pool_tokens
    unlimited = whole(agent, COMPLETIONS, body | {"prompt": say(), "max_tokens": 10**9})
    assert unlimited["usage"]["prompt_tokens"] == len(say()) + 1
    refused = agent.post(COMPLETIONS.path, json=body | {"truncate_prompt_tokens": 0})
    assert refused.json()["error"]["param"] == "truncate_prompt_tokens"


def test_messages_takes_a_limit_of_no_tokens(agent):
    body = MESSAGES.body(say("a"), max_tokens=0)
    count = agent.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    for answer in (whole(agent, MESSAGES, body), MESSAGES.streamed(agent, body)):
        assert MESSAGES.reduced(answer) == ([], "max_tokens", (count, 0))
    assert MESSAGES.cached(whole(agent, MESSAGES, body)) == count - 1


def test_the_checkpoints_limit_on_tokens_is_only_a_default(tmp_path):
    (AGENT.save(tmp_path) / "generation_config.json").write_text(json.dumps({"max_new_tokens": 12}))
    with launched_scripted(tmp_path) as server, client_of(server.wait_until_healthy()) as client:
        for protocol in (COMPLETIONS, *PROTOCOLS):
            assert reply(client, protocol, "forever;", max_tokens=15, max_output_tokens=15)[1] == 15
        assert [reply(client, CHAT, "forever;", min_tokens=least)[1] for least in (0, 14)] == [12, 14]


def test_a_refused_prompt_of_a_list_is_named(client):
    refused = client.post(COMPLETIONS.path, json={"prompt": [[1], [2], [LIMITS.vocab_size]]})
    assert refused.json()["error"]["message"].startswith("Prompt at index 2: ")


def test_detokenize_can_skip_special_tokens(client):
    bodies = [{"tokens": [BOS, 97], "skip_special_tokens": skips} for skips in (None, False, True)]
    assert [client.post("/detokenize", json=body).json()["prompt"] for body in bodies] == [
        "<s>a",
        "<s>a",
        "a",
    ]
