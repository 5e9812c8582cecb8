"""The other tests run from the checkout, which has files that a wheel might lack."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.support.serving import ROOT


def test_the_wheel_holds_every_file_of_the_package_and_builds_without_a_compiler(tmp_path):
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.egg-info", ".*")
    sources = shutil.copytree(ROOT / "src", tmp_path / "src", ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {str(path.relative_to(sources)) for path in sources.rglob("*") if path.is_file()}
    assert {"rimuru/server/dashboard/page.html", "rimuru/kernels/native/csrc/kernel.h"} < expected

    command = [sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"CC": "false", "CXX": "false"}, check=True)
    (path,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        (scripts,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"rimuru = rimuru.cli.main:main" in wheel.read(scripts)
