"""Many draws of a variational linear layer's outputs at once, with the gradient written out.

It equals `BayesLinear.forward`, and makes half as many passes over the activations as autograd does for that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ensbench.nets.onednn import linear
from ensbench.nets.variational import BayesLinear


def draw_outputs(layer: BayesLinear, inputs: Tensor, draws: int, exact_gradient: bool) -> Tensor:
    """[draws, examples, outputs]. Inputs with no axis of draws have their moments computed once for all.

    Without `exact_gradient`, the size of the noise counts as a constant.
    """
    with torch.set_grad_enabled(exact_gradient and torch.is_grad_enabled()):
        variances = layer.variances()
    return _LocalDraws.apply(inputs, layer.weight, layer.bias, *variances, draws)


class _LocalDraws(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, of_weight: Tensor, of_bias: Tensor, draws: int
    ) -> Tensor:
        rows, shape = inputs.flatten(0, -2), (*inputs.shape[:-1], len(weight))
        squares = rows.square()
        mean, deviation = (
            linear(rows, weight, bias).view(shape),
            linear(squares, of_weight, of_bias).sqrt_().view(shape),
        )
        noise = mean.new_empty(draws, *shape[-2:]).normal_()
        outputs = torch.addcmul(mean, deviation, noise)
        # noise / deviation is twice the outputs' derivative in their variance.
        for_variance = (squares, of_weight, noise.div_(deviation)) if ctx.needs_input_grad[3] else ()
        ctx.save_for_backward(inputs, weight, *for_variance)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, *for_variance = ctx.saved_tensors
        rows, wants_inputs = inputs.flatten(0, -2), ctx.needs_input_grad[0]

        def by_row(values: Tensor) -> Tensor:
            return values.sum(0) if inputs.ndim == 2 else values.flatten(0, 1)

        to_mean = by_row(gradient)
        to_variances: tuple[Tensor | None, ...] = (None, None)
        to_inputs = linear(to_mean, weight.T) if wants_inputs else None
        if for_variance:
            squares, of_weight, ratio = for_variance
            doubled = by_row(gradient * ratio)
            to_variances = linear(doubled.T, squares.T) / 2, doubled.sum(0) / 2
            if to_inputs is not None:
                to_inputs.addcmul_(rows, linear(doubled, of_weight.T))
        to_inputs = None if to_inputs is None else to_inputs.view(inputs.shape)
        return to_inputs, linear(to_mean.T, rows.T), to_mean.sum(0), *to_variances, None
