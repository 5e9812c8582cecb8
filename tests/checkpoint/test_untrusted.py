"""A checkpoint's own code and pickles never run, and its settings name no file outside it."""

import os
import pickle
import shutil

import pytest

from rimuru import LLM, SamplingParams
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.errors import StartupError
from rimuru.text.tokenizer import Tokenizer, read_template


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, mark):
        self._mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self._mark),)


@pytest.fixture
def trapped(saved, tmp_path):
    """A checkpoint whose every hook would make `mark`."""
    checkpoint, mark = saved(), tmp_path / "mark"
    (checkpoint.folder / "own.py").write_text(f"import os\nos.mkdir({str(mark)!r})\nclass Own: ...\n")
    for name in ("pytorch_model.bin", "model.pt", "training_args.bin", "vocab.pkl", "tokenizer.model"):
        (checkpoint.folder / name).write_bytes(pickle.dumps(Trap(mark)))
    hooks = {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own", "AutoTokenizer": ["own.Own"] * 2}
    checkpoint.edit("config.json", auto_map=hooks, trust_remote_code=True)
    checkpoint.edit("tokenizer_config.json", auto_map=hooks, trust_remote_code=True, tokenizer_class="Own")
    return checkpoint, mark


def test_a_model_that_brings_code_and_pickles_is_served_without_them(trapped):
    checkpoint, mark = trapped
    with LLM(checkpoint.path, device="cpu", pool_memory=4 << 20) as llm:
        (result,) = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=1))
    assert len(result.outputs[0].token_ids) == 1
    assert not mark.exists()
    pickle.loads((checkpoint.folder / "model.pt").read_bytes())
    assert mark.exists()


def test_a_model_that_needs_its_code_is_refused(trapped):
    checkpoint, mark = trapped
    checkpoint.edit("config.json", model_type="own")
    with pytest.raises(StartupError, match="own"):
        Checkpoint(checkpoint.path)
    assert Tokenizer(checkpoint.folder).encode("a", False)
    assert not mark.exists()


def test_a_pickle_under_the_name_of_the_weights_is_not_loaded(trapped):
    checkpoint, mark = trapped
    shutil.copy(checkpoint.folder / "model.pt", checkpoint.folder / "model.safetensors")
    with pytest.raises(StartupError, match="is not a safetensors file"):
        Checkpoint(checkpoint.path).open()
    assert not mark.exists()


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config.json", "fast_tokenizer_files", ["../tokenizer.1.json"]),
        ("tokenizer_config.json", "gguf_file", "../tokenizer.1.json"),
        ("tokenizer_config.json", "vocab", "../tokenizer.1.json"),
        ("config.json", "configuration_files", ["../config.1.json"]),
    ],
)
def test_a_tokenizers_settings_cannot_name_files_outside_its_checkpoint(saved, file, key, value):
    checkpoint = saved()
    expected = Tokenizer(checkpoint.folder).encode("the river", False)
    for name in ("tokenizer", "config"):
        (checkpoint.folder.parent / f"{name}.1.json").write_text("Opening this would be an error.")
    checkpoint.edit(file, **{key: value})
    assert Tokenizer(checkpoint.folder).encode("the river", False) == expected


@pytest.mark.parametrize("template", [7, "a" * (1 << 20) + "a"], ids=["number", "long"])
def test_an_unusable_template_stops_the_start_unless_another_is_given(saved, template):
    checkpoint = saved()
    (checkpoint.folder / "chat_template.jinja").unlink()
    checkpoint.edit("tokenizer_config.json", chat_template=template)
    with pytest.raises(StartupError, match="is not a text of at most"):
        Tokenizer(checkpoint.folder)
    assert Tokenizer(checkpoint.folder, read_template("{{ messages }}")).template == "{{ messages }}"


def test_a_vast_token_id_is_refused_before_room_is_made_for_it(saved):
    checkpoint = saved()
    checkpoint.edit("tokenizer.json", model={"type": "BPE", "vocab": {"a": (1 << 24) + 1}, "merges": []})
    with pytest.raises(StartupError, match="whose id is above 16777216"):
        Tokenizer(checkpoint.folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": ""}},
        {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"}},
        {
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "absent", "type_id": 0}}],
                "pair": [],
                "special_tokens": {},
            }
        },
    ],
    ids=["panics while loading", "fails on any text", "panics on any text"],
)
def test_a_tokenizer_that_breaks_its_library_stops_the_start(saved, changes):
    checkpoint = saved()
    checkpoint.edit("tokenizer.json", **changes)
    with pytest.raises(StartupError, match="cannot be loaded"):
        Tokenizer(checkpoint.folder)
