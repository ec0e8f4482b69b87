"""Limits that keep the estimators' defaults from degrading a trained network or understating its error."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

CHECK_EXAMPLE_COUNT = 200  # training examples on which a default is checked
MAX_PROBABILITY_SHIFT = 0.025  # mean total variation distance between the ensemble and the network
MAX_NONLINEAR_VARIANCE = 0.05  # of drawn networks' departure from their linearisation, over the noise variance
MAX_ERROR_RATIO = 1.3  # of squared test error to predictive variance; a 95% interval then covers 91%
VARIANCE_MARGIN, MIN_NOISE_SHARE = 1.5, 0.25  # of predictive variance and noise variance, over an estimated error


def find_first_accepted(candidates: Sequence[float], is_accepted: Callable[[float], bool]) -> float:
    """Return the first accepted candidate, or else the last. Acceptance must be monotonic along `candidates`."""
    if is_accepted(candidates[0]):
        return candidates[0]
    return candidates[bisect_left(candidates, True, 1, len(candidates) - 1, key=is_accepted)]


def compute_probability_shift(member_logits: Tensor, network_logits: Tensor) -> float:
    """Return the mean total variation distance between the members' mixture and the network."""
    return (member_logits.softmax(2).mean(0) - network_logits.softmax(1)).abs().sum(1).mean().item() / 2


def compute_noise_share(eigenvalues: Tensor, prior_precision: float, target_count: int) -> float:
    """Return the share of a squared test error that is noise, so that the weights' variance is not counted twice.

    The weights add the noise variance times the mean leverage: the effective parameter count over `target_count`.
    `eigenvalues` are those of the curvature when the whole error is taken as noise.
    """
    leverage = (eigenvalues / (eigenvalues + (prior_precision or 1))).sum().item() / target_count
    return min(max(VARIANCE_MARGIN / (1 + leverage), MIN_NOISE_SHARE), 1)


def correct_noise_variance(noise: Tensor, epistemic: Tensor, error: Tensor, max_error: Tensor) -> Tensor:
    """Raise the `noise` variance of each output whose squared test `error` clearly exceeds the predictive variance.

    The predictive variance, `noise + epistemic`, becomes at least `error`. An estimated error is the more optimistic
    the more the network has overfitted, so the result moves towards `max_error` as the excess grows.
    """
    excess = error / (MAX_ERROR_RATIO * (noise + epistemic))
    return torch.where(excess > 1, max_error.minimum(error * excess) - epistemic, noise)
