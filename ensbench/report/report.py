"""`Report`: from logs to tables, figures and verdicts."""

import multiprocessing
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from os import PathLike
from pathlib import Path
from textwrap import fill
from typing import Literal

import matplotlib as mpl

from ensbench.errors import EnsbenchError, choose
from ensbench.report import advice, figures, notes, tables
from ensbench.report.canvas import STYLE, Plot
from ensbench.report.comparisons import Comparison
from ensbench.report.costs import all_costs, cost_axis
from ensbench.report.diagrams import reliability_diagrams
from ensbench.report.files import Section, write_section, write_whole
from ensbench.report.grouping import group_logs
from ensbench.report.markup import Table
from ensbench.report.style import Look, looks
from ensbench.scoring.dee import DEE_METRICS
from ensbench.scoring.metrics import METRICS
from ensbench.store.logs import Log, read_logs
from ensbench.terminal import table_text

Paths = str | PathLike | Iterable[str | PathLike]
USUAL_METRICS = (*METRICS, "acc_aac", "rmse")  # the paper's logs may hold a dozen more
Maker = Callable[[], Table | Plot | None]


class Report:
    """The tables and figures of some logs: files, folders or zips, ours or the paper's.

    `baseline` names other logs to take the deep ensembles from. `datasets`, `models` and `methods` keep only those.
    `metrics` are the ones to plot. `cost` is "seconds", "counts" (epochs and passes), or "auto": seconds if they
    come from one kind of device.
    """

    def __init__(
        self,
        logs: Paths,
        *,
        baseline: Paths | None = None,
        augmented_baseline: bool = False,
        dee_metric: str = "ll",
        datasets: Sequence[str] = (),
        models: Sequence[str] = (),
        methods: Sequence[str] = (),
        metrics: Sequence[str] = (),
        cost: Literal["auto", "seconds", "counts"] = "auto",
    ) -> None:
        everything = kept = _read(logs)
        self.looks = looks(log.family for log in everything)
        kept = _keep(kept, datasets, "data set", lambda log: [log.dataset])
        kept = _keep(kept, models, "model", lambda log: [log.architecture, log.plain_architecture])
        kept = _keep(kept, methods, "method", lambda log: [log.method, log.family])
        candidates = everything if baseline is None else _read(baseline, needed=False)
        self.comparisons = group_logs(
            kept, candidates, choose(dee_metric, DEE_METRICS, "DEE metric"), augmented_baseline
        )
        logged = dict.fromkeys(
            name for each in self.comparisons for entry in each.entries for name, _ in entry.summaries
        )
        self.metrics = [choose(name, logged, "metric") for name in _listed(metrics)] or list(USUAL_METRICS)
        self.cost = choose(cost, ("auto", "seconds", "counts"), "cost")

    def tables(self, *names: str) -> list[Table]:
        """Those of these names for each data set and model, where the logs allow them; by default all."""
        parts = self._parts("table", [name for name in names if name != "overview"] if names else None)
        if not names or "overview" in names:
            parts.insert(0, tables.overview_table(self.comparisons))
        return [part for part in parts if isinstance(part, Table)]

    def figures(self, *names: str) -> list[Plot]:
        """The same for figures."""
        return [part for part in self._parts("figure", names or None) if isinstance(part, Plot)]

    def compare(self, first: str, second: str) -> str:
        """The paired verdict on two methods, by their names in the tables, wherever both are."""
        known = dict.fromkeys(entry.label for each in self.comparisons for entry in each.entries)
        labels, lines = [choose(name, known, "method") for name in (first, second)], []
        for comparison in self.comparisons:
            if len(pair := [entry for label in labels for entry in comparison.entries if entry.label == label]) == 2:
                if row := advice.verdict(comparison, *pair):
                    lines.append(advice.verdict_text(comparison, pair, row))
                else:
                    reason = notes.why_no_intervals(comparison, pair) or f"That needs a baseline: {comparison.problem}."
                    lines.append(f"{comparison.title}: no verdict. {reason}")
        if not lines:
            raise EnsbenchError(f"{labels[0]} and {labels[1]} have no data set, model and baseline in common")
        return "\n".join(lines)

    def summary(self) -> str:
        """The DEE tables, as plain text."""
        return "".join(
            table_text(table.title, table.cells) + fill(table.note, 120) + "\n" for table in self.tables("dee")
        )

    def write(self, folder: str | PathLike, *, processes: int = 1) -> list[Path]:
        """Every table and figure, in all forms. Returns the files, the page first."""
        out = Path(folder).expanduser()
        out.mkdir(parents=True, exist_ok=True)
        work = partial(_write_comparison, self.looks, self.metrics, self.cost, out)
        overview = tables.overview_table(self.comparisons)
        sections = [write_section("Overview", [overview], out)] if overview else []
        if (processes := min(processes, len(self.comparisons))) > 1:
            # A forkserver worker would import matplotlib again, and run a caller's unguarded script.
            with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
                sections += pool.map(work, self.comparisons)
        else:
            sections += map(work, self.comparisons)
        return write_whole(sections, out) + [path for section in sections for path in section.paths]

    def _parts(self, kind: str, names: Sequence[str] | None) -> list[Table | Plot | None]:
        parts = []
        for comparison in self.comparisons:
            # Any metric of the logs may be asked for by name.
            metrics = [*self.metrics, *(name for entry in comparison.entries for name, _ in entry.summaries if names)]
            makers = {
                name: make for each, name, make in _contents(comparison, self.looks, metrics, self.cost) if each == kind
            }
            with mpl.rc_context(STYLE):
                parts += [makers[choose(name, makers, kind)]() for name in (makers if names is None else names)]
        return parts


def _contents(
    comparison: Comparison, looks: dict[str, Look], metrics: Sequence[str], cost: str
) -> Iterator[tuple[str, str, Maker]]:
    """The kind, name and maker of each part, in the page's order."""
    spent = cache(partial(all_costs, comparison))

    def budget(stage: str, augmented: bool) -> Table | None:
        return advice.budget_table(comparison, spent(), stage, cost_axis(comparison, stage, cost), augmented)

    def front(stage: str) -> Plot | None:
        return figures.cost_figure(comparison, looks, spent(), stage, cost_axis(comparison, stage, cost))

    yield "table", "dee", partial(tables.dee_table, comparison)
    yield "figure", "dee", partial(figures.dee_figure, comparison, looks)
    yield "table", "dee-by-samples", partial(tables.dee_by_samples_table, comparison)
    yield "table", "verdicts", partial(advice.verdict_table, comparison)
    yield "table", "error", partial(tables.error_table, comparison)
    yield "table", "ll", partial(tables.ll_table, comparison)
    yield "table", "augmentation", partial(tables.augmentation_table, comparison)
    yield "table", "cost", lambda: advice.cost_table(comparison, spent())
    for stage in ("training", "inference"):
        yield "figure", f"{stage}-cost", partial(front, stage)
        yield "table", f"{stage}-budget", partial(budget, stage, False)
        yield "table", f"{stage}-budget-augmented", partial(budget, stage, True)
    for metric in dict.fromkeys(metrics):
        name = metric if metric in USUAL_METRICS else "metric-" + re.sub(r"\W", "_", metric, flags=re.ASCII)[:60]
        yield "figure", metric, partial(figures.metric_figure, comparison, looks, metric, name)
    yield "figure", "calibration", partial(figures.calibration_figure, comparison, looks)
    yield "figure", "reliability", partial(reliability_diagrams, comparison, looks)
    yield "figure", "risk-coverage", partial(figures.risk_figure, comparison, looks)


def _write_comparison(
    looks: dict[str, Look], metrics: list[str], cost: str, out: Path, comparison: Comparison
) -> Section:
    with mpl.rc_context(STYLE):
        parts = (make() for _, _, make in _contents(comparison, looks, metrics, cost))
        return write_section(comparison.title, filter(None, parts), out)


def _listed(given: Paths) -> list:
    return [given] if isinstance(given, str | PathLike) else list(given)


def _read(paths: Paths, *, needed: bool = True) -> list[Log]:
    if needed and not _listed(paths):
        raise EnsbenchError("name at least one log, or a folder or zip of them, before any flag")
    logs = []
    for path in _listed(paths):
        logs += (found := read_logs(Path(path).expanduser()))
        if not found:
            raise EnsbenchError(f"{path}: holds no logs. `ensbench eval` writes them")
    return logs


def _keep(logs: list[Log], wanted: Sequence[str], what: str, names: Callable[[Log], list[str]]) -> list[Log]:
    known = dict.fromkeys(name for log in logs for name in names(log))
    chosen = {choose(name, known, what).lower() for name in _listed(wanted)}
    return [log for log in logs if not chosen or chosen.intersection(map(str.lower, names(log)))]
