import pytest

from rimuru.text.tokenizer import Tokenizer
from tests.support.scripted import save_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer")))
