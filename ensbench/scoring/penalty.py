"""The penalty that regularizes a temperature fit. It is added to the summed negative log-likelihood.

    penalty(β) = sharpening_cost · (β − center)       for β ≥ center
                 SOFTENING_COST · log(center / β)     for β < center

Without it, β = 1/T diverges on examples that contain no error. It is convex, so the fit has one minimum, and it does
not grow with the number of examples, so a large set overrides it. It uses no labels.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ensbench.scoring.inputs import LOG_ZERO
from ensbench.scoring.metrics import LOWEST

# A margin is the difference between an example's two highest logits.
PSEUDO_ERROR_COUNT = 0.4  # sharpening costs as much as this many additional errors with the mean margin
SOFTENING_COST = 1.5
MAX_MEDIAN_MARGIN = 15.0  # odds of 3e6 to 1, which no small set can support
# Clipping keeps zero probabilities and outliers from dominating the mean margin.
MIN_MARGIN, MAX_MARGIN = 1e-3, 30.0


@dataclass(frozen=True)
class TemperaturePenalty:
    center: float  # 1, or the β that reduces the median margin to MAX_MEDIAN_MARGIN
    sharpening_cost: float

    @classmethod
    def from_margins(cls, margins: np.ndarray) -> Self:
        center, middle = 1.0, len(margins) // 2
        if np.count_nonzero(margins > MAX_MEDIAN_MARGIN) >= len(margins) - middle:  # cheaper than the median
            median = float(np.partition(margins, middle)[middle])
            if median < -LOG_ZERO / 4:  # no temperature changes a probability of 0
                center = max(MAX_MEDIAN_MARGIN / median, LOWEST)
        mean_margin = float(np.minimum(margins, MAX_MARGIN).sum()) / len(margins)
        return cls(center, PSEUDO_ERROR_COUNT * max(mean_margin, MIN_MARGIN))

    def add_slopes(self, betas: np.ndarray, loss_slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The penalized loss's slopes at `betas`, for the branch below `center` and for the branch above it."""
        return loss_slopes - SOFTENING_COST / betas, loss_slopes + self.sharpening_cost
