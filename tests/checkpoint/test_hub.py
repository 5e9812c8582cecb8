"""Models by hub name, through the real hub client and a stand-in hub on loopback."""

import json
import os
import pickle
import resource
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download

from rimuru.checkpoint import hub as hub_module
from rimuru.checkpoint.checkpoint import Checkpoint
from rimuru.checkpoint.source import Shard
from rimuru.cli.main import main
from rimuru.errors import StartupError
from rimuru.utils.units import format_size
from tests.support.checkpoints import END_TOKEN
from tests.support.hub import REPO, running_hub, serving_from, stop_while_downloading

INDEX = "model.safetensors.index.json"
SHARDS = {"dense.safetensors", "experts[1].safetensors"}
SMALL = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
}


@pytest.fixture
def published(saved):
    """Two shards that are needed, among files that are not."""
    checkpoint = saved()
    checkpoint.store(checkpoint.tensors() | {"model.visual.weight": torch.ones(4)})
    files = {"visual": "vision.safetensors", "experts": "experts[1].safetensors", "": "dense.safetensors"}
    checkpoint.split(lambda name: next(file for part, file in files.items() if part in name))
    for name in ("consolidated.safetensors", "consolidated.00.pt", "pytorch_model.bin", "modeling.py"):
        (checkpoint.folder / name).write_text(name)
    return checkpoint


@pytest.fixture
def hub(published, monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as server:
        server.publish(published.folder)
        yield server


def final_norm(checkpoint):
    out = torch.empty(64)
    with closing(checkpoint.open()) as weights:
        weights.read_dense("final_norm", out)
    return out


def test_only_opening_downloads_weights_and_only_those_needed(hub, published):
    checkpoint = Checkpoint(REPO)
    assert (checkpoint.name, checkpoint.spec().family) == (REPO, "qwen3_moe")
    assert checkpoint.end_tokens() == {END_TOKEN}
    assert (checkpoint.tokenizer_folder() / "chat_template.jinja").is_file()
    assert hub.downloads == SMALL | {INDEX}
    assert torch.equal(final_norm(checkpoint), published.model.model.norm.weight)
    assert hub.downloads == SMALL | {INDEX} | SHARDS


@pytest.mark.parametrize("single_file", [False, True])
@pytest.mark.parametrize("listing_cached", [False, True])
def test_a_complete_cache_needs_no_request(hub, saved, single_file, listing_cached):
    if single_file:
        hub.publish(saved().folder)
    first = final_norm(Checkpoint(REPO))
    if not listing_cached:
        shutil.rmtree(Checkpoint(REPO).tokenizer_folder().parents[1] / "trees", ignore_errors=True)
    hub.requests.clear()
    again = Checkpoint(REPO)
    assert again.end_tokens() == {END_TOKEN}
    assert torch.equal(final_norm(again), first)
    assert hub.requests == []


def test_all_files_come_from_one_commit(hub, published, saved):
    pickled = pickle.dumps(Checkpoint(REPO))
    newer = saved(seed=1)
    commit = hub.publish(newer.folder)
    hf_hub_download(REPO, "config.json")  # another program moves the cache's `main`
    assert torch.equal(final_norm(pickle.loads(pickled)), published.model.model.norm.weight)
    assert torch.equal(final_norm(Checkpoint(REPO, commit)), newer.model.model.norm.weight)


def test_a_plan_reads_the_revision_that_it_is_given_and_no_weights(hub, saved, capsys):
    older = hub.main
    hub.publish(saved(num_experts=4).folder)

    def experts(*flags):
        assert main(["plan", REPO, "--device-memory", "2GiB", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["experts"]["total"]

    assert experts("--revision", older) == 2 * experts()
    assert not hub.downloads & SHARDS


@pytest.mark.parametrize("cached", [{"config.json"}, SMALL])
def test_a_cache_that_another_program_began_is_completed_at_its_commit(hub, published, saved, cached):
    for name in cached:
        hf_hub_download(REPO, name)
    hub.publish(saved(seed=1).folder)
    assert torch.equal(final_norm(Checkpoint(REPO)), published.model.model.norm.weight)
    assert hub.downloads == SMALL | {INDEX} | SHARDS


@pytest.mark.parametrize("missing", ["generation_config.json", "chat_template.jinja"])
def test_a_cache_that_lacks_only_the_sampling_defaults_or_the_template_is_completed(hub, missing):
    for name in SMALL - {missing}:
        hf_hub_download(REPO, name)
    assert (Checkpoint(REPO).tokenizer_folder() / missing).is_file()


def test_a_model_without_sampling_defaults_is_asked_about_once(hub):
    del hub.commits[hub.main]["generation_config.json"]
    for name in SMALL - {"generation_config.json"}:
        hf_hub_download(REPO, name)
    Checkpoint(REPO)
    hub.requests.clear()
    Checkpoint(REPO)
    assert hub.requests == []


@pytest.mark.parametrize("outage", ["answers 503", "drops the connection"])
def test_an_outage_is_explained_and_stops_no_cached_model(hub, outage):
    hub.outage = outage
    with pytest.raises(StartupError, match=r"cannot be fetched from the hub.*check the name, the network"):
        Checkpoint(REPO)
    hub.outage = None
    first = Checkpoint(REPO)
    first.open().close()
    (first.tokenizer_folder() / "tokenizer_config.json").unlink()
    hub.outage = outage
    Checkpoint(REPO).open().close()


def test_too_little_disk_stops_the_download(hub, published, monkeypatch):
    checkpoint = Checkpoint(REPO)
    needed = sum((published.folder / name).stat().st_size for name in SHARDS)
    disk = SimpleNamespace(free=needed - 4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    with pytest.raises(StartupError, match=f"needs {format_size(needed)} .* {format_size(disk.free)} free"):
        checkpoint.open()
    assert not hub.downloads & SHARDS
    disk.free = needed
    checkpoint.open().close()
    # A commit that leaves the weights as they are needs no room for them.
    unchanged = Checkpoint(REPO, hub.publish(published.folder))
    disk.free = 0
    unchanged.open().close()


def test_a_stop_while_downloading_leaves_no_part_of_a_file(hub, tmp_path):
    stop_while_downloading(hub, "dense.safetensors", tmp_path)
    assert list(tmp_path.rglob("*.incomplete")) == []


def test_a_disk_that_fills_while_downloading_is_explained_and_left_clean(hub, tmp_path):
    """A limit on a file's size stands in for the disk's."""
    with serving_from(
        tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 17,) * 2)
    ) as server:
        assert server.process.wait(120) == 1
        assert "check that HF_HUB_CACHE is writable and has room" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log
    assert hub.downloads & SHARDS
    assert list(tmp_path.rglob("*.incomplete")) == []


def test_a_download_clears_what_a_killed_one_left_but_not_a_running_one(hub):
    checkpoint = Checkpoint(REPO)
    repo = checkpoint.tokenizer_folder().parents[1]
    killed, running = (repo / "blobs" / f"{name}.0123abcd.incomplete" for name in ("a", "b"))
    killed.touch()
    running.touch()
    with FileLock(repo.parent / ".locks" / repo.name / "b.lock"):
        checkpoint.open().close()
    assert (killed.exists(), running.exists()) == (False, True)


@pytest.mark.parametrize("sharded", [False, True])
def test_tensors_that_do_not_fit_are_refused_before_the_download(hub, saved, sharded):
    checkpoint = saved()
    checkpoint.store(checkpoint.tensors() | {"model.norm.weight": torch.ones(65)})
    if sharded:
        checkpoint.split(lambda name: f"{len(name) % 2}.safetensors")
    hub.publish(checkpoint.folder)
    with pytest.raises(StartupError, match=r"'model\.norm\.weight' is \[65\] instead of \[64\]"):
        Checkpoint(REPO).open()
    assert hub.downloads <= SMALL | {INDEX}


def test_shards_without_an_index_are_downloaded_once(hub, saved):
    checkpoint = saved()
    checkpoint.split(lambda name: f"model-{1 + len(name) % 2}-of-2.safetensors")
    (checkpoint.folder / INDEX).unlink()
    hub.publish(checkpoint.folder)
    hf_hub_download(REPO, "model-1-of-2.safetensors")
    assert torch.equal(final_norm(Checkpoint(REPO)), checkpoint.model.model.norm.weight)
    hub.requests.clear()
    final_norm(Checkpoint(REPO))
    assert hub.requests == []


def test_a_single_files_header_settles_the_spec_before_the_download(hub, saved):
    checkpoint = saved()
    checkpoint.edit("config.json", tie_word_embeddings=True)
    hub.publish(checkpoint.folder)
    assert not Checkpoint(REPO).spec().tied_head
    assert hub.downloads == SMALL


def test_a_split_that_does_not_divide_downloads_nothing(hub):
    with pytest.raises(StartupError, match="do not split 3 ways"):
        Checkpoint(REPO).open(Shard(0, 3))
    assert not hub.downloads & SHARDS


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("config.json", "has no config.json"),
        ("dense.safetensors", "lacks 1 of the 2 files .* 'dense.safetensors'"),
    ],
)
def test_an_incomplete_repository_downloads_no_weights(hub, removed, message):
    del hub.commits[hub.main][removed]
    with pytest.raises(StartupError, match=message):
        Checkpoint(REPO).open()
    assert hub.downloads <= SMALL | {INDEX}


def test_the_remedy_for_a_truncated_cached_shard_works(hub, published):
    checkpoint = Checkpoint(REPO)
    checkpoint.open().close()
    blob = (checkpoint.tokenizer_folder() / "dense.safetensors").resolve()
    os.truncate(blob, 50_000)
    with pytest.raises(StartupError, match=f"truncated.* delete {blob} and start again"):
        checkpoint.open()
    blob.unlink()
    assert torch.equal(final_norm(Checkpoint(REPO)), published.model.model.norm.weight)


def test_the_hubs_refusals_are_explained(hub):
    with pytest.raises(StartupError, match="'owner/other' is neither a folder nor a model on the hub"):
        Checkpoint("owner/other")
    with pytest.raises(StartupError, match="has no revision 'v9'"):
        Checkpoint(REPO, "v9")
    hub.gated = True
    with pytest.raises(StartupError, match="is gated: accept its terms"):
        Checkpoint(REPO)


def test_offline_and_not_cached_is_explained(hub, monkeypatch):
    checkpoint = Checkpoint(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for start in (checkpoint.open, lambda: Checkpoint("owner/other")):
        with pytest.raises(StartupError, match=r"is not wholly cached.*offline mode"):
            start()


def test_offline_a_missing_small_file_is_a_warning(hub, monkeypatch, caplog):
    first = Checkpoint(REPO)
    first.open().close()
    (first.tokenizer_folder() / "tokenizer_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Checkpoint(REPO).open().close()
    assert "some may be missing" in caplog.text


def test_a_silent_hub_does_not_hang_the_start(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "_ANSWER_SECONDS", 0.05)
    hub.answering.clear()
    with pytest.raises(StartupError, match=r"cannot be fetched from the hub \(timed out\)"):
        Checkpoint(REPO)


def test_a_cache_that_cannot_be_written_is_explained(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    with pytest.raises(StartupError, match="check that HF_HUB_CACHE is writable"):
        Checkpoint(REPO)
