"""Inference layers whose weights are worked out from a layer and the batch norm after it."""

import torch
from torch import Tensor, nn

from ensbench.nets.layers import Layer


class Folded(nn.Module):
    def __init__(self, layer: Layer, norm: nn.BatchNorm2d | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.originals, self.dtype = (layer, norm), dtype
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Follow the originals' present weights."""
        layer, norm = self.originals
        weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
        if norm is not None:
            assert norm.running_mean is not None
            assert norm.running_var is not None
            scale = (norm.running_var + norm.eps).rsqrt_()
            scale = scale.mul_(norm.weight) if norm.affine else scale
            centred = -norm.running_mean if bias is None else bias - norm.running_mean
            weight = weight * scale.view(-1, 1, 1, 1)
            bias = centred * scale if norm.bias is None else torch.addcmul(norm.bias, centred, scale)
        self.packed = self.pack(weight.to(self.dtype))
        self.offset = None if bias is None else bias.to(self.dtype)

    def pack(self, weight: Tensor) -> Tensor:
        return weight


class FoldedConv(Folded):
    def forward(self, x: Tensor) -> Tensor:
        layer = self.originals[0]
        assert isinstance(layer, nn.Conv2d)
        return layer._conv_forward(x, self.packed, self.offset)


class Float32Linear(Folded):
    """For the classifier: float16 would round a logit of 16 by up to 0.008, and tie the top classes."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return nn.functional.linear(x.to(self.dtype), self.packed, self.offset)


class CudnnConv(Folded):
    """cuDNN adds the bias and any residual, and applies the ReLU, before the result leaves the chip."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer, x = self.originals[0], x.to(self.dtype)
        geometry: tuple = (layer.stride, layer.padding, layer.dilation, layer.groups)
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.packed, self.offset, *geometry)
        return torch.cudnn_convolution_add_relu(x, self.packed, residual.to(self.dtype), 1, self.offset, *geometry)
