"""The deep ensemble equivalent: how many independent networks match a method's score."""

from itertools import pairwise
from math import inf, isnan, nan, sqrt
from typing import Any

import numpy as np
import pandas as pd

from ensbench.errors import EnsbenchError
from ensbench.scoring.inputs import as_array
from ensbench.scoring.metrics import DIRECTIONS

TOLERANCE = 1e-6  # lets a baseline reach its own last point, whatever the order of its members
BELOW_ONE = 0.0  # stands for a DEE clearly below 1, as inf does for one beyond the baseline
NOISE_DEVIATIONS, DEFAULT_TEST_SIZE = 2.5, 10_000  # the paper's logs do not record the test size
DEE_METRICS = ("ll", "acc", "brier", "aurc")
NO_SCORES = pd.DataFrame(columns=["mean", "std", "count"], dtype=float)


def deep_ensemble_equivalent(value: float, baseline_curve: Any) -> float:
    """The least l ≥ 1 at which the baseline, linear between integers, reaches `value`; `inf` if it never does.

    `baseline_curve[l − 1]` is the score of deep ensembles of l networks, and higher is better.
    """
    curve = as_array(baseline_curve, "the baseline curve").astype(np.float64)
    value = float(as_array(value, "the value").item())
    if curve.ndim != 1 or not len(curve) or not np.isfinite(curve).all() or isnan(value):
        raise EnsbenchError("DEE needs a number, and a baseline of one finite score for each ensemble size")
    return float(_crossings(np.array([value]), curve)[0])


def _crossings(values: np.ndarray, curve: np.ndarray) -> np.ndarray:
    first = np.maximum.accumulate(curve).searchsorted(values - TOLERANCE)
    dee, between = np.where(first == 0, 1.0, inf), (first > 0) & (first < len(curve))
    below, above = curve[first[between] - 1], curve[first[between]]
    dee[between] = first[between] + np.minimum((values[between] - below) / (above - below), 1.0)
    return dee


def summarise(curves: pd.DataFrame) -> dict[tuple[str, bool], pd.DataFrame]:
    """For each metric, uncalibrated and calibrated: the `mean`, `std` and `count` of its repeats, by size."""
    scores = curves[curves["value"].notna()].groupby(["metric", "calibrated", "n_samples"], observed=True)["value"]
    table = pd.DataFrame({"mean": scores.mean(), "std": scores.std(), "count": scores.count()})
    names, sizes, values = [key[:2] for key in table.index], table.index.get_level_values(2), table.to_numpy()
    starts = [row for row, name in enumerate(names) if not row or name != names[row - 1]]
    return {
        names[start]: pd.DataFrame(values[start:stop], sizes[start:stop], table.columns)
        for start, stop in pairwise([*starts, len(names)])
    }


def estimate_network_noise(reference: pd.DataFrame, metric: str, test_size: int | None) -> float:
    """How far one more network's score can lie from the mean of the baseline's single networks by chance.

    `reference` is the baseline's summary. A few repeats can agree by chance, so their standard deviation is taken to
    be at least √(loss / test_size): the counting noise of errors, which real networks' spread is close to.
    """
    mean, deviation, repeat_count = reference.iloc[0]
    loss = 1 - mean if metric == "acc" else mean
    deviation = max(np.nan_to_num(deviation), sqrt(abs(loss) / (test_size or DEFAULT_TEST_SIZE)))
    return NOISE_DEVIATIONS * deviation * sqrt(1 + 1 / repeat_count)


def check_baseline(reference: pd.DataFrame, metric: str) -> None:
    sizes = list(reference.index)
    if not sizes or sizes != list(range(1, len(sizes) + 1)) or not np.isfinite(reference["mean"]).all():
        raise EnsbenchError(f"the baseline needs calibrated {metric} at every ensemble size from 1")


def dee_of_summaries(scores: pd.DataFrame, reference: pd.DataFrame, metric: str, noise: float) -> pd.DataFrame:
    """`n_samples`, `dee`, `dee_low` and `dee_high`. The band is NaN where the baseline has one repeat.

    All three are BELOW_ONE where the score is more than `noise` worse than the baseline's single network.
    """
    values, centre = (DIRECTIONS[metric] * each["mean"].to_numpy() for each in (scores, reference))
    deviation, is_below_one = reference["std"].to_numpy(), values < centre[0] - noise - TOLERANCE

    def compute_dee(curve: np.ndarray) -> np.ndarray:
        return np.where(is_below_one, BELOW_ONE, _crossings(values, curve))

    columns: dict[str, Any] = {"n_samples": scores.index, "dee": compute_dee(centre)}
    for column, sign in (("dee_low", 1), ("dee_high", -1)):
        columns[column] = nan if np.isnan(deviation).all() else compute_dee(centre + sign * np.nan_to_num(deviation))
    return pd.DataFrame(columns)
