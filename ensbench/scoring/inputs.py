"""Predictions and labels as people have them, checked and brought to one form."""

from typing import Any, Literal

import numpy as np

from ensbench.errors import EnsbenchError, choose

Kind = Literal["logits", "probs"]

# Stands for log 0. It is finite, so that differences never give NaN, and survives float32 and division by T.
LOG_ZERO = -1e30
ZERO_COUNTS_AS = 1e-12  # where a true class has a probability of 0
# Wide enough for bfloat16 and for text rounded to three decimals; logits never sum to 1 this closely.
SUM_TOLERANCE = 0.011
COLUMN_TOLERANCE = 0.001  # how far rounding may take a single column of probabilities outside [0, 1]
KIND_WORDS = {"logits": "logits or log-probs", "probs": "probabilities"}
KIND_NAMES: dict[str, Kind] = {
    "logits": "logits",
    "log_probs": "logits",
    "logprobs": "logits",
    "probs": "probs",
    "probabilities": "probs",
}


def as_array(values: Any, what: str) -> np.ndarray:
    """A NumPy view of an array, tensor, table or nested list. Callers must not write to it."""
    try:
        if hasattr(values, "detach"):
            values = values.detach().cpu()
            values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        array = np.asarray(values)
        array = np.array(array.tolist()) if array.dtype == object else array  # as pandas gives its nullable types
    except (ValueError, TypeError, NotImplementedError) as problem:
        raise EnsbenchError(f"{what} must be a dense, rectangular array of numbers") from problem
    if array.dtype.kind not in "biuf":
        raise EnsbenchError(f"{what} must be numbers, not {array.dtype}")
    return array


def as_labels(labels: Any, examples: int, classes: int) -> np.ndarray:
    """Class numbers [examples], from a vector, a column or one-hot rows of any numeric type."""
    array = as_array(labels, "labels")
    if array.shape in ((examples, 1), (1, examples)):
        array = array.ravel()
    elif array.ndim == 2 and array.shape[1] == classes:
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise EnsbenchError("labels with one column per class must be one-hot")
        array = array.argmax(1)
    if array.ndim != 1:
        raise EnsbenchError(f"labels must be one class number per example, but have shape {array.shape}")
    if len(array) != examples:
        raise EnsbenchError(f"there are {len(array)} labels for {examples} rows of predictions")
    if not (array.min() >= 0 and array.max() < classes) or (array.dtype.kind == "f" and (array % 1).any()):
        row = int(np.isin(array, np.arange(classes)).argmin())
        hint = ". The labels look 1-based: subtract 1" if array.min() >= 1 and array.max() == classes else ""
        raise EnsbenchError(
            f"label {array[row]:.15g} in row {row} is out of range: classes are 0 to {classes - 1}{hint}"
        )
    return array.astype(np.intp)


def as_logits(predictions: Any, kind: str | None = None) -> tuple[np.ndarray, Kind]:
    """Finite logits [examples, classes], in C order, and the kind of predictions that they were made from.

    A single column is a binary classifier's probability, or logit, of class 1.
    """
    array = as_array(predictions, "predictions")
    if array.ndim not in (1, 2) or array.size == 0:
        raise EnsbenchError(f"predictions must have shape [examples, classes], not {list(array.shape)}")
    narrow = np.can_cast(array.dtype, np.float32)
    array = np.require(array.reshape(len(array), -1), np.float32 if narrow else np.float64, ("C", "A"))
    lowest, highest = array.min(), array.max()
    if not highest < np.inf:
        _refuse_rows(~(array < np.inf).all(1), "holds NaN" if np.isnan(highest) else "holds +inf")
    stated = None if kind in (None, "auto") else KIND_NAMES[choose(str(kind), KIND_NAMES, "kind")]
    if array.shape[1] == 1:
        stated = stated or _kind_of_column(array)
        if stated == "probs" and _nearly_within_one(array).all():
            array, lowest = array.clip(0, 1), 0
        array = np.hstack([1 - array if stated == "probs" else np.zeros_like(array), array])
    found = stated or ("probs" if lowest >= 0 and _are_probabilities(array) else "logits")
    if stated == "probs":
        _refuse_rows((array < 0).any(1) | (abs(array.sum(1) - 1) > 0.2), "is not probabilities that sum to 1")
    if found == "probs":
        with np.errstate(divide="ignore"):
            array, lowest = np.log(array), -np.inf
    if lowest < LOG_ZERO:
        array = np.maximum(array, LOG_ZERO)
        _refuse_rows(array.max(1) == LOG_ZERO, "gives every class probability 0")
    return array, found


def _nearly_within_one(column: np.ndarray) -> np.ndarray:
    return abs(column - 0.5) <= 0.5 + COLUMN_TOLERANCE


def _kind_of_column(column: np.ndarray) -> Kind:
    if (inside := _nearly_within_one(column)).all():
        return "probs"
    if len(column) >= 10 and (column.min() >= 0 or inside.mean() >= 0.9):
        row = int(inside.argmin())
        raise EnsbenchError(
            f"predictions look like probabilities or percentages, but row {row} is {column[row, 0]:.4g}: "
            "bring them into [0, 1], or state the kind (logits)"
        )
    return "logits"


def _are_probabilities(non_negative: np.ndarray) -> bool:
    sums = non_negative.sum(1)
    off = abs(sums - 1) > SUM_TOLERANCE
    if not off.any():
        return True
    # Read as logits, damaged or coarsely rounded probabilities would give plausible and wrong figures.
    if len(sums) >= 10 and max((abs(sums / total - 1) < 0.1).mean() for total in (1, 100)) >= 0.9:
        row = int(off.argmax())
        raise EnsbenchError(
            f"predictions look like probabilities or percentages, but row {row} sums to {sums[row]:.4g}: "
            "make each row sum to 1, or state the kind (probs or logits)"
        )
    return False


def _refuse_rows(bad: Any, cause: str) -> None:
    if bad.any():
        raise EnsbenchError(f"row {int(bad.argmax())} of the predictions {cause}")
