import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from rimuru import LLM, SamplingParams
from rimuru.errors import EngineError, RequestError, StartupError
from rimuru.outputs import Logprob
from rimuru.utils.units import GIB
from tests.support.scripted import BOS, EOS, ScriptedEngine, ScriptedSource, save_tokenizer, say, user


@pytest.fixture
def engines(monkeypatch):
    """The scripted engines that `LLM` has made."""
    made = []

    def open_engine(source, config):
        made.append(ScriptedEngine(source, config))
        return made[-1]

    monkeypatch.setattr("rimuru.llm.llm.open_model", ScriptedSource)
    monkeypatch.setattr("rimuru.llm.llm.open_engine", open_engine)
    return made


@pytest.fixture
def llm(tmp_path, engines):
    with LLM(save_tokenizer(tmp_path), device_memory="24GiB", pool_memory=4096) as llm:
        yield llm


def texts(results):
    return [result.outputs[0].text for result in results]


def test_a_sleeping_llm_wakes_when_told_or_asked_to_generate(tmp_path, engines):
    with LLM(save_tokenizer(tmp_path), enable_sleep_mode=True) as llm:
        with pytest.raises(RequestError, match="level is 3"):
            llm.sleep(3)
        for wake in (llm.wake_up, partial(llm.generate, say("hi"))):
            llm.sleep()
            assert engines[0].is_asleep
            wake()
            assert not engines[0].is_asleep


def test_importing_the_package_is_light():
    code = (
        "import sys; from rimuru import SamplingParams; print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_sizes_are_text_or_bytes(llm, engines):
    assert (engines[0].config.device_memory, engines[0].config.pool_memory) == (24 * GIB, 4096)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"swap": 4}, "no setting 'swap'"), ({"pool_memory": "24"}, "not a size")],
)
def test_a_bad_setting_is_named(tmp_path, settings, cause):
    with pytest.raises(StartupError, match=cause):
        LLM(tmp_path, **settings)


def test_every_form_of_prompt_is_answered_in_order(llm):
    ids = list(say("b").encode())
    results = llm.generate([say("long"), ids, {"prompt_token_ids": ids}, {"prompt": say("c")}])
    assert texts(results) == ["long", "b", "b", "c"]
    assert [result.prompt for result in results] == [say("long"), None, None, say("c")]
    assert results[0].prompt_token_ids == [BOS, *say("long").encode()]
    assert results[0].outputs[0].token_ids == [*b"long", EOS]
    for single in (say("b"), ids, {"prompt_token_ids": ids}):
        assert texts(llm.generate(single)) == ["b"]
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_parameters(llm, engines):
    each = [{}, {"max_tokens": 2}, {"stop": "bc"}, {"stop_token_ids": [ord("d")]}]
    results = llm.generate([say("abcd")] * 4, [SamplingParams(**fields) for fields in each], use_tqdm=False)
    assert [
        (out.text, out.finish_reason, out.stop_reason) for result in results for out in result.outputs
    ] == [
        ("abcd", "stop", None),
        ("ab", "length", None),
        ("a", "stop", "bc"),
        ("abc", "stop", ord("d")),
    ]


def test_a_stop_string_takes_the_request_out_of_the_engine(llm, engines):
    assert texts(llm.generate("forever;", SamplingParams(stop="aa", max_tokens=None))) == [""]
    assert not engines[0].running


def test_logprobs_are_by_token_id(llm):
    (plain,) = llm.generate(say("a"))[0].outputs
    assert (plain.logprobs, plain.cumulative_logprob) == (None, None)
    (scored,) = llm.generate(say("a"), SamplingParams(logprobs=1))[0].outputs
    assert scored.logprobs[0] == {ord("a"): Logprob(-2.0, 2, "a"), ord("x"): Logprob(-0.25, 1, "x")}
    assert scored.cumulative_logprob == -4.0


def test_chat_takes_one_conversation_or_several(llm):
    (result,) = llm.chat(user(say("a")), chat_template_kwargs={"opening": "So"})
    assert result.prompt == f"<s>[user]{say('a')}\n[assistant]So"
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == result.prompt
    assert texts(llm.chat([user(say("a")), user(say("b"))])) == ["a", "b"]


def test_a_refused_call_leaves_nothing_behind(llm, engines):
    changed = SamplingParams()
    changed.max_tokens = 0
    for prompts, params in (
        (["forever;", "refuse;"], None),
        (["forever;", [10**6]], None),
        ({"prompt": "a", "multi_modal_data": {"image": "data:,"}}, None),
        (["a", "b"], [SamplingParams()]),
        ("a", {"max_tokens": 3}),
        ("a", changed),
    ):
        with pytest.raises(RequestError):
            llm.generate(prompts, params)
        assert not engines[0].running
    assert texts(llm.generate(say("a"))) == ["a"]


def interrupt_inside_the_next_step(engine, presses):
    def step(emit):
        del engine.step
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return engine.step(emit)

    engine.step = step


def test_ctrl_c_waits_for_the_step_and_leaves_it_usable(llm, engines):
    interrupt_inside_the_next_step(engines[0], presses=1)
    with pytest.raises(KeyboardInterrupt):
        llm.generate("forever;")
    assert (engines[0].steps, engines[0].running) == (1, {})
    assert texts(llm.generate(say("a"))) == ["a"]


def test_a_second_ctrl_c_breaks_into_the_step_and_closes_it(llm, engines):
    interrupt_inside_the_next_step(engines[0], presses=2)
    with pytest.raises(KeyboardInterrupt):
        llm.generate("forever;")
    assert (engines[0].steps, engines[0].closed) == (0, True)


def test_a_program_that_ignores_ctrl_c_is_not_interrupted(llm, engines):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    interrupt_inside_the_next_step(engines[0], presses=2)
    assert texts(llm.generate(say("a"))) == ["a"]
    assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN


def test_a_failed_engine_is_closed_and_says_so(llm, engines):
    with pytest.raises(RuntimeError, match="scripted crash"):
        llm.generate("crash;")
    assert engines[0].closed
    with pytest.raises(EngineError, match="make a new one"):
        llm.generate("a")


def test_threads_take_turns(llm):
    words = [str(index) * 10 for index in range(8)]
    with ThreadPoolExecutor(4) as threads:
        assert (
            list(threads.map(lambda word: texts(llm.generate(say(word), use_tqdm=False))[0], words)) == words
        )


def test_the_prompt_that_is_refused_is_named(llm):
    with pytest.raises(RequestError, match=r"^Prompt at index 2: .*tokens"):
        llm.generate([[1], [2], [3] * 1_000_000, [4]])
    with pytest.raises(RequestError, match=r"^Conversation at index 1: "):
        llm.chat([user("a"), [{"content": "no role"}]])


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
        partial(default_dtype, torch.bfloat16),
    ],
    ids=["inference", "autocast", "device", "dtype"],
)
def test_the_callers_torch_modes_change_nothing(tiny, mode):
    def scores(llm):
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
        return llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs[0].cumulative_logprob

    with LLM(tiny()[0], pool_memory="4MiB") as plain:
        expected = scores(plain)
    with mode():
        llm = LLM(tiny()[0], pool_memory="4MiB")
    with llm:
        assert scores(llm) == pytest.approx(expected, rel=1e-5)
        with mode():
            assert scores(llm) == pytest.approx(expected, rel=1e-5)
