"""What each part adds to the published design, and a sweep of --expert-offload-limit."""

from benchmarks.studies import burst
from benchmarks.studies.runs import CAP_GIB, PUBLISHED, QUARTERS, bars, panels, print_table
from rimuru.bench.texts import load_tokenizer
from rimuru.bench.workloads import LoadOptions, Workloads
from rimuru.checkpoint.standin.source import StandIn
from rimuru.config import EngineConfig
from rimuru.plan.fit import fit
from rimuru.plan.machines import Machine
from rimuru.plan.simulation import Simulation
from rimuru.plan.speed import Speeds
from rimuru.utils.units import GIB

_CASES = "decode-256", "decode-16", "decode-1", "prefill-8192"
_LIMITS = 0, 50, 100, 200, 400, 800, 1440  # the last is every expert


def study(lab):
    _ablate(lab)
    _sweep(lab)


def _ablate(lab):
    profile = lab.folder / "ablation-profile.json"
    server = *QUARTERS["qwen3-30b-a3b"], "--cases", ",".join(_CASES)
    # Counting uses costs time, so a run of its own records the profile that every stage starts from.
    lab.measure("ablation-recording", *server, "--save-expert-profile", profile, "--decode-steps", 64)
    threshold = "--memory-policy", "threshold"
    stages = {
        "Published design": ("published", *PUBLISHED, "--decode-steps", 32),
        "+ demand fetch": ("demand", *threshold, "--cpu-threads", 0),
        "+ adaptive cache": ("cache", *threshold, "--expert-cache", "adaptive", "--cpu-threads", 0),
        "+ CPU lane": ("cpu", *threshold, "--expert-cache", "adaptive"),
        "+ auto": ("auto",),
    }
    measured = [
        (label, lab.measure(f"ablation-{name}", *server, "--expert-profile", profile, *flags))
        for label, (name, *flags) in stages.items()
    ]
    shown = sorted(_CASES)
    print_table(
        ("", *shown), [(label, *(cases[case]["figure"] for case in shown)) for label, cases in measured]
    )
    figure, row = panels("Tok/s of a quarter of the Qwen3-30B-A3B stand-in, measured", len(shown))
    for axes, case in zip(row, shown, strict=True):
        bars(axes, {label: cases[case]["figure"] for label, cases in measured}, case)
        axes.label_outer()
    lab.save(figure, "ablation")


def _sweep(lab):
    ends = {_LIMITS[-1]: burst.measure(lab, "auto"), 0: burst.measure(lab, "resident")}
    measured = {limit: (end["output_throughput"], 1000 * end["tpot"]["mean"]) for limit, end in ends.items()}
    tokenizer = load_tokenizer(lab.tokenizer, None)
    workloads = Workloads(LoadOptions(dataset_path=lab.dataset), lambda text: len(tokenizer.encode(text)))
    arrivals = workloads.cases("burst")[0].phases[0].arrivals
    simulated = {limit: _simulate(limit, arrivals) for limit in _LIMITS}
    header = "Limit", "Simulated tok/s", "Simulated TPOT, ms", "Measured tok/s", "Measured TPOT, ms"
    print_table(header, [(limit, *row, *measured.get(limit, ("", ""))) for limit, row in simulated.items()])

    figure, row = panels("burst: Qwen1.5-MoE-A2.7B stand-in under 32 GiB", 2)
    for column, (axes, title) in enumerate(zip(row, ("Output tok/s", "Mean TPOT, ms"), strict=True)):
        for points, style, label in ((simulated, "o--", "simulated"), (measured, "s", "measured")):
            fill = "none" if points is simulated else "full"
            axes.plot(
                [*points], [each[column] for each in points.values()], style, fillstyle=fill, label=label
            )
        axes.set(title=title, xlabel="--expert-offload-limit", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.legend()
    lab.save(figure, "offload-limit")


def _simulate(limit, arrivals):
    spec, machine = StandIn(burst.MODEL).spec(), Machine()
    fitted = fit(spec, EngineConfig(device_memory=CAP_GIB * GIB, expert_offload_limit=limit), machine.card)
    speeds = Speeds(fitted, machine.rates(machine.cpu.threads))
    outcome = Simulation(fitted, speeds).run(arrivals, False, lambda: None)
    return outcome.output_tokens / outcome.seconds, 1000 * outcome.mean_tpot_seconds
