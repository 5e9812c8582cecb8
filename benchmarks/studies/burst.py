"""The four policies on a burst, with a model that just fits."""

from benchmarks.studies.runs import CAPPED, bars, fixed_split, panels, print_table

MODEL = "standin:qwen1.5-moe-a2.7b"
_FIXED_KV_GIB = 8  # about twice what `resident` leaves
_PROFILE = "burst-profile.json"


def measure(lab, policy):
    """`fixed` comes before `threshold`, which starts from the routing that it recorded."""
    flags = {
        "auto": (),
        "resident": ("--memory-policy", "resident"),
        "fixed": (*fixed_split(MODEL, _FIXED_KV_GIB), "--save-expert-profile", lab.folder / _PROFILE),
        "threshold": ("--memory-policy", "threshold", "--expert-profile", lab.folder / _PROFILE),
    }[policy]
    cases = lab.measure(f"burst-{policy}", MODEL, *CAPPED, *flags, *lab.sharegpt, "--cases", "burst")
    return cases["burst"]["phases"][0]


def study(lab):
    phases = {policy: measure(lab, policy) for policy in ("auto", "resident", "fixed", "threshold")}
    counts = "peak_running", "mean_running", "steps", "preemptions"
    rows = [
        (
            f"`{policy}`",
            *(phase["server"][name] for name in counts),
            phase["output_throughput"],
            phase["ttft"]["mean"],
            1000 * phase["tpot"]["mean"],
        )
        for policy, phase in phases.items()
    ]
    header = "Policy", "Peak running", "Mean running", "Steps", "Preemptions", "Tok/s", "TTFT, s", "TPOT, ms"
    print_table(header, rows)

    figure, (speed, wait, running) = panels("burst: Qwen1.5-MoE-A2.7B stand-in under 32 GiB, measured", 3)
    bars(speed, {policy: phase["output_throughput"] for policy, phase in phases.items()}, "Output tok/s")
    bars(wait, {policy: phase["ttft"]["mean"] for policy, phase in phases.items()}, "Mean TTFT, s")
    for policy, phase in phases.items():
        points = phase["server"]["timeline"]
        running.plot(*([point[key] for point in points] for key in ("seconds", "running")), label=policy)
    running.set(title="Running requests", xlabel="time, s")
    running.legend()
    lab.save(figure, "burst")
