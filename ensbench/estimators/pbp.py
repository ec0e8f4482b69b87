"""Probabilistic backpropagation (Hernández-Lobato and Adams 2015): a ReLU network for regression.

Each example updates every weight's Gaussian by matching moments, m += v ∂logZ/∂m and
v −= v² ((∂logZ/∂m)² − 2 ∂logZ/∂v). The precisions of the noise and of the prior have Gamma posteriors.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError, checked_number
from ensbench.estimators import pbp_kernels
from ensbench.estimators.base import Estimator
from ensbench.estimators.folds import FOLD_COUNT, select_folds
from ensbench.estimators.keywords import check_unused_keywords
from ensbench.estimators.likelihoods import gaussian_nll
from ensbench.estimators.safeguards import correct_noise_variance
from ensbench.estimators.training import History
from ensbench.hashing import derive_seed
from ensbench.nets.mlp import Standardise, checked_sizes, count_weights, relu_network
from ensbench.nets.noise import seeded_noise
from ensbench.nets.stacked import Stacks, set_weights

PRIORS = ("noise_alpha", "noise_beta", "weight_alpha", "weight_beta")
EXACT = torch.empty(0, dtype=torch.float64, device="cpu")  # the kernels' type and device
MIN_HELD_OUT_COUNT = 100  # of the cross-validation that checks the noise
MAX_OVERFITTED_ROWS_PER_WEIGHT = 1.5


class ProbabilisticBackpropagation(Estimator):
    """Give `layer_sizes`, such as [8, 50, 1], or a `model` of linear layers and ReLUs whose sizes it takes.

    Inputs and targets are standardised inside, and every result is in their own units. It is fitted on the CPU in
    float64; `dtype` and `device` are those of its results, and of `model`, which has the posterior's means.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        layer_sizes: Sequence[int] | None = None,
        noise_alpha: float = 6.0,
        noise_beta: float = 6.0,
        weight_alpha: float = 6.0,
        weight_beta: float = 6.0,
        dtype: torch.dtype = torch.float64,
        device: str | torch.device | None = None,
        *,
        seed: int = 0,
    ) -> None:
        if model is None and layer_sizes is None:
            raise EnsbenchError("give a model or layer_sizes")
        self.layer_sizes = checked_sizes(_sizes_of(model) if layer_sizes is None else layer_sizes)
        with seeded(EXACT.device, 0):
            super().__init__(relu_network(self.layer_sizes, dtype), seed)
        self.model.to(dtype)  # it only holds results, so half precision is safe
        self.layers = self._named([str(2 * number) for number in range(len(self.layer_sizes) - 1)])
        self.to(device or "cpu")
        values = (noise_alpha, noise_beta, weight_alpha, weight_beta)
        self.priors = {
            name: checked_number(name, value, float, 1.001 if "alpha" in name else 1e-12)
            for name, value in zip(PRIORS, values, strict=True)
        }
        self._inputs_scaling, self._targets_scaling = (
            Standardise(self.layer_sizes[end], EXACT.dtype) for end in (0, -1)
        )
        self._scalings = nn.ModuleList([self._inputs_scaling, self._targets_scaling])
        self._posterior = {"noise": np.tile([float(noise_alpha), noise_beta], (self.layer_sizes[-1], 1))}

    def fit(
        self,
        train_loader: Any,
        val_loader: Any = None,
        num_epochs: int = 100,
        step_clip: float | None = 2.0,
        prior_refresh: int = 1,
        **kwargs: Any,
    ) -> History:
        """From the prior, anew. Returns each epoch's `train_rmse` and `train_nlpd`, and with a `val_loader` its two.

        No example moves a weight's mean by more than `step_clip` of its standard deviations.
        """
        epochs = checked_number("num_epochs", num_epochs, int, 1)
        refreshes = checked_number("prior_refresh", prior_refresh, int, 0)
        clip = inf if step_clip is None else checked_number("step_clip", step_clip, float, 1e-12)
        check_unused_keywords(self, kwargs)
        history: History = {}
        with self._fitting():
            given = {"train": train_loader} | ({} if val_loader is None else {"val": val_loader})
            sets = {name: self._table(data, f"{name}_loader") for name, data in given.items()}
            held_out = None
            can_overfit = FOLD_COUNT <= len(sets["train"][0]) < self._max_overfitted_row_count
            if val_loader is None and self.estimates_test_error and can_overfit:
                with self._working("cross-validate"):
                    held_out = self._cross_validate(*sets["train"], epochs, refreshes, clip)
            for _ in self._iterate_epochs(*sets["train"], epochs, refreshes, clip):
                for name, rows in sets.items():
                    for metric, value in self._scores(*rows).items():
                        history.setdefault(f"{name}_{metric}", []).append(value)
            if val_loader is not None:
                held_out = self._compute_errors(*sets["val"])
            if held_out is not None:
                self._correct_noise(*held_out)
            set_weights(self.model, self._in_own_units(torch.from_numpy(self._posterior["m"])[None]))
        return history

    @property
    def _max_overfitted_row_count(self) -> float:
        return MAX_OVERFITTED_ROWS_PER_WEIGHT * count_weights(self.layer_sizes)

    def _iterate_epochs(
        self, inputs: Tensor, targets: Tensor, epoch_count: int, refresh_count: int, clip: float
    ) -> Iterator[int]:
        """Fit the posterior from the prior, and yield each epoch's index once it has run."""
        x, y = self._start(inputs, targets)
        generator, posterior, sizes = np.random.default_rng(self.seed), self._posterior, np.array(self.layer_sizes)
        means, variances, factors = posterior["m"], posterior["v"], np.zeros((len(posterior["m"]), 4))
        factors[:, 0] = 1 / variances
        for epoch in range(epoch_count):
            order = generator.permutation(len(x))
            pbp_kernels.filter_epoch(means, variances, sizes, posterior["noise"], x, y, order, clip)
            for _ in range(refresh_count):
                pbp_kernels.refresh_prior(means, variances, factors, posterior["prior"])
            yield epoch

    def _compute_errors(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared errors and the epistemic variances, each [examples, outputs]."""
        mean, _, epistemic = self._moments(inputs)
        return (targets - mean).square(), epistemic

    def _cross_validate(
        self, inputs: Tensor, targets: Tensor, epoch_count: int, refresh_count: int, clip: float
    ) -> tuple[Tensor, Tensor]:
        """Return `_compute_errors` on as many held-out folds as contain MIN_HELD_OUT_COUNT rows."""
        results = []
        for is_held_out in select_folds(len(inputs), MIN_HELD_OUT_COUNT):
            list(self._iterate_epochs(inputs[~is_held_out], targets[~is_held_out], epoch_count, refresh_count, clip))
            results.append(self._compute_errors(inputs[is_held_out], targets[is_held_out]))
        squared_errors, variances = map(torch.cat, zip(*results, strict=True))
        return squared_errors, variances

    def _correct_noise(self, squared_errors: Tensor, epistemic: Tensor) -> None:
        """Every epoch counts each row again, so on a small table the noise falls to the size of the training errors."""
        noise, error = self._noise(), squared_errors.mean(0)
        self._posterior["noise"][:, 1] *= (
            correct_noise_variance(noise, epistemic.mean(0), error, error) / noise
        ).numpy()

    @property
    def _data_like(self) -> Tensor:
        return EXACT

    def members(self, X: Any, n_samples: int = 100) -> Tensor:
        return self._run(self._inputs(X).to(self._like), range(checked_number("n_samples", n_samples, int, 1)))

    def _table(self, data: Any, what: str) -> tuple[Tensor, Tensor]:
        x, y = self._batches(data, what).whole()
        return self._columns(x, 0, "inputs"), self._columns(y.to(EXACT), -1, "targets")

    def _columns(self, values: Tensor, end: int, what: str) -> Tensor:
        rows = values.reshape(len(values), -1)
        if rows.shape[1] != self.layer_sizes[end]:
            raise EnsbenchError(f"the {what} have shape {[*values.shape]}, but layer_sizes is {self.layer_sizes}")
        return rows

    def _start(self, x: Tensor, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Set the prior, and return the standardised table."""
        sizes, (noise_alpha, noise_beta, alpha, beta) = self.layer_sizes, self.priors.values()
        means = [torch.randn((inputs + 1) * outputs) / sqrt(outputs + 1) for inputs, outputs in pairwise(sizes)]
        self._posterior = {
            "m": torch.cat(means).to(EXACT).numpy(),
            "v": np.full(count_weights(sizes), beta / (alpha - 1)),
            "noise": np.tile([noise_alpha, noise_beta], (sizes[-1], 1)),
            "prior": np.array([alpha, beta]),
        }
        self._inputs_scaling.adapt(x)
        self._targets_scaling.adapt(y)
        return self._inputs_scaling(x).contiguous().numpy(), self._targets_scaling(y).contiguous().numpy()

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, targets = self._posterior, self._targets_scaling
        rows = self._inputs_scaling(x).contiguous().numpy()
        mean, variance = torch.from_numpy(pbp_kernels.moments(own["m"], own["v"], np.array(self.layer_sizes), rows))
        return mean * targets.scale + targets.mean, self._noise().expand_as(mean), variance * targets.scale.square()

    def _noise(self) -> Tensor:
        shape, rate = torch.from_numpy(self._posterior["noise"]).T
        return rate / (shape - 1) * self._targets_scaling.scale.square()

    def _scores(self, x: Tensor, y: Tensor) -> dict[str, float]:
        mean, aleatoric, epistemic = self._moments(x)
        nlpd = gaussian_nll(mean, aleatoric + epistemic, y)
        return {"rmse": (y - mean).square().mean().sqrt().item(), "nlpd": nlpd.mean().item()}

    def predict_moments(self, X: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the aleatoric variance and the epistemic variance, each [examples, outputs]."""
        x = self._inputs(X)
        mean, aleatoric, epistemic = (
            each.to(self._like).clone() for each in self._moments(self._columns(x, 0, "inputs"))
        )
        return mean, aleatoric, epistemic

    def predict(self, X: Any, n_samples: int = 100) -> tuple[Tensor, Tensor]:
        """The mean, and samples [n_samples, examples, outputs] of the target, noise included."""
        mean, aleatoric, epistemic = self.predict_moments(X)
        shape = mean.new_empty(checked_number("n_samples", n_samples, int, 1), *mean.shape)
        (noise,) = seeded_noise([derive_seed(self.seed, "predict")], shape)
        return mean, mean + (aleatoric + epistemic).sqrt() * noise

    def noise_variance(self) -> Tensor:
        """A scalar, or one for each output if there are several. Before `fit`, it is the prior's."""
        return self._noise().to(self._like).squeeze(0)

    def _stacks(self, numbers: Sequence[int]) -> Stacks:
        m, v = (torch.from_numpy(self._posterior[key]) for key in "mv")
        return self._in_own_units(m + v.sqrt() * seeded_noise(self._seeds(numbers), m))

    def _in_own_units(self, drawn: Tensor) -> Stacks:
        """Plain layers' weights, which take in the scaling and the standardisation."""
        shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(self.layer_sizes)]
        parts = drawn.split([rows * columns for rows, columns in shapes], 1)
        matrices = [part.unflatten(1, shape) / sqrt(shape[1]) for part, shape in zip(parts, shapes, strict=True)]
        first, last, inputs, targets = matrices[0], matrices[-1], self._inputs_scaling, self._targets_scaling
        first[:, :, :-1] /= inputs.scale
        first[:, :, -1] -= first[:, :, :-1] @ inputs.mean
        last *= targets.scale[:, None]
        last[:, :, -1] += targets.mean
        converted = (each.to(self._like) for each in matrices)
        return {name: (each[:, :, :-1], each[:, :, -1]) for name, each in zip(self.layers, converted, strict=True)}

    def _settings(self) -> dict[str, Any]:
        return {"layer_sizes": self.layer_sizes, **self.priors, "dtype": self._like.dtype}

    def _state(self) -> dict[str, Any]:
        posterior = {key: torch.from_numpy(value) for key, value in self._posterior.items()}
        return {"posterior": posterior, "scalings": dict(self._scalings.state_dict())}

    def _restore(self, state: dict[str, Any]) -> None:
        self._posterior = {key: value.numpy().copy() for key, value in state["posterior"].items()}
        self._scalings.load_state_dict(state["scalings"])
        sizes = (count_weights(self.layer_sizes),)
        if not self._posterior["m"].shape == self._posterior["v"].shape == sizes:  # the kernels check no bounds
            raise EnsbenchError(f"does not have the weights of {self.layer_sizes}")


def _sizes_of(model: nn.Module | None) -> list[int]:
    leaves = (
        [module for _, module in model.named_modules(remove_duplicate=False) if not list(module.children())]
        if isinstance(model, nn.Module)
        else []
    )
    layers = [module for module in leaves if isinstance(module, nn.Linear)]
    chained = all(first.out_features == second.in_features for first, second in pairwise(layers))
    relus = all(isinstance(module, nn.ReLU) for module in leaves[1::2])
    if not (layers and chained and leaves[::2] == layers and len(leaves) % 2 and relus):
        raise EnsbenchError("PBP's model must be a chain of nn.Linear with nn.ReLU between; or give layer_sizes")
    return [layers[0].in_features, *(layer.out_features for layer in layers)]
