"""The tables that `eval`, `score` and `regress` print, and how a DEE is written."""

from collections.abc import Sequence
from math import isfinite, isinf, isnan
from typing import Any

import pandas as pd

from ensbench.report.entries import Entry
from ensbench.report.marks import Footnotes, get_dee_marks, get_log_marks, has_mixed_scoring
from ensbench.scoring.dee import BELOW_ONE
from ensbench.scoring.regression import BASELINE_SIZE, REGRESSION_METRICS
from ensbench.store.logs import Log
from ensbench.terminal import table_text

SIZES_SHOWN = (1, 2, 3, 4, 5, 10, 20, 50, 100, 200, 500)
UNCALIBRATED_SHOWN, CALIBRATED_SHOWN = ("acc", "ll"), ("ll", "brier", "ece", "aurc")


def format_curve(log: Log, baseline: Log | None = None) -> str:
    """A titled table of means over repeats at a few ensemble sizes. `(ts)` marks calibrated figures, as in the logs."""
    entry, footnotes = Entry(log), Footnotes()
    title = " ".join(filter(None, (log.dataset, log.architecture, log.method)))
    sizes = [*(size for size in SIZES_SHOWN if size < entry.size), entry.size]
    table = pd.DataFrame({"samples": map(str, sizes)}, index=sizes)
    for calibrated, metrics in ((False, UNCALIBRATED_SHOWN), (True, CALIBRATED_SHOWN)):
        for metric in metrics:
            table[metric + " (ts)" * calibrated] = entry.scores(metric, calibrated)["mean"].map("{:.4f}".format)
    marks, marked_column = get_log_marks(entry, mixed_scoring=False), "ll (ts)"
    if baseline:
        title += f", with DEE against {baseline.name if baseline.dataset else 'the baseline'}"
        dee, marks, network_count = _compare_logs(entry, Entry(baseline))
        marked_column = "DEE"
        rows = dee.loc[sizes].to_numpy().tolist()
        table["DEE"] = [_format_dee_and_band(value, low, high, network_count) for value, low, high in rows]
    table[marked_column] = [footnotes.add_marks(cell, marks) for cell in table[marked_column]]
    return table_text(title, table) + "".join(f"{line}\n" for line in footnotes.get_lines())


def get_curve_records(log: Log, baseline: Log | None = None) -> list[dict[str, Any]]:
    """The means over repeats and the DEE, for JSON: a DEE beyond the baseline is None, and marks are `caveats`."""
    entry = Entry(log)
    means = log.curves.groupby(["n_samples", "metric", "calibrated"], sort=False)["value"].mean()
    records = _add_caveats(means.reset_index(), get_log_marks(entry, mixed_scoring=False))
    if baseline:
        dee, marks, _ = _compare_logs(entry, Entry(baseline))
        rows = dee.reset_index().melt("n_samples", var_name="metric").dropna()
        rows.insert(2, "calibrated", True)
        records += [row | {"value": None if isinf(row["value"]) else row["value"]} for row in _add_caveats(rows, marks)]
    return records


def _compare_logs(entry: Entry, baseline: Entry) -> tuple[pd.DataFrame, list[str], int]:
    """The DEE by size, its marks and the baseline's size."""
    dee = entry.dee(baseline, "ll")
    return dee, get_dee_marks(entry, baseline, mixed_scoring=has_mixed_scoring([entry, baseline])), baseline.size


def _add_caveats(rows: pd.DataFrame, marks: list[str]) -> list[dict[Any, Any]]:
    return [row | {"caveats": marks} if marks else row for row in rows.to_dict("records")]


def regression_table(records: Sequence[dict[str, Any]]) -> pd.DataFrame:
    def cell(mean: float, error: float | None) -> str:
        return f"{mean:#.4g}" + ("" if error is None else f" ± {error:.2g}")

    def dee(record: dict[str, Any]) -> str:
        return "" if record["dee"] is None else dee_text(record["dee"], BASELINE_SIZE)

    return pd.DataFrame(
        {"method": record["method"]}
        | {name: cell(record[name], record[f"{name}_se"]) for name in (*REGRESSION_METRICS, "seconds")}
        | {"DEE": dee(record)}
        for record in records
    )


def dee_text(dee: float, networks: int) -> str:
    return "" if isnan(dee) else f"> {networks}" if isinf(dee) else "< 1" if dee == BELOW_ONE else f"{dee:.1f}"


def span_text(low: float, high: float, networks: int) -> str:
    if isnan(low) or isinf(low) or high == BELOW_ONE:
        return dee_text(low, networks)
    return f"[{dee_text(low, networks)}, {dee_text(high, networks)}]"


def _format_dee_and_band(dee: float, low: float, high: float, network_count: int) -> str:
    has_band = isfinite(low) and dee != BELOW_ONE
    return dee_text(dee, network_count) + f" {span_text(low, high, network_count)}" * has_band
