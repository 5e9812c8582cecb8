"""Checkpoints in a folder: how their files are found, and what is said about broken ones."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from rimuru.checkpoint import json_files
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.safetensors.headers import read_headers
from rimuru.errors import StartupError
from tests.support.checkpoints import END_TOKEN

INDEX = "model.safetensors.index.json"


def in_two_files(checkpoint):
    checkpoint.split(lambda name: "b.safetensors" if "experts" in name else "a.safetensors")
    return checkpoint


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_everything_but_the_weights_needs_no_torch(saved):
    script = (
        "import sys; from rimuru.checkpoint.checkpoint import Checkpoint; import rimuru.utils.host_memory;"
        "model = Checkpoint(sys.argv[1]); model.spec(); model.tokenizer_folder();"
        "print(set(model.end_tokens()), sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, saved().path], text=True)
    assert printed == f"{{{END_TOKEN}}} []\n"


def test_a_copy_finds_the_same_folder_from_another_directory(saved, monkeypatch, tmp_path):
    folder = saved().folder
    monkeypatch.chdir(folder.parent)
    pickled = pickle.dumps(Checkpoint(folder.name))
    monkeypatch.chdir(tmp_path)
    copy = pickle.loads(pickled)
    assert (copy.name, copy.tokenizer_folder()) == (folder.name, folder)
    copy.open().close()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_like_clean_json(saved, encoding):
    checkpoint = in_two_files(saved())
    clean = Checkpoint(checkpoint.path).spec()
    for path in checkpoint.folder.glob("*.json"):
        path.write_text(f"\n{path.read_text('utf-8')}\n\n", encoding, newline="\r\n")
    model = Checkpoint(checkpoint.path)
    assert (model.spec(), model.end_tokens()) == (clean, {END_TOKEN})
    model.open().close()


@pytest.mark.parametrize("name", ["./absent", "/absent/model", "~/absent", "a/b/c", "", "a\0b"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(name):
    with pytest.raises(StartupError, match="there is no folder"):
        Checkpoint(name)


def test_what_is_not_a_model_folder_is_explained(saved, tmp_path):
    checkpoint = saved()
    with pytest.raises(StartupError, match="is a file: give the folder"):
        Checkpoint(str(checkpoint.folder / "model.safetensors"))
    with pytest.raises(StartupError, match=r"has no config\.json"):
        Checkpoint(str(tmp_path))
    with pytest.raises(StartupError, match="is a folder, which has no revisions"):
        Checkpoint(checkpoint.path, revision="main")


def test_a_missing_tokenizer_is_explained(saved):
    checkpoint = saved()
    (checkpoint.folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="has no tokenizer"):
        Checkpoint(checkpoint.path).tokenizer_folder()


def test_pickled_weights_are_never_loaded(saved):
    checkpoint = saved()
    torch.save(checkpoint.tensors(), checkpoint.folder / "pytorch_model.bin")
    (checkpoint.folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="use a release with safetensors"):
        Checkpoint(checkpoint.path).open()


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer.json", INDEX])
@pytest.mark.parametrize(
    "text", [b"", b'{"a": 1,}', b"[]", b"\xff\xff{}", pytest.param(b"[" * 100_000, id="deep")]
)
def test_bad_json_names_its_file(saved, file, text):
    checkpoint = in_two_files(saved())
    (checkpoint.folder / file).write_bytes(text)
    with pytest.raises(StartupError, match=f"/{file} holds .*JSON"):
        model = Checkpoint(checkpoint.path)
        model.end_tokens()
        model.open()


def test_oversized_json_is_not_read(saved):
    checkpoint = saved()
    os.truncate(checkpoint.folder / "config.json", json_files.MAX_JSON_BYTES + 1)
    with pytest.raises(StartupError, match=r"over the limit of 128\.00 MiB"):
        Checkpoint(checkpoint.path)


def test_a_broken_link_is_not_taken_for_an_absent_file(saved):
    checkpoint = saved()
    link = checkpoint.folder / "generation_config.json"
    link.unlink()
    link.symlink_to("gone")
    with pytest.raises(StartupError, match=r"generation_config\.json is a broken link"):
        Checkpoint(checkpoint.path).end_tokens()


def test_an_index_cannot_name_files_outside_its_checkpoint(saved):
    checkpoint = in_two_files(saved())
    outside = (checkpoint.folder / "b.safetensors").rename(checkpoint.folder.parent / "b.safetensors")
    (checkpoint.folder / "sub").mkdir()
    for name in ("../b.safetensors", "sub/../../b.safetensors", str(outside)):
        checkpoint.edit(INDEX, weight_map={"a": "a.safetensors", "b": name})
        with pytest.raises(StartupError, match="outside the checkpoint"):
            Checkpoint(checkpoint.path).open()


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        (None, "has no weight_map"),
        ({"a": "model.bin"}, "not a safetensors file"),
        ({"a": ["a.safetensors"]}, "not a safetensors file"),
        ({"a": "a\0.safetensors"}, "not a safetensors file"),
        ({"a": "a.safetensors", "b": "c.safetensors"}, "lacks 1 of the 2 files .* 'c.safetensors'"),
    ],
)
def test_a_bad_index_is_explained(saved, weight_map, message):
    checkpoint = in_two_files(saved())
    checkpoint.edit(INDEX, weight_map=weight_map)
    with pytest.raises(StartupError, match=message):
        Checkpoint(checkpoint.path).open()


def test_a_tensor_stored_twice_is_refused(saved):
    checkpoint = in_two_files(saved())
    (checkpoint.folder / "b.safetensors").write_bytes(save({"model.norm.weight": torch.ones(64)}))
    with pytest.raises(
        StartupError, match=r"'model.norm.weight' is in both .*a.safetensors and .*b.safetensors"
    ):
        Checkpoint(checkpoint.path).open()


def test_a_truncated_shard_is_refused_with_its_sizes(saved):
    checkpoint = in_two_files(saved())
    shard = checkpoint.folder / "b.safetensors"
    size = shard.stat().st_size
    for kept, cause in ((size - 1, f"it has {size - 1:,} of {size:,} bytes"), (100, "its 100"), (0, "its 0")):
        os.truncate(shard, kept)
        with pytest.raises(StartupError, match=f"b.safetensors is truncated: {cause}"):
            Checkpoint(checkpoint.path).open()


PAIR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html></html>", "is not a safetensors file"),
        (with_header({"a": PAIR | {"shape": [3]}}, bytes(12)), "describes the tensor 'a' wrongly"),
        (with_header({"a": PAIR | {"data_offsets": [-8, 0]}}), "describes the tensor 'a' wrongly"),
        (with_header({"a": PAIR, "b": PAIR | {"data_offsets": [4, 12]}}, bytes(12)), "the same bytes"),
    ],
    ids=["pointer", "web page", "size", "offset", "overlap"],
)
def test_a_bad_header_is_explained(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(StartupError, match=message):
        read_headers([tmp_path / "file"])


@given(edits=st.dictionaries(st.integers(0, 119), st.sampled_from(b'0189-.e"[]{},:\0\xff'), max_size=3))
def test_a_corrupted_header_is_refused_or_stays_inside_its_file(tmp_path_factory, edits):
    content = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(10, dtype=torch.float16)}))
    for position, byte in edits.items():
        content[position] = byte
    path = tmp_path_factory.getbasetemp() / "corrupted.safetensors"
    path.write_bytes(content)
    try:
        tensors = read_headers([path])
    except StartupError as error:
        assert edits and str(path) in str(error)
    else:
        assert all(8 <= tensor.start <= tensor.end <= len(content) for tensor in tensors.values())


def test_end_tokens_merge_all_three_configs(saved):
    checkpoint = saved()
    checkpoint.edit("config.json", eos_token_id=END_TOKEN - 1)
    checkpoint.edit("generation_config.json", eos_token_id=[5, 6])
    assert Checkpoint(checkpoint.path).end_tokens() == {END_TOKEN - 1, 5, 6, END_TOKEN}


def test_ordinary_text_that_only_the_config_names_ends_no_reply(saved):
    """MiniMax-M2.7's release in NVFP4 has its class's default there."""
    checkpoint = saved()
    checkpoint.edit("config.json", eos_token_id=2)
    assert Checkpoint(checkpoint.path).end_tokens() == {END_TOKEN}
    assert Checkpoint(checkpoint.path, overrides={"eos_token_id": 3}).end_tokens() == {3, END_TOKEN}
    (checkpoint.folder / "generation_config.json").unlink()
    assert Checkpoint(checkpoint.path).end_tokens() == {2, END_TOKEN}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<e>", "added_tokens_decoder": {"7": {"content": "<e>"}}}},
        {"tokenizer_config.json": {"eos_token": {"content": "<e>"}}, "added_tokens.json": {"<e>": 7}},
        {"special_tokens_map.json": {"eos_token": "<e>"}, "tokenizer.json": {"model": {"vocab": {"<e>": 7}}}},
        {"tokenizer_config.json": {"eos_token": "<e>"}, "vocab.json": {"<e>": 7}},
        {
            "tokenizer_config.json": {"eos_token": "h"},
            "tokenizer.json": {"model": {"vocab": [[piece, -1.0] for piece in "abcdefgh"]}},
        },
    ],
)
def test_the_tokenizers_end_token_is_found_wherever_it_is_listed(tmp_path, files):
    for name, content in (files | {"config.json": {"model_type": "qwen3_moe"}}).items():
        (tmp_path / name).write_text(json.dumps(content))
    assert Checkpoint(str(tmp_path)).end_tokens() == {7}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"eos_token_id": 300}, "gives the end token as 300, but ids run from 0 to 299"),
        ("generation_config.json", {"eos_token_id": ["2"]}, r"gives the end token as \['2'\]"),
        ("tokenizer_config.json", {"eos_token": "<e>"}, "gives .* '<e>', which is not in the vocabulary"),
        ("tokenizer.json", {"added_tokens": [3]}, "does not list its tokens"),
    ],
)
def test_a_bad_end_token_names_its_file(saved, file, changes, message):
    checkpoint = saved()
    checkpoint.edit(file, **changes)
    with pytest.raises(StartupError, match=f"/{file} {message}"):
        Checkpoint(checkpoint.path).end_tokens()
