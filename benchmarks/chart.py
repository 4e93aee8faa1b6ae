"""Draws the time and memory of a step: a column for each workload, and a bar for each engine."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure


def draw(columns: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(2 + 2.7 * len(columns), 4.8), layout="constrained")
    grid = figure.subplots(2, len(columns), sharey=True, squeeze=False)
    for pair, (workload, rows) in zip(grid.T, columns.items(), strict=True):
        colours = ["#0b7285" if name.lower().startswith("shardwise") else "#adb5bd" for name in rows]
        for axes, key, label in zip(pair, ("ms", "mib"), ("ms a step", "peak MiB"), strict=True):
            bars = axes.barh(list(rows), [median(row[key]) for row in rows.values()], color=colours)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(xlabel=label, xticks=[], ylim=(len(rows) - 0.5, -0.5), xmargin=0.3)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        pair[0].set_title(workload, fontsize=10)
    figure.suptitle(f"{title}: shorter is better")
    figure.savefig(path, dpi=100)
