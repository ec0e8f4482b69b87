"""`ensbench score`: from a user's saved predictions to curves, and to a baseline for their DEE."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from ensbench import __version__
from ensbench.errors import EnsbenchError, blaming
from ensbench.hashing import digest
from ensbench.options.benchmark import ScoreOptions
from ensbench.pipeline.prediction_files import MemberSource, PredictionFiles
from ensbench.report.baselines import BASELINE, choose_baseline
from ensbench.scoring.curves import Curve
from ensbench.scoring.orders import distinct_orders
from ensbench.scoring.profile import ProfiledCurve
from ensbench.scoring.splits import default_splits, labels_digest
from ensbench.store.files import check_name
from ensbench.store.log_rows import get_split_settings
from ensbench.store.logs import AUGMENTED, CALIBRATED, Log, holds_logs, read_logs, write_log
from ensbench.terminal import progress, say

BASELINE_REPEATS = 5
COPY_TOLERANCE = 0.01  # covers float16, and text with three decimals
FINGERPRINT_ROW_COUNT = 1000


def score(options: ScoreOptions) -> tuple[Log, Log | None]:
    """The predictions' log, written only with `--name`, and the baseline's."""
    options = _normalize_names(options)
    files = PredictionFiles(options.labels, options.kind)
    members, pooled = files.add_files(options.files), options.repeats > 1
    if pooled or options.name in (BASELINE, BASELINE + AUGMENTED):
        members = _remove_copies(files, members)
    details: dict[str, Any] = {
        "package_version": __version__,
        "test_size": len(files.labels),
        "test_labels": labels_digest(files.labels),
        "labels": digest(files.labels),
        "files": [Path(spec).name for spec in dict.fromkeys(member.spec for member in members)],
    }
    names = (options.dataset or "", options.model or "")
    log = Log(*names, options.name or "predictions", options.fname, pd.DataFrame(), details)
    baseline = _read_baseline_log(log, options.baseline)
    networks = _remove_copies(files, files.add_files(options.baseline)) if options.baseline and not baseline else []
    splits, split_seed = _choose_split_settings(options, baseline)

    lineup = _orders(members, options.repeats, options.seed) if pooled else [members]
    curves = _compute_curves(files, lineup, ProfiledCurve if options.name else Curve, splits, split_seed)
    tables, repeats = [], []
    for order, curve in zip(lineup, curves, strict=True):
        tables.append(curve.table())
        if isinstance(curve, ProfiledCurve):  # only a written log needs it
            repeats.append({"runs": [str(members.index(member) + 1) for member in order] * pooled} | curve.profile())
    details |= {"seed": options.seed, "splits": splits, "split_seed": split_seed, "repeats": repeats}
    if options.name:
        digests = list(map(files.compute_digest, members))
        # An experiment's list of members is ordered, and its dict is not: random orders follow from the seed.
        file_names = (Path(member.spec).name for member in members)
        details["members"] = dict(zip(digests, file_names, strict=True)) if pooled else digests
    log = replace(log, curves=_in_turn(tables), details=details)

    if networks:
        curves = _compute_curves(files, _orders(networks, BASELINE_REPEATS, options.seed), Curve, splits, split_seed)
        baseline = Log(*names, BASELINE, options.fname, _in_turn(curve.table() for curve in curves))
    if options.name:
        say(f"wrote {write_log(options.logs_dir, log)}")
    return log, baseline


def _read_baseline_log(log: Log, specs: Sequence[str]) -> Log | None:
    """None unless --baseline names logs. A log that is named twice, or copied, is one candidate."""
    paths = [Path(spec).expanduser() for spec in specs]
    if not any(map(holds_logs, paths)):
        return None
    logs: list[Log] = []
    for found in (found for path in paths for found in read_logs(path)):
        if not any(found.name == other.name and found.curves.equals(other.curves) for other in logs):
            logs.append(found)
    with blaming(" ".join(specs)):
        # The augmented deep ensemble serves only when it is asked for, by being the one log that is given.
        baseline = choose_baseline(log, logs, augmented=[found.method for found in logs] == [BASELINE + AUGMENTED])
    say(f"the baseline is {baseline.name}")
    return baseline


def _choose_split_settings(options: ScoreOptions, baseline: Log | None) -> tuple[int, int]:
    """(split count, split seed). DEE compares calibrated scores, so both sides must use the same splits."""
    requested = options.splits or default_splits(options.dataset or ""), options.seed
    settings = (baseline and get_split_settings(baseline.details)) or requested
    if settings != requested:
        say(f"using the baseline's splits (splits={settings[0]}, seed={settings[1]}), as DEE requires")
    return settings


def _remove_copies(files: PredictionFiles, members: list[MemberSource]) -> list[MemberSource]:
    """A deep ensemble's networks are independent, so equal predictions come from one network."""
    rows = np.unique(np.linspace(0, len(files.labels) - 1, FINGERPRINT_ROW_COUNT).astype(int))
    distinct: list[MemberSource] = []
    fingerprints = np.empty((len(members), len(rows)))  # of `distinct`, so that few pairs are compared in full
    for member in members:
        logits = files.get_logits(member)
        fingerprint = softmax(logits[rows], axis=1)[np.arange(len(rows)), files.labels[rows]]
        distances = abs(fingerprints[: len(distinct)] - fingerprint).max(1)
        for index in np.flatnonzero(distances <= COPY_TOLERANCE):
            if _are_same_predictions(files.get_logits(distinct[index]), logits):
                say(f"{member}: the same predictions as {distinct[index]}, so it counts once in the deep ensemble")
                break
        else:
            fingerprints[len(distinct)] = fingerprint
            distinct.append(member)
    return distinct


def _are_same_predictions(first_logits: np.ndarray, second_logits: np.ndarray) -> bool:
    """The tolerance is relative to the largest runner-up probability, so that confident networks stay distinct."""
    first, second = (softmax(logits.astype(float), axis=1) for logits in (first_logits, second_logits))
    return bool(abs(first - second).max() <= COPY_TOLERANCE * np.partition(first, -2, axis=1)[:, -2].max())


def _compute_curves(
    files: PredictionFiles, orders: Sequence[list[MemberSource]], curve_type: type[Curve], splits: int, seed: int
) -> Iterator[Curve]:
    with progress("scoring", sum(map(len, orders))) as advance:
        for order in orders:
            curve = curve_type(files.labels, splits=splits, seed=seed)
            for member in order:
                logits = files.get_logits(member)
                with blaming(member):
                    curve.add(logits)
                advance(1)
            yield curve


def _orders(networks: list[MemberSource], repeats: int, seed: int) -> list[list[MemberSource]]:
    return [[networks[i] for i in order] for order in distinct_orders(len(networks), len(networks), repeats, seed)]


def _in_turn(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat((table.assign(repeat=repeat) for repeat, table in enumerate(tables, 1)), ignore_index=True)


def _normalize_names(options: ScoreOptions) -> ScoreOptions:
    """The options with their names validated and stripped of surrounding whitespace."""
    if not options.files:
        raise EnsbenchError("name at least one file of predictions")
    if options.name is not None and not (options.dataset and options.model):
        raise EnsbenchError("--name writes a log, which also needs --dataset and --model")
    names = {flag: getattr(options, flag) for flag in ("name", "dataset", "model", "fname")}
    for flag, name in names.items():
        names[flag] = check_name(name, f"--{flag}") if options.name is not None else name and name.strip()
    if (names["name"] or "").endswith(CALIBRATED):
        raise EnsbenchError(f"--name must not end in{CALIBRATED}, which marks calibrated rows")
    return replace(options, **names)
