"""`auto` against three fixed splits, through a lull, a flood and a lull."""

from benchmarks.studies.runs import CAPPED, bars, fixed_split, panels, print_table
from rimuru.utils.plotting import stack_pool

MODEL = "standin:qwen3-30b-a3b"


def study(lab):
    servers = {"auto": ("auto", ())}
    servers |= {f"fixed, {kv} GiB of KV": (f"fixed-{kv}", fixed_split(MODEL, kv)) for kv in (4, 8, 14)}
    phases = {
        label: lab.measure(f"tide-{name}", MODEL, *CAPPED, *flags, "--cases", "tide")["tide"]["phases"]
        for label, (name, flags) in servers.items()
    }
    figures = {
        label: (
            1000 * before["tpot"]["mean"],
            flood["output_throughput"],
            flood["ttft"]["mean"],
            1000 * after["tpot"]["mean"],
        )
        for label, (before, flood, after) in phases.items()
    }
    header = "Split", "First lull, TPOT ms", "Flood, tok/s", "Flood, TTFT s", "Second lull, TPOT ms"
    print_table(header, [(label, *row) for label, row in figures.items()])

    figure, (lulls, flood, pool) = panels("tide: Qwen3-30B-A3B stand-in under 32 GiB, measured", 3)
    bars(
        lulls, {label: 2000 / (row[0] + row[3]) for label, row in figures.items()}, "Lulls: one user's tok/s"
    )
    bars(flood, {label: row[1] for label, row in figures.items()}, "Flood: output tok/s")
    flood.set_yticks([])
    points = [point for phase in phases["auto"] for point in phase["server"]["timeline"]]
    stack_pool(pool, [point["seconds"] for point in points], [point["pool_bytes"] for point in points])
    pool.set(title="The pool under auto")
    pool.legend(loc="lower left", fontsize="small")
    lab.save(figure, "tide")
