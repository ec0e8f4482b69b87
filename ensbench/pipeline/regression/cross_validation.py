"""Chooses a regression method's step count and variance correction by cross-validation on the training rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, log

import numpy as np
import torch
from torch import Tensor

from ensbench.estimators.folds import select_folds
from ensbench.estimators.likelihoods import LOG_ROOT_TWO_PI

MIN_HELD_OUT_COUNT = 120  # further folds are skipped once this many rows have been held out
MAX_WORSE_COUNT = 2  # consecutive candidates below the best; one alone can be a plateau before a nonlinear fit
MIN_FINAL_GAIN = 0.05  # in nats, before the last candidate, which costs about as much as all others together
# A predicted variance v becomes scale · (v + offset). The offset evens out variances that are overfitted row by row.
VARIANCE_CORRECTIONS = np.array([(scale, offset) for offset in (0, 0.01, 0.1, 1) for scale in np.logspace(-4, 3, 71)])

Rows = tuple[Tensor, Tensor]  # inputs and targets
Gaussians = tuple[Tensor, Tensor]  # means and variances, which broadcast to [members, examples, 1]
Predictor = Callable[[Rows, Tensor, int], Gaussians]  # from training rows, new inputs and a step count


@dataclass(frozen=True)
class Candidate:
    step_count: int  # for pbp, epochs
    variance_scale: float
    variance_offset: float
    log_likelihood: float  # the mean over held-out rows, with the variances corrected


def predict_cross_validated(
    predict: Predictor, rows: Rows, inputs: Tensor, step_counts: Sequence[int], seed: int
) -> Gaussians:
    """Train on all `rows` for the best of the ascending `step_counts`, and fit the variances to the held-out errors."""
    folds = select_folds(len(rows[0]), MIN_HELD_OUT_COUNT, torch.Generator().manual_seed(seed))
    best = _select_candidate(partial(_evaluate_candidate, predict, rows, folds), step_counts)
    means, variances = predict(rows, inputs, best.step_count)
    held_out_count = int(torch.stack(folds).sum())
    inflation = (held_out_count + 1) / (held_out_count - 3)  # Student's t, since the scale is estimated from few rows
    return means, inflation * best.variance_scale * (variances + best.variance_offset)


def _select_candidate(evaluate: Callable[[int], Candidate], step_counts: Sequence[int]) -> Candidate:
    """Return the best candidate, without evaluating the long ones once the held-out likelihood has stopped rising."""
    best, gain, worse_count = evaluate(step_counts[0]), inf, 0
    for step_count in step_counts[1:]:
        if worse_count == MAX_WORSE_COUNT or (step_count == step_counts[-1] and gain < MIN_FINAL_GAIN):
            break
        candidate = evaluate(step_count)
        gain = candidate.log_likelihood - best.log_likelihood
        best, worse_count = (candidate, 0) if gain > 0 else (best, worse_count + 1)
    return best


def _evaluate_candidate(predict: Predictor, rows: Rows, folds: Sequence[Tensor], step_count: int) -> Candidate:
    inputs, targets = rows
    scales, offsets = inputs.new_tensor(VARIANCE_CORRECTIONS.T)[:, :, None, None, None]
    log_densities = []
    for fold in folds:
        means, variances = predict((inputs[~fold], targets[~fold]), inputs[fold], step_count)
        corrected = scales * (variances + offsets)  # [corrections, members, examples, 1]
        member_log_densities = -((means - targets[fold]).square() / corrected + corrected.log()) / 2 - LOG_ROOT_TWO_PI
        log_densities.append(member_log_densities.logsumexp(1)[:, :, 0] - log(len(means)))
    log_likelihood, index = torch.cat(log_densities, 1).mean(1).max(0)
    return Candidate(step_count, scales[index].item(), offsets[index].item(), log_likelihood.item())
