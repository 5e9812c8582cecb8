import os
import signal
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    # Read when a kernel is defined, so it must be set before any test imports one.
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests.support.interpreter import hasten

        hasten()

# Workers share the cores, with the servers that they start: threads beyond those spin and slow everyone.
THREADS = max(torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1)
os.environ["OMP_NUM_THREADS"] = str(THREADS)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


pytest_plugins = ["tests.support.fixtures", "tests.support.sampling"]


def pytest_runtest_setup(item):
    torch.cuda.empty_cache()  # a fixture's tensor would pin the whole of an earlier test's cached pool
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def torch_threads(request):
    """Tiny tensors gain nothing from threads, and torch's spin badly on a busy machine."""
    heavy = request.node.get_closest_marker("real_model") or request.node.get_closest_marker("gpu")
    torch.set_num_threads(THREADS if heavy else 1)


@pytest.fixture(autouse=True)
def ctrl_c_as_at_a_terminal():
    """A shell's background job ignores SIGINT, and so would the tests and the processes that they start."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
