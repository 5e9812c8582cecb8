import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kernels import REFERENCE, TRITON

CONSUMER_SHARED_MEMORY = 101_376


def test_each_kernel_has_its_references_signature():
    assert vars(TRITON).keys() == vars(REFERENCE).keys() >= {"embed", "await_cpu"}
    for name, kernel in vars(TRITON).items():
        assert ".gpu." in kernel.__module__
        assert inspect.signature(kernel) == inspect.signature(getattr(REFERENCE, name))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("capability", "count"), [(86, 76), (89, 6), (120, 76)])
def test_every_configuration_fits_consumer_cards(capability, count):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    program = Path(__file__).with_name("compile_for_card.py")
    result = subprocess.run(
        [sys.executable, program, str(capability)], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert len({name for name, _ in kernels}) == count
    assert [kernel for kernel in kernels if kernel[1] > CONSUMER_SHARED_MEMORY] == []
