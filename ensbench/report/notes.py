"""What a reader must know of a table or a figure. Each note is empty where it does not apply."""

from collections.abc import Iterable

from ensbench.report.comparisons import Comparison
from ensbench.report.entries import Entry, printable
from ensbench.scoring.intervals import FEWEST_RUNS
from ensbench.terminal import counted

FEW_RUNS_MARK = "*"
FEW_RUNS = (
    f"With under {FEWEST_RUNS} training runs, a method's runs are assumed to vary no more than single networks do."
)
MOST_NAMED = 4


def joined(*notes: str) -> str:
    return " ".join(filter(None, notes))


def naming(sentence: str, entries: Iterable[Entry]) -> str:
    labels = list(dict.fromkeys(entry.label for entry in entries))
    more = f" and {len(labels) - MOST_NAMED} more" * (len(labels) > MOST_NAMED)
    return f"{sentence}: {', '.join(labels[:MOST_NAMED])}{more}." if labels else ""


def against(comparison: Comparison) -> str:
    def described(baseline: Entry) -> str:
        epochs = (baseline.log.details.get("recipe") or {}).get("epochs")
        length = f" of {counted(epochs, 'epoch')}" if epochs else ""
        return f"{printable(baseline.log.name)} ({counted(baseline.size, 'network')}{length})"

    names = " and ".join(dict.fromkeys(map(described, comparison.baselines.values())))
    return f"DEE is by {comparison.score_name(comparison.metric)}, against {names}."


def cautions(comparison: Comparison) -> str:
    entries = [*comparison.entries, *comparison.baselines.values()]
    uneven = (entry for entry in entries if entry.scores("ll")["count"].nunique() > 1)
    return naming("These have fewer repeats at some sizes than at others", uneven)


def describe_below_one(comparison: Comparison, entries: Iterable[Entry]) -> str:
    return naming("Clearly worse than one network of the baseline (DEE < 1)", filter(comparison.is_below_one, entries))


def why_no_intervals(comparison: Comparison, entries: Iterable[Entry]) -> str:
    baselines = list(comparison.baselines.values())
    bare = [entry for entry in (*baselines, *entries) if not entry.profiles]
    foreign = [entry for entry in bare if entry.records]
    few = any(each.few_runs for each in baselines)
    return joined(
        naming("No intervals where the JSON file does not match the CSV file", foreign),
        naming("No intervals for logs with no JSON file of ensbench 0.5 or later", (e for e in bare if not e.records)),
        f"Intervals need a deep ensemble of at least {FEWEST_RUNS} networks, in as many repeats." * few,
    )
