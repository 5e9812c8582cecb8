import pytest

from rimuru.experts.lanes.pace import Pace
from rimuru.kernels.operands import FIXED_ONE, Counters

FETCH_SECONDS = 200e-6


class Machine:
    def __init__(self):
        self.counters, self.cpu_seconds = [0] * Counters.SIZE, 0.0
        self.pace = Pace(list(self.counters), 0.0)

    def steps(self, count, planned=100, cpu_slowdown=1.0, bus_slowdown=1.0):
        for _ in range(count):
            self.counters[Counters.CPU_PLANNED] += planned * FIXED_ONE
            self.counters[Counters.COPIES_DONE] += 100
            self.counters[Counters.BUS_NS] += int(100 * FETCH_SECONDS * bus_slowdown * 1e9)
            self.cpu_seconds += planned * FETCH_SECONDS * cpu_slowdown
            self.pace.observe(list(self.counters), self.cpu_seconds)
        return self.pace.value


@pytest.mark.parametrize(("cpu", "bus", "pace"), [(1, 1, 1), (3, 1, 3), (1, 2, 0.5), (2, 2, 1)])
def test_the_pace_follows_both_rates(cpu, bus, pace):
    assert Machine().steps(20, cpu_slowdown=cpu, bus_slowdown=bus) == pytest.approx(pace, rel=0.02)


@pytest.mark.parametrize("overstated", [7, 50])
def test_costs_that_were_measured_on_a_busy_machine_are_corrected(overstated):
    assert Machine().steps(40, cpu_slowdown=1 / overstated) == pytest.approx(1 / overstated, rel=0.02)


def test_one_long_hiccup_changes_little():
    assert 1 < Machine().steps(1, cpu_slowdown=100) < 1.25


def test_a_cpu_that_was_left_without_work_is_tried_again():
    machine = Machine()
    assert machine.steps(30, cpu_slowdown=100) == 8
    assert machine.steps(150, planned=0) == pytest.approx(1, rel=0.05)
