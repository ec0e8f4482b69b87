"""The best temperature of many folds at once. The loss is convex in β = 1/T, so its slope has one root."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from ensbench.scoring.metrics import HIGHEST, LOWEST
from ensbench.scoring.penalty import TemperaturePenalty
from ensbench.scoring.tempering import RADIUS, Series

FEWEST_TO_THIN = 1000

# A fold's slope is summed at a few β around the anchor, then interpolated on a grid fine enough to read off.
_NODES = chebyshev.chebpts2(6)
_GRID = np.linspace(-1, 1, 513)
_NODES_TO_GRID = (chebyshev.chebvander(_GRID, 5) @ np.linalg.inv(chebyshev.chebvander(_NODES, 5))).T


def fit_all(logits: np.ndarray, labels: np.ndarray, *, regularized: bool = False) -> float:
    """The β of all examples. That of every eighth is close enough for one pass over them all to find it."""
    start = 1.0
    if len(labels) >= FEWEST_TO_THIN:
        start = fit_all(logits[::8].copy(), labels[::8].copy(), regularized=regularized)
    series = Series(logits, labels, 1.0 if start in (LOWEST, HIGHEST) else start)
    # Where no true class trails the top one, sharper is always better, though the slope soon underflows.
    if not regularized and not len(series.trailing()):
        return HIGHEST if len(series.uneven()) else 1.0
    _, (beta,), _ = next(fit_folds(series, np.ones((1, len(labels))), series.anchor, regularized=regularized))
    return float(beta)


def fit_folds(
    series: Series, folds: np.ndarray, start: float, *, regularized: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray, Series]]:
    """Yield (fold numbers, their β, a series that holds at those β) until every fold is fitted.

    `folds` is [folds, examples], 1 where a fold fits on an example. The search begins at β = `start`.
    """
    penalty = TemperaturePenalty.from_margins(series.get_margins()) if regularized else None
    pending = {fold: _Search(start, penalty.center if penalty else LOWEST) for fold in range(len(folds))}
    while pending:
        series = series.around(sorted(search.guess for search in pending.values())[len(pending) // 2])
        betas = series.anchor * (1 + RADIUS * _GRID)
        slopes = series.slopes(series.anchor * (1 + RADIUS * _NODES), folds) @ _NODES_TO_GRID
        lower, upper = penalty.add_slopes(betas, slopes) if penalty else (slopes, slopes)
        settled = [fold for fold, search in pending.items() if search.settles(betas, lower[fold], upper[fold])]
        if settled:
            yield np.array(settled), np.array([pending.pop(fold).guess for fold in settled]), series


@dataclass
class _Search:
    """Newton's method, kept within a bracket that every look at the slope narrows."""

    guess: float
    center: float  # the β at which the slope is discontinuous
    low: float = LOWEST
    high: float = HIGHEST

    def settles(self, betas: np.ndarray, lower_slope: np.ndarray, upper_slope: np.ndarray) -> bool:
        """Learn from the slope on a window of β. True if `guess` is now the answer, and within the window.

        `lower_slope` applies below `center`, and `upper_slope` above it.
        """
        first, last = float(betas[0]), float(betas[-1])
        if (slope := lower_slope if first <= self.center else upper_slope)[0] >= 0:
            guess = self._narrow(betas, slope)
            guess = max(guess, self.center) if self.center < first else guess
        elif (slope := lower_slope if last < self.center else upper_slope)[-1] < 0:
            guess = self._narrow(betas, slope)
            guess = min(guess, self.center) if self.center > last else guess
        elif (guess := float(np.interp(0, upper_slope, betas))) < self.center or upper_slope[0] >= 0:
            guess = min(float(np.interp(0, lower_slope, betas)), self.center)
        self.guess = min(max(guess, self.low), self.high)
        return first <= self.guess <= last

    def _narrow(self, betas: np.ndarray, slope: np.ndarray) -> float:
        """The root lies outside the window. Guess it, also outside: only a root that was seen may settle."""
        below = slope[0] >= 0
        edge, inner = (0, 64) if below else (-1, -65)
        bound = min(max(float(betas[edge]), self.low), self.high)
        self.low, self.high = (self.low, bound) if below else (bound, self.high)
        curvature = (slope[inner] - slope[edge]) / (betas[inner] - betas[edge])
        guess = betas[edge] - slope[edge] / curvature if curvature > 0 else np.nan
        if not self.low < guess < self.high:
            guess = min(max((self.low * self.high) ** 0.5, betas[0] / 3), betas[-1] * 3)
        return float(min(guess, betas[0] * 0.99) if below else max(guess, betas[-1] * 1.01))
