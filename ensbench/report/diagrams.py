"""Reliability diagrams: accuracy against confidence."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ensbench.report.canvas import Canvas, Plot
from ensbench.report.comparisons import Comparison
from ensbench.report.marks import Footnotes
from ensbench.report.notes import joined
from ensbench.report.style import Look
from ensbench.scoring.metrics import BINS

FEWEST_EXAMPLES = 10
STAGES: dict[str, tuple[str, dict]] = {
    "before calibration": ("reliability", {"linestyle": "--", "marker": "o", "markerfacecolor": "white"}),
    "after": ("calibrated_reliability", {"linestyle": "-", "marker": "o"}),
}


def reliability_diagrams(comparison: Comparison, looks: Mapping[str, Look]) -> Plot | None:
    """One for each method's largest ensemble, over all its repeats."""
    if not (entries := [entry for entry in comparison.entries if entry.profiles]):
        return None
    footnotes = Footnotes()
    labels = [footnotes.add_marks(entry.label, comparison.get_marks(entry, for_dee=False)) for entry in entries]
    title, side = f"{comparison.title}: reliability", max(1.5, 0.08 * max(map(len, labels)))
    canvas = Canvas(title, labels, list(STAGES), (side, 1.5), columns=6)
    for axes, entry in zip(canvas.panels, entries, strict=True):
        axes.plot((0, 1), (0, 1), ":", color="black", linewidth=0.8)
        for key, style in STAGES.values():
            sums = sum(pd.DataFrame(record[key]) for record in entry.profiles) / len(entry.profiles)
            assert isinstance(sums, pd.DataFrame)
            sums = sums[sums["examples"] >= FEWEST_EXAMPLES]
            points = (sums[name] / sums["examples"] for name in ("confidence", "correct"))
            axes.plot(*points, color=looks[entry.family].colour, markersize=3, linewidth=1.1, **style)
    canvas.panels[0].set(xlim=(0, 1.03), ylim=(0, 1.03), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    legend = {name: Line2D([], [], color="black", markersize=3, **style) for name, (_, style) in STAGES.items()}
    note = f"Below the diagonal, a method is overconfident. Bins of under {FEWEST_EXAMPLES} examples are left out."
    note = joined(note, *footnotes.get_lines())
    return Plot(f"{comparison.stem}-reliability", title, canvas.finish("confidence", "accuracy", legend), note)


def reliability_figure(tables: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """Accuracy against confidence for each table of `reliability`, above the examples in each bin."""
    figure = Figure(figsize=(5.5, 7))
    grid = {"height_ratios": (3, 1), "left": 0.17, "right": 0.96, "bottom": 0.08, "top": 0.92, "hspace": 0.08}
    diagram, counts = figure.subplots(2, sharex=True, gridspec_kw=grid)
    diagram.plot((0, 1), (0, 1), ":", color="black", linewidth=1)
    for (name, table), colour, marker in zip(tables.items(), ("#999999", "#CC6677", "#332288"), "s^o", strict=True):
        diagram.plot(table["confidence"], table["accuracy"], marker=marker, markersize=4, color=colour, label=name)
        counts.stairs(table["examples"].reindex(range(BINS), fill_value=0), np.linspace(0, 1, BINS + 1), color=colour)
    diagram.set(xlim=(0, 1), ylim=(-0.02, 1.02), ylabel="accuracy")
    diagram.set_title(title, parse_math=False, fontsize="medium")
    diagram.legend(loc="upper left", frameon=False)
    counts.set(yscale="log", xlabel="confidence", ylabel="examples")
    counts.yaxis.set_major_formatter("{x:,g}")
    counts.minorticks_off()
    for axes in (diagram, counts):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
