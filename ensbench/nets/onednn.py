"""Inference layers for the CPU: oneDNN applies a residual sum and a ReLU while a result is still in registers,
and takes weights in its own layout, packed once here rather than at every call."""

import torch
from torch import Tensor, nn

from ensbench.nets.folding import Folded

FEWEST_PRODUCTS = 4_000_000  # below which oneDNN's longer call costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of two matrices, without autograd. On an AMD CPU, oneDNN is twice as fast as torch's default, MKL."""
    large = len(x) * weight.numel() >= FEWEST_PRODUCTS
    if large and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class FusedConv(Folded):
    def __init__(
        self, layer: nn.Conv2d, norm: nn.BatchNorm2d | None, dtype: torch.dtype, input_shape: torch.Size, *, relu: bool
    ) -> None:
        self.geometry, self.relu = (layer.padding, layer.stride, layer.dilation, layer.groups), relu
        # The layout depends on the input's shape, and on the batch only while that is tiny.
        self.input_shape = [32, *input_shape[1:]]
        super().__init__(layer, norm, dtype)

    def pack(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, self.input_shape)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, convolve = x.to(self.dtype), torch.ops.mkldnn._convolution_pointwise
        if residual is None:
            return convolve.default(
                x, self.packed, self.offset, *self.geometry, "relu" if self.relu else "none", [], ""
            )
        then: tuple = ("add", None, "relu" if self.relu else None, [], None)
        return convolve.binary(x, residual.to(self.dtype), self.packed, self.offset, *self.geometry, *then)


class FusedLinear(Folded):
    def __init__(self, layer: nn.Linear, dtype: torch.dtype, *, relu: bool) -> None:
        super().__init__(layer, None, dtype)
        self.activation = "relu" if relu else "none"

    def pack(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight, 64)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), self.packed, self.offset, self.activation, [], "")
