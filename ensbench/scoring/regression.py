"""Scores of a regression ensemble: an equal mixture of its members' Gaussians, each given as [members, examples]."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
lazy from scipy.special import ndtr, ndtri

from ensbench.scoring.metrics import LEVEL

REGRESSION_METRICS = ("rmse", "ll", "picp", "mpiw")
BASELINE_SIZE = 10


def standard_splits(examples: int, splits: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The training and test rows of Hernández-Lobato and Adams 2015."""
    generator, size = np.random.RandomState(1), round(0.9 * examples)
    for _ in range(splits):
        order = generator.permutation(examples)
        yield order[:size], order[size:]


def interval(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The mixture's central 95%, as [2, examples]."""
    deviations, levels = np.sqrt(variances), np.array([[1 - LEVEL], [1 + LEVEL]]) / 2
    own = means + deviations * ndtri(levels)[:, None]  # the mixture's quantile lies among its members'
    low, high = own.min(1), own.max(1)
    while (high - low > 1e-7 * (deviations.min(0) + 1e-7 * abs(high))).any():
        middle = (low + high) / 2
        above = ndtr((middle[:, None] - means) / deviations).mean(1) > levels
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return (low + high) / 2


def regression_curve(means: np.ndarray, variances: np.ndarray, targets: np.ndarray) -> pd.DataFrame:
    """`rmse` and `ll` of the first k members for every k, and `picp` and `mpiw` of them all, in a log's columns."""
    sizes = np.arange(1, len(means) + 1)
    rmse = np.sqrt(np.square(means.cumsum(0) / sizes[:, None] - targets).mean(1))
    densities = -(np.square(means - targets) / variances + np.log(2 * np.pi * variances)) / 2
    ll = np.logaddexp.accumulate(densities).mean(1) - np.log(sizes)
    low, high = interval(means, variances)
    rows = [(size, name, values[size - 1]) for size in sizes for name, values in (("rmse", rmse), ("ll", ll))]
    rows += [
        (sizes[-1], "picp", ((low <= targets) & (targets <= high)).mean()),
        (sizes[-1], "mpiw", (high - low).mean()),
    ]
    return pd.DataFrame(rows, columns=["n_samples", "metric", "value"]).assign(calibrated=False)
