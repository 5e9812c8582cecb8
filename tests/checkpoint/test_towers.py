"""Vision towers in safetensors and in mmproj files."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from rimuru.checkpoint.gguf.files import find_gguf
from rimuru.checkpoint.opening import open_model
from rimuru.checkpoint.quantise import as_served
from rimuru.checkpoint.safetensors import reader
from rimuru.checkpoint.standin.specs import SPECS
from rimuru.config import EngineConfig
from rimuru.engine.sizing.budget import assess
from rimuru.errors import StartupError
from rimuru.models.config_values import text_config
from rimuru.models.registry import read_spec
from rimuru.models.towers import with_tower
from rimuru.utils.units import GIB
from tests.support import llama_cpp
from tests.support.families import PUBLISHED
from tests.support.gguf_files import convert
from tests.support.gguf_towers import projector
from tests.support.hub import REPO, running_hub
from tests.support.seeing import Seer, tower_weights

each_kind = pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])


@pytest.fixture(scope="module")
def seer_of(tmp_path_factory):
    wide = {"hidden_size": 64}  # so that blocks of 32 fit its rows
    return cache(lambda family: Seer(family, tmp_path_factory.mktemp(family), wide, budget=280))


def weights_of(source, dtype=torch.float32):
    source.read_tower(
        out := {
            name: torch.empty(shape, dtype=dtype) for name, shape in source.spec().tower.stored_shapes.items()
        }
    )
    return out


def language_model(seer, folder):
    return convert(seer.folder, seer.text).write(folder / "tiny-F32.gguf")


def assert_same_tower(seer, model):
    stored, converted = open_model(str(seer.folder)), open_model(model)
    assert converted.spec().vision.format.tokens == stored.spec().vision.format.tokens
    assert converted.spec().vision.format.two_way == seer.is_gemma
    for key, value in vars(stored.spec().tower).items():
        assert key == "stages" or getattr(converted.spec().tower, key) == pytest.approx(value)
    torch.testing.assert_close(weights_of(converted), weights_of(stored), atol=0, rtol=0)


@each_kind
def test_an_mmproj_file_beside_the_model_holds_the_same_tower(seer_of, family, tmp_path):
    model = language_model(seer := seer_of(family), tmp_path)
    assert open_model(model).spec().tower is None
    projector(seer).write(tmp_path / "mmproj-F32.gguf")
    assert_same_tower(seer, model)


@llama_cpp.needs_llama_cpp
@each_kind
def test_so_does_that_of_llama_cpps_converter(seer_of, family, tmp_path):
    seer = seer_of(family)
    llama_cpp.convert(seer.folder, tmp_path / "mmproj-F32.gguf", "--mmproj")
    assert_same_tower(seer, language_model(seer, tmp_path))


def test_a_quantised_mmproj_may_be_named_and_a_wrong_one_is_not_used(seer_of, tmp_path, caplog):
    model, draft = language_model(seer := seer_of("qwen3_5_moe"), tmp_path), projector(seer)
    wrong = projector(seer_of("gemma4")).write(tmp_path / "mmproj-F16.gguf")
    source = open_model(model)
    assert source.spec().tower is None and "only text" in caplog.text
    with pytest.raises(StartupError, match="no vision tower for this model"):
        as_served(source, EngineConfig(mmproj=wrong))
    draft.quantise("attn_qkv", "Q8_0")
    named = as_served(source, EngineConfig(mmproj=draft.write(tmp_path / "eyes.gguf")))
    found = weights_of(named)["visual.blocks.1.attn.qkv.weight"]
    assert torch.equal(found, torch.from_numpy(draft.tensors["v.blk.1.attn_qkv.weight"]))


def test_from_the_hub_one_mmproj_is_downloaded_and_only_to_be_read(seer_of, tmp_path, monkeypatch):
    (release := tmp_path / "release").mkdir()
    language_model(seer := seer_of("qwen3_5_moe"), release)
    for name in ("mmproj-Q8_0.gguf", "mmproj-BF16.gguf"):
        projector(seer).write(release / name)
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(release)
        open_model(f"{REPO}:F32").open().close()
        assert hub.downloads == {"tiny-F32.gguf"}
        assert_same_tower(seer, f"{REPO}:F32")
        assert hub.downloads == {"tiny-F32.gguf", "mmproj-BF16.gguf"}
        hub.requests.clear()
        assert_same_tower(seer, f"{REPO}:F32")
        assert hub.requests == []


def test_among_several_models_each_takes_the_mmproj_that_bears_its_name(tmp_path):
    towers = [
        "mmproj-Qwen3.5-35B-A3B-Q8_0",
        "mmproj-Qwen3.5-35B-A3B-f16",
        "mmproj-F32",
        "Qwen3.6-35B-A3B.mmproj-f16",
    ]
    for name in ("Qwen3.5-35B-A3B-Q4_K_M", *towers):
        (tmp_path / f"{name}.gguf").touch()
    found = find_gguf(str(tmp_path / "Qwen3.5-35B-A3B-Q4_K_M.gguf"), None).projectors()
    assert [name for each in found for name in each.sizes] == [f"{towers[n]}.gguf" for n in (1, 0, 2)]


def test_a_table_larger_than_a_piece_is_converted_to_another_type(seer_of, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_VALUES", 4096)
    found = weights_of(open_model(str((seer := seer_of("gemma4")).folder)), torch.float16)
    for name, values in tower_weights(seer.oracle).items():
        assert torch.equal(found[name.removeprefix("model.")], values.half())


def test_a_folder_that_lacks_only_the_towers_shard_reads_text(seer_of, tmp_path, caplog):
    shutil.copytree(seer_of("qwen3_5_moe").folder, tmp_path, dirs_exist_ok=True)
    names = load_file((tmp_path / "model.safetensors").rename(tmp_path / "text.safetensors"))
    files = {name: f"{'tower' if 'visual' in name else 'text'}.safetensors" for name in names}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    source = open_model(str(tmp_path))
    source.open().close()
    assert source.spec().tower is None and "lacks 'tower.safetensors'" in caplog.text


def test_a_quantised_tower_leaves_the_model_to_read_text(seer_of, tmp_path, caplog):
    shutil.copytree(seer_of("qwen3_5_moe").folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file(weights | {"model.visual.blocks.0.attn.qkv.weight_scale_inv": torch.ones(1, 1)}, path)
    source = open_model(str(tmp_path))
    source.open().close()
    assert source.spec().vision is None and "weight_scale_inv" in caplog.text


@pytest.mark.parametrize(("name", "gib"), [("Qwen3.5-35B-A3B", 0.84), ("gemma-4-26B-A4B", 1.07)])
def test_a_stand_in_has_the_published_tower_which_takes_ram_alone(name, gib):
    spec = SPECS[name.lower()]
    seeing, blind = (
        assess(spec, EngineConfig(language_model_only=each), on_gpu=True) for each in (False, True)
    )
    assert (seeing.tower_bytes / GIB, blind.tower_bytes) == pytest.approx((gib, 0), abs=0.005)
    assert seeing.dense_bytes == blind.dense_bytes
    if not (path := PUBLISHED.parent / f"{name}.json").is_file():
        pytest.skip("needs the published configs")
    published = with_tower(read_spec(config := json.loads(path.read_text())), text_config(config), {})
    assert (published.tower, published.vision) == (spec.tower, spec.vision)
