"""A state dict's digest, and its fit to a network."""

import torch
from torch import Tensor

from ensbench.errors import EnsbenchError
from ensbench.hashing import digest

Weights = dict[str, Tensor]


def weights_digest(weights: Weights) -> str:
    """The same for the same tensors, whatever wrapper or file format they were saved from."""
    tensors = (weights[key].detach().contiguous().view(-1).view(torch.uint8).numpy() for key in sorted(weights))
    return digest(sorted(_strip_common_prefix(list(weights))), *tensors)


def fit_weights(own: Weights, weights: Weights, architecture: str, classes: int) -> Weights:
    """A copy of `weights`, with the types and device of a network's `own` state dict."""
    # Files from before torch 0.4.1 lack these counters, which prediction never reads.
    weights = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")} | weights
    for keys, cause in ((own.keys() - weights.keys(), "lacks"), (weights.keys() - own.keys(), "has an extra")):
        if keys:
            raise EnsbenchError(f"is not a {architecture}: it {cause} {min(keys)} ({len(keys)} such keys)")
    misfits = [key for key in own if own[key].shape != weights[key].shape]
    if misfits:
        found, expected = weights[misfits[0]].shape, own[misfits[0]].shape
        if all(own[key].shape[:1] == (classes,) for key in misfits) and found[1:] == expected[1:]:
            raise EnsbenchError(f"has {found[0]} classes, but the data have {classes}")
        raise EnsbenchError(f"is not a {architecture} for these data: {misfits[0]} is {[*found]}, not {[*expected]}")
    # The copy is aligned in memory, and stays valid if the memory-mapped file is overwritten.
    return {key: weights[key].detach().to(own[key].device, own[key].dtype, copy=True) for key in own}


def _strip_common_prefix(keys: list[str]) -> list[str]:
    while len({key.partition(".")[0] for key in keys}) == 1 and all("." in key for key in keys):
        keys = [key.partition(".")[2] for key in keys]
    return keys
