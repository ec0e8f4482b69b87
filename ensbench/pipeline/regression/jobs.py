"""The two jobs: a benchmark over splits, and predictions for new rows."""

import re
import time
from dataclasses import replace
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensbench import __version__
from ensbench.data.features import FEWEST_ROWS, Features
from ensbench.errors import EnsbenchError, blaming, choose
from ensbench.hashing import derive_seed, digest, file_digest
from ensbench.options.regression import RegressOptions
from ensbench.pipeline.regression.methods import METHODS, fit_and_predict
from ensbench.report.baselines import BASELINE, baseline_in_folder
from ensbench.report.entries import compute_final_dee
from ensbench.scoring.regression import REGRESSION_METRICS, interval, regression_curve, standard_splits
from ensbench.store.files import check_name, write_text
from ensbench.store.logs import Log, write_log
from ensbench.terminal import counted, progress, say

PREDICTIONS_HEADER = b"row,line,method,mean,lower,upper"


def _open(options: RegressOptions) -> tuple[list[str], Features]:
    methods = list(dict.fromkeys(choose(name, METHODS, "method") for name in options.method))
    if not methods:
        raise EnsbenchError(f"--method needs one or more of {', '.join(METHODS)}")
    table = Features.read(options.table, options.target, options.drop, options.categorical, options.numeric)
    encoded = [f"{name} ({len(levels)})" for name, levels in table.categories.items() if levels]
    say(f"{options.table}: {len(table.y):,} rows; {table.target} from {counted(len(table.categories), 'column')}")
    if encoded:
        say(f"  one-hot encoded: {', '.join(encoded)}")
    if table.identifiers:
        say(f"  identifiers, not used as inputs: {', '.join(table.identifiers)}")
    return methods, table


def _gaussians(
    method: str, options: RegressOptions, x: np.ndarray, y: np.ndarray, new: np.ndarray, split: int
) -> tuple[np.ndarray, np.ndarray]:
    with blaming(method):
        return fit_and_predict(
            method, x, y, new, options.hidden, options.steps, derive_seed(options.seed, method, split)
        )


def benchmark(options: RegressOptions) -> list[dict[str, Any]]:
    """A record for each method, whose log is written as soon as it is done."""
    if options.out:
        raise EnsbenchError("--out goes with --predict; see --logs_dir")
    dataset = check_name(options.table.stem, "the table's name")
    options = replace(options, fname=options.fname and check_name(options.fname, "--fname"))
    methods, table = _open(options)
    logs = [_run(method, dataset, table, options) for method in methods]
    try:
        baseline = (
            logs[methods.index(BASELINE)] if BASELINE in methods else baseline_in_folder(logs[0], options.logs_dir)
        )
    except EnsbenchError:
        say(f"no DEE: that needs the method {BASELINE} on the same table, splits and steps, now or earlier")
        return [_record(log) | {"dee": None} for log in logs]
    say(f"the baseline is {baseline.name}")
    return [_record(log) | {"dee": compute_final_dee(log, baseline)} for log in logs]


def _run(method: str, dataset: str, table: Features, options: RegressOptions) -> Log:
    curves, seconds, x, y = [], [], table.x, table.y
    fit_and_predict(method, x[:FEWEST_ROWS], y[:FEWEST_ROWS], x[:1], options.hidden, 1, 0)  # imports, untimed
    with progress(method, options.splits) as advance:
        for split, (train, test) in enumerate(standard_splits(len(y), options.splits), 1):
            began = time.perf_counter()
            gaussians = _gaussians(method, options, x[train], y[train], x[test], split)
            seconds.append(time.perf_counter() - began)
            curves.append(regression_curve(*gaussians, y[test]).assign(repeat=split))
            advance(1)
    details = {
        "package_version": __version__,
        "task": "regression",
        "target": table.target,
        "inputs": list(table.categories),
        **{name: getattr(options, name) for name in ("seed", "splits", "steps")},
        "table": digest(x, y),
        "test_data": digest(x, y, options.splits),
        "recipe_id": digest(options.steps),
        "seconds": seconds,
    }
    fname = options.fname or re.sub(r"\W", "_", table.target)[:80]  # so that another target replaces no log
    names = (dataset, f"MLP{options.hidden}", method, fname)
    log = Log(*names, pd.concat(curves, ignore_index=True), details)
    say(f"wrote {write_log(options.logs_dir, log)}")
    return log


def _record(log: Log) -> dict[str, Any]:
    size = int(log.curves["n_samples"].max())
    table = log.curves[log.curves["n_samples"] == size].pivot_table("value", "repeat", "metric")
    record: dict[str, Any] = {"method": log.method, "n_samples": size}
    for name, values in table[[*REGRESSION_METRICS]].assign(seconds=log.details["seconds"]).items():
        error = float(values.sem())  # type: ignore[arg-type]
        record |= {str(name): float(values.mean()), f"{name}_se": None if isnan(error) else error}
    return record


def predict(options: RegressOptions) -> Path:
    """Fit on the whole table, and write each new row's mean and 95% interval."""
    assert options.predict is not None
    out = options.out or Path(f"{options.predict.stem}-predictions.csv")
    if options.json or out.is_dir() or out.resolve() in (options.table.resolve(), options.predict.resolve()):
        raise EnsbenchError("--predict takes no --json, and its --out must be a file other than the two tables")
    if options.out and out.exists() and out.stat().st_size and not _holds_predictions(out):
        raise EnsbenchError(f"--out {out} exists and is not a file of predictions, so it is not replaced")
    methods, table = _open(options)
    (new, lines), parts = table.read_new(options.predict), []
    for method in methods:
        means, variances = _gaussians(method, options, table.x, table.y, new, 0)
        lower, upper = interval(means, variances)
        columns = {
            "row": range(1, len(new) + 1),
            "line": lines,
            "method": method,
            "mean": means.mean(0),
            "lower": lower,
            "upper": upper,
        }
        parts.append(pd.DataFrame(columns))
    return _write_predictions(out, pd.concat(parts).to_csv(index=False), is_explicit_path=options.out is not None)


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(PREDICTIONS_HEADER)) == PREDICTIONS_HEADER


def _write_predictions(path: Path, text: str, *, is_explicit_path: bool) -> Path:
    """Replace a file only if the new one has all its rows. Otherwise keep both, one under a digest of its content."""
    existing = path.read_bytes() if path.exists() else b""
    if {*existing.splitlines()} <= {*text.encode().splitlines()}:
        return write_text(path, text)
    if not is_explicit_path:
        say(f"kept {path}, which holds other results")
        return write_text(path.with_stem(f"{path.stem}-{digest(text)[:8]}"), text)
    backup_path = path.replace(path.with_stem(f"{path.stem}-{file_digest(path)[:8]}"))
    say(f"moved the earlier predictions in {path} to {backup_path}")
    return write_text(path, text)
