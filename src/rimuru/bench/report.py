"""A run's results, and their file."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rimuru.bench.cases import PrefixUse
from rimuru.bench.errors import BenchError
from rimuru.bench.footprint import Peaks
from rimuru.bench.latency import PhaseResult
from rimuru.bench.limits import Limit, MeanStep
from rimuru.bench.rates import ProbedRates
from rimuru.bench.workloads import LoadOptions
from rimuru.utils.atomic import atomic_write, is_vacant
from rimuru.utils.data_files import DataFileError, read_text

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
            atomic_write(path, (json.dumps(asdict(self), indent=2) + "\n").encode())
        except OSError as error:
            raise _unwritable(path, error) from None


class _AnyVersion(BaseModel):
    """What marks a result file."""

    version: int
    rimuru: str
    cases: list[dict[str, object]]


def holds_results(path: Path) -> bool:
    """Raises unless `path` may be written: only a result file, or an empty one, is ever replaced."""
    try:
        if is_vacant(path):
            return False
    except OSError as error:
        raise _unwritable(path, error) from None
    with suppress(DataFileError, ValidationError):
        if path.is_file():
            return bool(_AnyVersion.model_validate_json(read_text(path)).cases)
    raise BenchError(f"{path} exists and is not a result file: remove it, or choose another --output")


def _unwritable(path: Path, error: OSError) -> BenchError:
    return BenchError(f"Cannot write {path} ({error.strerror}): choose another --output")
