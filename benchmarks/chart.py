"""A run's scores as a bar chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Row
from benchmarks.workloads import GROUPS

_TICKS = (0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    scores = {row.workload: row.score for row in rows if row.score}
    figure = Figure(figsize=(7.5, 1 + 0.19 * len(scores)), layout="constrained")
    axes = figure.subplots()
    for group in GROUPS:
        if own := {workload.name: score for workload, score in scores.items() if workload.group == group}:
            bars = axes.barh(list(own), [score - 1 for score in own.values()], left=1, label=group)
            axes.bar_label(bars, [f"{score:.2f}" for score in own.values()], padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick}×" for tick in _TICKS])
    axes.set_xlim(min([1, *scores.values()]) / 1.2, max([1, *scores.values()]) * 1.2)
    axes.set_ylim(len(scores) - 0.4, -0.6)
    axes.set_xlabel("The fastest peer's time ÷ fusile's")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    figure.legend(loc="outside upper center", ncols=len(GROUPS), fontsize=8, frameon=False, columnspacing=1)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusile"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
