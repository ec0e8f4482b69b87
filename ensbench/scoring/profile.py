"""What a log keeps of single examples, so that intervals and diagrams need no predictions."""

from functools import lru_cache
from typing import Any

import numpy as np

from ensbench.scoring.curves import Curve
from ensbench.scoring.measuring import Tempered
from ensbench.scoring.metrics import CERTAIN, SCORING_VERSION
from ensbench.scoring.reliability import bin_totals

BLOCKS, COVERAGES, DECIMALS = 40, 50, 6
SIZES = (1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 70, 100, 200, 500)


@lru_cache(maxsize=2)
def blocks_of(examples: int) -> np.ndarray:
    """Each example's block: random, as test sets are often sorted, and the same for every method."""
    return np.random.default_rng([BLOCKS, examples]).permutation(examples) % BLOCKS


class ProfiledCurve(Curve):
    def __init__(self, labels: Any, *, splits: int, seed: int) -> None:
        super().__init__(labels, splits=splits, seed=seed)
        self.block_ll: dict[str, list[float]] = {}

    def _record(self, values: np.ndarray) -> None:
        super()._record(values)
        if len(self.values) in SIZES:
            self._note_blocks()

    def _note_blocks(self) -> None:
        blocks = np.concatenate([blocks_of(len(self.labels))[examples].ravel() for examples, _ in self.held_out])
        ll = np.concatenate([rows.ll.ravel() for _, rows in self.held_out])
        self.block_ll[str(len(self.values))] = _rounded(np.bincount(blocks, ll) / np.bincount(blocks))

    def profile(self) -> dict[str, Any]:
        """Calibrated `ll` by size and block; the largest ensemble's reliability and risk."""
        self._note_blocks()
        calibrated = _pooled([rows for _, rows in self.held_out])
        # As for `aurc`, examples are ranked within a fold, where they share one temperature.
        risks = [
            len(doubt) * risk_by_coverage(doubt.clip(CERTAIN, None), correct > 0)
            for _, rows in self.held_out
            for doubt, correct in zip(rows.doubt, rows.correct, strict=True)
        ]
        return {
            "scoring_version": SCORING_VERSION,
            "folds_at_bound": self.folds_at_bound,
            "block_ll": self.block_ll,
            "reliability": _bins(*_pooled([self.whole]), passes=1),
            "calibrated_reliability": _bins(*calibrated, passes=self.splits),
            "risk": _rounded(np.sum(risks, axis=0) / (self.splits * len(self.labels))),
        }


def _pooled(parts: list[Tempered]) -> tuple[np.ndarray, np.ndarray]:
    doubt = np.concatenate([rows.doubt.ravel() for rows in parts]).clip(CERTAIN, None)
    return doubt, np.concatenate([rows.correct.ravel() for rows in parts]) > 0


def _bins(doubt: np.ndarray, correct: np.ndarray, passes: int) -> dict[str, list[float]]:
    totals = bin_totals(1 / (1 + np.exp(doubt)), correct) / passes
    return {name: _rounded(totals[name].to_numpy()) for name in totals.columns}


def risk_by_coverage(doubt: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """The error rate of the least doubtful 2%, 4% … 100%. Ties share their mean error."""
    _, ties, counts = np.unique(doubt, return_inverse=True, return_counts=True)
    covered = len(doubt) * np.arange(1, COVERAGES + 1) / COVERAGES
    return np.interp(covered, np.r_[0, counts.cumsum()], np.r_[0, np.bincount(ties, ~correct).cumsum()]) / covered


def _rounded(values: np.ndarray) -> list[float]:
    return values.round(DECIMALS).tolist()
