"""Confidence against accuracy, in the bins of `ece`."""

import numpy as np
import pandas as pd

from ensbench.scoring.metrics import BINS, ROUNDING


def bin_sums(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sums of each, as [rows, BINS], from [rows, examples]."""
    # A confidence that rounding has moved just past a bin's upper edge is still on it.
    bins = ((confidence - ROUNDING * confidence * (1 - confidence)) * BINS).astype(np.intp).clip(0, BINS - 1)
    cells, size = (bins + BINS * np.arange(len(bins))[:, None]).ravel(), BINS * len(bins)
    sums = [np.bincount(cells, values.ravel(), size).reshape(-1, BINS) for values in (confidence, correct)]
    return sums[0], sums[1]


def bin_totals(confidence: np.ndarray, correct: np.ndarray) -> pd.DataFrame:
    """Each bin's sums of `confidence` and of `correct`, and its `examples`, from [examples]."""
    (confidences,), (right,) = bin_sums(confidence[None], correct[None])
    _, (examples,) = bin_sums(confidence[None], np.ones_like(confidence)[None])
    return pd.DataFrame({"confidence": confidences, "correct": right, "examples": examples})


def reliability(probabilities: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    """`examples`, their mean `confidence` and their `accuracy`, for each bin that has any."""
    totals = bin_totals(probabilities.max(1).astype(np.float64), probabilities.argmax(1) == labels)
    examples = totals.pop("examples")
    means = totals.rename(columns={"correct": "accuracy"}).div(examples, axis="index")
    return means.assign(examples=examples.astype(int)).dropna()
