"""Scores of one set of predictions, and of an ensemble at every size."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ensbench.errors import EnsbenchError, TemperatureBoundWarning, blaming
from ensbench.scoring.inputs import as_labels, as_logits
from ensbench.scoring.measuring import Tempered, compute_means
from ensbench.scoring.metrics import HIGHEST, LOWEST, METRICS, ROUNDING
from ensbench.scoring.mixture import Mixture
from ensbench.scoring.splits import split_halves
from ensbench.scoring.temperature import fit_all, fit_folds
from ensbench.scoring.tempering import Series
from ensbench.scoring.threads import side_by_side


def compute_metrics(predictions: Any, labels: Any, *, kind: str | None = None) -> dict[str, float]:
    """`acc`, `ll`, `brier`, `ece` and `aurc` of predictions [examples, classes], without calibration.

    Predictions are logits or log-probs, or probabilities if every row is non-negative and sums to 1.
    `kind` ("logits" or "probs") states it outright.
    """
    (values,) = Series(*_checked(predictions, labels, kind), 1.0, exact=True).whole().measure()
    return dict(zip(METRICS, values.tolist(), strict=True))


def fit_temperature(predictions: Any, labels: Any, *, kind: str | None = None) -> float:
    """The T in [1e-3, 1e3] that maximises the log-likelihood of softmax(log-probs / T). Warns at a bound."""
    beta = fit_all(*_checked(predictions, labels, kind))
    if beta in (LOWEST, HIGHEST):
        warnings.warn(f"the temperature hit its bound of {1 / beta:g}", TemperatureBoundWarning, stacklevel=2)
    return 1 / beta


def fit_regularized_temperature(predictions: Any, labels: Any, *, kind: str | None = None) -> float:
    """The T to apply to new examples: `fit_temperature` with the penalty of `scoring.penalty`.

    On a large set the two agree. On a small or easy one, T stays at 1 unless the examples are evidence against it.
    """
    return 1 / fit_all(*_checked(predictions, labels, kind), regularized=True)


def score_curve(
    members: Iterable[Any], labels: Any, *, splits: int = 5, seed: int = 0, kind: str | None = None
) -> pd.DataFrame:
    """Every metric of the ensemble of the first k members, for every k, before and after calibration.

    `members` is an array [members, examples, classes] or an iterable of [examples, classes], read once and
    never held together. The columns are `n_samples`, `metric`, `calibrated` and `value`.
    """
    curve = Curve(labels, splits=splits, seed=seed)
    for number, member in enumerate([members] if getattr(members, "ndim", 3) < 3 else members, 1):
        with blaming(f"member {number}"):
            curve.add(as_logits(member, kind)[0])
    return curve.table()


class Curve:
    """Scores an ensemble as it grows."""

    def __init__(self, labels: Any, *, splits: int, seed: int) -> None:
        self.labels, self.splits, self.seed = labels, splits, seed
        self.values: list[np.ndarray] = []
        self.folds_at_bound = 0
        self.beta = 1.0
        self.held_out: list[tuple[np.ndarray, Tempered]] = []  # the latest size's examples, calibrated

    def _start(self, shape: tuple[int, ...]) -> None:
        self.labels = as_labels(self.labels, *shape)
        self.mixture = Mixture(shape)
        # Fold `side * splits + split` is measured on `halves[side][split]` and fitted on all the rest.
        self.halves = split_halves(shape[0], self.splits, self.seed)
        self.folds = np.ones((2 * self.splits, shape[0]))
        for fold, measured in zip(self.folds, [*self.halves[0], *self.halves[1]], strict=True):
            fold[measured] = 0

    def add(self, logits: np.ndarray) -> None:
        """Take the next member, as `as_logits` gives it."""
        if not self.values:
            self._start(logits.shape)
        self.mixture.add(logits)
        tie = ROUNDING * (self.mixture.size > 1)  # sums of equal votes differ by rounding, with their order
        untempered = Series(self.mixture.log_sums, self.labels, 1.0, tie, exact=True)
        groups = self._calibrate(untempered)
        works = [partial(series.at, betas, examples) for series, betas, examples, _ in groups]
        works.append(partial(untempered.whole))
        # A fold measures half of the examples, and each takes about as long as ten classes do.
        results = side_by_side([partial(_compute_totals, work) for work in works], 5 * self.folds.size)
        *folds, (self.whole, plain) = results
        # Row 0 is uncalibrated. Each other row pools both halves of a split, since `ece` of a half is biased upward.
        # `aurc` is not, and ranking across two temperatures would bias it, so its ranks stay within each half.
        totals, self.held_out = np.zeros((1 + self.splits, plain.shape[1])), []
        totals[0] = plain
        for (*_, examples, split_indices), (rows, sums) in zip(groups, folds, strict=True):
            totals[1 + split_indices] += sums
            self.held_out.append((examples, rows))
        means = compute_means(totals, len(self.labels))
        self._record(np.concatenate([means[0], means[1:].sum(0) / self.splits]))

    def add_copy(self) -> None:
        """Take a member that equals the ensemble so far, and so changes no score."""
        self._record(self.values[-1])

    def _record(self, values: np.ndarray) -> None:
        self.values.append(values)

    def _calibrate(self, untempered: Series) -> list[tuple[Series, np.ndarray, np.ndarray, np.ndarray]]:
        """All folds, in groups: a series that holds for them, their β, their held-out examples and splits."""
        parts, fitted = [], np.empty(len(self.folds))
        for folds, betas, series in fit_folds(untempered, self.folds, self.beta):
            fitted[folds] = betas
            for side, halves in enumerate(self.halves):
                if len(chosen := folds[folds // self.splits == side]):
                    split_indices = chosen % self.splits
                    parts.append((series, fitted[chosen], halves[split_indices], split_indices))
        self.beta = float(np.sort(fitted)[self.splits])
        self.folds_at_bound += int(((fitted == LOWEST) | (fitted == HIGHEST)).sum())
        return parts

    def table(self) -> pd.DataFrame:
        sizes = len(self.values)
        if not sizes:
            raise EnsbenchError("an ensemble needs at least one member")
        if self.folds_at_bound:
            warnings.warn(
                f"the temperature hit a bound ({LOWEST:g} or {HIGHEST:g}) in {self.folds_at_bound} of "
                f"{self.mixture.size * len(self.folds)} folds: "
                f"the predictions are worse than chance, or their logits are scaled by a factor beyond {HIGHEST:g}",
                TemperatureBoundWarning,
                stacklevel=3,
            )
        return pd.DataFrame(
            {
                "n_samples": np.repeat(np.arange(1, sizes + 1), 2 * len(METRICS)),
                "metric": METRICS * 2 * sizes,
                "calibrated": np.tile(np.repeat([False, True], len(METRICS)), sizes),
                "value": np.concatenate(self.values),
            }
        )


def _compute_totals(temper: Callable[[], Tempered]) -> tuple[Tempered, np.ndarray]:
    return (rows := temper()), rows.sum_scores()


def _checked(predictions: Any, labels: Any, kind: str | None) -> tuple[np.ndarray, np.ndarray]:
    logits, _ = as_logits(predictions, kind)
    return logits, as_labels(labels, *logits.shape)
