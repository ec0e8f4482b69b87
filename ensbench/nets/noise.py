"""Standard normal noise: for weights, for a batch that ranks share, and from seeds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function


def noise_like(weights: Tensor) -> Tensor:
    """`torch.randn_like`, which for a channels-last tensor on the CPU would fall back to a far slower loop."""
    return weights.new_empty(weights.numel()).normal_().as_strided(weights.shape, torch.empty_like(weights).stride())


def example_noise(like: Tensor) -> Tensor:
    """`torch.randn_like` for a batch, under a name that lets ranks draw it as one process would."""
    if has_torch_function((like,)):
        return handle_torch_function(example_noise, (like,), like)
    return torch.randn_like(like)


def seeded_noise(seeds: Sequence[int], like: Tensor) -> Tensor:
    """Standard normal [seeds, *like.shape]. It is the CPU's, in float32, so all devices and types get the same."""
    noise, generator = torch.empty(len(seeds), *like.shape, dtype=torch.float32, device="cpu"), torch.Generator()
    for row, seed in zip(noise, seeds, strict=True):
        row.normal_(generator=generator.manual_seed(seed))
    return noise.to(like)
