"""Faster forms of two operations, for training in bfloat16 on the CPU. The network's own code still runs.

- A batch norm that feeds only a ReLU does both at once (`norm_relu.py`).
- A 3×3 convolution on a tiny map is a matrix product. oneDNN spends most of such a layer's step in rearranging its
  weights: at 512 channels, a product is 1.5 times as fast on 4×4 maps and 3 times on 2×2.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ensbench.nets.fusion import norms_feeding_only_relu
lazy from ensbench.nets.norm_relu import NormReLU

MOST_POSITIONS, FEWEST_CHANNELS = 16, 256
FEWEST_VALUES_TO_FUSE = 1 << 18  # below this, the calls cost more than they save
_SAME_SIZE = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups, as nn.Conv2d passes them
_RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)


class TrainingShortcuts(TorchFunctionMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.fusable = {
            norm.weight for norm in norms_feeding_only_relu(network) if norm.affine and norm.track_running_stats
        }
        self.rectified: Tensor | None = None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and args[3:] == _SAME_SIZE and _is_small_map(*args[:2]):
            return _convolve(*args[:3])
        if func is F.batch_norm and kwargs["training"] and kwargs["weight"] in self.fusable and _is_large(args[0]):
            self.rectified = NormReLU.apply(
                args[0], args[1:], *(kwargs[key] for key in ("weight", "bias", "momentum", "eps"))
            )
            return self.rectified
        if func in _RELUS and args and args[0] is self.rectified:
            self.rectified = None
            return args[0]
        return func(*args, **kwargs)


def _is_large(x: Tensor) -> bool:
    suits = x.dtype == torch.bfloat16 and x.is_contiguous(memory_format=torch.channels_last)
    return suits and x.numel() >= FEWEST_VALUES_TO_FUSE


def _is_small_map(x: Tensor, weight: Tensor) -> bool:
    return (
        x.ndim == 4
        and x.shape[2] * x.shape[3] <= MOST_POSITIONS
        and x.shape[1] >= FEWEST_CHANNELS
        and weight.shape[2:] == (3, 3)
    )


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    height, width = x.shape[2:]
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = [padded[:, top : top + height, left : left + width] for top in range(3) for left in range(3)]
    return F.linear(torch.cat(patches, 3), weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)
