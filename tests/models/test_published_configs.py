"""Each published config plans as it is, unless its architecture is one that Rimuru does not serve."""

import json
import shutil

import pytest

from rimuru.cli.main import main
from tests.models.test_families import PUBLISHED

OTHER_ARCHITECTURES = {"DeepSeek-V2-Lite", "DeepSeek-V3.2", "DeepSeek-V4.1-Flash", "GLM-5.2-FP8", "Kimi-K2.5"}
OTHER_ARCHITECTURES |= {"MiMo-V2-Flash", "MiniMax-M3", "Qwen3-VL-30B-A3B-Instruct", "Step-3.7-Flash"}


@pytest.mark.parametrize("path", sorted(PUBLISHED.glob("*.json")), ids=lambda path: path.stem)
def test_a_published_config_fits_a_large_card_or_is_refused_by_name(path, tmp_path, capsys):
    shutil.copy(path, tmp_path / "config.json")
    status = main(["plan", str(tmp_path), "--card", "h200", "--json"])
    printed = capsys.readouterr()
    if path.stem in OTHER_ARCHITECTURES:
        assert status == 1 and repr(json.loads(path.read_bytes())["model_type"]) in printed.err
    else:
        assert status == 0 and json.loads(printed.out)["fits"]
