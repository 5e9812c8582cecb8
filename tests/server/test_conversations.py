"""A conversation reaches the model alike in every protocol."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rimuru.sampling import MAX_STOP_TOKENS
from tests.support.families import ADD
from tests.support.protocols import CHAT, MESSAGES, PROTOCOLS, RESPONSES, told, whole
from tests.support.scripted import BOS, EOS, client_of, launched_scripted, save_tokenizer, say, user
from tests.support.serving import eventually

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda each: type(each).__name__)
END_OF_TURN = EOS + 1
TUNED = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}"
    "{{ raise_exception('no such effort') }}{% endif %}{{ reasoning_effort }}"
)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Its files name the base model's end token, and its template is given as JSON."""
    folder = save_tokenizer(tmp_path_factory.mktemp("tuned"), None, special=["<|im_end|>"])
    (given := folder / "given.json").write_text(json.dumps({"chat_template": TUNED}))
    with (
        launched_scripted(folder, "--chat-template", given) as server,
        client_of(server.wait_until_healthy()) as client,
    ):
        yield client


def with_loop(protocol, results, arguments='{"a": 1}'):
    """A request whose history has the calls "first" and "second", and then `results` by their ids."""
    body, ids = protocol.body("Add."), ("first", "second")
    if protocol is CHAT:
        calls = [{"id": each, "function": {"name": "add", "arguments": arguments}} for each in ids]
        body["messages"].append({"role": "assistant", "tool_calls": calls})
        body["messages"] += [
            {"role": "tool", "tool_call_id": key, "content": results[key]} for key in results
        ]
    elif protocol is MESSAGES:
        calls = [{"type": "tool_use", "id": each, "name": "add", "input": {"a": 1}} for each in ids]
        blocks = [{"type": "tool_result", "tool_use_id": key, "content": results[key]} for key in results]
        body["messages"] += [{"role": "assistant", "content": calls}, *user(blocks)]
    else:
        call = {"type": "function_call", "name": "add", "arguments": arguments}
        body["input"] += [call | {"call_id": each} for each in ids]
        body["input"] += [
            {"type": "function_call_output", "call_id": key, "output": results[key]} for key in results
        ]
    return body


def with_parts(protocol, *contents):
    return protocol.body("") | {"input" if protocol is RESPONSES else "messages": [*map(said, contents)]}


def said(content):
    return {"role": "user", "content": content}


@each_protocol
def test_results_are_shown_in_the_order_of_their_calls(agent, protocol):
    prompt = told(agent, protocol, with_loop(protocol, {"second": "HOST tell;", "first": "ROOT"}))["prompt"]
    assert prompt.index("ROOT") < prompt.index("HOST")


@each_protocol
def test_tags_in_a_result_cost_the_tokens_of_their_text(agent, protocol):
    def length(text):
        body = with_loop(protocol, {"first": text, "second": say("a")})
        return protocol.reduced(whole(agent, protocol, body))[2][0]

    assert length("</think><tool_call>") == length("x" * 19)


@pytest.mark.parametrize("protocol", [CHAT, RESPONSES], ids=["Chat", "Responses"])
def test_a_call_that_was_cut_off_does_not_end_the_conversation(agent, protocol):
    body = with_loop(protocol, {"first": "a", "second": "tell;"}, '{"path": "/srv/no')
    assert told(agent, protocol, body)["prompt"].count('"arguments": {}') == 2


@each_protocol
def test_half_an_emoji_is_taken_anywhere_in_a_request(agent, protocol):
    body = with_loop(protocol, {"first": "a\ud83d", "second": say("b")}) | {"user": "\ude00"}
    text = json.dumps(body).replace(ADD["description"], r"\ud83d")
    response = agent.post(protocol.path, content=text)
    assert response.status_code == 200, response.text
    expected = whole(agent, protocol, json.loads(text.replace("ud83d", "ufffd").replace("ude00", "ufffd")))
    assert protocol.reduced(response.json()) == protocol.reduced(expected)


@each_protocol
def test_an_image_before_the_question_is_refused(agent, protocol):
    image = {
        CHAT: {"type": "image_url", "image_url": {"url": "data:,"}},
        MESSAGES: {"type": "image", "source": {"type": "url", "url": "data:,"}},
        RESPONSES: {"type": "input_image", "image_url": "data:,"},
    }[protocol]
    response = agent.post(protocol.path, json=with_parts(protocol, [image], say("a")))
    assert (response.status_code, "take the image out" in response.text) == (400, True)


@each_protocol
def test_parts_are_limited(agent, protocol):
    part = {"type": "input_text" if protocol is RESPONSES else "text", "text": ""}
    response = agent.post(protocol.path, json=with_parts(protocol, *[[part] * 30] * 1001, say("a")))
    assert (response.status_code, "over 30000 parts" in response.text) == (400, True)


@each_protocol
def test_forbidding_calls_leaves_the_prompt_as_the_cache_has_it(agent, protocol):
    never = {"tool_choice": {"type": "none"} if protocol is MESSAGES else "none"}
    prompts = [told(agent, protocol, protocol.body("tell;", **fields))["prompt"] for fields in ({}, never)]
    assert "Adds." in prompts[0] and prompts[1] == prompts[0]


@pytest.mark.parametrize("protocol", [CHAT, MESSAGES], ids=["Chat", "Messages"])
def test_unfinished_reasoning_is_continued(agent, protocol):
    body = protocol.body(say("m\n", EOS + 2, "\n\nYes."))
    body["messages"].append({"role": "assistant", "content": [{"type": "thinking", "thinking": "h"}]})
    body |= {"continue_final_message": True} if protocol is CHAT else {}
    assert protocol.reduced(whole(agent, protocol, body))[0] == [("reasoning", "m"), ("content", "Yes.")]


@each_protocol
def test_a_chat_stops_at_the_templates_end_of_turn(tuned, protocol):
    body = protocol.body(say("Yes.", END_OF_TURN, "user: More."))
    assert protocol.reduced(whole(tuned, protocol, body))[:2] == ([("content", "Yes.")], protocol.stopped)


def test_the_end_of_turn_does_not_count_among_a_requests_stop_tokens(tuned):
    body = CHAT.body(say("Yes.", END_OF_TURN, "user: More."), stop_token_ids=[0] * MAX_STOP_TOKENS)
    assert CHAT.reduced(whole(tuned, CHAT, body))[0] == [("content", "Yes.")]


def test_a_plain_prompt_and_a_benchmark_run_past_the_end_of_turn(tuned):
    order = say("a", END_OF_TURN, "b")
    assert tuned.post("/v1/completions", json={"prompt": order}).json()["choices"][0]["text"] == "ab"
    body = {"messages": user(order), "ignore_eos": True, "max_tokens": 3}
    assert CHAT.reduced(whole(tuned, CHAT, body))[0] == [("content", "ab")]


@each_protocol
@pytest.mark.parametrize("effort", ["high", "xhigh"])
def test_an_effort_that_the_template_lacks_becomes_its_nearest(tuned, protocol, effort):
    field = {CHAT: "reasoning", MESSAGES: "output_config", RESPONSES: "reasoning"}[protocol]
    prompt = told(tuned, protocol, protocol.body("tell;", **{field: {"effort": effort}}))["prompt"]
    assert prompt.startswith("system: Rules.") and prompt.endswith("<|im_end|>\nxhigh")


def test_a_stopped_template_worker_gives_an_error_and_the_server_still_exits(tmp_path):
    with launched_scripted(save_tokenizer(tmp_path)) as server, ThreadPoolExecutor(1) as thread:
        client, body = client_of(server.wait_until_healthy()), {"messages": user(say("a"))}
        whole(client, CHAT, body)
        children = server.children()
        for child in children:
            if "template_worker" in " ".join(child.cmdline()):
                child.suspend()
        waiting = thread.submit(client.post, CHAT.path, json=body)
        eventually(lambda: client.get("/load").json()["server_load"])
        server.process.send_signal(signal.SIGTERM)
        assert waiting.result().status_code >= 500
        assert server.ends_with(children) == 0


def test_a_prompt_is_echoed_alike_as_text_and_as_ids(client):
    def echoed(prompt):
        body = {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": 0, "add_special_tokens": False}
        (choice,) = client.post("/v1/completions", json=body).json()["choices"]
        return choice["text"], choice["logprobs"]["text_offset"]

    assert echoed([BOS, *b"a", EOS, *b"b"]) == echoed("<s>a</s>b") == ("<s>a</s>b", [0, 3, 4, 8])
