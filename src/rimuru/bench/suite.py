"""One run of `rimuru bench`: the rates, the server, the cases and the report."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from rimuru.bench.cases import Case, Load, parse_cases
from rimuru.bench.client import Endpoint
from rimuru.bench.counters import Activity
from rimuru.bench.describing import describe_case, describe_peaks, describe_rates
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.footprint import Footprint
from rimuru.bench.launch import Server
from rimuru.bench.limits import WeightSizes, limit, mean_step
from rimuru.bench.load_cases import LoadRunner
from rimuru.bench.rates import ProbedRates, measure_rates
from rimuru.bench.report import (
    SECONDS,
    TOKENS_A_SECOND,
    CaseFailure,
    CaseResult,
    Report,
    holds_results,
)
from rimuru.bench.token_runs import TokenRuns
from rimuru.bench.workloads import LoadCase, LoadOptions
from rimuru.checkpoint.quantise import as_served
from rimuru.checkpoint.shards import slice_spec
from rimuru.checkpoint.source import ModelSource
from rimuru.checkpoint.standin.source import PREFIX, StandIn
from rimuru.config import EngineConfig
from rimuru.utils.plotting import PLOT_SUFFIXES
from rimuru.utils.version import own_version

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_MAX_DECODE_STEPS = 4096
_MAX_TIMEOUT = 86400


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    revision: str | None
    cases: str
    load: LoadOptions
    serve_flags: list[str] = field(repr=False)
    hf_token: str | None = field(repr=False)  # among them
    config: EngineConfig  # what `serve_flags` say
    url: str | None
    served_model: str | None
    api_key: str | None = field(repr=False)
    output: Path | None
    plot: Path | None
    measure_rates: bool
    decode_steps: int | None
    timeout: float

    def __post_init__(self) -> None:
        if self.decode_steps is not None and not 1 <= self.decode_steps <= _MAX_DECODE_STEPS:
            raise BenchError(f"--decode-steps is {self.decode_steps}: use 1 to {_MAX_DECODE_STEPS}")
        if not 0 < self.timeout <= _MAX_TIMEOUT:
            raise BenchError(f"--timeout is {self.timeout}: use more than 0 seconds, up to {_MAX_TIMEOUT}")
        if plot := self.plot:
            if plot.suffix.lower() not in PLOT_SUFFIXES or plot == self.output:
                raise BenchError(
                    f"--plot is {plot}: name a file of its own, ending in {', '.join(PLOT_SUFFIXES)}"
                )
            if plot.is_dir() or not os.access(plot.parent, os.W_OK):
                raise BenchError(f"Cannot write {plot}: choose another --plot, in a folder that exists")
        inputs = {os.path.realpath(path) for path in (self.load.dataset_path, self.load.trace_path) if path}
        if self.output and os.path.realpath(self.output) in inputs:
            raise BenchError(f"{self.output} is read by this run: choose another --output")


class Suite:
    """Checks everything that it can on construction, before a server spends minutes loading."""

    def __init__(self, open_source: Callable[[], ModelSource], settings: Settings) -> None:
        self._settings = settings
        self._has_old_results = settings.output is not None and holds_results(settings.output)
        named = parse_cases(settings.cases)
        kinds = [case for case in named if isinstance(case, str)]
        settings.load.check(kinds)
        self._sends_ids = len(kinds) < len(named)
        self._running = (
            Endpoint(settings.url, settings.timeout, settings.api_key) if settings.url is not None else None
        )
        self._source: ModelSource | None = None
        self._sizes: WeightSizes | None = None
        self._runs: TokenRuns | None = None
        # Another server may run a model that Rimuru cannot, of which the load cases need only the tokenizer.
        if self._sends_ids or not self._running or settings.model.startswith(PREFIX):
            self._source = open_source()
            undrafted = replace(settings.config, speculation=False, speculative_config=None)
            spec = as_served(self._source, undrafted).spec()  # a limit is that of the model's own pass
            self._sizes = WeightSizes.of(
                slice_spec(spec, settings.config.tensor_parallel_size),
                settings.config.dtype_for(spec.dtype),
            )
            self._runs = TokenRuns(spec.vocab_size, fresh=not self._running)
        checked = isinstance(self._source, StandIn)
        self._cases: list[Case | LoadCase] = []
        self._loads = (
            LoadRunner(
                settings.load,
                settings.model,
                settings.revision,
                self._runs if checked else None,
                fresh=not self._running,
            )
            if kinds
            else None
        )
        for case in named:
            if isinstance(case, Case):
                self._cases.append(case)
            elif self._loads:
                self._cases += self._loads.workloads.cases(case)
        self._footprint = None if self._running else Footprint()
        self._report = Report(
            rimuru=own_version(),
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            model=settings.model,
            serve_flags=[_hide(settings.hf_token, word) for word in settings.serve_flags],
            url=settings.url,
            decode_steps=settings.decode_steps,
            tokens_checked=checked,
            expert_bytes=self._sizes.all_experts * settings.config.tensor_parallel_size
            if self._sizes
            else None,
            load=settings.load,
        )
        self._save()

    def run(self) -> bool:
        """Whether every case gave a figure, and every request was served."""
        report = self._report
        self._introduce()
        report.rates = self._rates()
        with ExitStack() as stack:
            try:
                timed = self._warm_up(self._running or self._start_server(stack))
                for case in self._cases:
                    report.cases.append(self._run_case(timed, case))
                    _show(describe_case(report.cases[-1]))
                    self._save()
                report.finished = True
            except BenchError as error:
                report.error = str(error)
                raise
            finally:
                self._save()
                if report.peaks and report.startup_seconds and report.expert_bytes:
                    _show(describe_peaks(report.peaks, report.expert_bytes))
        self._plot()
        return all(
            isinstance(result, CaseResult) and not any(phase.failed for phase in result.phases or ())
            for result in report.cases
        )

    def _introduce(self) -> None:
        if not isinstance(self._source, StandIn):
            note = "a real model, so its output tokens are NOT checked"
        elif self._source.routing_is_fitted:
            note = "every output token is checked"
        else:
            note = "every output token is checked; its routing is assumed, not fitted to a real model"
        _show(f"{self._settings.model}: {note}")
        if steps := self._settings.decode_steps:
            _show(f"Decode cases are cut to {steps} steps")
        for note in self._loads.workloads.notes if self._loads else ():
            _show(note)

    def _warm_up(self, endpoint: Endpoint) -> Load | None:
        """Returns what runs the cases that send token ids, if there are any."""
        report, timed = self._report, None
        model = report.served_model = self._settings.served_model or endpoint.served_model(report.model)
        if model != report.model:
            _show(f"Requests ask for the model {model!r}")
        if self._sends_ids and self._runs:
            timed = Load(endpoint, model, self._runs, report.tokens_checked, report.decode_steps)
            timed.warm_up()
        if self._loads and not self._loads.warm_up(endpoint, model):
            report.ignore_eos = False
            _show("The server refuses ignore_eos, so it is left out and replies may end early")
        return timed

    def _rates(self) -> ProbedRates | None:
        if not (self._settings.measure_rates and self._sends_ids):  # a load case has no limit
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
        server = Server(self._settings.model, self._settings.serve_flags, self._settings.timeout)
        stack.callback(server.stop)
        stack.callback(self._footprint.stop)
        self._footprint.watch(server.pid)
        self._report.startup_seconds = server.wait_until_ready()
        _show(f"The server was ready after {self._report.startup_seconds:.1f} s")
        return server.endpoint

    def _run_case(self, timed: Load | None, case: Case | LoadCase) -> CaseResult | CaseFailure:
        try:
            if isinstance(case, LoadCase):
                return self._run_load(case)
            assert timed is not None
            return self._run_timed(timed, case)
        except CaseError as error:
            return CaseFailure(str(case), str(error))

    def _run_load(self, case: LoadCase) -> CaseResult:
        assert self._loads is not None
        phases, main, activity = self._loads.run(case)
        self._note_expert_size(activity)
        return CaseResult(
            case=case.name,
            figure=main.output_throughput,
            unit=TOKENS_A_SECOND,
            runs=[main.output_throughput],
            ttft_seconds=main.ttft.mean,
            limit=None,
            # Other loads leave the server idle at times, which would count as part of a step.
            step=mean_step(activity, main.seconds) if activity and case.fixed else None,
            pool_bytes=activity.pool_bytes if activity else None,
            prefix=None,
            request_rate=case.rate,
            phases=phases,
        )

    def _run_timed(self, timed: Load, case: Case) -> CaseResult:
        assert self._sizes is not None
        measured = timed.run(case)
        activity, rates = measured.activity, self._report.rates
        self._note_expert_size(activity)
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

    def _note_expert_size(self, activity: Activity | None) -> None:
        """Only the server knows whether it has packed them."""
        if activity and activity.expert_bytes and self._source:
            slices = self._source.spec().total_experts * self._settings.config.tensor_parallel_size
            self._report.expert_bytes = round(activity.expert_bytes) * slices

    def _has_figure(self) -> bool:
        return any(isinstance(result, CaseResult) for result in self._report.cases)

    def _plot(self) -> None:
        if self._settings.plot is None:
            return
        if not self._has_figure():
            _show("No case has a figure, so no plot is drawn")
            return
        from rimuru.bench.plots import write_plots  # matplotlib takes a second to import

        write_plots(self._report, self._settings.plot)

    def _save(self) -> None:
        if self._footprint:
            self._report.peaks = self._footprint.peaks()
        if self._settings.output and (self._has_figure() or not self._has_old_results):
            self._report.write(self._settings.output)


def _hide(secret: str | None, word: str) -> str:
    return word.replace(secret, "<token>") if secret else word


def _show(text: str) -> None:
    print(text, flush=True)
