"""A network's outputs as a Gaussian, with the network taken as linear in its weights (Immer et al. 2021)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ensbench.errors import first_line
from ensbench.estimators.kronecker_posterior import Curvature
from ensbench.nets.kronecker import as_matrices, input_rows, output_rows, probe_gradients, probed, set_requires_grad
from ensbench.nets.layers import Layer


@dataclass(frozen=True)
class Linearisation:
    """The `compute_*_moments` methods give the outputs [examples, C] and their covariance J Σ Jᵀ [examples, C, C]."""

    network: nn.Module
    compute_outputs: Callable[[Tensor], Tensor]  # runs `network`, and returns [examples, C]
    layers: dict[str, Layer]
    curvatures: dict[str, Curvature]
    prior_precision: float

    def compute_batched_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Take one backward pass for each output. It assumes that no example's outputs depend on another example."""
        layer_inputs: list[Tensor] = []

        def record_input(name: str, values: Tensor) -> None:
            layer_inputs.append(input_rows(self.layers[name], values.clone()))

        with probed(self.network, self.layers, record_input) as probes:
            outputs = self.compute_outputs(inputs.clone())
            gradients = list(zip(*probe_gradients(outputs.sum(0), probes), strict=True))
        covariance = outputs.new_zeros(len(inputs), outputs.shape[1], outputs.shape[1])
        for name, layer in self.layers.items():
            calls = [index for index, (called, _) in enumerate(probes) if called == name]  # a reused layer's add up
            by_output = [torch.stack([output_rows(layer, gradient) for gradient in gradients[call]]) for call in calls]
            rows = torch.cat([layer_inputs[call] for call in calls], 2)
            covariance += self.curvatures[name].covariance(rows, torch.cat(by_output, 3), self.prior_precision)
        return outputs.detach(), covariance

    def compute_looped_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Take one backward pass for each output of each example. It assumes nothing about the network."""
        with torch.enable_grad(), set_requires_grad(self.network.parameters(), True):
            outputs = self.compute_outputs(inputs.clone())
            roots = (torch.stack([self._compute_covariance_root(output) for output in row]) for row in outputs)
            return outputs.detach(), torch.stack([root @ root.T for root in roots])

    def find_batching_mismatch(self, inputs: Tensor) -> str | None:
        """Compare one variance of `compute_batched_moments` with plain autograd, and describe any difference."""
        with torch.enable_grad(), set_requires_grad(self.network.parameters(), True):
            expected = self._compute_covariance_root(self.compute_outputs(inputs.clone())[0, -1]).square().sum()
        try:
            actual = self.compute_batched_moments(inputs)[1][0, -1, -1]
        except RuntimeError as error:
            return f"fails ({first_line(error)})"
        is_different = (actual - expected).abs() > 0.01 * expected + 1e-10
        return f"gives a variance of {actual:.3g} instead of {expected:.3g}" if is_different else None

    def _compute_covariance_root(self, output: Tensor) -> Tensor:
        """Return J Σ^½ for the scalar `output`, from its gradient in the weights."""
        pairs = [(layer.weight, layer.bias) for layer in self.layers.values()]
        parameters = [parameter for pair in pairs for parameter in pair if parameter is not None]
        gradients, parts = iter(torch.autograd.grad(output, parameters, retain_graph=True, materialize_grads=True)), []
        for name, layer in self.layers.items():
            curvature = self.curvatures[name]
            matrices = as_matrices(layer, next(gradients), None if layer.bias is None else next(gradients))
            rotated = curvature.row_basis.mT @ matrices @ curvature.column_basis
            parts.append((rotated * curvature.variances(self.prior_precision).sqrt()).flatten())
        return torch.cat(parts)
