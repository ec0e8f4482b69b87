"""Tables that help to choose: which method beats which, what each cost, and which is best for a budget."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import isnan

import pandas as pd

from ensbench.report import notes
from ensbench.report.comparisons import Comparison
from ensbench.report.costs import Axis, left_out, options
from ensbench.report.entries import Entry
from ensbench.report.marks import Footnotes
from ensbench.report.markup import Table
from ensbench.report.printed import dee_text
from ensbench.report.tables import Marked, Row, dee_heading, table_of
from ensbench.scoring.metrics import DIRECTIONS

MARKS = {"better": "+", "worse": "−", "undecided": "·"}


def verdict(comparison: Comparison, first: Entry, second: Entry) -> Row | None:
    difference, margin = comparison.lead(first, second)
    if isnan(margin):
        return None
    # The logs keep six decimals of each block, so methods with the same predictions may differ by that.
    word = "undecided" if abs(difference) <= margin + 1e-6 else "better" if difference > 0 else "worse"
    names = {"method": first.label, "samples": first.size, "against": second.label, "against_samples": second.size}
    interval = {"difference": difference, "low": difference - margin, "high": difference + margin}
    caveats = [f"{entry.label}: {mark}" for entry in (first, second) for mark in comparison.get_marks(entry)]
    qualifiers = {"few_runs": first.few_runs or second.few_runs, "below_one_network": comparison.is_below_one(first)}
    return names | interval | {"verdict": word, **qualifiers, "caveats": caveats}


def verdict_text(comparison: Comparison, pair: Sequence[Entry], row: Row) -> str:
    footnotes = Footnotes()
    first, second = (footnotes.add_marks(f"{each.label} at {each.size}", comparison.get_marks(each)) for each in pair)
    finding = "cannot be told from" if row["verdict"] == "undecided" else f"is {row['verdict']} than"
    return notes.joined(
        f"{comparison.title}: {first} {finding} {second}. Calibrated ll differs by {row['difference']:+.4f}, "
        f"with the 95% interval [{row['low']:+.4f}, {row['high']:+.4f}].",
        notes.describe_below_one(comparison, pair),
        notes.FEW_RUNS * row["few_runs"],
        *footnotes.get_lines(),
    )


def verdict_table(comparison: Comparison) -> Table | None:
    known = [entry for entry in comparison.entries if entry.repeats]
    ranked = sorted(known, key=lambda entry: -entry.scores("ll")["mean"].iloc[-1])
    cells: list[Row] = []
    data: list[Row] = []
    for place, first in enumerate(ranked, 1):
        rows = [None if first is second else verdict(comparison, first, second) for second in ranked]
        marks = {str(column): MARKS[row["verdict"]] if row else "" for column, row in enumerate(rows, 1)}
        label = first.label + f" {notes.FEW_RUNS_MARK}" * first.few_runs
        ll = Marked(f"{first.scores('ll')['mean'].iloc[-1]:.4f}", comparison.get_marks(first))
        cells.append({"no.": place, "method": label, "ll": ll, "DEE": "< 1" * comparison.is_below_one(first)} | marks)
        data += filter(None, rows)
    note = (
        "By calibrated ll at each method's largest ensemble, the row is better (+) or worse (−) than the method of the "
        "column's number, or the paired 95% interval holds zero (·). Each pair is judged alone."
    )
    title, few_runs = "which method beats which", any(entry.few_runs for entry in known)
    return table_of(comparison, "verdicts", title, cells, data, note, 2, few_runs=few_runs) if data else None


def cost_text(cost: float) -> str:
    return "" if isnan(cost) else f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}"


def cost_table(comparison: Comparison, spent: Mapping[Entry, pd.DataFrame]) -> Table | None:
    cells, data = [], []
    for entry, table in spent.items():
        if (costs := table.iloc[-1]).notna().any():
            names: Row = {"method": entry.label, "samples": entry.size}
            marks = comparison.get_marks(entry, for_dee=False)
            shown = {str(name).replace("_", " "): cost_text(cost) for name, cost in costs.items()}
            cells.append(names | {"method": Marked(entry.label, marks)} | shown)
            data.append(names | {str(name): cost for name, cost in costs.items()} | {"caveats": marks})
    note = (
        "Training includes any network that a run started from, and BatchEnsemble's epochs count once for each member. "
        "Inference is over the whole test set. Fitting and drawing the members of a trained network is in neither."
    )
    return table_of(comparison, "cost", "cost of each largest ensemble", cells, data, note) if cells else None


def budget_table(
    comparison: Comparison, spent: Mapping[Entry, pd.DataFrame], stage: str, axis: Axis, augmented: bool
) -> Table | None:
    """The Pareto front, with a row for each stretch of it that one method holds."""

    def span(first: object, last: object) -> str:
        return str(first) if first == last else f"{first} to {last}"

    if not comparison.baselines or augmented not in comparison.settings:
        return None
    # Scores rank methods across augmentation, even where their DEEs are against two baselines.
    entries = comparison.entries if augmented else comparison.settings[False]
    if (table := options(comparison, spent, entries, axis)).empty:
        return None
    front, cells = table[table["best"]].to_dict("records"), []
    score = comparison.score_name(comparison.metric)  # which still ranks where DEE is below 1 or beyond the baseline
    for entry, stretch in groupby(front, lambda row: row["entry"]):
        rows = list(stretch)
        ends = rows[0], rows[-1]
        dee = span(*(dee_text(row["dee"], comparison.networks(entry)) for row in ends))
        cells.append(
            {
                "method": entry.label,
                axis.column.replace("_", " "): span(*(cost_text(row["cost"]) for row in ends)),
                "samples": span(*(row["samples"] for row in ends)),
                score: span(*(f"{DIRECTIONS[comparison.metric] * row['score']:.4f}" for row in ends)),
                dee_heading(comparison): Marked(dee, comparison.get_marks(entry)),
            }
        )
    data = [
        {"method": row["entry"].label, "samples": row["samples"], axis.column: row["cost"], "dee": row["dee"]}
        | {"caveats": comparison.get_marks(row["entry"])}
        for row in front
    ]
    note = f"Budgets are {axis.words}. Take the last row that you can afford; its lead may be within chance."
    title = f"the best method for each {stage} budget, with{' or without' if augmented else 'out'} augmentation"
    name = f"{stage}-budget" + "-augmented" * augmented
    return table_of(comparison, name, title, cells, data, notes.joined(note, left_out(entries, [table])))
