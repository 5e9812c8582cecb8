"""Runs the cases that need nothing of a server but OpenAI's API."""

import time
from dataclasses import replace
from typing import NamedTuple

from rimuru.bench.client import Endpoint
from rimuru.bench.counters import Activity
from rimuru.bench.errors import BenchError, CaseError
from rimuru.bench.latency import Outcome, PhaseResult, span, summarise
from rimuru.bench.texts import PromptWriter, load_tokenizer, one_token_words
from rimuru.bench.token_runs import TokenRuns
from rimuru.bench.traces import Arrival
from rimuru.bench.traffic import PhaseTraffic, Target
from rimuru.bench.watch import Watch
from rimuru.bench.workloads import LoadCase, LoadOptions, Phase, Workloads

_WARM_UP = Phase("warm-up", [Arrival(0, 32, 16)] * 16)
_INVALID = (400, 422)


class LoadMeasurement(NamedTuple):
    phases: list[PhaseResult]
    main: PhaseResult  # that gives the case's figure
    activity: Activity | None  # in that phase


class LoadRunner:
    """Reads its files on construction, and meets the server in `warm_up`.

    A stand-in's prompts come from `standin_runs`, which its other cases draw from too.
    """

    def __init__(
        self,
        options: LoadOptions,
        model: str,
        revision: str | None,
        standin_runs: TokenRuns | None,
        fresh: bool,
    ) -> None:
        self._route = options.endpoint or "/v1/completions"
        self._standin = standin_runs is not None
        name = options.tokenizer or (None if self._standin else model)
        self._tokenizer = load_tokenizer(name, revision if name == model else None) if name else None
        self.workloads = Workloads(options, self._count_in_dataset)
        if standin_runs is None:
            assert self._tokenizer is not None
            words = one_token_words(self._tokenizer)
            self._writer = PromptWriter(TokenRuns(len(words), fresh), words)
        else:
            self._writer = PromptWriter(standin_runs, None)
        if options.dataset_path and name is None:
            self.workloads.notes.append(
                "ShareGPT's lengths are counted in words: --tokenizer counts real tokens"
            )

    def warm_up(self, endpoint: Endpoint, model: str) -> bool:
        """Whether the server takes `ignore_eos`, which is no part of OpenAI's API."""
        self._target = Target(endpoint, model, self._route, self._count_in_reply)
        outcomes = self._send(_WARM_UP, 0)
        if all(outcome.status in _INVALID for outcome in outcomes):
            self._target = replace(self._target, ignore_eos=False)
            outcomes = self._send(_WARM_UP, 0)
        if all(outcome.error for outcome in outcomes):
            hint = " Check --endpoint and --served-model-name" if outcomes[0].status == 404 else ""
            raise BenchError(f"No request of the warm-up was served. {outcomes[0].error}.{hint}")
        return self._target.ignore_eos

    def run(self, case: LoadCase) -> LoadMeasurement:
        self._writer.begin(case.name)
        origin, measured = time.perf_counter(), []
        for phase in case.phases:
            with Watch(self._target.endpoint, origin) as watch:
                outcomes = self._send(phase, origin)
            if not outcomes:
                raise CaseError("No request had been sent by the end of --duration: raise it")
            errors = [outcome.error for outcome in outcomes if outcome.error]
            if len(errors) == len(outcomes) or (errors and case.fixed):
                raise CaseError(f"{len(errors)} of {len(outcomes)} requests failed. The first: {errors[0]}")
            result = summarise(phase.name, outcomes, watch.view(*span(outcomes)))
            if result.short and case.fixed:
                raise CaseError(
                    f"{result.short} of {len(outcomes)} replies ended early, so this was another workload: "
                    "use a server that honours ignore_eos, or the case sharegpt"
                )
            measured.append((result, watch.activity()))
        main, activity = max(measured, key=lambda pair: pair[0].completed)
        return LoadMeasurement([result for result, _ in measured], main, activity)

    def _send(self, phase: Phase, origin: float) -> list[Outcome]:
        return PhaseTraffic(self._target, self._writer, phase, origin).run()

    def _count_in_dataset(self, text: str) -> int:
        return len(self._tokenizer.encode(text) if self._tokenizer else text.split())

    def _count_in_reply(self, text: str) -> int:
        if self._standin or self._tokenizer is None:
            return len(text.split())
        whole = text.encode(errors="replace").decode()  # JSON can carry half of a surrogate pair
        return len(self._tokenizer.encode(whole, add_special_tokens=False))
