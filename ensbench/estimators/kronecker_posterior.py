"""A Gaussian over weights whose precision is A ⊗ G / (N·P) + λI in each layer, held in that matrix's eigenbasis."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Self

import torch
from torch import Tensor

from ensbench.errors import EnsbenchError
from ensbench.nets.kronecker import (
    Factors,
    as_parameters,
)
from ensbench.nets.layers import Layer

# Without a prior, the softmax leaves directions with no curvature at all. They get a variance of 1.
FLAT_PRIOR_FLOOR = 1.0
MOST_EXACT_CLASSES = 20  # G takes a backward pass for each class; past this, for each of as many drawn labels


@dataclass(frozen=True)
class Curvature:
    """One layer's, by group."""

    row_basis: Tensor  # [groups, outputs, outputs]
    column_basis: Tensor  # [groups, inputs, inputs]
    eigenvalues: Tensor  # [groups, outputs, inputs]

    @classmethod
    def of(cls, factors: Factors, scale: float, dtype: torch.dtype) -> Self:
        if not (factors.inputs.isfinite().all() and factors.gradients.isfinite().all()):
            raise EnsbenchError("the curvature is NaN or infinite: check the data and the model's weights")
        (rows, row_basis), (columns, column_basis) = map(torch.linalg.eigh, (factors.gradients, factors.inputs))
        eigenvalues = rows.clamp(min=0)[:, :, None] * columns.clamp(min=0)[:, None] * (scale / factors.rows)
        return cls(row_basis.to(dtype), column_basis.to(dtype), eigenvalues.to(dtype))

    def variances(self, prior_precision: float) -> Tensor:
        return 1 / (self.eigenvalues + prior_precision if prior_precision else self.eigenvalues.clamp(FLAT_PRIOR_FLOOR))

    def draws(self, layer: Layer, noise: Tensor, prior_precision: float) -> tuple[Tensor, Tensor | None]:
        """The layer's weights and biases, from standard normal noise [draws, as many as it has]."""
        scaled = noise.view(-1, *self.eigenvalues.shape) * self.variances(prior_precision).sqrt()
        offsets = as_parameters((self.row_basis @ scaled @ self.column_basis.mT).flatten(0, 1), layer.weight)
        weights = layer.weight + offsets["weight"].unflatten(0, (len(noise), -1))
        return weights, None if layer.bias is None else layer.bias + offsets["bias"].view(len(noise), -1)

    def covariance(self, inputs: Tensor, gradients: Tensor, prior_precision: float) -> Tensor:
        """J Σ Jᵀ as [examples, C, C], from `input_rows` and the `output_rows` of each of the network's C outputs."""
        variances = self.variances(prior_precision)
        inputs, gradients = inputs.to(variances), gradients.to(variances)  # from half precision, under autocast
        inputs, gradients = inputs @ self.column_basis[:, None], gradients @ self.row_basis[:, None]
        if inputs.shape[2] == 1:  # each example's Jacobian is an outer product, and need not be formed
            scaled = gradients[:, :, :, 0] * (inputs[:, :, 0].square() @ variances.mT).sqrt()
        else:
            scaled = torch.einsum("cgnpo,gnpi->cgnoi", gradients, inputs).mul_(variances.sqrt()[:, None])
        rows = scaled.movedim(2, 0).flatten(2)
        return rows @ rows.mT


def best_hyperparameters(
    eigenvalues: Sequence[Tensor],
    squared_norm: float,
    prior_precision: float,
    errors: tuple[float, int] | None,
    *,
    prior: bool,
) -> tuple[float, float]:
    """The λ, and the factor s on the noise's variance, with the highest marginal likelihood (MacKay 1992).

    `errors` is the sum of the squared errors, in units of the noise, and their number. Without it, s stays 1.
    """
    curvature = torch.cat([each.flatten() for each in eigenvalues]).double()
    logs = curvature.new_tensor([prior_precision or 1.0, 1.0]).log().requires_grad_()
    optimizer = torch.optim.LBFGS([logs], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        log_prior, log_noise = logs.clamp(-30, 30)
        value = log_prior.exp() * squared_norm + torch.log1p(curvature * (-log_prior - log_noise).exp()).sum()
        if errors:
            value = value + errors[0] * (-log_noise).exp() + errors[1] * log_noise
        value.backward()
        assert logs.grad is not None
        logs.grad *= logs.new_tensor([prior, errors is not None])
        return value

    optimizer.step(loss)
    tuned, factor = logs.detach().clamp(-30, 30).exp().tolist()
    return tuned if prior else prior_precision, factor


def gauss_newton_terms(outputs: Tensor, noise: Tensor | None) -> Tensor:
    """Sums over a batch whose gradients v in the outputs have Σ v vᵀ equal to each example's Hessian of the loss."""
    if noise is not None:
        return outputs.sum(0) / noise
    log_probs = outputs.log_softmax(1)
    probabilities = log_probs.detach().exp()
    if outputs.shape[1] <= MOST_EXACT_CLASSES:
        return (probabilities.sqrt() * log_probs).sum(0)
    labels = probabilities.nan_to_num(1).multinomial(MOST_EXACT_CLASSES, replacement=True)
    return log_probs.gather(1, labels).sum(0) / sqrt(MOST_EXACT_CLASSES)


def covariance_root(covariance: Tensor) -> Tensor:
    """Cholesky factors, with enough jitter for the rounding of a singular covariance."""
    jitter = 1e-6 * covariance.diagonal(dim1=1, dim2=2).sum(1) + 1e-30
    eye = torch.eye(covariance.shape[1], device=covariance.device)
    return torch.linalg.cholesky(covariance.double() + jitter[:, None, None] * eye).to(covariance.dtype)
