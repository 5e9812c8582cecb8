"""Ranks as users start them: by `rimuru serve`, by `torchrun` and by `LLM`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from rimuru import LLM, SamplingParams
from rimuru.engine.ranks import launcher
from rimuru.errors import EngineError, StartupError
from tests.support.serving import ROOT, Server, eventually, launched

SMALL = ("--device", "cpu", "--pool-memory", "64MiB", "--max-model-len", 4096)
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
END_SECONDS = 10


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def running(word, parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [child for child in children if is_alive(child) and word in " ".join(child.cmdline())]


def listening(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def completion(url, **body):
    response = httpx.post(
        f"{url}/v1/completions", json={"temperature": 0} | body, trust_env=False, timeout=120
    )
    return response.raise_for_status().json()["choices"][0]["text"].split()


def error_after(url, disturb):
    """The message that ends an open stream, and the time by which every process must have ended."""
    body = {"prompt": "t1", "max_tokens": 4000, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=60) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        disturb()
        deadline = time.monotonic() + END_SECONDS
        *_, last, _ = lines
    return json.loads(last.removeprefix("data: "))["error"]["message"], deadline


def assert_all_end(processes, deadline):
    eventually(lambda: not any(map(is_alive, processes)), deadline - time.monotonic())


def test_a_server_starts_its_ranks_idles_and_ends_with_any_of_them():
    """Known fault 19."""
    with launched("standin:tiny-hybrid", "-tp", 2, *SMALL) as server:
        url = server.wait_until_healthy().url
        everyone, (follower,) = server.children(), running(launcher.FOLLOWER, server.process.pid)
        assert listening(everyone) == {"127.0.0.1"}
        for rank in (follower, follower.parent()):
            rank.terminate()  # as a service manager does, which leaves the ending to the server
        assert completion(url, prompt="t5 t6", max_tokens=3) == ["t7", "t8", "t9"]
        eventually(lambda: max(rank.cpu_percent(0.5) for rank in (follower, follower.parent())) < 10)

        message, deadline = error_after(url, follower.kill)
        assert "Rank 1 was killed" in message
        assert_all_end([*everyone, psutil.Process(server.process.pid)], deadline)
        assert server.process.wait() == 1
        assert "Rank 1 was killed" in server.log.splitlines()[-1]


@contextmanager
def torchrun_node(node, port, log_path, *arguments):
    launcher = (
        f"torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [sys.executable, "-m", *launcher.split(), "-m", "rimuru", "serve", *map(str, arguments)]
    with log_path.open("ab") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    server = Server(process, log_path)
    try:
        yield server
    finally:
        for each in [*server.children(), process] if process.poll() is None else ():
            each.kill()
        process.wait()
        print(server.log)


def test_two_torchrun_nodes_serve_one_model_and_end_with_rank_0(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ("standin:tiny", "--tensor-parallel-size", 2, "--port", 0, *SMALL)
    with ExitStack() as stack:
        nodes = [stack.enter_context(torchrun_node(n, port, tmp_path / str(n), *arguments)) for n in (0, 1)]
        url = nodes[0].wait_until_healthy().url
        assert completion(url, prompt="t5 t6", max_tokens=3) == ["t7", "t8", "t9"]
        everyone = [*nodes[0].children(), *nodes[1].children()]
        assert listening(everyone) == {"127.0.0.1"}

        (leader,) = running("spawn_main", nodes[0].process.pid)
        message, deadline = error_after(url, leader.kill)
        assert "SIGKILL" in message
        assert_all_end(everyone, deadline)
        assert [node.process.wait(60) for node in nodes] == [1, 1]
        assert "Rank 0 was killed" in nodes[1].log


def test_an_llm_has_ranks_until_it_closes_or_one_is_killed(model):
    folder, prompts = model("hybrid")[0], ["the rain", "on the other end"]

    def tokens(llm):
        return [output.outputs[0].token_ids for output in llm.generate(prompts, GREEDY, use_tqdm=False)]

    settings = {"device": "cpu", "pool_memory": "8MiB"}
    with LLM(folder, **settings) as alone, LLM(folder, tensor_parallel_size=2, **settings) as llm:
        assert tokens(llm) == tokens(alone)
    assert not running(launcher.FOLLOWER)

    llm = LLM(folder, tensor_parallel_size=2, **settings)
    (follower,) = running(launcher.FOLLOWER)
    os.kill(follower.pid, signal.SIGKILL)
    with pytest.raises(EngineError, match="Rank 1 was killed"):
        tokens(llm)
    with pytest.raises(EngineError, match="closed, or its engine has failed"):
        tokens(llm)


def test_an_impossible_size_is_refused_before_any_rank_starts(model, monkeypatch):
    monkeypatch.delattr(launcher, "start_program")
    with pytest.raises(StartupError, match=r"--tensor-parallel-size is 3, but .*: use one of 1, 2, 4, 8$"):
        LLM(model("plain")[0], tensor_parallel_size=3)


@pytest.mark.real_model
@pytest.mark.skipif(
    "RIMURU_TEST_RANKS" not in os.environ, reason="loads Granite twice: set RIMURU_TEST_RANKS"
)
def test_granite_serves_on_two_ranks():
    with launched("ibm-granite/granite-3.1-1b-a400m-instruct", "-tp", 2, "--device", "cpu") as server:
        url = server.wait_until_healthy().url
        assert "Paris" in " ".join(completion(url, prompt="The capital of France is", max_tokens=6))
        everyone = server.children()
        os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(60) == 0
        eventually(lambda: not any(map(is_alive, everyone)))
        assert not re.search("Traceback|ERROR", server.log)
