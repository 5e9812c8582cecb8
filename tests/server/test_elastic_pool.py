"""The pool as an operator sees it, through a real server on a tiny checkpoint."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.checkpoints import save_tiny
from tests.support.engines import pool_memory
from tests.support.serving import eventually, metric, serving


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The pool holds 20 of the 24 experts, or 8 of them and a few hundred tokens."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny("qwen3_moe", folder)
    with serving(folder, "--device", "cpu", "--pool-memory", f"{pool_memory(folder, 0, slots=20)}B") as url:
        yield url


def complete(url, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=120)


def held(url, holder):
    return metric(url, "rimuru:pool_bytes", holder=holder)


def test_experts_give_way_to_a_burst_and_come_back(url):
    idle, seen = held(url, "experts"), []
    with ThreadPoolExecutor(16) as clients:
        burst = [clients.submit(complete, url, [index] * 30, 40) for index in range(16)]
        while not all(request.done() for request in burst):
            seen.append((held(url, "experts"), held(url, "kv")))
    assert [request.result().json()["usage"]["completion_tokens"] for request in burst] == [40] * 16
    assert min(experts for experts, _ in seen) <= idle / 2 <= max(kv for _, kv in seen)
    # With no host tier, cached prefixes keep 15% of the pool.
    settled = {"experts": idle * 17 / 20, "prefix": idle * 3 / 20, "kv": 0}
    eventually(lambda: {holder: held(url, holder) for holder in settled} == settled)


def test_a_request_that_can_never_fit_is_refused_and_one_that_needs_the_experts_room_runs(url):
    refused = complete(url, [5] * 600, 1)
    assert refused.status_code == 400
    assert "pool" in refused.json()["error"]["message"]
    assert complete(url, [5] * 250, 2).json()["usage"]["total_tokens"] == 252
