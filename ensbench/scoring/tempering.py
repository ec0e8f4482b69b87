"""An ensemble's predictions at any inverse temperature β, without a pass over all classes for each β.

Write each log-prob relative to its row's runner-up, as an offset o ≤ 0. Every metric then depends on the
classes below the top one only through Σ exp(βo) and Σ exp(2βo). One pass at an anchor β₀ gives the Taylor
series of both sums in δ = β/β₀ − 1, and that serves all folds, whose temperatures lie close together.
"""

from functools import partial
from math import log
from typing import Self

import numpy as np

from ensbench.scoring import kernels
from ensbench.scoring.inputs import LOG_ZERO, ZERO_COUNTS_AS
from ensbench.scoring.measuring import Tempered
from ensbench.scoring.mixture import Mixture
from ensbench.scoring.threads import over_examples, side_by_side

# Against sums of at least 1, a class's first neglected term is at most RADIUS^(m+1)/√(2π(m+1)) at order m:
# 3e-9, and 6e-7 for the squares, which only the Brier score uses.
RADIUS = 0.08
ORDER, SQUARES_ORDER = 6, 4


class Series:
    """The predictions within RADIUS of `anchor`, or with `exact`, at the anchor alone."""

    def __init__(
        self, logits: np.ndarray, labels: np.ndarray, anchor: float, tie: float = 0.0, *, exact: bool = False
    ) -> None:
        self.logits, self.labels, self.anchor, self.tie = logits, labels, anchor, tie
        self.terms, squares = (1, 1) if exact else (ORDER + 1, SQUARES_ORDER + 1)
        self.table = np.empty((kernels.SUMS + self.terms + squares, len(labels)))
        self._fill()
        if self.table[kernels.TRUE].min() < LOG_ZERO / 2:
            # Lifting only the true classes' zeros would show the labels to the temperature.
            (mixture := Mixture(logits.shape)).add(logits)
            self.logits = np.where(mixture.log_sums < LOG_ZERO / 2, log(ZERO_COUNTS_AS), mixture.log_sums)
            self._fill()

    def _fill(self) -> None:
        over_examples(kernels.class_sums, self.logits, self.labels, self.anchor, self.tie, self.terms, self.table)

    def around(self, anchor: float) -> Self:
        return (
            self if anchor == self.anchor and self.terms > 1 else type(self)(self.logits, self.labels, anchor, self.tie)
        )

    def trailing(self) -> np.ndarray:
        """The examples whose true class is below the top one."""
        return np.flatnonzero(self.table[kernels.TRUE])

    def uneven(self) -> np.ndarray:
        """The examples whose classes differ at all. No temperature changes any other."""
        return np.flatnonzero(np.ptp(self.logits, axis=1))

    def get_margins(self) -> np.ndarray:
        """Each example's highest logit minus its second highest."""
        return -self.table[kernels.RUNNER_UP]

    def slopes(self, betas: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """The derivative in β of −ll, summed over each fold's examples, as [folds, betas]."""
        work, half = partial(kernels.fold_slopes, self.table, self.terms, self.anchor), len(betas) // 2
        works = [partial(work, part, folds) for part in (betas[:half], betas[half:])]
        return np.concatenate(side_by_side(works, len(betas) * folds.size), 1)

    def at(self, betas: np.ndarray, examples: np.ndarray) -> Tempered:
        """Row i holds the examples numbered `examples[i]`, at `betas[i]`."""
        return Tempered(kernels.example_scores(self.table, self.terms, self.anchor, betas, examples))

    def whole(self) -> Tempered:
        return self.at(np.array([self.anchor]), np.arange(len(self.labels))[None])
