"""What each ensemble size cost to train and to run, and which are best for their cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import nan
from typing import Any

import numpy as np
import pandas as pd

from ensbench.report.comparisons import Comparison
from ensbench.report.entries import Entry
from ensbench.report.notes import naming
from ensbench.scoring.dee import TOLERANCE
from ensbench.scoring.metrics import DIRECTIONS

COSTS = ["training_seconds", "epochs", "inference_seconds", "passes"]


@dataclass(frozen=True)
class Axis:
    column: str
    words: str


def cost_axis(comparison: Comparison, stage: str, unit: str) -> Axis:
    """Seconds, unless counts are asked for or the seconds come from different devices."""
    devices = {device for entry in comparison.entries for device in _devices(entry.log.details, stage)}
    if unit == "seconds" or (unit == "auto" and len(devices) == 1):
        return Axis(f"{stage}_seconds", f"seconds on {' and '.join(sorted(devices))}")
    return Axis("epochs", "epochs") if stage == "training" else Axis("passes", "passes over the test set")


def _devices(details: Mapping[str, Any], stage: str) -> set[str]:
    """With their precision, which changes the time as much."""
    costs = [details.get("inference_cost", {}) | {"precision": details.get("precision")}]
    if stage == "training":
        costs = [each["training_cost"] for each in details.get("checkpoints", {}).values()]
        costs += [cost.get("parent") for cost in costs if cost]
    return {f"{cost['device']} in {cost['precision']}" for cost in costs if cost and "device" in cost}


def costs(entry: Entry, network_seconds: float = 0) -> pd.DataFrame:
    """By size, the mean over repeats; NaN where it is not known. `network_seconds` is a plain network's pass."""
    details, sizes = entry.log.details, pd.RangeIndex(1, entry.size + 1)
    if not (entry.profiles and "cache_keys" in entry.profiles[0]):
        return pd.DataFrame(nan, sizes, COSTS)
    training = np.mean([_training(details, record, entry.size) for record in entry.profiles], axis=0)
    keys = entry.profiles[0]["cache_keys"][: entry.size]
    passes = (~pd.Series(keys).duplicated()).cumsum().to_numpy()  # the members of `onenet` are one
    each = details["inference_cost"]["seconds_per_member"]
    # Members that share a pass have its time divided among them, but the first alone would need all of it.
    seconds = np.interp(passes, (1, passes[-1]), np.maximum(network_seconds, (each, each * passes[-1])))
    return pd.DataFrame(np.column_stack([training, seconds, passes]), sizes, COSTS)


def _training(details: Mapping[str, Any], record: Mapping[str, Any], size: int) -> np.ndarray:
    """[sizes, seconds and epochs]. A run counts up to its latest snapshot in use, and with its parent."""
    # BatchEnsemble's step passes the batch through every member.
    tiles = (details["recipe"] or {}).get("ensemble_size", 1) if details["training"] == "batchens" else 1
    spent: dict[str, tuple[float, float]] = {}
    totals = []
    for checkpoint, run in zip(record["checkpoints"], record["runs"], strict=True):
        cost = details["checkpoints"][checkpoint]["training_cost"] or {}
        spent[run] = (cost.get("seconds", nan), tiles * cost.get("epochs", nan))
        if parent := cost.get("parent"):
            spent[f"parent {parent['weights']}"] = (parent.get("seconds", nan), parent.get("epochs", nan))
        totals.append(tuple(map(sum, zip(*spent.values(), strict=True))))
    return np.array(totals)[np.arange(size).clip(max=len(totals) - 1)]


def all_costs(comparison: Comparison) -> dict[Entry, pd.DataFrame]:
    baseline = comparison.baseline.log.details if comparison.baseline else {}

    def network_seconds(entry: Entry) -> float:
        alike = _devices(entry.log.details, "inference") == _devices(baseline, "inference")
        return baseline.get("inference_cost", {}).get("seconds_per_member", 0) if alike else 0

    return {entry: costs(entry, network_seconds(entry)) for entry in comparison.entries if entry.profiles}


def left_out(entries: Sequence[Entry], tables: Sequence[pd.DataFrame]) -> str:
    """A note on those that the tables of `options` lack."""
    costed = {entry for table in tables for entry in table.get("entry", ())}
    return naming("Left out, as their logs do not give this cost", (each for each in entries if each not in costed))


def options(
    comparison: Comparison, spent: Mapping[Entry, pd.DataFrame], entries: Sequence[Entry], axis: Axis
) -> pd.DataFrame:
    """Each ensemble's `entry`, `samples`, `cost` and `dee`, by cost; `best` marks the Pareto front."""
    parts = []
    for entry in (entry for entry in entries if entry in spent):
        score = DIRECTIONS[comparison.metric] * entry.scores(comparison.metric)["mean"]
        part = pd.DataFrame({"cost": spent[entry][axis.column], "score": score, "dee": comparison.dee(entry)["dee"]})
        # Further samples of a trained method are free to train; the best of their scores would be luck.
        part = part.dropna().drop_duplicates("cost", keep="last" if spent[entry]["passes"].max() > 1 else "first")
        parts.append(part.rename_axis("samples").reset_index().assign(entry=np.full(len(part), entry)))
    if not sum(map(len, parts)):
        return pd.DataFrame()
    table = pd.concat(parts).sort_values(["cost", "score"], ascending=[True, False], ignore_index=True)
    # By score, which still ranks where DEE is at most 1 or beyond the baseline.
    return table.assign(best=table["score"] > table["score"].cummax().shift(fill_value=-np.inf) + TOLERANCE)
