"""A run's results, and their file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rimuru.bench.cases import PrefixUse
from rimuru.bench.errors import BenchError
from rimuru.bench.footprint import Peaks
from rimuru.bench.latency import PhaseResult
from rimuru.bench.limits import Limit, MeanStep
from rimuru.bench.rates import ProbedRates
from rimuru.bench.workloads import LoadOptions
from rimuru.utils.atomic import atomic_write

FORMAT_VERSION = 1
TOKENS_A_SECOND, SECONDS = "tok/s", "s"


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    case: str
    figure: float
    unit: str
    runs: list[float]
    ttft_seconds: float
    limit: Limit | None
    step: MeanStep | None
    pool_bytes: dict[str, float] | None
    prefix: list[PrefixUse] | None
    request_rate: float | None = None
    phases: list[PhaseResult] | None = None


@dataclass(frozen=True)
class CaseFailure:
    case: str
    error: str


@dataclass(kw_only=True)
class Report:
    """Its fields are the result file's keys."""

    version: int = FORMAT_VERSION
    rimuru: str
    started: str
    model: str
    serve_flags: list[str]
    url: str | None
    decode_steps: int | None
    tokens_checked: bool
    expert_bytes: int | None
    load: LoadOptions
    served_model: str | None = None
    ignore_eos: bool = True
    rates: ProbedRates | None = None
    startup_seconds: float | None = None
    peaks: Peaks | None = None
    cases: list[CaseResult | CaseFailure] = field(default_factory=list)
    error: str | None = None
    finished: bool = False

    def write(self, path: Path) -> None:
        try:
            with atomic_write(path) as temporary:
                temporary.write_text(json.dumps(asdict(self), indent=2) + "\n")
        except OSError as error:
            raise BenchError(f"Cannot write {path} ({error.strerror}): choose another --output") from None
