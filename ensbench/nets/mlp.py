"""Networks for tables."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ensbench.errors import EnsbenchError, checked_number

MOST_WEIGHTS = 100_000_000


def checked_sizes(layer_sizes: Sequence[int]) -> list[int]:
    sizes = [checked_number("each of layer_sizes", size, int, 1) for size in layer_sizes]
    if len(sizes) < 2:
        raise EnsbenchError("layer_sizes must run from the inputs to the outputs, as in [8, 50, 1]")
    count_weights(sizes)
    return sizes


def count_weights(sizes: Sequence[int]) -> int:
    count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    if count > MOST_WEIGHTS:
        raise EnsbenchError(f"the network would have {count:,} weights, and the limit is {MOST_WEIGHTS:,}")
    return count


def relu_network(sizes: Sequence[int], dtype: torch.dtype = torch.float32) -> nn.Sequential:
    layers = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair, dtype=dtype), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Standardise(nn.Module):
    """Columns to mean 0 and standard deviation 1. A constant one is only shifted.

    It works in float64, which a timestamp needs, and gives `dtype`.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, columns: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("mean", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(columns, dtype=torch.float64))

    def adapt(self, rows: Tensor) -> None:
        deviation, mean = torch.std_mean(rows.double(), 0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(rows.amax(0) > rows.amin(0), deviation, 1))

    def forward(self, rows: Tensor) -> Tensor:
        if rows.shape[1:] != self.mean.shape:  # or one column would be broadcast to all
            raise EnsbenchError(f"the inputs have shape {[*rows.shape]}, and not {len(self.mean)} columns")
        return ((rows - self.mean) / self.scale).to(self.dtype)
