"""K-FAC Laplace (Ritter et al. 2018): weights ~ N(θ*, (A ⊗ G / (N·P) + λI)⁻¹) in each layer, with Gauss-Newton G.

Predictions linearise the network in its weights. That keeps its accuracy, where a network of drawn weights may not.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ensbench.engine.seeding import trying
from ensbench.errors import EnsbenchError, checked_number, choose
from ensbench.estimators.base import Estimator
from ensbench.estimators.batches import FEWEST_HELD_OUT, Batch, Batches, merged
from ensbench.estimators.kronecker_posterior import (
    MOST_EXACT_CLASSES,
    Curvature,
    best_hyperparameters,
    covariance_root,
    gauss_newton_terms,
)
from ensbench.estimators.leave_one_out import MIN_EXAMPLE_COUNT, estimate_test_error
from ensbench.estimators.likelihoods import Categorical, GaussianLikelihood, shaped_like
from ensbench.estimators.linearisation import Linearisation
from ensbench.estimators.model_copy import SPECTRAL_NORM, WEIGHT_NORM, converge_spectral_norms, find_normalized_layers
from ensbench.estimators.outputs import detect_activation, select_output_format
from ensbench.estimators.safeguards import (
    CHECK_EXAMPLE_COUNT,
    MAX_NONLINEAR_VARIANCE,
    MAX_PROBABILITY_SHIFT,
    compute_noise_share,
    compute_probability_shift,
    find_first_accepted,
)
from ensbench.estimators.training import History, Loop, adam, paired_losses
from ensbench.nets.kronecker import LARGEST_FACTOR, has_small_factors, kronecker_factors, probed, set_requires_grad
from ensbench.nets.layers import Layer
from ensbench.nets.noise import seeded_noise
from ensbench.nets.stacked import Stacks, get_batch_outputs
from ensbench.terminal import counted, say

VALUES_IN_JACOBIANS = 1 << 24
PRIOR_PRECISION_GRID = [3.0**exponent for exponent in range(-20, 25)]
CHECK_DRAW_COUNT, CHECK_LINEARISED_DRAW_COUNT = 4, 100  # each is also used with its sign reversed
MAX_VALIDATION_COUNT = 500  # validation examples that choose the prior precision


class LaplaceApproximation(Estimator):
    """A Gaussian around a trained model's weights, in its linear and convolutional layers or in its `last_layer`.

    A regression's noise is `noise_sigma`, by default the size of the validation errors, or of leave-one-out errors.
    """

    def __init__(
        self,
        model: nn.Module,
        pretrained: bool = True,
        likelihood: str = "classification",
        verbose: bool = False,
        *,
        last_layer: bool = False,
        noise_sigma: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(model, seed)
        self.likelihood = choose(str(likelihood), ("classification", "regression"), "likelihood")
        self.pretrained, self.verbose, self.last_layer = bool(pretrained), bool(verbose), bool(last_layer)
        self._given_noise = None if noise_sigma is None else checked_number("noise_sigma", noise_sigma, float, 1e-12)
        self.noise_sigma: Tensor | None = None  # [outputs], once a regression is fitted
        self.prior_precision = 0.0
        self.sampling_precision = 0.0  # the prior precision of drawn networks
        self._is_batching_exact: bool | None = None  # None until `_moments` has checked it
        self.kronecker_factors: dict[str, tuple[Tensor, Tensor]] = {}  # by layer, (A / (N·P), G)
        self.sampling_factors: dict[str, Curvature] = {}

    def toggle_verbose(self) -> None:
        self.verbose = not self.verbose

    def to(self, device: str | torch.device) -> Self:
        super().to(device)
        self._restore(self._state())
        return self

    def _likelihood(self, x: Tensor, y: Tensor) -> nn.Module:
        regression = GaussianLikelihood(self._given_noise, learn=self._given_noise is None)
        likelihood = regression if self.likelihood == "regression" else Categorical()
        if self.likelihood == "classification":
            self._output_format = None
            width = self._trial(x).shape[1]
            if width == 1 and y.numel() == len(y) and not ((y == 0) | (y == 1)).all():
                raise EnsbenchError(
                    f"a model with one output needs labels 0 and 1, got values from {y.min():g} to {y.max():g}: "
                    'pass likelihood="regression", or give the model one logit for each class'
                )
            self._output_format = select_output_format(detect_activation(self.model, x), width)
        likelihood.start(self._trial(x), y)
        return likelihood

    def fit(
        self,
        train_loader: Any,
        val_loader: Any = None,
        num_epochs: int = 100,
        lr: float = 1e-3,
        prior_precision: float | None = None,
        num_samples: int | None = 1000,
        *,
        early_stopping: bool = False,
        tune_prior: bool = False,
        tune_noise: bool = False,
    ) -> History:
        """Train to the posterior's mode unless `pretrained`, and then `compute_posterior`.

        Returns each epoch's `train_loss`. With `early_stopping`, the weights are those that do best on `val_loader`.
        Without a `prior_precision` it is 1, or as much higher as keeps the predictions close to the network's.
        """
        precision = 1.0 if prior_precision is None else checked_number("prior_precision", prior_precision, float, 0)
        history: History = {"train_loss": []}
        if early_stopping and (self.pretrained or val_loader is None):
            raise EnsbenchError("early_stopping needs pretrained=False and a val_loader")
        with self._fitting():
            batches = self._batches(train_loader)
            valid = None if val_loader is None else self._batches(val_loader, "val_loader")
            if not self.pretrained:
                history = self._train(batches, valid if early_stopping else None, num_epochs, lr, precision)
            self._approximate(batches, valid, precision, num_samples, tune_prior, tune_noise)
            if prior_precision is None:
                self._limit_posterior_width(batches, valid, is_prior_tuned=tune_prior)
        return history

    def _train(self, batches: Batches, valid: Batches | None, epochs: int, lr: float, precision: float) -> History:
        converge_spectral_norms(self.model)
        likelihood = self._likelihood(*batches.first)
        modules = nn.ModuleList([self.model, likelihood])
        optimizer = adam([modules], lr)
        optimizer.param_groups[0]["weight_decay"] = precision / batches.examples

        def losses(x: Tensor, y: Tensor) -> dict[str, Tensor]:
            return {"train_loss": likelihood(self._outputs(x), y).mean()}

        validate = None if valid is None else paired_losses(valid, lambda x, y: likelihood(self._outputs(x), y))
        loop = Loop(modules, optimizer, losses, validate=validate, keep_best=True, verbose=self.verbose)
        return loop.run(batches, epochs)

    def compute_posterior(
        self,
        train_loader: Any,
        prior_precision: float | None = None,
        num_samples: int | None = 1000,
        *,
        tune_prior: bool = False,
        tune_noise: bool = False,
    ) -> None:
        """From `num_samples` of the N examples, or with None from all, scaled to N. It replaces any earlier one.

        `tune_prior` and `tune_noise` choose the prior precision and the noise by marginal likelihood.
        Without a `prior_precision` it is 0, or as much higher as keeps the predictions close to the network's.
        """
        precision = 0.0 if prior_precision is None else checked_number("prior_precision", prior_precision, float, 0)
        with self._fitting():
            batches = self._batches(train_loader)
            self._approximate(batches, None, precision, num_samples, tune_prior, tune_noise)
            if prior_precision is None:
                self._limit_posterior_width(batches, None, is_prior_tuned=tune_prior)

    def _approximate(
        self,
        batches: Batches,
        valid: Batches | None,
        precision: float,
        count: int | None,
        tune_prior: bool,
        tune_noise: bool,
    ) -> None:
        if tune_noise and self.likelihood != "regression":
            raise EnsbenchError("tune_noise is for regression")
        self._likelihood(*batches.first)
        self.layers = self._chosen_layers(batches.first[0])
        count = batches.examples if count is None else checked_number("num_samples", count, int, 1)
        sample = batches if count >= batches.examples else batches.sample(count)
        noise, uses_leave_one_out = None, valid is None and self.estimates_test_error and not tune_noise
        if self.likelihood == "regression":
            noise = self._estimate_noise(batches, sample if valid is None else valid, leave_one_out=uses_leave_one_out)
        seen: list[int] = []

        def terms(outputs: Any, y: Tensor) -> Tensor:
            seen.append(len(y))
            logits = self._convert_outputs(get_batch_outputs(outputs, len(y)))
            return gauss_newton_terms(logits.flatten(1), noise)

        factors = kronecker_factors(self.model, self.layers, merged(sample), terms)
        scale, factor = batches.examples / sum(seen), 1.0
        curvatures = {name: Curvature.of(each, scale, self._like.dtype) for name, each in factors.items()}
        if tune_prior or tune_noise:
            norm = sum(each.square().sum().item() for layer in self.layers.values() for each in layer.parameters())
            misfit = None
            if noise is not None and tune_noise:
                in_noise_units = (self._squared_errors(sample) / noise.square()).sum().item()
                misfit = batches.examples * in_noise_units, batches.examples * len(noise)
            eigenvalues = [each.eigenvalues for each in curvatures.values()]
            precision, factor = best_hyperparameters(eigenvalues, norm, precision, misfit, prior=tune_prior)
        if noise is not None and self._given_noise is None and uses_leave_one_out:
            spectrum = torch.cat([curvature.eigenvalues.flatten() for curvature in curvatures.values()])
            factor = compute_noise_share(spectrum, precision, batches.examples * len(noise))
        self.prior_precision, self.noise_sigma = precision, None if noise is None else noise * sqrt(factor)
        self.sampling_precision, self._is_batching_exact = precision, None
        self.sampling_factors = {
            name: replace(each, eigenvalues=each.eigenvalues / factor) for name, each in curvatures.items()
        }
        self.kronecker_factors = {
            name: (each.inputs / each.rows, each.gradients * scale / factor) for name, each in factors.items()
        }
        if self.verbose:
            say(f"{counted(len(self.layers), 'layer')}, {sum(seen):,} examples, prior precision {precision:.4g}")

    def _estimate_noise(self, batches: Batches, measured: Iterable[Batch], *, leave_one_out: bool) -> Tensor:
        """Return the noise's σ for each output: from leave-one-out errors on `batches`, or the errors on `measured`."""
        if self._given_noise is not None:
            return torch.full_like(self._trial(batches.first[0][:2])[0], self._given_noise)
        if not leave_one_out:
            errors = self._squared_errors(measured)
        elif batches.examples < MIN_EXAMPLE_COUNT:
            raise EnsbenchError(
                f"estimating the noise needs at least {MIN_EXAMPLE_COUNT} training examples, got {batches.examples}: "
                "pass validation data as val_loader, or pass noise_sigma"
            )
        else:
            errors = estimate_test_error(self.model, batches).conservative
        return errors.sqrt().clamp(min=1e-6)

    def _limit_posterior_width(self, batches: Batches, valid: Batches | None, *, is_prior_tuned: bool) -> None:
        """Raise the prior precision until predictions on training examples stay close to the network's.

        Drawn networks leave the region where the linearisation holds, so they get a precision of their own. A
        regression's linearised mean is the network's at any precision.
        """
        inputs = next(merged(batches.sample(CHECK_EXAMPLE_COUNT)))[0]
        outputs, initial_precision = self._trial(inputs), self.prior_precision

        def raise_precision(is_accepted: Callable[[float], bool]) -> float:
            higher = [value for value in PRIOR_PRECISION_GRID if value > (self.prior_precision or 1)]
            return find_first_accepted([self.prior_precision, *higher], is_accepted)

        is_adjustable = self.noise_sigma is None and not is_prior_tuned
        has_few_classes = outputs.shape[1] <= MOST_EXACT_CLASSES  # linearising takes a backward pass for each
        if is_adjustable and has_few_classes:
            self.prior_precision = raise_precision(partial(self._is_linearisation_close, inputs, outputs))
        self.sampling_precision = self.prior_precision
        if not (self.last_layer and (self.noise_sigma is not None or (is_adjustable and has_few_classes))):
            self.sampling_precision = raise_precision(partial(self._are_draws_close, inputs, outputs))
        if is_adjustable and has_few_classes and valid is not None and valid.examples >= FEWEST_HELD_OUT:
            # An overconfident network gains from moving further, which only held-out labels can show.
            lower = [value for value in PRIOR_PRECISION_GRID if initial_precision <= value < self.prior_precision]
            batch = next(merged(valid.sample(MAX_VALIDATION_COUNT)))
            self.prior_precision = min([self.prior_precision, *lower], key=partial(self._compute_mixture_nll, *batch))
        if is_adjustable and not has_few_classes:
            self.prior_precision = self.sampling_precision
        if self.verbose and self.sampling_precision != initial_precision:
            say(f"prior_precision={self.prior_precision:.4g}, sampling_precision={self.sampling_precision:.4g}")

    def _draw_antithetic(self, inputs: Tensor, precision: float) -> Tensor:
        noise = seeded_noise(self._seeds(range(CHECK_LINEARISED_DRAW_COUNT)), self._trial(inputs[:2])[0])
        return self._draw_linearised(inputs, torch.cat([noise, -noise]), precision)

    def _is_linearisation_close(self, inputs: Tensor, outputs: Tensor, precision: float) -> bool:
        return compute_probability_shift(self._draw_antithetic(inputs, precision), outputs) <= MAX_PROBABILITY_SHIFT

    def _compute_mixture_nll(self, inputs: Tensor, targets: Tensor, precision: float) -> float:
        mixture_logits = self._draw_antithetic(inputs, precision).log_softmax(2).logsumexp(0)
        return Categorical()(mixture_logits, targets).mean().item()

    def _are_draws_close(self, inputs: Tensor, outputs: Tensor, precision: float) -> bool:
        pairs = [self._run(inputs, range(CHECK_DRAW_COUNT), precision=precision, scale=sign) for sign in (1, -1)]
        if self.noise_sigma is None:
            return compute_probability_shift(torch.cat(pairs), outputs) <= MAX_PROBABILITY_SHIFT
        nonlinear_part = (pairs[0] + pairs[1]) / 2 - outputs
        return bool((nonlinear_part / self.noise_sigma).square().mean() <= MAX_NONLINEAR_VARIANCE)

    def _chosen_layers(self, x: Tensor) -> dict[str, Layer]:
        # The last layer is meant, frozen or not. Training is over, so spectral normalization constrains nothing.
        with set_requires_grad(self.model.parameters() if self.last_layer else (), True):
            self._fold_layers(find_normalized_layers(self.model, WEIGHT_NORM + SPECTRAL_NORM))
            layers = {name: layer for name, layer in self._treatable(x).items() if has_small_factors(layer)}
        if not layers:
            raise EnsbenchError(f"every layer has more than {LARGEST_FACTOR:,} inputs or outputs")
        if not self.last_layer:
            return layers
        called: list[str] = []  # the last to run, which need not be the last to be defined
        with probed(self.model, layers, lambda name, _: called.append(name)):
            self.model(x[:2].clone())
        return {called[-1]: layers[called[-1]]}

    @torch.no_grad()
    def _squared_errors(self, batches: Iterable[Batch]) -> Tensor:
        """Their mean, for each output."""
        outputs = ((self._outputs(x), y) for x, y in merged(batches))
        return torch.cat([each - shaped_like(each, y) for each, y in outputs]).square().mean(0)

    def _stacks(self, numbers: Sequence[int], scale: float = 1.0, precision: float | None = None) -> Stacks:
        """`scale` multiplies each draw's offset from the mode. `precision` defaults to `sampling_precision`."""
        sizes = [each.eigenvalues.numel() for each in self.sampling_factors.values()]
        noise = seeded_noise(self._seeds(numbers), self._like.new_empty(sum(sizes))) * scale
        precision = self.sampling_precision if precision is None else precision
        return {
            name: curvature.draws(self.layers[name], part.contiguous(), precision)
            for (name, curvature), part in zip(self.sampling_factors.items(), noise.split(sizes, 1), strict=True)
        }

    def sample_models(self, n_models: int = 10, temperature: float = 1.0) -> list[nn.Module]:
        """Plain modules of drawn weights, new at each call. `temperature` multiplies the covariance."""
        temperature = checked_number("temperature", temperature, float, 0)
        return [self._model(number, scale=sqrt(temperature)) for number in self._next_numbers(n_models)]

    def _moments(self, x: Tensor, outputs: int, precision: float) -> list[tuple[Tensor, Tensor]]:
        """The linearised outputs and their covariance, for a few examples at a time."""
        convolutions = [layer.weight.numel() for layer in self.layers.values() if isinstance(layer, nn.Conv2d)]
        widest = max(20 * x[0].numel(), outputs, *convolutions)
        linearisation = Linearisation(self.model, self._outputs, self.layers, self.sampling_factors, precision)
        if self._is_batching_exact is None:
            with self._working("check"), trying(self.device):
                mismatch = linearisation.find_batching_mismatch(x[:2])
            if mismatch:
                say(f"LaplaceApproximation: linearising one example at a time, because the batched Jacobian {mismatch}")
            self._is_batching_exact = mismatch is None
        is_exact = self._is_batching_exact
        compute_moments = linearisation.compute_batched_moments if is_exact else linearisation.compute_looped_moments
        with self._working("predict"):
            return [compute_moments(part) for part in x.split(max(VALUES_IN_JACOBIANS // (outputs * widest), 1))]

    def _draw_linearised(self, inputs: Tensor, noise: Tensor, precision: float) -> Tensor:
        """Return [members, examples, outputs] from standard normal `noise` [members, outputs]."""
        moments = self._moments(inputs, noise.shape[1], precision)
        return torch.cat([mean + (covariance_root(matrix) @ noise.T).permute(2, 0, 1) for mean, matrix in moments], 1)

    def members(self, X: Any, n_samples: int = 100, temperature: float = 1.0, *, linearised: bool = True) -> Tensor:
        """[members, examples, outputs]: a classifier's logits, for `score_curve`.

        Linearised ones are draws of each example's outputs. Otherwise they are the networks of `sample_models`.
        """
        x, numbers = self._inputs(X), range(checked_number("n_samples", n_samples, int, 1))
        temperature, width = checked_number("temperature", temperature, float, 0), self._trial(x[:2]).shape[1]
        if not linearised:
            return self._run(x, numbers, scale=sqrt(temperature))
        if self.last_layer and width > MOST_EXACT_CLASSES:  # its outputs are linear already
            return self._run(x, numbers, scale=sqrt(temperature), precision=self.prior_precision)
        noise = seeded_noise(self._seeds(numbers), self._like.new_empty(width)) * sqrt(temperature)
        return self._draw_linearised(x, noise, self.prior_precision)

    def predict(
        self, X: Any, n_samples: int = 100, temperature: float = 1.0, *, linearised: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The mean probabilities and their entropy; or a regression's mean and variance, noise included."""
        if self.noise_sigma is None:
            probabilities = self.members(X, n_samples, temperature, linearised=linearised).softmax(2).mean(0)
            return probabilities, torch.special.entr(probabilities).sum(1)
        if linearised:  # exact, so it needs no samples
            x = self._inputs(X)
            parts = self._moments(x, self._trial(x[:2]).shape[1], self.prior_precision)
            mean = torch.cat([mean for mean, _ in parts])
            variance = torch.cat([covariance.diagonal(dim1=1, dim2=2) for _, covariance in parts])
            variance = variance * checked_number("temperature", temperature, float, 0)
        else:
            variance, mean = torch.var_mean(self.members(X, n_samples, temperature, linearised=False), 0, correction=0)
        return mean, variance + self.noise_sigma.square()

    def _settings(self) -> dict[str, Any]:
        names = ("pretrained", "likelihood", "verbose", "last_layer")
        return {name: getattr(self, name) for name in names} | {"noise_sigma": self._given_noise}

    def _state(self) -> dict[str, Any]:
        curvatures = {name: vars(each) for name, each in self.sampling_factors.items()}
        kept = {name: getattr(self, name) for name in ("prior_precision", "noise_sigma", "kronecker_factors")}
        return kept | {"curvatures": curvatures, "sampling_precision": self.sampling_precision}

    def _restore(self, state: dict[str, Any]) -> None:
        state = {"sampling_precision": state["prior_precision"]} | state  # release 0.3 has one precision
        own = tree_map_only(Tensor, lambda each: each.to(self.device), {key: state[key] for key in self._state()})
        self.prior_precision, self.noise_sigma = own["prior_precision"], own["noise_sigma"]
        self.kronecker_factors, self.sampling_precision = own["kronecker_factors"], own["sampling_precision"]
        self.sampling_factors = {name: Curvature(**each) for name, each in own["curvatures"].items()}
