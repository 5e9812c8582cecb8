import json
import os
import subprocess
import sys

import numpy as np
import pytest

from rimuru.errors import StartupError
from rimuru.experts.profiles.file import read_profile, read_replaceable, write_profile
from rimuru.experts.profiles.profile import Profile, ProfiledModel
from rimuru.utils import data_files

# Never change this text: users hold files like it.
VERSION_1 = (
    '{"format": "rimuru-expert-profile", "version": 1, "tokens": 8, "model": {"name": "a/b", "layers": 2, '
    '"experts_per_layer": 3, "experts_per_token": 2, "router_sample": [' + "0.5, " * 255 + "-1.0], "
    '"routers_quantised": false}}\n'
    '{"layer": 1, "expert": 2, "probability": 1.000000}\n'
    '{"layer": 0, "expert": 1, "probability": 0.875000}\n'
    '{"layer": 0, "expert": 2, "probability": 0.625000}\n'
    '{"layer": 0, "expert": 0, "probability": 0.500000}\n'
    '{"layer": 1, "expert": 0, "probability": 0.500000}\n'
    '{"layer": 1, "expert": 1, "probability": 0.500000}\n'
)
LINES = VERSION_1.splitlines(keepends=True)
MODEL = ProfiledModel(
    name="a/b",
    layers=2,
    experts_per_layer=3,
    experts_per_token=2,
    router_sample=(0.5,) * 255 + (-1.0,),
    routers_quantised=False,
)
PROFILE = Profile.from_uses(MODEL, np.array([4.0, 7, 5, 4, 4, 8]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "hot.profile"


def test_counts_are_written_as_version_1(path):
    write_profile(path, PROFILE)
    assert path.read_text() == VERSION_1
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode(),
        VERSION_1.encode("utf-8-sig"),
        VERSION_1.replace("\n", "\r\n\r\n").encode("utf-16"),
        VERSION_1.strip().encode(),
        VERSION_1.replace("}\n", ', "later": [1]}\n').encode(),
        "\n".join(json.dumps(json.loads(line), indent=2, sort_keys=True) for line in LINES).encode(),
    ],
    ids=["clean", "bom", "windows", "no last newline", "unknown keys", "formatted"],
)
def test_version_1_opens_however_it_was_saved(path, data):
    path.write_bytes(data)
    profile = read_profile(path)
    assert (profile.model, profile.tokens) == (MODEL, 8)
    assert profile.order.tolist() == [5, 1, 2, 0, 3, 4]
    assert profile.probabilities.tolist() == [0.5, 0.875, 0.625, 0.5, 0.5, 1]
    assert profile.layer_by_layer().tolist() == [1, 5, 2, 3, 0, 4]
    read_replaceable(path)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        (VERSION_1, "", 1, "a profile begins"),
        (LINES[0], "", 1, "a profile begins"),
        ('"version": 1', '"version": true', 1, "version is True"),
        ('"tokens"', '"token"', 1, "tokens is missing"),
        (", -1.0]", "]", 1, "model.router_sample is"),
        ("0.875000}", "0.875000", 4, "not JSON.*begins on line 3"),
        ("0.875000", "0,875", 3, "not JSON"),
        ("0.875000", "NaN", 3, "finite"),
        ("0.875000", '"0.875"', 3, "valid number"),
        ("0.875000", "87.5", 3, "less than or equal to 1"),
        ("0.875000", '0.875, "layer": 1', 3, "twice"),
        ("0.625000", "0.925000", 4, "above the one before"),
        ("0.625000", "0.525000", 3, "layer 0, which start here, add up to 1.9, not 2"),
        (LINES[3], "[" * 100_000, 4, "recursion"),
        (LINES[3], "1\n", 4, "JSON object"),
        (LINES[3], LINES[2], 4, "on line 3 already"),
        ('0, "expert": 2', '0, "expert": 3', 4, "no such expert"),
        ('0, "expert": 2', '-1, "expert": 2', 4, "layer is -1"),
        (LINES[3], "", 6, "5 of 6 experts, and lacks expert 2 of layer 0"),
        (LINES[6], LINES[6][:20], 7, "not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damage_is_named_with_its_line(path, old, new, line, cause):
    path.write_text(VERSION_1.replace(old, new), newline="\r\n")
    with pytest.raises(StartupError, match=rf"hot\.profile, line {line}: .*{cause}"):
        read_profile(path)


def test_files_that_are_absent_too_new_or_too_large_are_refused(path, monkeypatch):
    with pytest.raises(StartupError, match="Cannot read"):
        read_profile(path)
    path.write_text('{"format": "rimuru-expert-profile", "version": 2}')
    with pytest.raises(StartupError, match=r"version 2.*upgrade"):
        read_profile(path)
    monkeypatch.setattr(data_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(StartupError, match="is larger than"):
        read_profile(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StartupError, match="No space left"):
        write_profile(path, PROFILE)
    assert (path.read_text(), os.listdir(path.parent)) == ("old", [path.name])


def test_a_link_stays_a_link(path):
    (link := path.with_name("link")).symlink_to(path)
    write_profile(link, PROFILE)
    assert link.is_symlink()
    assert path.read_text() == VERSION_1


def test_only_a_profile_may_be_replaced(path):
    path.write_text('[{"conversations": []}]')
    (notes := path.with_name("notes.md")).write_text(f"A profile begins:\n{LINES[0]}")
    for other in (path, notes, path.parent):
        with pytest.raises(StartupError, match="is not a profile"):
            read_replaceable(other)
    with pytest.raises(StartupError, match="cannot be written"):
        read_replaceable(path.parent / "absent" / "hot.profile")


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_a_kill_while_saving_leaves_the_old_profile_and_no_litter(path, unnamed_files):
    path.write_text(VERSION_1)
    path.chmod(0o600)
    program = (
        "import os, pathlib, sys; from rimuru.experts.profiles import file; path = pathlib.Path(sys.argv[1]);"
        + ("" if unnamed_files else "del os.O_TMPFILE;")
        + "os.fsync = lambda _: os.kill(os.getpid(), 9); file.write_profile(path, file.read_profile(path))"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -9
    assert path.read_text() == VERSION_1
    if not unnamed_files:
        write_profile(path, PROFILE)
    assert (os.listdir(path.parent), path.stat().st_mode & 0o777) == ([path.name], 0o600)
