"""The paper's tables, for one comparison."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isnan, nan
from typing import Any, NamedTuple

import pandas as pd

from ensbench.report import notes
from ensbench.report.comparisons import Comparison
from ensbench.report.entries import Entry
from ensbench.report.marks import Footnotes, has_mixed_scoring
from ensbench.report.markup import Table
from ensbench.report.printed import dee_text, span_text

PAPER_SIZES = (1, 5, 10, 50, 100)
Row = dict[str, Any]


class Marked(NamedTuple):
    """A cell, and the marks that follow it."""

    text: str
    marks: list[str]


def _mean_text(decimals: int, mean: float, std: float) -> str:
    return "" if isnan(mean) else f"{mean:.{decimals}f}" + ("" if isnan(std) else f" ± {std:.{decimals}f}")


def _at(scores: pd.DataFrame, size: int, *columns: str) -> list[float]:
    return [scores[column].get(size, nan) for column in columns or ("mean", "std")]


def _error_form(comparison: Comparison) -> tuple[str, int]:
    return ("RMSE", 3) if comparison.regression else ("error %", 2)


def table_of(
    comparison: Comparison,
    name: str,
    title: str,
    cells: list[Row],
    data: list[Row],
    note: str,
    text_columns: int = 1,
    *,
    few_runs: bool = False,
) -> Table:
    """`few_runs` adds the footnote on FEW_RUNS_MARK."""
    footnotes = [f"{notes.FEW_RUNS_MARK} {notes.FEW_RUNS}"] * few_runs
    name, title = f"{comparison.stem}-{name}", f"{comparison.title}: {title}"
    return _build_table(name, title, cells, data, note, text_columns, footnotes)


def _build_table(
    name: str,
    title: str,
    cells: list[Row],
    data: list[Row],
    note: str = "",
    text_columns: int = 1,
    other_footnotes: Sequence[str] = (),
) -> Table:
    """Renders each `Marked` cell, and drops empty columns. The `caveats` of a data row are a list of its marks."""
    footnotes = Footnotes()
    rendered = [
        {column: footnotes.add_marks(*cell) if isinstance(cell, Marked) else cell for column, cell in row.items()}
        for row in cells
    ]
    shown, numbers = pd.DataFrame(rendered).fillna("").astype(str), pd.DataFrame(data)
    if "caveats" in numbers and (caveats := numbers.pop("caveats").map(" ".join)).any():
        numbers["caveats"] = caveats
    lines = (*other_footnotes, *footnotes.get_lines())
    return Table(
        name, title, shown.loc[:, (shown != "").any()], numbers, notes.joined(note, *lines), text_columns, lines
    )


def dee_heading(comparison: Comparison) -> str:
    return "DEE" if comparison.metric == "ll" else f"DEE by {comparison.metric}"


def _means_note(comparison: Comparison) -> str:
    means = "Mean ± standard deviation over repeats, where there are several and they are not one ensemble."
    return notes.joined(means, notes.cautions(comparison))


def _standing(comparison: Comparison, entry: Entry, size: int) -> tuple[Row, Row]:
    """Error, `ll` and DEE: the cells, and the numbers."""
    error, ll, (name, decimals) = _at(entry.error, size), _at(entry.scores("ll"), size), _error_form(comparison)
    cells: Row = {name: _mean_text(decimals, *error), comparison.score_name(): _mean_text(4, *ll)}
    data: Row = dict(zip(("error", "error_std", "ll", "ll_std"), error + ll, strict=True))
    if comparison.baselines:
        (data["dee"],) = _at(comparison.dee(entry), size, "dee")
        cells[dee_heading(comparison)] = dee_text(data["dee"], comparison.networks(entry))
    column = next((column for column in reversed(cells) if cells[column]), name)
    return cells | {column: Marked(cells[column], comparison.get_marks(entry))}, data


def dee_table(comparison: Comparison) -> Table:
    cells, data = [], []
    for entry in comparison.entries:
        (repeats,) = _at(entry.scores("ll"), entry.size, "count")
        names = {"method": entry.label, "samples": entry.size, "repeats": 0 if isnan(repeats) else int(repeats)}
        shown, numbers = _standing(comparison, entry, entry.size)
        if comparison.baselines:
            networks, interval = comparison.networks(entry), comparison.interval(entry)
            low, high = _at(comparison.dee(entry), entry.size, "dee_low", "dee_high")
            mark = notes.FEW_RUNS_MARK * (entry.few_runs and not isnan(interval[0]))
            shown |= {"band": span_text(low, high, networks), "95% interval": span_text(*interval, networks) + mark}
            numbers |= {"band_low": low, "band_high": high, "interval_low": interval[0], "interval_high": interval[1]}
            numbers |= {"few_runs": bool(mark), "baseline_size": networks, "dee_metric": comparison.metric}
        cells.append(names | shown)
        data.append(names | numbers | {"caveats": comparison.get_marks(entry)})
    title, said = f"each method's largest ensemble, with no DEE: {comparison.problem}", [notes.cautions(comparison)]
    if comparison.baselines:
        title, intervals = "deep ensemble equivalent", "".join(str(row["95% interval"]) for row in cells)
        said = [
            notes.against(comparison),
            "The band is the baseline's spread over its repeats." * any(row["band"] for row in cells),
            "The interval counts the randomness of the test set and of the members." * bool(intervals),
            notes.describe_below_one(comparison, comparison.entries),
            *said,
        ]
        if comparison.metric == "ll" and not comparison.regression:
            said.append(notes.why_no_intervals(comparison, comparison.entries))
    few_runs = any(row.get("few_runs") for row in data)
    return table_of(comparison, "dee", title, cells, data, notes.joined(*said), few_runs=few_runs)


def _by_size(
    comparison: Comparison,
    name: str,
    title: str,
    note: str,
    read: Callable[[Entry, int], tuple[str, Row]],
    *,
    for_dee: bool = False,
) -> Table:
    """A column for each of PAPER_SIZES that some method reaches, and one for largest ensembles of other sizes."""
    cells: list[Row] = []
    data = []
    for entry in comparison.entries:
        cells.append({"method": entry.label, **dict.fromkeys([*map(str, PAPER_SIZES), "largest"], "")})
        for size in dict.fromkeys([*(size for size in PAPER_SIZES if size < entry.size), entry.size]):
            text, numbers = read(entry, size)
            if text:
                column, text = (str(size), text) if size in PAPER_SIZES else ("largest", f"{text} ({size})")
                cells[-1][column] = Marked(text, marks := comparison.get_marks(entry, for_dee=for_dee))
                data.append({"method": entry.label, "samples": size, **numbers, "caveats": marks})
    return table_of(comparison, name, f"{title} by samples", cells, data, note)


def _mean_cell(scores: Callable[[Entry], pd.DataFrame], decimals: int, entry: Entry, size: int) -> tuple[str, Row]:
    mean, std, repeats = _at(scores(entry), size, "mean", "std", "count")
    return _mean_text(decimals, mean, std), {"mean": mean, "std": std, "repeats": 0 if isnan(repeats) else int(repeats)}


def error_table(comparison: Comparison) -> Table:
    name, decimals = _error_form(comparison)
    return _by_size(
        comparison, "error", name, _means_note(comparison), partial(_mean_cell, lambda entry: entry.error, decimals)
    )


def ll_table(comparison: Comparison) -> Table:
    read = partial(_mean_cell, lambda entry: entry.scores("ll"), 4)
    return _by_size(comparison, "ll", comparison.score_name(), _means_note(comparison), read)


def dee_by_samples_table(comparison: Comparison) -> Table | None:
    def read(entry: Entry, size: int) -> tuple[str, Row]:
        dee, low, high = _at(comparison.dee(entry), size, "dee", "dee_low", "dee_high")
        return dee_text(dee, comparison.networks(entry)), {"dee": dee, "band_low": low, "band_high": high}

    return (
        _by_size(comparison, "dee-by-samples", dee_heading(comparison), notes.against(comparison), read, for_dee=True)
        if comparison.baselines
        else None
    )


def augmentation_table(comparison: Comparison) -> Table | None:
    cells: list[Row] = []
    data: list[Row] = []
    augmented = {entry.plain_label: entry for entry in comparison.settings.get(True, [])}
    for plain in (entry for entry in comparison.settings.get(False, []) if entry.plain_label in augmented):
        other = augmented[plain.plain_label]
        # A single network is the same at any size, so it is often logged at one alone.
        size = other.size if plain.family == "onenet" else min(plain.size, other.size)
        sides = _standing(comparison, plain, min(size, plain.size)), _standing(comparison, other, size)
        for rows, part, suffix in ((cells, 0, ", augmented"), (data, 1, "_augmented")):
            pairs = {
                key + end: side[part][key]
                for key in sides[0][part]
                for side, end in zip(sides, ("", suffix), strict=True)
            }
            rows.append({"method": plain.label, "samples": size, **pairs})
        data[-1]["caveats"] = list(dict.fromkeys([*comparison.get_marks(plain), *comparison.get_marks(other)]))
    title = "without and with test-time augmentation"
    return table_of(comparison, "augmentation", title, cells, data, _means_note(comparison)) if cells else None


def overview_table(comparisons: Sequence[Comparison]) -> Table | None:
    """Each method's DEE in every comparison."""
    measured = [each for each in comparisons if each.baselines]
    if len(measured) < 2:
        return None
    cells: dict[str, Row] = {}
    data = []
    mixed_scoring = has_mixed_scoring(entry for each in measured for entry in (*each.entries, *each.baselines.values()))
    for comparison in measured:
        for entry in comparison.entries:
            (dee,) = _at(comparison.dee(entry), entry.size, "dee")
            row = cells.setdefault(entry.label, {"method": entry.label} | {each.title: "" for each in measured})
            marks = comparison.get_marks(entry, mixed_scoring=mixed_scoring)
            row[comparison.title] = Marked(dee_text(dee, comparison.networks(entry)), marks)
            names = {"comparison": comparison.title, "method": entry.label, "samples": entry.size}
            data.append(names | {"dee": dee, "caveats": marks})
    title = f"{dee_heading(measured[0])} of each method's largest ensemble"
    return _build_table("overview", title, list(cells.values()), data)
