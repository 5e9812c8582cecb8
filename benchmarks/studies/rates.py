"""`auto` against the published design, on ShareGPT's lengths at three Poisson rates."""

from benchmarks.studies.runs import PUBLISHED, QUARTERS, panels, print_table

_RATES = 2, 4, 8
_WINDOW_SECONDS = 8
_LOAD = "--request-rate", ",".join(map(str, _RATES)), "--duration", _WINDOW_SECONDS, "--num-prompts", 200
_FIGURES = "Output tok/s", "Mean TTFT, ms", "Mean TPOT, ms"


def study(lab):
    figure, grid = panels(f"A quarter of each stand-in, {_WINDOW_SECONDS} s at each rate, measured", 3, 2)
    table = []
    for (model, server), row in zip(QUARTERS.items(), grid, strict=True):
        curves, profile = {}, lab.folder / f"rates-{model}-profile.json"
        for name, *flags in (
            ("auto", "--save-expert-profile", profile),
            ("published", *PUBLISHED, "--expert-profile", profile),
        ):
            cases = lab.measure(f"rates-{model}-{name}", *server, *flags, *lab.sharegpt, *_LOAD)
            curves[name] = [_figures(cases[f"sharegpt@{rate}"]["phases"][0]) for rate in _RATES]
            for axes, title, values in zip(row, _FIGURES, zip(*curves[name], strict=True), strict=True):
                axes.plot(_RATES, values, "o-", label=name)
                axes.set(title=f"{model}\n{title}", xlabel="requests a second", xticks=_RATES)
        for axes in row:
            axes.set_ylim(bottom=0)
        for rate, ours, theirs in zip(_RATES, *curves.values(), strict=True):
            table.append((model, rate, *zip(ours, theirs, strict=True)))
    grid[0][0].legend()
    print_table(("auto / published", "Requests a second", *_FIGURES), table)
    lab.save(figure, "rates")


def _figures(phase):
    return phase["output_throughput"], 1000 * phase["ttft"]["mean"], 1000 * phase["tpot"]["mean"]
