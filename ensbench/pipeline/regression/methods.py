"""Each method as one function, from a standardised table and new rows to its members' Gaussians.

On a large or nearly noise-free table, all but vi and renyi stop early on one set of held-out rows. On a small table,
that set is too small to detect progress, and a variational posterior collapses to its prior. There, the step count
and a correction of the variances are cross-validated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError
from ensbench.estimators.anchored import AnchoredBatchEnsemble
from ensbench.estimators.base import Estimator
from ensbench.estimators.batches import BATCH, Batches
from ensbench.estimators.gaussian_ensemble import GaussianEnsemble, IndependentEnsemble
from ensbench.estimators.laplace import LaplaceApproximation
from ensbench.estimators.likelihoods import GaussianLikelihood
from ensbench.estimators.mean_field import MeanField
from ensbench.estimators.renyi import VariationalRenyi
from ensbench.estimators.vi import VariationalEnsemble
from ensbench.nets.mlp import Standardise, checked_sizes, relu_network
from ensbench.pipeline.regression.cross_validation import Gaussians, Rows, predict_cross_validated
from ensbench.scoring.regression import BASELINE_SIZE
lazy from ensbench.estimators.pbp import ProbabilisticBackpropagation

LR, DRAWS, RENYI_ALPHA = 0.01, 100, 0.5
PRIOR_SIGMA = 0.25  # of vi and renyi; on a small table, a prior of 1 leaves intervals three times too wide
LAPLACE_PRIOR_PRECISION = 1.0  # during training; the posterior's is tuned
PBP_EPOCHS, MOST_PBP_UPDATES, SMALL_TABLE = 40, 1_000_000, 2000
MAX_CROSS_VALIDATED_ROW_COUNT = 500
CANDIDATE_STEP_COUNTS, CANDIDATE_PBP_EPOCH_COUNTS = (10, 30, 100, 300, 1000), (1, 3, 10, 20, PBP_EPOCHS)
SMALL_TABLE_KL_WEIGHT = 0.1  # at 1, the KL term of a few hundred weights outweighs any fit to a few rows
# A table of this many rows is nearly noise-free if pbp, the fastest method, leaves at most this held-out variance.
MIN_NOISE_FREE_ROW_COUNT, MAX_UNEXPLAINED_VARIANCE = 120, 0.05


@dataclass(frozen=True)
class Task:
    data: tuple[Tensor, Tensor]
    new: Tensor
    sizes: list[int]
    steps: int
    seed: int
    is_cross_validated: bool = False  # train on all rows for exactly `steps`, which for pbp counts epochs

    @property
    def epochs(self) -> int:
        return ceil(self.steps / ceil(len(self.data[0]) / BATCH))

    def held_out(self) -> tuple[Any, Any]:
        """The rows to train on, and those to stop by."""
        rest, valid = Batches(self.data, self.data[0]).hold_out(self.seed)
        assert valid is not None
        return rest.arrays, valid.arrays

    def network(self) -> nn.Module:
        return relu_network(self.sizes)


def _configure_estimator(estimator: Estimator, task: Task) -> None:
    """Cross-validation chooses the step count and corrects the variances, so the estimator must do neither."""
    estimator.estimates_test_error = not task.is_cross_validated


def _pbp(task: Task) -> Gaussians:
    estimator = ProbabilisticBackpropagation(layer_sizes=task.sizes, seed=task.seed)
    epochs = min(PBP_EPOCHS, ceil(MOST_PBP_UPDATES / len(task.data[0])))
    if task.is_cross_validated:
        epochs = task.steps
    elif len(task.data[0]) < SMALL_TABLE:  # each epoch counts the rows again, which can overfit a few
        epochs = 1 + int(np.argmin(estimator.fit(*task.held_out(), num_epochs=epochs)["val_nlpd"]))
    _configure_estimator(estimator, task)
    estimator.fit(task.data, num_epochs=epochs)
    mean, aleatoric, epistemic = estimator.predict_moments(task.new)
    return mean[None], aleatoric + epistemic


def _drawn(estimator: MeanField, task: Task) -> Gaussians:
    assert isinstance(estimator.likelihood, GaussianLikelihood)
    return estimator.members(task.new, DRAWS), estimator.likelihood.sigma.square()


def _vi(task: Task) -> Gaussians:
    estimator = VariationalEnsemble(task.network(), learning_rate=LR, prior_sigma=PRIOR_SIGMA, seed=task.seed)
    kl_weight = SMALL_TABLE_KL_WEIGHT if task.is_cross_validated else 1.0
    _configure_estimator(estimator, task)
    estimator.fit(task.data, epochs=task.epochs, kl_weight=kl_weight, verbose=False)
    return _drawn(estimator, task)


def _renyi(task: Task) -> Gaussians:
    if task.is_cross_validated:  # the bound has no separate KL term, so the likelihood is weighted up by repeating rows
        inputs, targets = (part.repeat(round(1 / SMALL_TABLE_KL_WEIGHT), 1) for part in task.data)
        task = replace(task, data=(inputs, targets))
    estimator = VariationalRenyi(
        task.network(), RENYI_ALPHA, PRIOR_SIGMA, initial_rho=-4.0, learn_noise=True, seed=task.seed
    )
    _configure_estimator(estimator, task)
    estimator.fit(task.data, num_epochs=task.epochs, lr=LR)
    return _drawn(estimator, task)


def _laplace(task: Task) -> Gaussians:
    estimator = LaplaceApproximation(task.network(), pretrained=False, likelihood="regression", seed=task.seed)
    stops_early = not task.is_cross_validated
    rows, valid = task.held_out() if stops_early else (task.data, None)
    _configure_estimator(estimator, task)
    estimator.fit(
        rows, valid, task.epochs, LR, LAPLACE_PRIOR_PRECISION, None, early_stopping=stops_early, tune_prior=True
    )
    mean, variance = estimator.predict(task.new)
    return mean[None], variance


def _ensemble(make: Callable[..., GaussianEnsemble], task: Task) -> Gaussians:
    estimator = make(layer_sizes=task.sizes, ensemble_size=BASELINE_SIZE, seed=task.seed)
    _configure_estimator(estimator, task)
    estimator.fit(task.data, num_epochs=task.epochs, lr=LR)
    means, variances = estimator.members(task.new).chunk(2, 2)
    return means, variances


METHODS: dict[str, Callable[[Task], Gaussians]] = {
    "pbp": _pbp,
    "vi": _vi,
    "renyi": _renyi,
    "laplace": _laplace,
    "batchens": partial(_ensemble, partial(AnchoredBatchEnsemble, anchored=False)),
    "anchored": partial(_ensemble, AnchoredBatchEnsemble),
    "deepens": partial(_ensemble, IndependentEnsemble),
}


def _needs_cross_validation(task: Task) -> bool:
    row_count = len(task.data[0])
    if not MIN_NOISE_FREE_ROW_COUNT <= row_count < MAX_CROSS_VALIDATED_ROW_COUNT:
        return row_count < MIN_NOISE_FREE_ROW_COUNT
    training_rows, (inputs, targets) = task.held_out()
    means, _ = _pbp(replace(task, data=training_rows, new=inputs, steps=PBP_EPOCHS, is_cross_validated=True))
    return (means - targets).square().mean().item() > MAX_UNEXPLAINED_VARIANCE


def _run_method(method: str, task: Task) -> Gaussians:
    if not _needs_cross_validation(task):
        return METHODS[method](task)

    def predict_rows(rows: Rows, inputs: Tensor, step_count: int) -> Gaussians:
        return METHODS[method](replace(task, data=rows, new=inputs, steps=step_count, is_cross_validated=True))

    step_counts = sorted({min(step_count, task.steps) for step_count in CANDIDATE_STEP_COUNTS})
    candidates = CANDIDATE_PBP_EPOCH_COUNTS if method == "pbp" else step_counts
    return predict_cross_validated(predict_rows, task.data, task.new, candidates, task.seed)


def fit_and_predict(
    method: str, x: np.ndarray, y: np.ndarray, new: np.ndarray, hidden: int, steps: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Means and variances [members, new rows], in the target's units. Standardising in float64 keeps every digit."""
    rows, targets = torch.tensor(x), torch.tensor(y)[:, None]
    of_inputs, of_target = Standardise(x.shape[1], torch.float64), Standardise(1, torch.float64)
    of_inputs.adapt(rows)
    of_target.adapt(targets)
    data, sizes = (of_inputs(rows), of_target(targets)), checked_sizes([x.shape[1], hidden, 1])
    with seeded(torch.device("cpu"), seed):
        means, variances = _run_method(method, Task(data, of_inputs(torch.tensor(new)), sizes, steps, seed))
    means, variances = means * of_target.scale + of_target.mean, variances.expand_as(means) * of_target.scale.square()
    if not (means.isfinite().all() and variances.isfinite().all()):
        raise EnsbenchError("its predictions are not finite: a row lies far outside the training rows")
    return means[:, :, 0].numpy(), variances[:, :, 0].numpy()
