"""`python -m benchmarks.report`: rewrites the tables and charts in the docs from the results.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from . import charts
from .figures import BLOCKS, FAMILIES, LEVEL, OURS, PROJECT, RESULTS, Figure, load

PAGES = ("README.md", "docs/performance.md", "docs/performance-cases.md")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _against(value: float, goal: float, digits: int, kind: str) -> str:
    """Format a figure. One that misses its goal is bold, with the digits that show it."""
    if value >= goal:
        return f"{value:.{digits}{kind}}"
    while f"{value:.{digits}{kind}}" == f"{goal:.{digits}{kind}}":
        digits += 1
    return f"**{value:.{digits}{kind}}**"


def _versus(figure: Figure) -> list[str]:
    if not figure.best_peer:
        return ["", ""]
    us, name = figure.best_peer
    return [f"{us:.1f} {name}", _against(figure.ratio, LEVEL, 2, "f") + "×"]


def _gpu_table(figures: Sequence[Figure]) -> str:
    def efficiency(figure: Figure) -> str:
        share = _against(figure.efficiency, figure.target or 0, 0, "%")
        return f"{share} ({figure.target:.0%})" if figure.target else share

    header = ["case", "µs", "of the floor (target)", "best peer, µs", "ratio"]
    rows = [[f.title, f"{f.us:.1f}", efficiency(f), *_versus(f)] for f in figures]
    if any("host_us" in figure.case for figure in figures):
        header.append("host µs")
        for row, figure in zip(rows, figures):
            times = [figure.case.get(key) for key in ("host_us", "recording_host_us")]
            row.append("" if figure.number else " / ".join(str(us) for us in times if us))
    return _table(header, rows)


def _cpu_table(figures: Sequence[Figure]) -> str:
    rows = []
    for case in (figure.case for figure in figures if figure.number == 0):
        totals = {name: sum(us) / 1000 for name, us in case["us"].items()}
        ours = totals[OURS]
        ratios = [
            f"{totals[peer] / ours:.1f}×" if peer in totals else ""
            for peer in ("paddle", "reference")
        ]
        rows.append([case["name"], f"{ours:.2f}", *ratios])
    return _table(["case", "ms", "against Paddle's operator", "against the reference"], rows)


def _summary(headline: Sequence[Figure]) -> str:
    rows = []
    for family in FAMILIES:
        own = [figure for figure in headline if figure.family == family]
        efficiencies, ratios = [f.efficiency for f in own], [f.ratio for f in own if f.best_peer]
        rows.append(
            [
                f"`{family}`",
                f"{min(efficiencies):.0%} to {max(efficiencies):.0%}",
                f"{min(ratios):.2f}× to {max(ratios):.2f}×",
                f"{statistics.geometric_mean(ratios):.2f}×",
            ]
        )
    return _table(
        ["family", "of the hardware's limit", "against the best peer", "geometric mean"], rows
    )


def _runs_table(runs: dict[str, dict[str, Any]]) -> str:
    families: dict[tuple[str, ...], list[str]] = {}
    for family, run in runs.items():
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        rates = f"{run['bytes_per_us'] / 1e6:.3g} TB/s", f"{run['flops_per_us'] / 1e6:.3g} TFLOP/s"
        families.setdefault((run["device"], *rates, run["method"], versions), []).append(family)
    rows = [[", ".join(names), *facts] for facts, names in families.items()]
    return _table(["families", "device", "copy", "dense product", "clock", "versions"], rows)


def _host_table() -> str:
    rows = []
    for place in ("gpu", "cpu"):
        record = json.loads((RESULTS / f"host-{place}.json").read_bytes())
        for contender, times in record["us"].items():
            case = f"{record['name']}, {record['run']['device']}" if contender == OURS else ""
            rows.append([case, contender, *(f"{us:.1f}" for us in times)])
    return _table(["call", "library", "no gradient", "recording", "forward and backward"], rows)


def _memory_table(figures: Sequence[Figure]) -> str:
    rows = []
    for case in (f.case for f in figures if f.number == 0 and "mib" in f.case):
        for name, (kept, peak) in case["mib"].items():
            title, error = case["name"] if name == OURS else "", max(case["errors"][name])
            rows.append([title, name, str(kept), str(peak), f"{error:.2%}"])
    return _table(["case", "library", "MiB kept", "MiB at the peak", "error"], rows)


def _step_tables() -> dict[str, str]:
    cpu, gpu = (
        json.loads((RESULTS / name).read_bytes())
        for name in ("models-cpu.json", "prefetch-gpu.json")
    )

    sparse = [
        [rows, f"{old:.1f}", f"{new:.1f}", f"{old / new:.1f}×"]
        for rows, (old, new) in cpu["tables"].items()
    ]
    step = f"a training step in ms, {cpu['run']['device']}"
    models = [
        [name, *(f"{old:.1f} → {new:.1f}, {old / new:.1f}×" for old, new in times)]
        for name, times in cpu["models"].items()
    ]
    return {
        "models": _table([step, *cpu["sizes"]], models),
        "sparse": _table(["rows", "dense, ms", "sparse, ms", "gain"], sparse),
        "prefetch": _table(
            [f"the table, {gpu['run']['device']}", "ms"],
            ([name, f"{us / 1000:.2f}"] for name, us in gpu["us"].items()),
        ),
    }


def tables() -> dict[str, str]:
    """Return every table by its name."""
    gpu_runs, gpu = load("gpu")
    cpu_runs, cpu = load("cpu")
    headline = [figure for figure in gpu if figure.case["group"] == "headline"]
    made = {
        "summary": _summary(headline),
        "gpu runs": _runs_table(gpu_runs),
        "cpu runs": _runs_table(cpu_runs),
        "cpu": _cpu_table(cpu),
        "host": _host_table(),
        "blocks": _gpu_table([figure for figure in headline if figure.family in BLOCKS]),
        "block memory": _memory_table(headline),
        **_step_tables(),
    }
    memory_bound = set(FAMILIES) - {*BLOCKS, "grouped_gemm"}
    for name, families in (("memory-bound", memory_bound), ("gemm", {"grouped_gemm"})):
        own = [figure for figure in headline if figure.family in families]
        mean = statistics.geometric_mean(figure.ratio for figure in own if figure.best_peer)
        made[name] = f"{_gpu_table(own)}\n\nGeometric mean against the best peer: {mean:.2f}×."
    for family in FAMILIES:
        made[family] = _gpu_table([f for f in gpu if f.family == family and f not in headline])
    return made


def filled(page: str, made: dict[str, str]) -> str:
    """Return the page with its tables up to date."""
    return re.sub(
        r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{made[match[2]]}\n\n{match[3]}",
        page,
        flags=re.DOTALL,
    )


def main() -> None:
    """Rewrite the pages and the charts."""
    made = tables()
    for name in PAGES:
        page = PROJECT / name
        page.write_text(filled(page.read_text("utf-8"), made), "utf-8")
    charts.draw_headline(PROJECT / "docs/speed.svg")
    charts.draw_every_case(PROJECT / "docs/every-case.svg")


if __name__ == "__main__":
    main()
