import pytest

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
