"""What the two variational estimators share: factorised Gaussian weights and biases, and a likelihood."""

from collections.abc import Callable, Sequence
from functools import partial
from math import log
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from ensbench.errors import EnsbenchError, checked_number
from ensbench.estimators.base import Estimator
from ensbench.estimators.batches import Batch, Batches, merged
from ensbench.estimators.leave_one_out import MAX_EXAMPLE_COUNT, MIN_EXAMPLE_COUNT, estimate_test_error
from ensbench.estimators.likelihoods import (
    CLASSIFYING,
    Categorical,
    GaussianLikelihood,
    find_class_axis,
    holds_classes,
    shaped_like,
)
from ensbench.estimators.losses import check_activation, compute_loss, is_batch_mean
from ensbench.estimators.model_copy import converge_spectral_norms
from ensbench.estimators.outputs import detect_activation, select_output_format
from ensbench.estimators.safeguards import (
    CHECK_EXAMPLE_COUNT,
    VARIANCE_MARGIN,
    correct_noise_variance,
    find_first_accepted,
)
from ensbench.nets.layers import Layer
from ensbench.nets.stacked import Stacks, tile
from ensbench.nets.variational import BayesLayer, flat_draws, flat_gaussians, gaussians, make_variational

CHECK_DRAW_COUNT = 8
MAX_NLL_INCREASE, MAX_RELATIVE_NLL_INCREASE = 0.02, 0.1  # of a trained classifier's members, under the default prior
SIGMA_SCALES = [0.8**exponent for exponent in range(32)]


class MeanField(Estimator):
    _added = ("wlog_sigma", "blog_sigma")

    def __init__(self, model: nn.Module, likelihood: nn.Module, prior_sigma: float | None, seed: int) -> None:
        super().__init__(model, seed)
        self.likelihood, self._has_default_prior = likelihood, prior_sigma is None
        self.prior_sigma = 1.0 if prior_sigma is None else checked_number("prior_sigma", prior_sigma, float, 1e-12)
        self._class_axis: int | None = None  # of the model's outputs, if they have a class at each position
        self._is_batch_mean, self._has_default_initial_sigma = False, True

    @property
    def classifies(self) -> bool:
        return isinstance(self.likelihood, CLASSIFYING)

    def to(self, device: str | torch.device) -> Self:
        self.likelihood.to(super().to(device).device)
        return self

    def _bayes_layers(self) -> list[BayesLayer]:
        return cast(list[BayesLayer], list(self.layers.values()))

    def _prepare(self, batches: Batches, *, guess_task: bool) -> nn.Module:
        """Fit the likelihood to the task. Returns all that is trained."""
        x, y = batches.first
        converge_spectral_norms(self.model)
        self._trial(x)
        with self._working("prepare"), torch.no_grad():
            activation, outputs = detect_activation(self.model, x), self._compute_outputs(x.clone())
        check_activation(self.likelihood, activation)
        has_class_probabilities = activation in ("softmax", "log-softmax") and outputs.numel() == y.numel()
        if guess_task and not self.classifies and (holds_classes(outputs, y) or has_class_probabilities):
            self.likelihood = Categorical()
        if self.classifies:
            self._class_axis = find_class_axis(outputs, y)
            if outputs[0].numel() == 1:
                raise EnsbenchError(
                    f"{type(self.likelihood).__name__} expects one logit for each class, got a model with one output: "
                    "use nn.BCEWithLogitsLoss()"
                )
            self._output_format = select_output_format(activation, outputs[0].numel())
        self.likelihood.to(self.device)
        if isinstance(self.likelihood, Categorical | GaussianLikelihood):
            self.likelihood.start(*self._align(outputs, y))
        else:
            self.likelihood.to(outputs.dtype)  # class weights, for example
            self._is_batch_mean = is_batch_mean(self.likelihood, *self._align(outputs, y))
        return nn.ModuleList([self.model, self.likelihood])

    def _align(self, outputs: Tensor, targets: Tensor) -> Batch:
        """Return the model's `outputs` and their `targets` with the axes that the likelihood takes."""
        if self._class_axis is not None:
            targets = targets.movedim(self._class_axis, 1) if targets.shape == outputs.shape else targets
            return outputs.movedim(self._class_axis, 1), targets
        is_flat = self.classifies or isinstance(self.likelihood, GaussianLikelihood)
        return outputs.flatten(1) if is_flat else outputs, targets

    def _compute_nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over examples of the negative log-likelihood."""
        if isinstance(self.likelihood, Categorical | GaussianLikelihood):
            return self.likelihood(*self._align(outputs, targets)).sum() / len(outputs)
        loss = compute_loss(self.likelihood, *self._align(outputs, targets))
        return loss if self._is_batch_mean else loss / len(outputs)

    def _initialize_posterior(self, batches: Batches, *, limit_width: bool) -> Callable[[], None] | None:
        """Convert the layers on a first fit. With `limit_width`, return a classifier's `Loop.constrain`."""
        limit_sigmas = None
        if limit_width and isinstance(self.likelihood, (*CLASSIFYING, nn.BCEWithLogitsLoss, nn.BCELoss)):
            with self._working("check"), torch.no_grad():
                inputs, targets = next(merged(batches.sample(CHECK_EXAMPLE_COUNT)))
                initial_nll = self._compute_nll(self._compute_outputs(inputs.clone()), targets).item()
            limit_sigmas = partial(self._limit_posterior_width, inputs, targets, initial_nll)
        self.layers = self.layers or self._convert(batches.first[0])
        if limit_sigmas and self._has_default_initial_sigma:
            limit_sigmas()
        return limit_sigmas

    @torch.no_grad()
    def _limit_posterior_width(self, inputs: Tensor, targets: Tensor, initial_nll: float) -> None:
        """Scale every σ down until the members' loss is close to `initial_nll`, the loss before the fit."""

        def compute_member_nll(sigma_scale: float) -> float:
            members = self._run(inputs, range(CHECK_DRAW_COUNT), flatten=False, sigma_scale=sigma_scale)
            return self._compute_nll(members.flatten(0, 1), tile(targets, len(members))).item()

        if compute_member_nll(1.0) <= initial_nll:
            return
        max_nll = max(initial_nll, compute_member_nll(0.0)) * (1 + MAX_RELATIVE_NLL_INCREASE) + MAX_NLL_INCREASE
        sigma_scale = find_first_accepted(SIGMA_SCALES, lambda scale: compute_member_nll(scale) <= max_nll)
        for layer in self._bayes_layers():
            for _, log_sigma in gaussians(layer):
                log_sigma += log(sigma_scale)

    @torch.no_grad()
    def _correct_noise(self, batches: Batches, valid: Batches | None) -> None:
        """Raise a learnt noise that an overfitted network's training errors have made too small."""
        likelihood = self.likelihood
        if not (isinstance(likelihood, GaussianLikelihood) and likelihood.log_sigma.requires_grad):
            return
        if valid is None and (batches.examples < MIN_EXAMPLE_COUNT or not self.estimates_test_error):
            return
        squared_errors, variances = [], []
        for inputs, targets in merged((batches if valid is None else valid).sample(MAX_EXAMPLE_COUNT)):
            variance, mean = torch.var_mean(self._run(inputs, range(2 * CHECK_DRAW_COUNT)), 0)
            squared_errors.append((mean - shaped_like(mean, targets)).square())
            variances.append(variance)
        error = max_error = torch.cat(squared_errors).mean(0)
        if valid is None:
            estimate = estimate_test_error(self._plain(), batches)
            error, max_error = estimate.optimistic, VARIANCE_MARGIN * estimate.conservative
        noise = correct_noise_variance(likelihood.sigma.square(), torch.cat(variances).mean(0), error, max_error)
        likelihood.log_sigma.copy_(noise.log() / 2)

    def _convert(self, x: Tensor) -> dict[str, Layer]:
        layers = self._treatable(x)
        for layer in layers.values():
            make_variational(layer, self._initial_log_sigma(layer), random_bias=True)
        return layers

    def _initial_log_sigma(self, layer: Layer) -> float:
        """A tenth of the layer's weights, which leaves a trained network about as it was."""
        return layer.weight.detach().square().mean().sqrt().div(10).clamp(min=1e-4).log().item()

    def members(self, X: Any, n_samples: int = 100) -> Tensor:
        """[members, examples, outputs]. With a class at each position, the outputs keep the model's own axes."""
        inputs, indices = self._inputs(X), range(checked_number("n_samples", n_samples, int, 1))
        return self._run(inputs, indices, flatten=self._class_axis is None)

    def _compute_probabilities(self, members: Tensor) -> Tensor:
        return members.softmax(2 if self._class_axis == 1 else -1)

    def _stacks(self, numbers: Sequence[int], sigma_scale: float = 1.0) -> Stacks:
        drawn = flat_draws(self._bayes_layers(), self._seeds(numbers))
        if sigma_scale != 1:
            drawn = flat_gaussians(self._bayes_layers())[0].detach().lerp(drawn, sigma_scale)
        return self._split(drawn)

    def _split(self, drawn: Tensor) -> Stacks:
        """From [draws, all the random weights]."""
        layers = self._bayes_layers()
        parts = iter(drawn.split([mean.numel() for layer in layers for mean, _ in gaussians(layer)], 1))
        stacks: Stacks = {}
        for name, layer in zip(self.layers, layers, strict=True):
            weights, *biases = (next(parts).unflatten(1, mean.shape) for mean, _ in gaussians(layer))
            stacks[name] = (
                weights,
                biases[0] if biases else None if layer.bias is None else layer.bias.expand(len(drawn), -1),
            )
        return stacks

    def _settings(self) -> dict[str, Any]:
        return {"prior_sigma": None if self._has_default_prior else self.prior_sigma}

    def _state(self) -> dict[str, Any]:
        kind = "Categorical" if self.classifies else type(self.likelihood).__name__
        state = {"likelihood": kind, "likelihood_state": dict(self.likelihood.state_dict())}
        names = ("weight", "ignore_index", "label_smoothing") if self.classifies else ()
        arguments = {name: getattr(self.likelihood, name) for name in names if hasattr(self.likelihood, name)}
        return state | {"class_axis": self._class_axis, "cross_entropy_arguments": arguments}

    def _restore(self, state: dict[str, Any]) -> None:
        for layer in self.layers.values():
            if not isinstance(layer, BayesLayer):
                make_variational(layer, 0, random_bias=True)
        self._class_axis = state.get("class_axis")
        if state["likelihood"] == "Categorical":
            if not self.classifies:
                arguments = state.get("cross_entropy_arguments")
                self.likelihood = nn.CrossEntropyLoss(**arguments, reduction="sum") if arguments else Categorical()
        elif isinstance(self.likelihood, GaussianLikelihood):
            self.likelihood.log_sigma.data = state["likelihood_state"]["log_sigma"].to(self._like, copy=True)
            self.likelihood.started = True
        else:
            self.likelihood.load_state_dict(state["likelihood_state"])
