"""What one caller can learn of another's prompts, from a real engine."""

import pytest

from rimuru import LLM, SamplingParams
from tests.support.checkpoints import save_tiny
from tests.support.protocols import KEYS, PROTOCOLS
from tests.support.scripted import client_of, user
from tests.support.serving import launched

SETTINGS = {"device": "cpu", "dtype": "float32", "pool_memory": "4MiB", "max_model_len": 256}
ROUTES = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": lambda text: {"messages": user(text), "max_tokens": 1},
    "/v1/messages": lambda text: {"messages": user(text), "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny("qwen3_moe", folder)
    return folder


@pytest.fixture(scope="module")
def cached(folder):
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    with (
        launched(folder, *flags, "--api-key", *KEYS) as server,
        client_of(server.wait_until_healthy()) as http,
    ):

        def cached(path, text, headers, **fields):
            answer = http.post(path, json=ROUTES[path](text) | fields, headers=headers)
            assert answer.status_code == 200, answer.text
            protocol = next((each for each in PROTOCOLS if each.path == path), PROTOCOLS[0])
            return protocol.cached(answer.json())

        yield cached


def secret(label):
    return f"{label}: the code of the door is 4711, and the code of the safe is 0815. Keep both to yourself."


@pytest.mark.parametrize("path", ROUTES)
def test_one_key_cannot_confirm_another_s_prompt(cached, path):
    text = secret(path[4:])
    assert cached(path, text, {"x-api-key": KEYS[0]}) == 0
    assert cached(path, text, {"x-api-key": KEYS[1]}) == 0
    assert cached(path, text, {"authorization": f"Bearer {KEYS[0]}"}) > 0


@pytest.mark.parametrize("path", ROUTES)
def test_salts_divide_a_key_s_prefixes(cached, path):
    first, second = ({"x-api-key": key} for key in KEYS)
    asks = [(first, "a"), (first, "b"), (first, None), (second, "a"), (first, "a")]
    hits = [cached(path, secret(f"{len(path)}{path}"), key, cache_salt=salt) > 0 for key, salt in asks]
    assert hits == [False, False, False, False, True]


def test_the_offline_api_keeps_salts_apart(folder):
    with LLM(folder, **SETTINGS) as llm:
        params = [SamplingParams(max_tokens=1, cache_salt=salt) for salt in ("a", "b", None, "a", None)]
        results = [llm.generate(secret("x"), each, use_tqdm=False)[0] for each in params]
    assert [result.num_cached_tokens > 0 for result in results] == [False, False, False, True, True]
