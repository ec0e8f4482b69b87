"""Estimate batch norm's statistics again, as weights that were never trained together need."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase


def tracking_norms(network: nn.Module) -> dict[str, _NormBase]:
    """Those whose statistics follow training, which the network's own `train` may keep frozen. It ends in eval mode."""
    network.train()
    norms = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, _NormBase) and layer.track_running_stats and layer.training
    }
    network.eval()
    return norms


@torch.no_grad()
def estimate_norms(network: nn.Module, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Sets each running statistic to its mean over the batches, and returns them. Dropout is off meanwhile."""
    norms = tracking_norms(network)
    before = [(norm, norm.momentum) for norm in norms.values()]
    seen = 0
    for norm in norms.values():
        norm.reset_running_stats()
        norm.training = True
    for images in batches:
        seen += len(images)
        for norm in norms.values():
            norm.momentum = len(images) / seen
        network(images)
    for norm, momentum in before:
        norm.momentum, norm.training = momentum, False
    return {f"{name}.{key}": getattr(norms[name], key) for name in norms for key in ("running_mean", "running_var")}
