import pytest

from rimuru.checkpoint.gguf.vocabulary import GgufVocabulary
from rimuru.checkpoint.sampling_defaults import read_sampling_defaults
from rimuru.errors import StartupError


def test_suppressed_tokens_are_refused_by_name_unless_the_files_settings_are_set_aside(tmp_path):
    own = {
        "model": "gemma4",
        "tokens": ["a", "b"],
        "token_type": [1, 1],
        "merges": [],
        "suppress_tokens": [1],
    }
    vocabulary = GgufVocabulary({f"tokenizer.ggml.{key}": value for key, value in own.items()}, "m", 2)
    for name, text in vocabulary.files().items():
        (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=r"suppress_tokens.*--generation-config vllm"):
        read_sampling_defaults(tmp_path)
    assert read_sampling_defaults(tmp_path, "vllm").fields == {}
