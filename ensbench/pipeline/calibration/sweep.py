"""`ensbench calibrate sweep`: train a grid, validate every saved epoch, and test the best of each classifier."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ensbench.data.logits import LogitFiles
from ensbench.errors import EnsbenchError, reading
from ensbench.estimators.bnnlr.calibrator import BNNLRCalibrator
from ensbench.estimators.bnnlr.examples import Examples
from ensbench.estimators.bnnlr.settings import spell
from ensbench.hashing import digest
from ensbench.options.calibration import SweepOptions
from ensbench.pipeline.calibration.choices import device_for, settle
from ensbench.pipeline.calibration.classifier import Classifier
from ensbench.pipeline.calibration.results import BNNLR, SHOWN, Report, baselines, report, scores_of
from ensbench.pipeline.calibration.run import Run
from ensbench.scoring.metrics import DIRECTIONS
from ensbench.store.files import write_text
from ensbench.terminal import say

MOST_RUNS = 10_000
Row = dict[str, Any]
FIRST_COLUMNS = ["dataset", "model_net", "method", "run", "status", "epoch", "M", "best"]
FIRST_COLUMNS += [f"{split}_{metric}" for split in ("valid", "test") for metric in SHOWN]
# A run's name holds a digest of its settings and of the examples that it is fitted and validated on.
IDENTITY_COLUMNS = ["dataset", "model_net", "run", "select", "test_data"]


class Sweep:
    """Every file and setting is checked before any run is trained. `grid` has the values of each setting."""

    def __init__(self, options: SweepOptions, **grid: Sequence[Any]) -> None:
        if options.out and (options.out.suffix.lower() != ".csv" or options.out.is_dir()):
            raise EnsbenchError(f"--out must name a .csv file, not {options.out}")
        self.options, self.runs = options, dict[Classifier, list[Run]]()
        places = product(options.data_dir or [None], options.dataset or [None], options.model_net or [None])
        for files in dict.fromkeys(LogitFiles.find(*place) for place in places):
            if any(files.names == other.files.names for other in self.runs):
                raise EnsbenchError(f"two sets of logits are both called {' '.join(files.names)}: sweep them apart")
            classifier = Classifier(files, options.kind)
            settings = dict.fromkeys(settle(given, files) for given in _combinations(grid))
            self.runs[classifier] = [Run(classifier, each, options, None) for each in settings]
            if len({run.valid.digest for run in self.runs[classifier]}) > 1:
                raise EnsbenchError("the two forms would be validated on different examples: give --fit_on valid")
            classifier.part("test")

    def statuses(self) -> pd.DataFrame:
        rows = [(str(run.folder), run.describe()) for runs in self.runs.values() for run in runs]
        return pd.DataFrame(rows, columns=["run", "status"])

    def carry_out(self) -> list[Report]:
        """Writes the CSV file, and returns the test scores of each classifier's best calibrator."""
        device, runs = device_for(self.options), [run for runs in self.runs.values() for run in runs]
        for number, run in enumerate(runs, 1):
            trained = run.train(device)
            say(f"run {number} of {len(runs)}, {run.folder}: {run.describe() if trained else 'in another process'}")
        for run in runs:
            run.refresh()  # another process may have finished it since
        rows, reports = [], []
        for classifier in self.runs:
            own, tested = self._test_best(classifier, device)
            shared_cells = {"dataset": classifier.files.dataset, "model_net": classifier.files.net}
            shared_cells |= {"select": self.options.select, "test_data": classifier.part("test").digest}
            rows += [row | shared_cells for row in own]
            reports += tested
        table = pd.DataFrame(rows, dtype=object)  # keeps whole numbers whole beside empty cells
        table = table.reindex(columns=[*dict.fromkeys([*FIRST_COLUMNS, *table])])
        name = f"bnnlr-sweep-{digest([run.folder for run in runs], self.options.select)[:6]}.csv"
        path = _choose_output_path(self.options.out or Path(name), table)
        say(f"wrote {write_text(path, table.to_csv(index=False))}")
        return reports

    def _test_best(self, classifier: Classifier, device: torch.device) -> tuple[list[Row], list[Report]]:
        runs, select = self.runs[classifier], self.options.select
        saved = [(run, model) for run in runs for model in run.record["models"]]
        best = max(saved, key=lambda pair: DIRECTIONS[select] * pair[1]["valid"][select], default=None)
        test = classifier.part("test")
        rows, reports = _baseline_rows(classifier, {"valid": runs[0].valid, "test": test}), []
        for run in runs:
            for model in run.record["models"] or [None]:
                rows.append(_row(run, model))
                if best and model is best[1]:
                    path = run.folder / model["file"]
                    say(f"the best by validation {select} is {path}")
                    calibrator = BNNLRCalibrator.load(path, device=device)
                    reports.append(report(calibrator, path, classifier, "test", test, run.folder))
                    rows[-1] |= {"best": "yes", **_named("test", reports[0].scores.iloc[-1])}
        return rows, reports


def _choose_output_path(requested_path: Path, table: pd.DataFrame) -> Path:
    """Return `requested_path`, unless it has a row that `table` lacks: then extend its name with a digest."""
    identities = _get_row_identities(table)
    if not requested_path.exists() or not requested_path.stat().st_size:
        return requested_path
    with reading(requested_path, "a sweep's CSV file"):
        stored_table = pd.read_csv(requested_path, dtype=str, keep_default_na=False)
    if _get_row_identities(stored_table) <= identities and len(stored_table):
        return requested_path
    say(f"kept {requested_path}, which holds the results of another experiment")
    extended_path = requested_path.with_stem(f"{requested_path.stem}-{digest(sorted(identities))[:8]}")
    return _choose_output_path(extended_path, table)


def _get_row_identities(table: pd.DataFrame) -> set[tuple[str, ...]]:
    return set(table.reindex(columns=IDENTITY_COLUMNS).astype(object).fillna("").itertuples(index=False, name=None))


def _named(split: str, scores: Any) -> Row:
    return {f"{split}_{metric}": scores[metric] for metric in SHOWN}


def _baseline_rows(classifier: Classifier, splits: dict[str, Examples]) -> list[Row]:
    rows: dict[str, Row] = {}
    for split, examples in splits.items():
        for method, logits in baselines(classifier, examples).items():
            rows.setdefault(method, {"method": method}).update(_named(split, scores_of(logits, examples, "logits")))
    return list(rows.values())


def _row(run: Run, model: Row | None) -> Row:
    settings = {name: spell(value) for name, value in asdict(run.settings).items()}
    row = {"method": BNNLR, "run": run.name, "status": run.describe(), **settings}
    if model:
        row |= {"epoch": model["epoch"], "M": model["M"], "file": model["file"], **_named("valid", model["valid"])}
    return row


def _combinations(grid: dict[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Each schedule of epochs goes with each of rates that has as many stages."""
    if empty := [name for name, values in grid.items() if not values]:
        raise EnsbenchError(f"--{empty[0]} needs at least one value")
    if (size := prod(map(len, grid.values()))) > MOST_RUNS:
        raise EnsbenchError(f"the grid has {size:,} runs, and the limit is {MOST_RUNS:,}")
    paired = "epochs" in grid and "lr" in grid
    if paired and {*map(len, grid["epochs"])} != {*map(len, grid["lr"])}:
        raise EnsbenchError("each --epochs needs an --lr with as many stages, and each --lr such an --epochs")
    for values in product(*grid.values()):
        given = dict(zip(grid, values, strict=True))
        if not paired or len(given["epochs"]) == len(given["lr"]):
            yield given
