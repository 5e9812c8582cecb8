"""The settings that make an engine serve experts by one lane, and the mark of a test that needs C++."""

import pytest

from rimuru.kernels import native

needs_native = pytest.mark.skipif(bool(native.unavailable_reason()), reason="needs the C++ kernel")

LANES = {
    "resident": {"memory_policy": "resident"},
    "fetch": {"expert_loading": "demand"},
    "cpu": {"expert_loading": "demand", "cpu_threads": 1},
    "stream": {"expert_loading": "stream"},
}
