"""The ways of naming a GGUF model: a file, a part, a folder, and a name on a stand-in hub."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from rimuru import LLM, SamplingParams
from rimuru.bench.texts import load_tokenizer
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.gguf.files import find_gguf
from rimuru.checkpoint.opening import open_model
from rimuru.cli.main import main
from rimuru.errors import StartupError
from rimuru.experts.profiles.file import read_profile
from tests.support.gguf_files import convert
from tests.support.hub import REPO, running_hub, stop_while_downloading
from tests.support.weights import read_all

SPLIT = {"split_max_tensors": 14, "small_first_shard": True}
PARTS = [f"BF16/tiny-BF16-{number:05}-of-00004.gguf" for number in range(1, 5)]
OTHERS = [
    "tiny-Q4_K_M",
    "tiny-UD-Q4_K_M",
    "tiny-UD-Q4_K_XL",
    "tiny.i1-IQ4_XS",
    "tiny-Q8_0-imat",
    "mmproj-BF16",
    "eagle3-tiny-BF16",
    "._tiny-Q4_K_M",
]


@pytest.fixture
def release(draft, tmp_path):
    """Only the split file, and the one for the default tag, hold a model."""
    (folder := tmp_path / "release").joinpath("BF16").mkdir(parents=True)
    for name in OTHERS:
        (folder / f"{name}.gguf").write_text(name)
    (folder / "config.json").write_text("{}")
    draft.write(folder / "BF16" / "tiny-BF16.gguf", **SPLIT)
    draft.write(folder / "tiny-Q4_K_M.gguf")
    return folder


@pytest.fixture
def hub(release, monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as server:
        server.publish(release)
        yield server


def assert_is_tiny(source, tiny):
    torch.testing.assert_close(read_all(source), read_all(str(tiny()[0])), atol=0, rtol=0)


@pytest.mark.parametrize("name", [f"/{PARTS[0]}", f"/{PARTS[2]}", "/BF16", ":bf16"])
def test_a_split_file_goes_by_any_part_or_its_folder(release, tiny, name):
    assert_is_tiny(open_model(f"{release}{name}"), tiny)


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "tiny-Q4_K_M"),
        (":q4_k_m", "tiny-Q4_K_M"),
        (":UD-Q4_K_M", "tiny-UD-Q4_K_M"),
        (":Q4_K_XL", "tiny-UD-Q4_K_XL"),
        (":IQ4_XS", "tiny.i1-IQ4_XS"),
        (":Q8_0", "tiny-Q8_0-imat"),
        (":tiny-UD-Q4_K_M.gguf", "tiny-UD-Q4_K_M"),
    ],
)
def test_a_tag_picks_its_file(release, tag, file):
    assert list(find_gguf(f"{release}{tag}", None).sizes) == [f"{file}.gguf"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}:Q4_K", "has no GGUF files for the tag 'Q4_K': .* BF16/tiny-BF16, tiny-Q4_K_M, "),
        ("{}:UD", "has 2 GGUF files for the tag 'UD': .* tiny-UD-Q4_K_M, tiny-UD-Q4_K_XL$"),
        ("{}/absent.gguf", "there is no file"),
        ("absent.gguf", "there is no file"),
        ("qwen3:30b", "there is no folder"),
        ("{}/config.json", "is a file: give the folder"),
        ("{}/tiny-Q8_0-imat.gguf", "imat.gguf is not a GGUF file"),
    ],
)
def test_a_name_that_stands_for_no_one_model_is_refused(release, name, message):
    with pytest.raises(StartupError, match=message):
        open_model(name.format(release))


def test_a_missing_renamed_or_foreign_part_is_named(release, tiny):
    (release / PARTS[2]).rename(release / "alone.gguf")
    with pytest.raises(StartupError, match=f"lacks 1 of its 4 parts, first '{Path(PARTS[2]).name}'"):
        open_model(str(release / PARTS[0]))
    with pytest.raises(StartupError, match=r"alone\.gguf has split\.no 2 and split\.count 4"):
        open_model(str(release / "alone.gguf"))
    other = convert(*tiny())
    other.tensors = dict(reversed(other.tensors.items()))
    Path(other.write(release / "other.gguf", **SPLIT).replace("00001-", "00003-")).rename(release / PARTS[2])
    with pytest.raises(StartupError, match="are of different models"):
        open_model(str(release / PARTS[0]))


@pytest.mark.parametrize(
    ("name", "files"), [(":BF16", PARTS), (f"/{PARTS[0]}", PARTS), ("", ["tiny-Q4_K_M.gguf"])]
)
def test_only_opening_downloads_and_a_cached_model_takes_no_request(hub, tiny, name, files):
    source = open_model(REPO + name)
    assert source.tokenizer_folder().is_dir()
    assert hub.downloads == set()
    assert_is_tiny(source, tiny)
    assert hub.downloads == set(files)
    hub.requests.clear()
    assert_is_tiny(open_model(REPO + name), tiny)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("tag", "files"), [(":BF16", PARTS), *((tag, ["tiny-Q4_K_M.gguf"]) for tag in ("", ":latest"))]
)
def test_a_hub_name_may_be_spelled_as_for_ollama(hub, tiny, tag, files):
    assert_is_tiny(open_model(f"hf.co/{REPO}{tag}"), tiny)
    assert hub.downloads == set(files)


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_plan_reads_the_header_alone(hub, release, tiny, capsys, knows_ranges):
    draft = convert(*tiny("llama"))  # whose RoPE factors are a tensor
    draft.metadata["general.description"] = "long " * 60_000
    local = open_model(draft.write(release / "tiny-F32.gguf"))
    hub.publish(release)
    hub.knows_ranges = knows_ranges
    assert main(["plan", f"{REPO}:F32", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]
    assert not knows_ranges or hub.ranged_bytes < 530_000 < os.path.getsize(local.name)
    assert open_model(f"{REPO}:F32").spec() == local.spec()
    assert hub.downloads == set()


def test_a_cached_model_keeps_its_commit_until_a_newer_file_is_asked_for(hub, release, draft):
    first = hub.main
    open_model(REPO).open().close()
    draft.write(release / "tiny-F32.gguf")
    second = hub.publish(release)
    with pytest.raises(StartupError, match="no GGUF files for the tag 'F64'"):
        open_model(f"{REPO}:F64")
    assert find_gguf(f"{REPO}:BF16", None).snapshot.commit == first
    assert find_gguf(f"{REPO}:F32", None).snapshot.commit == second
    assert find_gguf(f"{REPO}:BF16", first).snapshot.commit == first


def test_safetensors_go_first_without_a_tag(hub, release, tiny):
    hub.commits[hub.main] |= {path.name: path.read_bytes() for path in tiny()[0].iterdir()}
    open_model(f"{REPO}:Q4_K_M").open().close()
    assert isinstance(open_model(REPO), Checkpoint)


def test_a_missing_or_truncated_part_on_the_hub_costs_no_download(hub):
    files = hub.commits[hub.main]
    files[PARTS[3]] = files[PARTS[3]][:-100]
    with pytest.raises(StartupError, match=re.escape(f"{PARTS[3]} is truncated")):
        open_model(f"{REPO}:BF16")
    hub.gated = True
    with pytest.raises(StartupError, match="is gated"):
        open_model(f"{REPO}:Q4_K_M")
    assert hub.downloads == set()


def test_a_stop_while_downloading_leaves_no_part_of_a_file(hub, tmp_path):
    stop_while_downloading(hub, "tiny-Q4_K_M.gguf", tmp_path)
    assert list(tmp_path.rglob("*.incomplete")) == []


def test_a_profile_is_recorded_from_the_file(release, tmp_path):
    turns = [{"from": "human", "value": "one"}, {"from": "gpt", "value": "and then another"}]
    (texts := tmp_path / "texts.json").write_text(json.dumps([{"conversations": turns}]))
    flags = ["--device", "cpu", "--pool-memory", "8MiB", "--output", str(tmp_path / "profile.json")]
    assert main(["profile", f"{release}:BF16", "--dataset", str(texts), *flags]) == 0
    assert read_profile(tmp_path / "profile.json").model.layers == 3


def test_llm_chats_as_with_the_checkpoint(release, tiny):
    replies = []
    for model in (release / "tiny-Q4_K_M.gguf", tiny()[0]):
        with LLM(model, device="cpu", pool_memory="8MiB") as llm:
            (reply,) = llm.chat(
                [{"role": "user", "content": "hi"}], SamplingParams(temperature=0, max_tokens=8)
            )
        replies.append((reply.prompt_token_ids, reply.outputs[0].token_ids))
    assert replies[0] == replies[1]


def test_the_benchmark_writes_prompts_with_the_files_tokenizer(release):
    assert load_tokenizer(f"{release}:BF16", None).encode("the").tokens == ["th", "e"]
