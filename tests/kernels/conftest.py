import pytest
import torch

from tests.support.instruction_sets import emulated_amx, instruction_set  # noqa: F401


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
