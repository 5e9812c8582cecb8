"""CUDA's current device belongs to a thread, so an engine must enter its own. The cards here are fakes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from rimuru import LLM, SamplingParams
from rimuru.engine import engine as engine_module
from rimuru.engine.runner.graphs import DecodeGraphs


class Current(threading.local):
    card = 0

    def exchange(self, card):
        before = self.card
        self.card = before if card < 0 else card
        return before


class OnSecondCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def get_device(self):
        return 1


def test_calls_from_another_thread_run_on_the_engines_card_and_leave_the_threads_own(tiny, monkeypatch):
    llm, current, cards = LLM(tiny()[0], device="cpu", pool_memory=8 << 20), Current(), []
    engine = llm._engine
    pool = engine._runner.cache.pool
    pool.bytes = pool.bytes.as_subclass(OnSecondCard)
    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, current.exchange)

    def note(owner, name):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: cards.append((name, current.card)) or call(*given))

    for name in ("rearrange", "launch", "finish", "dismiss"):
        note(engine._runner, name)
    note(engine_module, "download")

    def use():
        llm.generate([{"prompt_token_ids": [5]}], SamplingParams(max_tokens=2), use_tqdm=False)
        engine.peek()
        llm.close()
        return current.card

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(use).result() == 0
    assert set(cards) == {(name, 1) for name in ("rearrange", "launch", "finish", "download", "dismiss")}


def test_each_card_captures_on_a_stream_of_its_own():
    fakes = dict.fromkeys(("CUDAGraph", "graph", "graph_pool_handle", "current_device"), mock.DEFAULT)
    with mock.patch.multiple(torch.cuda, Stream=lambda card: f"stream of {card}", **fakes) as cuda:
        for card in (101, 102):  # no real card has these numbers, so their streams may stay cached
            cuda["current_device"].return_value = card
            DecodeGraphs(lambda shape: None, [1])
            assert cuda["graph"].call_args.kwargs.get("stream") == f"stream of {card}"
