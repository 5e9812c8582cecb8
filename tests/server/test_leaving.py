"""A client that leaves, on the real engine: a hybrid, so that it holds every kind of page."""

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.protocols import CHAT, KEYS, MESSAGES, RESPONSES
from tests.support.scripted import user
from tests.support.serving import eventually, held, launched, metric, open_request

CONTEXT = 1 << 16  # far more steps than `eventually` waits for
BODIES = {
    "/v1/completions": lambda text: {"prompt": text, "n": 2, "max_tokens": CONTEXT},
    CHAT.path: lambda text: {"messages": user(text), "n": 2},
    MESSAGES.path: lambda text: {"messages": user(text)},
    RESPONSES.path: lambda text: {"input": text},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny("qwen3_5_moe", folder, max_position_embeddings=CONTEXT)
    flags = ["--device", "cpu", "--pool-memory", "128MiB", "--api-key", KEYS[0]]
    with launched(folder, *flags, "--max-num-seqs", 2, "--max-num-batched-tokens", 2) as server:
        yield server.wait_until_healthy()
        assert "Traceback" not in server.log


def pages(server):
    return [metric(server.url, "rimuru:pool_bytes", KEYS[0], holder=kind) for kind in ("kv", "ssm", "conv")]


def generated(server):
    return metric(server.url, "vllm:generation_tokens_total", KEYS[0])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_its_pages_return_from_the_queue_from_prefill_and_from_decode(server, path, stream):
    def request(path, text):
        return open_request(
            server, path, BODIES[path](text) | {"stream": stream, "ignore_eos": True}, KEYS[0]
        )

    def all_return():
        eventually(lambda: held(server, KEYS[0]) == 0 and pages(server) == [0, 0, 0])

    choices, before = BODIES[path]("").get("n", 1), generated(server)
    with request(path, "7" * (CONTEXT - 100)):
        eventually(lambda: held(server, KEYS[0]) == choices and all(pages(server)))
    all_return()
    assert generated(server) == before

    with request(path, "a"):
        eventually(lambda: generated(server) > before + 2 * choices and all(pages(server)))
    all_return()

    with request(CHAT.path, "a"):  # its two choices take both places
        eventually(lambda: metric(server.url, "vllm:num_requests_running", KEYS[0]) == 2)
        with request(path, "b"):
            eventually(lambda: metric(server.url, "vllm:num_requests_waiting", KEYS[0]) == choices)
        eventually(lambda: held(server, KEYS[0]) == 2)
    all_return()
