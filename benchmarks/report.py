"""Prints the workloads' table and draws its chart, from a run of `benchmarks.attention` with FA3. Needs matplotlib."""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.attention import BACKENDS
from benchmarks.workloads import WORKLOADS, Workload

COLOURS = {"stock": "#999999", "AUTO": "#009e73"}


def batch(workload: Workload) -> str:
    return " + ".join(f"{count} x ({new}, {total})" for (new, total), count in Counter(workload.rows).items())


def floor(workload: Workload, ceilings: dict[str, float]) -> str:
    memory = workload.bytes_read / ceilings["bytes_per_us"]
    compute = workload.flops / ceilings["flops_per_us"]
    if memory > compute:
        return f"{memory:,.0f} memory"
    return f"{compute:,.0f} compute"


def table(results: dict[str, Any]) -> str:
    rows = results["workloads"]
    columns = ("stock", *BACKENDS)
    lines = [
        ["Workload", "Rows x (new, total tokens)", "Floor", "FA3", "Stock", *BACKENDS],
        ["---", "---", *["--:"] * 6],
    ]
    for name, times in rows.items():
        workload = WORKLOADS[name]
        cells = [f"{times[column]:,.1f} ({times['FA3'] / times[column]:.2f}x)" for column in columns]
        lines.append([name, batch(workload), floor(workload, results["ceilings"]), f"{times['FA3']:,.1f}", *cells])
    means = [geometric_mean(times["FA3"] / times[column] for times in rows.values()) for column in columns]
    lines.append(["**Geometric mean**", "", "", "", *(f"**{mean:.2f}x**" for mean in means)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = results["workloads"]
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    labels = {"stock": "stock FlashInfer", "AUTO": "attnmux"}
    for index, (column, colour) in enumerate(COLOURS.items()):
        gains = [times["FA3"] / times[column] - 1 for times in rows.values()]
        places = [row + (index - 0.5) * 0.4 for row in range(len(rows))]
        axes.barh(places, gains, 0.4, left=1, color=colour, label=labels[column])
    axes.set_xscale("log")
    ticks = [0.2, 0.5, 0.7, 1, 1.5, 2, 4, 7]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"Speed relative to FlashAttention-3, {results['card']}")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/attention.json"))
    parser.add_argument("--chart", type=Path, default=Path("docs/performance.png"))
    args = parser.parse_args()
    results = json.loads(args.json.read_text())
    if not all("FA3" in times for times in results["workloads"].values()):
        parser.error(f"{args.json} has no FA3 column; install vLLM or set ATTNMUX_FA3_LIBRARY, and run it again")
    print(table(results))
    chart(results, args.chart)


if __name__ == "__main__":
    main()
