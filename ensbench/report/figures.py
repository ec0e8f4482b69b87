"""Figures with a line for each method: against samples, against cost and against coverage."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D

from ensbench.report import notes
from ensbench.report.canvas import Canvas, Plot, plain_log_ticks
from ensbench.report.comparisons import Comparison
from ensbench.report.costs import Axis, left_out, options
from ensbench.report.entries import Entry
from ensbench.report.marks import Footnotes
from ensbench.report.style import DASHES, Look

SETTINGS = {False: "without augmentation", True: "with test-time augmentation"}
BEYOND, BELOW, FRONT = "beyond the baseline", "below one network", "Pareto front"
ABOVE = 1.15  # how far above the baseline's size a DEE beyond it is drawn
BELOW_ONE_POSITION = 0.85  # where a DEE below 1 is drawn
MARKERS_ON_A_LINE = 6


class Lines:
    """One figure of a comparison."""

    def __init__(
        self,
        comparison: Comparison,
        looks: Mapping[str, Look],
        title: str,
        panels: list[str],
        more: tuple[str, ...] = (),
    ) -> None:
        self.comparison, self.looks, self.title = comparison, looks, f"{comparison.title}: {title}"
        self.labels = list(dict.fromkeys(entry.plain_label for entry in comparison.entries))
        marks: dict[str, list[str]] = {label: [] for label in self.labels}
        for entry in comparison.entries:
            marks[entry.plain_label] += comparison.get_marks(entry, for_dee=BEYOND in more)
        self.footnotes = Footnotes()
        self.marked_labels = {label: self.footnotes.add_marks(label, dict.fromkeys(marks[label])) for label in marks}
        self.canvas = Canvas(self.title, panels, [*self.marked_labels.values(), *more])
        self.first = self.canvas.panels[0]
        self.legend: dict[str, Artist] = {}

    @classmethod
    def by_setting(cls, comparison: Comparison, looks: Mapping[str, Look], title: str, *more: str) -> Lines:
        panels = [""] if comparison.regression else [SETTINGS[each] for each in comparison.settings]
        return cls(comparison, looks, title, panels, more)

    def settings(self) -> Iterator[tuple[Axes, list[Entry]]]:
        return zip(self.canvas.panels, self.comparison.settings.values(), strict=True)

    def draw(
        self, axes: Axes, entry: Entry, x: Any, y: Any, low: Any = None, high: Any = None, *, log: bool = True
    ) -> None:
        if not len(x):
            return
        x, y, look = np.asarray(x, float), np.asarray(y, float), self.looks[entry.family]
        variants = sorted({other.variant for other in self.comparison.entries if other.family == entry.family})
        # Spread evenly along the axis, and staggered, so that lines that coincide all show some.
        along = np.log(x) if log else x
        shift = (self.labels.index(entry.plain_label) * 0.38) % 1
        spots = np.interp(np.arange(MARKERS_ON_A_LINE) + shift, (0, MARKERS_ON_A_LINE), along[[0, -1]])
        marked = sorted({len(x) - 1, *abs(along - spots[:, None]).argmin(1).tolist()})
        dashes = DASHES[variants.index(entry.variant) % len(DASHES)]
        style = {
            "color": look.colour,
            "marker": look.marker,
            "markevery": marked,
            "linestyle": dashes,
            "linewidth": 1.4,
        }
        (self.legend[entry.plain_label],) = axes.plot(x, y, **style)  # type: ignore[arg-type]
        if low is not None and (known := np.isfinite(low := np.asarray(low, float))).any():
            edges = np.c_[x, low][known], np.c_[x, high][known][::-1]
            band = PolyCollection([outline := np.vstack(edges)], facecolors=look.colour, alpha=0.08, linewidths=0)
            axes.add_collection(band, autolim=False)
            axes.update_datalim(outline)

    def draw_means(self, axes: Axes, entry: Entry, scores: pd.DataFrame) -> None:
        mean, std = scores["mean"].to_numpy(), scores["std"].to_numpy()
        self.draw(axes, entry, scores.index, mean, mean - std, mean + std)

    def logarithmic_x(self, *, whole: bool = True) -> None:
        spans = [axes.dataLim.intervalx for axes in self.canvas.panels if axes.lines]
        low, high = min(span[0] for span in spans), max(span[1] for span in spans)
        room = max(high / low, 4) ** 0.04
        self.first.set(xscale="log", xlim=(low / room, high * room))
        plain_log_ticks(self.first.xaxis, low, high, whole=whole)

    def dee_axis(self, values: np.ndarray) -> None:
        """`values` are all that were drawn."""
        networks = max(each.size for each in self.comparison.baselines.values())
        top = max(values.max(initial=1), 2)
        self.first.set(yscale="log", ylim=(0.95, top * 1.07))
        plain_log_ticks(self.first.yaxis, 1, min(top, networks))
        if values.min(initial=1) < 1:
            self.first.set_ylim(bottom=0.78)
            for axes in self.canvas.panels:
                self.legend[BELOW] = axes.axhspan(0.5, 0.93, color="#FBE3E3", zorder=0)
        if values.max(initial=1) > networks:
            for axes in self.canvas.panels:
                self.legend[BEYOND] = axes.axhspan(networks * 1.04, 2 * networks, color="#FFF3DD", zorder=0)

    def finish(self, name: str, x: str, y: str, note: str) -> Plot:
        order = {label: place for place, label in enumerate(self.labels)}
        items = sorted(self.legend.items(), key=lambda item: order.get(item[0], len(order)))
        legend = {self.marked_labels.get(label, label): artist for label, artist in items}
        note = notes.joined(note, *self.footnotes.get_lines())
        return Plot(f"{self.comparison.stem}-{name}", self.title, self.canvas.finish(x, y, legend), note)


def _dee_words(comparison: Comparison) -> str:
    return "deep ensemble equivalent " + ("(networks)" if comparison.metric == "ll" else f"by {comparison.metric}")


def _bounded(dee: Any, networks: int) -> Any:
    return dee.clip(BELOW_ONE_POSITION, ABOVE * networks)


def dee_figure(comparison: Comparison, looks: Mapping[str, Look]) -> Plot | None:
    if not comparison.baselines:
        return None
    lines, drawn = Lines.by_setting(comparison, looks, "deep ensemble equivalent", BEYOND, BELOW), []
    for axes, entries in lines.settings():
        for entry in entries:
            dee = _bounded(comparison.dee(entry), comparison.networks(entry))
            lines.draw(axes, entry, dee.index, dee["dee"], dee["dee_low"], dee["dee_high"])
            drawn.append(dee["dee"].to_numpy())
    if not lines.legend:
        return None
    lines.logarithmic_x()
    lines.dee_axis(np.concatenate(drawn))
    note = notes.joined(notes.against(comparison), "Bands come from the baseline's spread over its repeats.")
    return lines.finish("dee", "samples", _dee_words(comparison), note)


def _bands_note(comparison: Comparison) -> str:
    return notes.joined("Bands are one standard deviation over repeats.", notes.cautions(comparison))


def metric_figure(comparison: Comparison, looks: Mapping[str, Look], metric: str, name: str) -> Plot | None:
    """Calibrated, unless the logs have it only uncalibrated."""
    calibrated = metric != "acc" and any(len(entry.scores(metric)) for entry in comparison.entries)
    if not any(len(entry.scores(metric, calibrated)) for entry in comparison.entries):
        return None
    words = comparison.score_name(metric) if calibrated else comparison.score_name(metric).removeprefix("calibrated ")
    lines = Lines.by_setting(comparison, looks, words)
    for axes, entries in lines.settings():
        for entry in entries:
            lines.draw_means(axes, entry, entry.scores(metric, calibrated))
    lines.logarithmic_x()
    return lines.finish(name, "samples", words, _bands_note(comparison))


def calibration_figure(comparison: Comparison, looks: Mapping[str, Look]) -> Plot | None:
    settings = {
        augmented: both
        for augmented, entries in comparison.settings.items()
        if (both := [entry for entry in entries if len(entry.scores("ll")) and len(entry.scores("ll", False))])
    }
    if comparison.regression or not settings:
        return None
    panels = [(augmented, calibrated) for augmented in settings for calibrated in (False, True)]
    names = [
        f"{('before', 'after')[calibrated]} calibration{', augmented' * augmented}" for augmented, calibrated in panels
    ]
    lines = Lines(comparison, looks, "ll before and after calibration", names)
    for axes, (augmented, calibrated) in zip(lines.canvas.panels, panels, strict=True):
        for entry in settings[augmented]:
            lines.draw_means(axes, entry, entry.scores("ll", calibrated))
    lines.logarithmic_x()
    return lines.finish("calibration", "samples", "log-likelihood", _bands_note(comparison))


def cost_figure(
    comparison: Comparison, looks: Mapping[str, Look], spent: Mapping[Entry, pd.DataFrame], stage: str, axis: Axis
) -> Plot | None:
    if not comparison.baselines:
        return None
    tables = [options(comparison, spent, entries, axis) for entries in comparison.settings.values()]
    if not sum(map(len, tables)):
        return None
    lines, drawn = Lines.by_setting(comparison, looks, f"DEE against {stage} cost", BEYOND, BELOW, FRONT), []
    for (axes, entries), table in zip(lines.settings(), tables, strict=True):
        if len(table):
            table["dee"] = _bounded(table["dee"], comparison.networks(entries[0]))
            front, style = table[table["best"]], {"color": "#CCCCCC", "linewidth": 5, "zorder": 1}
            axes.step(front["cost"], front["dee"], where="post", **style)  # type: ignore[arg-type]
            lines.legend[FRONT] = Line2D([], [], **style)  # type: ignore[arg-type]
            for entry, own in table.groupby("entry", sort=False):
                lines.draw(axes, entry, own["cost"], own["dee"])  # type: ignore[arg-type]
            drawn.append(table["dee"].to_numpy())
    lines.logarithmic_x(whole=False)
    lines.dee_axis(np.concatenate(drawn))
    note = notes.joined("A panel's front is the best DEE that each budget buys.", left_out(comparison.entries, tables))
    return lines.finish(f"{stage}-cost", f"{stage}: {axis.words}", _dee_words(comparison), note)


def risk_figure(comparison: Comparison, looks: Mapping[str, Look]) -> Plot | None:
    if not any(entry.profiles for entry in comparison.entries):
        return None
    lines = Lines.by_setting(comparison, looks, "risk against coverage")
    for axes, entries in lines.settings():
        for entry in (entry for entry in entries if entry.profiles):
            risk = 100 * np.mean([record["risk"] for record in entry.profiles], axis=0)
            lines.draw(axes, entry, 100 * np.arange(1, len(risk) + 1) / len(risk), risk, log=False)
    note = "The error on the most confident examples, for each method's largest ensemble after calibration."
    return lines.finish("risk-coverage", "coverage %", "error %", note)
