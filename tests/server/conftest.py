import pytest

from tests.support.protocols import AGENT, KEYS, ORIGIN, QUEUE, WORDS
from tests.support.scripted import client_of, launched_scripted, save_tokenizer


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared, so every test also shows that those before it did no harm."""
    with launched_scripted(save_tokenizer(tmp_path_factory.mktemp("scripted"))) as server:
        yield server.wait_until_healthy()
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """A model that reasons and calls tools, behind keys, with sampling defaults of its own."""
    folder = AGENT.save(tmp_path_factory.mktemp("agent"), WORDS)
    (folder / "remember").touch()
    (folder / "keep_alive").write_text("0.5")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "do_sample": true}')
    flags = ["--api-key", *KEYS, "--max-queued-requests", QUEUE, "--allowed-origins", f'["{ORIGIN}"]']
    with launched_scripted(folder, *flags) as server:
        yield server.wait_until_healthy()
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def agent(agent_server):
    with client_of(agent_server, authorization=f"Bearer {KEYS[0]}") as client:
        yield client
