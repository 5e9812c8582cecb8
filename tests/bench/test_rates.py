import pytest

from rimuru.bench.rates import measure_rates
from tests.support.lanes import needs_native

pytestmark = needs_native


def test_without_a_gpu_only_the_cpu_is_measured():
    rates = measure_rates("cpu")
    assert rates.cpu > 0
    assert (rates.gpu, rates.bus, rates.bus_and_cpu, rates.device_memory) == (None, None, None, None)


@pytest.mark.gpu
def test_with_a_gpu_every_rate_is_measured():
    assert all(vars(measure_rates("cuda")).values())
