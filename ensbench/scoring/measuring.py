"""The five metrics, for several rows of tempered predictions at once."""

from functools import lru_cache

import numpy as np

from ensbench.scoring import kernels
from ensbench.scoring.metrics import BINS, CERTAIN, ROUNDING

_EDGES = np.arange(BINS - 1, 0, -1) / BINS
_DOUBT_EDGES = np.append(np.log((1 - _EDGES) / _EDGES) - ROUNDING, np.inf)


class Tempered:
    """Each example's scores, as [rows, examples]: each row has its own temperature and examples."""

    def __init__(self, scores: np.ndarray) -> None:
        self._averaged = scores[:3]
        self.correct, self.ll, self.brier, self.doubt = scores

    def measure(self) -> np.ndarray:
        """Each metric, as [rows, METRICS]."""
        return compute_means(self.sum_scores(), self.doubt.shape[1])

    def sum_scores(self) -> np.ndarray:
        """Each row's totals, which add up over disjoint sets of examples, as [rows, 4 + BINS].

        The columns are the sums of `acc`, `ll` and `brier`; `aurc` times the example count; and each bin's sum of
        confidence minus correctness.
        """
        (ranked := kernels.marked(self.doubt, self.correct, CERTAIN)).sort()
        by_rank = kernels.sum_ranked(ranked, CERTAIN, _DOUBT_EDGES, ROUNDING, _summed_rank_weights(ranked.shape[1]))
        return np.concatenate([self._averaged.sum(2).T, by_rank], 1)


def compute_means(totals: np.ndarray, example_count: int) -> np.ndarray:
    """The metrics as [rows, METRICS], from the `sum_scores` of `example_count` examples in each row."""
    return np.column_stack([totals[:, :3], abs(totals[:, 4:]).sum(1), totals[:, 3]]) / example_count


@lru_cache(maxsize=8)
def _summed_rank_weights(count: int) -> np.ndarray:
    """An error at rank i adds Σ_{j ≥ i} 1/j to `aurc`; one in a tie adds the mean of that over the tied ranks."""
    weights = np.cumsum(1 / np.arange(count, 0, -1))[::-1]
    return np.concatenate(([0], np.cumsum(weights)))
