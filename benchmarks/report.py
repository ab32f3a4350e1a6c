"""Prints the workloads' table from the JSON of `benchmarks.attention`, and draws its chart. Needs matplotlib."""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.workloads import WORKLOADS, Workload

COLOURS = {"FLASHINFER": "#0072b2", "TRITON": "#e69f00", "AUTO": "#009e73"}


def batch(workload: Workload) -> str:
    return " + ".join(f"{count} x ({new}, {total})" for (new, total), count in Counter(workload.rows).items())


def table(results: dict[str, Any]) -> str:
    ceilings, rows = results["ceilings"], results["workloads"]
    lines = [
        f"| Workload | Rows x (new, total tokens) | Floor | Stock | {' | '.join(COLOURS)} |",
        "|---|---|" + "--:|" * 5,
    ]
    for name, times in rows.items():
        memory = WORKLOADS[name].bytes_read / ceilings["bytes_per_us"]
        compute = WORKLOADS[name].flops / ceilings["flops_per_us"]
        floor = f"{max(memory, compute):,.0f} {'memory' if memory > compute else 'compute'}"
        cells = [f"{times[backend]:,.1f} ({times['stock'] / times[backend]:.2f}x)" for backend in COLOURS]
        lines.append(f"| {name} | {batch(WORKLOADS[name])} | {floor} | {times['stock']:,.1f} | {' | '.join(cells)} |")
    means = [geometric_mean(times["stock"] / times[backend] for times in rows.values()) for backend in COLOURS]
    return "\n".join([*lines, f"| **Geometric mean** | | | | {' | '.join(f'**{mean:.2f}x**' for mean in means)} |"])


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = results["workloads"]
    figure = Figure(figsize=(7.5, 6.5), layout="constrained")
    axes = figure.subplots()
    for i, (backend, colour) in enumerate(COLOURS.items()):
        gains = [times["stock"] / times[backend] - 1 for times in rows.values()]
        axes.barh([row + (i - 1) * 0.27 for row in range(len(rows))], gains, 0.27, left=1, color=colour, label=backend)
    axes.set_xscale("log")
    ticks = [0.7, 1, 1.5, 2, 3, 4, 6]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"Speed relative to stock FlashInfer, {results['card']}")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("results/attention.json"))
    parser.add_argument("--chart", type=Path, default=Path("docs/performance.png"))
    args = parser.parse_args()
    results = json.loads(args.json.read_text())
    print(table(results))
    chart(results, args.chart)


if __name__ == "__main__":
    main()
