import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

PROGRAM = """
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

import rimuru.kernels.gpu.residual

print(make_backend(GPUTarget("cuda", 90, 32)).parse_options({}).enable_fp_fusion)
"""


def test_multiply_adds_are_fused_even_where_that_is_not_tritons_default():
    environment = os.environ | {"TRITON_DEFAULT_FP_FUSION": "0"}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == "True", result.stderr
