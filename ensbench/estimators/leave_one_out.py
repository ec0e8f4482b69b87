"""Estimate a regression network's test error from its training data, without retraining it.

The network is linearised in its parameters, which makes it a ridge regression on their gradients. The ridge is chosen
to reproduce the network's training error, and the leave-one-out residuals then have the closed form rᵢ / (1 − hᵢᵢ).
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from ensbench.errors import first_line
from ensbench.estimators.batches import Batch, Batches, merged
from ensbench.estimators.likelihoods import shaped_like
from ensbench.estimators.model_copy import copy_model
from ensbench.nets.trial import logits_of
from ensbench.terminal import say

MIN_EXAMPLE_COUNT, MAX_EXAMPLE_COUNT = 3, 1000
MAX_FEATURE_COUNT, MAX_OUTPUT_GROUP_COUNT, MAX_GRADIENT_ELEMENTS = 4096, 8, 1 << 24
NEGLIGIBLE_LEVERAGE = 0.05
GradientFunction = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (model, inputs, direction) to [examples, parameters]


@dataclass(frozen=True)
class ErrorEstimate:
    """Mean squared errors on new examples, each [outputs].

    `optimistic` uses the network's own gradients, which were themselves fitted to the left-out example.
    `conservative` corrects that with the gradients of a network whose weights are shuffled, and were fitted to nothing.
    """

    optimistic: Tensor
    conservative: Tensor


def estimate_test_error(model: nn.Module, batches: Batches) -> ErrorEstimate:
    """Estimate the error of `model`, which was trained on `batches`, from up to MAX_EXAMPLE_COUNT of them."""
    sample = list(merged(batches.sample(MAX_EXAMPLE_COUNT)))
    with torch.no_grad():
        outputs = [logits_of(model.eval()(inputs.clone())).reshape(len(inputs), -1) for inputs, _ in sample]
    outputs = [output.to(batches.like.dtype) for output in outputs]  # from half precision, under autocast
    targets = torch.cat([shaped_like(output, batch[1]) for output, batch in zip(outputs, sample, strict=True)])
    residuals = targets - torch.cat(outputs)
    training_error = residuals.square().mean(0)
    max_leverage = sum(parameter.numel() for parameter in model.parameters()) / batches.examples
    if max_leverage < NEGLIGIBLE_LEVERAGE:
        return ErrorEstimate(*[training_error / (1 - max_leverage) ** 2] * 2)

    trained, shuffled = _copy_for_gradients(model), _copy_for_gradients(model)
    for parameter in shuffled.parameters():
        parameter.data = parameter.data.flatten()[torch.randperm(parameter.numel())].view_as(parameter)
    compute_gradients = _select_gradient_function(trained, sample[0][0][:2], torch.ones_like(training_error))
    errors = training_error.repeat(2, 1)
    for group in torch.arange(len(training_error)).tensor_split(min(len(training_error), MAX_OUTPUT_GROUP_COUNT)):
        direction = torch.zeros_like(training_error)  # a group's outputs are summed, with random signs
        direction[group] = _draw_signs(len(group), direction)
        compute_features = partial(_compute_features, compute_gradients, sample, direction)
        group_errors = _estimate_group_error(
            compute_features, trained, shuffled, targets @ direction, residuals @ direction
        )
        shares = training_error[group].double() + torch.finfo(torch.float64).tiny
        errors[:, group] = (group_errors[:, None] * (shares / shares.sum())).to(errors)
    if len(targets) < batches.examples and max_leverage < 1:  # a subsample overstates each example's leverage
        errors = errors.minimum(training_error / (1 - max_leverage) ** 4)
    return ErrorEstimate(*errors.maximum(training_error))


def _estimate_group_error(
    compute_features: Callable[[nn.Module], tuple[Tensor, Tensor]],
    trained: nn.Module,
    shuffled: nn.Module,
    targets: Tensor,
    residuals: Tensor,
) -> Tensor:
    """Return the optimistic and the conservative error of one scalar output."""
    targets, residuals = targets.double(), residuals.double()
    training_error = residuals.square().mean()
    features, linear_outputs = compute_features(trained)
    optimistic, leverage = compute_leave_one_out_error(features, linear_outputs + residuals, training_error)
    # Shuffled weights give poor features for a smooth target, so their error counts only as far as leverage allows.
    conservative = optimistic / (1 - leverage).clamp(min=1e-6)
    if leverage > NEGLIGIBLE_LEVERAGE:
        features, _ = compute_features(shuffled)
        if features.isfinite().all():
            conservative = conservative.fmin(compute_leave_one_out_error(features, targets, training_error)[0])
    return torch.stack([optimistic, conservative.maximum(optimistic)])


def compute_leave_one_out_error(features: Tensor, targets: Tensor, training_error: Tensor) -> tuple[Tensor, Tensor]:
    """Return the leave-one-out mean squared error and the mean leverage of a ridge regression on centred `targets`.

    The ridge is the largest on a grid whose mean squared residual is at most `training_error`, or else the smallest.
    """
    if features.shape[1] < len(features):
        eigenvalues, basis = torch.linalg.eigh(features.T @ features)
        scaled_basis = features @ basis
    else:
        eigenvalues, basis = torch.linalg.eigh(features @ features.T)
        scaled_basis = basis * eigenvalues.clamp(min=0).sqrt()
    ridges = eigenvalues.mean().clamp(min=1e-30) * torch.logspace(-8, 4, 97).to(features)
    inverse, targets = 1 / (eigenvalues.clamp(min=0) + ridges[:, None]), targets - targets.mean()
    residuals = targets - (inverse * (targets @ scaled_basis)) @ scaled_basis.T
    index = max(int((residuals.square().mean(1) <= training_error).sum()) - 1, 0)
    leverages = scaled_basis.square() @ inverse[index]
    return (residuals[index] / (1 - leverages)).square().mean(), leverages.mean()


def _copy_for_gradients(model: nn.Module) -> nn.Module:
    model = copy_model(model).eval().requires_grad_()  # a frozen parameter may have been trained on these data too
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            module.train().dropout = 0.0
    return model


def _draw_signs(count: int, like: Tensor) -> Tensor:
    return torch.randint(2, (count,)).to(like) * 2 - 1


def _compute_features(
    compute_gradients: GradientFunction, sample: Sequence[Batch], direction: Tensor, model: nn.Module
) -> tuple[Tensor, Tensor]:
    """Return each example's gradient J and the product J θ. A count sketch limits J to MAX_FEATURE_COUNT columns."""
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    signs = _draw_signs(len(weights), weights)
    columns = torch.randperm(len(weights)).to(weights.device) % MAX_FEATURE_COUNT
    chunk_size = max(MAX_GRADIENT_ELEMENTS // len(weights), 1)
    chunks = [chunk for inputs, _ in sample for chunk in inputs.split(chunk_size)]
    features, linear_outputs = [], []
    for chunk in chunks:
        gradients = compute_gradients(model, chunk, direction)
        linear_outputs.append(gradients @ weights)
        if len(weights) > MAX_FEATURE_COUNT:
            gradients = gradients.new_zeros(len(gradients), MAX_FEATURE_COUNT).index_add_(1, columns, gradients * signs)
        features.append(gradients)
    return torch.cat(features).double(), torch.cat(linear_outputs).double()


def _select_gradient_function(model: nn.Module, inputs: Tensor, direction: Tensor) -> GradientFunction:
    """Return the `vmap` implementation if it agrees with the loop on `inputs`, and else the loop."""
    expected = _compute_looped_gradients(model, inputs, direction)
    try:
        difference = (_compute_vmap_gradients(model, inputs, direction) - expected).norm()
        if difference <= 0.01 * expected.norm():
            return _compute_vmap_gradients
        reason = f"differs from the loop by {difference:.3g}"
    except RuntimeError as error:
        reason = f"fails ({first_line(error)})"
    say(f"computing per-example gradients in a loop: vmap {reason}")
    return _compute_looped_gradients


@torch.enable_grad()
def _compute_looped_gradients(model: nn.Module, inputs: Tensor, direction: Tensor) -> Tensor:
    rows = []
    for example in inputs.split(1):
        output = logits_of(model(example.clone())).flatten().to(direction) @ direction
        gradients = torch.autograd.grad(output, list(model.parameters()), materialize_grads=True)
        rows.append(torch.cat([gradient.to_dense().flatten() for gradient in gradients]))
    return torch.stack(rows)


@torch.enable_grad()
def _compute_vmap_gradients(model: nn.Module, inputs: Tensor, direction: Tensor) -> Tensor:
    def compute_output(parameters: dict[str, Tensor], example: Tensor) -> Tensor:
        return (
            logits_of(functional_call(model, parameters, (example[None].clone(),))).flatten().to(direction) @ direction
        )

    copies = {name: parameter.expand(len(inputs), *parameter.shape) for name, parameter in model.named_parameters()}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of operators without a batching rule
        outputs = vmap(compute_output)(copies, inputs)
    gradients = torch.autograd.grad(outputs.sum(), list(copies.values()), materialize_grads=True)
    return torch.cat([gradient.reshape(len(inputs), -1) for gradient in gradients], 1)
