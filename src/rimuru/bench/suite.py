"""One run of `rimuru bench`: the rates, the server, the cases and the report."""

from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from rimuru.bench.cases import Case, Load, parse_cases
from rimuru.bench.client import Endpoint
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.footprint import Footprint
from rimuru.bench.launch import Server
from rimuru.bench.limits import WeightSizes, limit, mean_step
from rimuru.bench.rates import Rates, measure_rates
from rimuru.bench.report import (
    SECONDS,
    TOKENS_A_SECOND,
    CaseFailure,
    CaseResult,
    Report,
    describe_case,
    describe_peaks,
    describe_rates,
)
from rimuru.bench.standin import StandIn
from rimuru.checkpoint.quantise import with_quantization
from rimuru.checkpoint.source import ModelSource
from rimuru.config import EngineConfig

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_MAX_DECODE_STEPS = 4096
_MAX_TIMEOUT = 86400


@dataclass(frozen=True, kw_only=True)
class Settings:
    cases: str
    serve_flags: list[str]
    config: EngineConfig  # what `serve_flags` say
    url: str | None
    output: Path | None
    measure_rates: bool
    decode_steps: int | None
    timeout: float

    def __post_init__(self) -> None:
        if self.decode_steps is not None and not 1 <= self.decode_steps <= _MAX_DECODE_STEPS:
            raise BenchError(f"--decode-steps is {self.decode_steps}: use 1 to {_MAX_DECODE_STEPS}")
        if not 0 < self.timeout <= _MAX_TIMEOUT:
            raise BenchError(f"--timeout is {self.timeout}: use more than 0 seconds, up to {_MAX_TIMEOUT}")


class Suite:
    """Checks everything that it can on construction, before a server spends minutes loading."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self._cases = parse_cases(settings.cases)
        self._running = None if settings.url is None else Endpoint(settings.url, settings.timeout)
        self._spec = with_quantization(source, settings.config.quantization).spec()
        dtype = settings.config.dtype
        self._sizes = WeightSizes.of(self._spec, self._spec.dtype if dtype == "auto" else dtype)
        self._footprint = None if self._running else Footprint()
        self._report = Report(
            rimuru=_own_version(),
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            model=source.name,
            serve_flags=settings.serve_flags,
            url=settings.url,
            decode_steps=settings.decode_steps,
            tokens_checked=isinstance(source, StandIn),
            expert_bytes=self._sizes.all_experts,
        )
        self._save()

    def run(self) -> bool:
        """Whether every case gave a figure."""
        report = self._report
        self._introduce()
        report.rates = self._rates()
        with ExitStack() as stack:
            try:
                endpoint = self._running or self._start_server(stack)
                load = Load(
                    endpoint,
                    self._spec.vocab_size,
                    report.tokens_checked,
                    report.decode_steps,
                    fresh=not self._running,
                )
                load.warm_up()
                for case in self._cases:
                    report.cases.append(self._run_case(load, case))
                    _show(describe_case(report.cases[-1]))
                    self._save()
                report.finished = True
            except BenchError as error:
                report.error = str(error)
                raise
            finally:
                self._save()
                if report.peaks and report.startup_seconds:
                    _show(describe_peaks(report.peaks, report.expert_bytes))
        return all(isinstance(result, CaseResult) for result in report.cases)

    def _introduce(self) -> None:
        if not isinstance(self._source, StandIn):
            note = "a real model, so its output tokens are NOT checked"
        elif self._source.routing_is_fitted:
            note = "every output token is checked"
        else:
            note = "every output token is checked; its routing is assumed, not fitted to a real model"
        _show(f"{self._source.name}: {note}")
        if steps := self._settings.decode_steps:
            _show(f"Decode cases are cut to {steps} steps")

    def _rates(self) -> Rates | None:
        if not self._settings.measure_rates:
            return None
        if self._running and self._running.host not in _LOOPBACK:
            _show("No limits are shown: the server is on another machine")
            return None
        try:
            rates = measure_rates(self._settings.config.device)
        except BenchError as error:
            _show(f"No limits are shown. {error}")
            return None
        _show(describe_rates(rates))
        return rates

    def _start_server(self, stack: ExitStack) -> Endpoint:
        assert self._footprint is not None
        server = Server(self._source.name, self._settings.serve_flags, self._settings.timeout)
        stack.callback(server.stop)
        stack.callback(self._footprint.stop)
        self._footprint.watch(server.pid)
        self._report.startup_seconds = server.wait_until_ready()
        _show(f"The server was ready after {self._report.startup_seconds:.1f} s")
        return server.endpoint

    def _run_case(self, load: Load, case: Case) -> CaseResult | CaseFailure:
        try:
            measured = load.run(case)
        except CaseError as error:
            return CaseFailure(str(case), str(error))
        activity, rates = measured.activity, self._report.rates
        return CaseResult(
            case=str(case),
            figure=measured.figure,
            unit=SECONDS if case.kind in ("pause", "prefix") else TOKENS_A_SECOND,
            runs=measured.runs,
            ttft_seconds=measured.ttft_seconds,
            limit=limit(activity, measured.tokens, self._sizes, rates, measured.requests)
            if activity and rates and measured.tokens
            else None,
            step=mean_step(activity, measured.seconds) if activity else None,
            pool_bytes=activity.pool_bytes if activity else None,
            prefix=measured.prefix,
        )

    def _save(self) -> None:
        if self._footprint:
            self._report.peaks = self._footprint.peaks()
        if self._settings.output:
            self._report.write(self._settings.output)


def _own_version() -> str:
    try:
        return version("rimuru")
    except PackageNotFoundError:  # run from a source tree
        return "unknown"


def _show(text: str) -> None:
    print(text, flush=True)
