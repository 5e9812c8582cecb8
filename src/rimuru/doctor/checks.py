"""What `rimuru doctor` finds on this machine, within a fixed time."""

import pickle
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO

from rimuru.bench.rates import ProbedRates

PROBE_SECONDS = 17


@dataclass
class CardCheck:
    """What only the driver's management library knows is `None` without it."""

    index: int
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int | None = None
    generation: int | None = None  # of PCIe: the best that card and slot share
    lanes: int | None = None
    most_lanes: int | None = None


@dataclass
class Findings:
    """Filled in as the probe goes, so any of it may be missing."""

    torch: str | None = None
    cuda: str | None = None  # the version that torch was built for
    driver: str | None = None
    cards: list[CardCheck] = field(default_factory=list)
    chosen: CardCheck | None = None  # the one whose rates are measured
    instruction_set: str | None = None  # of the C++ kernel
    pinned_bytes: int = 0  # by a trial that succeeded
    rates: ProbedRates = field(default_factory=ProbedRates)
    flops: float | None = None  # dense BF16 products
    obstacles: list[str] = field(default_factory=list)  # each names its remedy
    is_complete: bool = False
    cards_are_known: bool = False
    disk_rate: float | None = None  # under the hub's cache, if that holds a large file


def examine(device: str, seconds: float | None = None) -> Findings:
    """The probe has a process of its own, since a broken driver can hang or crash whatever calls it."""
    seconds = seconds or PROBE_SECONDS
    command = [sys.executable, "-P", "-m", "rimuru.doctor.probe", device]
    try:
        probe = subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds)
        output, cause = probe.stdout, f"ended with status {probe.returncode}: see its output above"
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
        cause = f"was stopped after {seconds:g} s: try again, since a first run reads torch from disk"
    findings, reports = Findings(), BytesIO(output)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            findings = pickle.load(reports)
    if not findings.is_complete:
        findings.obstacles.append(f"The probe {cause}")
    return findings
