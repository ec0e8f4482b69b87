"""95% intervals that count both the test set's randomness and the members'.

Two methods are scored on the same blocks of examples, so the blocks' differences give the test set's part of the
error. The repeats give the members' part. Each part has its own Student's t, and their squares add.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import sqrt

import numpy as np
lazy from scipy.special import stdtrit

from ensbench.scoring.dee import deep_ensemble_equivalent
from ensbench.scoring.metrics import LEVEL

FEWEST_RUNS = 3  # two give a variance with one degree of freedom, whose t is 12.7


@dataclass(frozen=True, eq=False)
class Repeats:
    """One method's calibrated `ll`."""

    blocks: Mapping[int, np.ndarray]  # by size, as [repeats, blocks]
    runs: Sequence[Sequence[str]]  # by repeat, each member's training run
    origins: Sequence[str]  # by repeat, the network that its first run is or started from

    @property
    def pooled(self) -> bool:
        """Whether a repeat takes several runs, and so may share them with another."""
        return any(len(set(runs)) > 1 for runs in self.runs)

    def independent(self, size: int) -> np.ndarray:
        """The blocks of repeats that have one run each, and share none."""
        firsts = [runs[0] for runs in self.runs]
        return self.blocks[1 if self.pooled else size][[firsts.index(run) for run in dict.fromkeys(firsts)]]

    def concentration(self, size: int) -> float:
        """Σ w², over each run's weight w in the mean of the repeats: 1/n for n runs that count alike."""
        counts = np.array(list(Counter(run for runs in self.runs for run in runs[:size]).values()))
        return float(np.square(counts / counts.sum()).sum())


def margin(first: Repeats, first_size: int, second: Repeats, second_size: int, baseline: Repeats | None) -> float:
    """Half the width of the interval on the difference of their means. NaN if the runs are too few to tell."""
    ours, theirs = first.blocks[first_size], second.blocks[second_size]
    differences = ours.mean(0) - theirs.mean(0)
    test_set = _t(len(differences)) ** 2 * differences.var(ddof=1) / len(differences)
    alike = first.origins == second.origins and not (first.pooled or second.pooled)
    if alike and len(set(first.origins)) == len(ours) >= FEWEST_RUNS:  # what the networks share cancels
        return sqrt(test_set + _t(len(ours)) ** 2 * _run_variance(ours - theirs) / len(ours))
    return sqrt(test_set + _members_part(first, first_size, baseline) + _members_part(second, second_size, baseline))


def dee_interval(value: float, method: Repeats, size: int, curve: np.ndarray, baseline: Repeats) -> tuple[float, float]:
    """From the first l that the method does not surely beat, to the first that surely matches it."""
    known = sorted(baseline.blocks)
    margins = np.array([margin(method, size, baseline, networks, baseline) for networks in known])
    if np.isnan(margins).any():
        return np.nan, np.nan
    margins = np.interp(np.log(np.arange(1, len(curve) + 1)), np.log(known), margins)
    return deep_ensemble_equivalent(value, curve + margins), deep_ensemble_equivalent(value, curve - margins)


def _members_part(method: Repeats, size: int, baseline: Repeats | None) -> float:
    blocks = method.independent(size)
    variance, runs = _run_variance(blocks), len(blocks)
    if runs < FEWEST_RUNS:  # its runs are taken to vary at least as much as single networks do
        if baseline is None or len(networks := baseline.independent(1)) < FEWEST_RUNS:
            return np.nan
        variance, runs = max(variance, _run_variance(networks)), len(networks)
    return _t(runs) ** 2 * variance * method.concentration(size)


def _run_variance(blocks: np.ndarray) -> float:
    """The variance among runs that would remain on an endless test set. The rest is in the test set's part."""
    if (runs := len(blocks)) == 1:
        return 0.0
    centred = blocks - blocks.mean(0)
    by_chance = centred.var(1, ddof=1).sum() / (runs - 1) / blocks.shape[1]
    return max(float(centred.mean(1).var(ddof=1) - by_chance), 0.0)


@cache
def _t(count: int) -> float:
    return float(stdtrit(count - 1, (1 + LEVEL) / 2))
