"""Kronecker-factored curvature of convolutional and linear layers, and Gaussian draws from it.

A layer is seen as matrices [groups, outputs, inputs]. Its inputs run over a kernel's rows, columns and channels, in
that order, and end with a 1 if it has a bias.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensbench.errors import EnsbenchError
from ensbench.nets.attention import disable_fused_transformers
from ensbench.nets.layers import Layer

LARGEST_FACTOR = 12_000  # 1.2 GB in float64


@dataclass
class Factors:
    """Sums over examples and positions, in float64: A = Σ a aᵀ of inputs, and G = Σ g gᵀ of output gradients."""

    inputs: Tensor
    gradients: Tensor
    rows: int = 0  # examples × positions


def input_size(layer: Layer) -> int:
    return layer.weight[0].numel() + (layer.bias is not None)


def has_small_factors(layer: Layer) -> bool:
    return max(input_size(layer), len(layer.weight)) <= LARGEST_FACTOR


Probes = list[tuple[str, Tensor]]


@contextmanager
def set_requires_grad(parameters: Iterable[nn.Parameter], requires_grad: bool) -> Iterator[None]:
    """Set the flag of `parameters` inside the `with` block only."""
    with ExitStack() as stack:
        for parameter in parameters:
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(requires_grad)
        yield


@contextmanager
def probed(network: nn.Module, layers: dict[str, Layer], on_input: Callable[[str, Tensor], None]) -> Iterator[Probes]:
    """Yields a list that gains, for each call of a layer, its name and a tensor whose gradient is its output's."""
    probes: Probes = []
    disable_fused_transformers(network)

    def watch(name: str, layer: Layer, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        with torch.no_grad():
            on_input(name, arguments[0])
        # The gradient of an added zero is the output's, whatever a later ReLU does to the sum in place.
        probes.append((name, output.new_zeros(()).expand_as(output).requires_grad_()))
        return output + probes[-1][1]

    with ExitStack() as stack, torch.enable_grad():
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(watch, name), prepend=True))
        stack.enter_context(set_requires_grad(network.parameters(), False))  # or autograd keeps every layer's input
        yield probes


def probe_gradients(terms: Tensor, probes: Probes) -> Iterator[tuple[Tensor, ...]]:
    for number, term in enumerate(terms, 1):
        tensors = [probe for _, probe in probes]
        yield torch.autograd.grad(term, tensors, retain_graph=number < len(terms), materialize_grads=True)


def output_rows(layer: Layer, gradient: Tensor) -> Tensor:
    """[groups, examples, positions, outputs]."""
    last, groups = gradient.movedim(1, -1) if isinstance(layer, nn.Conv2d) else gradient, getattr(layer, "groups", 1)
    return last.reshape(len(last), -1, groups, len(layer.weight) // groups).permute(2, 0, 1, 3)


def input_rows(layer: Layer, x: Tensor) -> Tensor:
    """[groups, examples, positions, inputs]."""
    rows = x.reshape(1, len(x), -1, x.shape[-1]) if isinstance(layer, nn.Linear) else _patches(layer, x)
    return rows if layer.bias is None else F.pad(rows, (0, 1), value=1.0)


def _patches(layer: nn.Conv2d, x: Tensor) -> Tensor:
    patches = F.unfold(_padded(layer, x), layer.kernel_size, layer.dilation, 0, layer.stride)
    return patches.unflatten(1, (layer.groups, layer.weight.shape[1], -1)).permute(1, 0, 4, 3, 2).flatten(3)


def _padded(layer: nn.Conv2d, x: Tensor) -> Tensor:
    padding = layer._reversed_padding_repeated_twice
    return F.pad(x, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode) if any(padding) else x


def kronecker_factors(
    network: nn.Module,
    layers: dict[str, Layer],
    batches: Iterable[tuple[Tensor, Tensor]],
    loss: Callable[[Any, Tensor], Tensor],
) -> dict[str, Factors]:
    """`loss(output, targets)` is summed over a batch. It may be a vector, each of whose terms adds to G.

    The network must treat examples apart, as in evaluation.
    """
    factors = {name: _zeros(layer) for name, layer in layers.items()}
    with probed(network, layers, lambda name, x: _add_inputs(factors[name].inputs, layers[name], x)) as probes:
        for images, targets in batches:
            terms = loss(network(images), targets).reshape(-1)
            for number, gradients in enumerate(probe_gradients(terms, probes)):
                for (name, _), gradient in zip(probes, gradients, strict=True):
                    rows = output_rows(layers[name], gradient).flatten(1, 2)
                    factors[name].gradients += rows.mT @ rows
                    factors[name].rows += rows.shape[1] * (number == 0)
            probes.clear()
    for own in factors.values():
        own.inputs = own.inputs.triu_() + own.inputs.triu(1).mT
    return factors


def _zeros(layer: Layer) -> Factors:
    groups = getattr(layer, "groups", 1)
    sizes = (input_size(layer), len(layer.weight) // groups)
    inputs, gradients = (layer.weight.new_zeros(groups, size, size, dtype=torch.float64) for size in sizes)
    return Factors(inputs, gradients)


def _add_inputs(total: Tensor, layer: Layer, x: Tensor) -> None:
    """Adds to the upper triangle, one block for each pair of the kernel's rows.

    Where stride and dilation agree, kernel row i + 1 sees what row i sees, moved down by one. So a block is the
    block before it on its diagonal, with one image row gained and one lost: a 3×3 kernel takes a third of the work.
    """
    if isinstance(layer, nn.Conv2d):
        strips, height, stride, dilation = _strips(layer, x), layer.kernel_size[0], layer.stride[0], layer.dilation[0]
    else:
        height, stride, dilation = gcd(x.shape[-1], 4) if x.shape[-1] >= 256 else 1, 1, 1  # to spare the lower blocks
        strips = x.reshape(1, -1, height, x.shape[-1] // height).transpose(1, 2)
    reach, size = strips.shape[1] - dilation * (height - 1), strips.shape[-1]
    seen = [strips[:, row * dilation : row * dilation + reach : stride] for row in range(height)]
    places = [slice(row * size, (row + 1) * size) for row in range(height)]
    slides = stride == dilation and seen[0].shape[1] > 2
    if not slides:
        seen = [view.flatten(1, 2) for view in seen]
    for gap in range(height):
        for row in range(height - gap):
            upper, lower = seen[row], seen[row + gap]
            if not slides or row == 0:
                block = upper.flatten(1, -2).mT @ lower.flatten(1, -2)
            else:
                block.baddbmm_(upper[:, -1].mT, lower[:, -1])
                block.baddbmm_(seen[row - 1][:, 0].mT, seen[row + gap - 1][:, 0], alpha=-1)
            total[:, places[row], places[row + gap]] += block
    if layer.bias is not None:
        for place, view in zip(places, seen, strict=True):
            total[:, place, -1] += view.flatten(1, -2).sum(1)
        total[:, -1, -1] += seen[0].shape[1:-1].numel()


def _strips(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """The input unfolded along its width alone: [groups, padded height, examples × width, columns × channels]."""
    x = _padded(layer, x)
    span, dilation = layer.dilation[1] * (layer.kernel_size[1] - 1) + 1, layer.dilation[1]
    windows = x.unflatten(1, (layer.groups, -1)).unfold(4, span, layer.stride[1])[..., ::dilation]
    if windows.shape[-1] == layer.kernel_size[0] == layer.stride[0] == 1:  # rows need no order, which spares a copy
        return windows.permute(1, 0, 3, 4, 5, 2).reshape(layer.groups, 1, -1, windows.shape[2])
    return windows.permute(1, 3, 0, 4, 5, 2).contiguous().flatten(4).flatten(2, 3)


def cholesky(factor: Tensor) -> Tensor:
    """Of a damped factor. If its damping is less than the rounding of its float32 products, it gains that much more."""
    diagonal = factor.diagonal(dim1=1, dim2=2)
    for rounding in (1e-7, 1e-6, 1e-5, 1e-4):
        root, failed = torch.linalg.cholesky_ex(factor)
        if not failed.any():
            return root
        diagonal += rounding * diagonal.sum(1, keepdim=True)
    raise EnsbenchError("its curvature is NaN or infinite")


def matrix_normal(row_root: Tensor, column_root: Tensor) -> Tensor:
    """A draw whose rows' and columns' precisions have these lower Cholesky factors L: it is L⁻ᵀ z, never L⁻¹ z."""
    noise = torch.randn(*row_root.shape[:-1], column_root.shape[-1], dtype=row_root.dtype, device=row_root.device)
    noise = torch.linalg.solve_triangular(row_root.mT, noise, upper=True)
    return torch.linalg.solve_triangular(column_root, noise, upper=False, left=False)


def as_matrices(layer: Layer, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The inverse of `as_parameters`, for tensors in the shapes of the parameters of `layer`."""
    rows = weight.movedim(1, -1).flatten(1)
    rows = rows if bias is None else torch.cat([rows, bias[:, None]], 1)
    return rows.unflatten(0, (getattr(layer, "groups", 1), -1))


def as_parameters(matrices: Tensor, weight: Tensor) -> dict[str, Tensor]:
    """[groups, outputs, inputs] as a `weight` of that shape, and a `bias` if there is a column for one."""
    rows, size = matrices.flatten(0, 1), weight[0].numel()
    kernels = rows[:, :size].unflatten(1, (*weight.shape[2:], -1)).movedim(-1, 1)
    return {"weight": kernels} if rows.shape[1] == size else {"weight": kernels, "bias": rows[:, -1]}
