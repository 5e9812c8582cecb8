"""A fixture that runs a test of the C++ expert kernel on each instruction set.

A test that is not about bfloat16 must say so with a parameter named `dtype`.
"""

import subprocess
from pathlib import Path

import pytest
import torch

from rimuru.kernels.native import instruction_sets, library


@pytest.fixture(scope="session")
def emulated_amx(tmp_path_factory):
    """The library, built with software in place of the tile instructions."""
    if "avx512" not in instruction_sets():
        pytest.skip("the rest of the AMX kernel needs AVX-512")
    sources = library.PATH.with_name("csrc")
    emulation = Path(__file__).with_name("emulated_amx.cpp")
    built = tmp_path_factory.mktemp("amx") / "emulated.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", f"-I{sources}"]
    subprocess.run(["c++", *flags, emulation, sources / "api.cpp", "-o", built], check=True)
    return built


@pytest.fixture(params=["emulated amx", *library.INSTRUCTION_SETS])
def instruction_set(request, monkeypatch):
    if request.param == "emulated amx":
        if "amx" in instruction_sets():
            pytest.skip("this processor has the real thing")
        if request.node.callspec.params.get("dtype", torch.bfloat16) != torch.bfloat16:
            pytest.skip("tiles multiply only bfloat16")
        monkeypatch.setattr(library, "PATH", request.getfixturevalue("emulated_amx"))
        return "amx"
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    return request.param
