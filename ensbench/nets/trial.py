"""Try a network on a few images, to learn what it accepts before a long run depends on it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ensbench.errors import EnsbenchError, first_line


def logits_of(output: Any) -> Tensor:
    """Unwrap a model's output: its `logits` attribute or key, as in Hugging Face models, or a tuple's first item."""
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output[0] if isinstance(output, tuple | list) and output else output


@torch.no_grad()
def check_output(network: nn.Module, sample: Tensor, classes: int) -> None:
    try:
        logits = logits_of(network(in_layout(sample, torch.contiguous_format)))
    except Exception as problem:
        shape = "×".join(map(str, sample.shape[1:]))
        raise EnsbenchError(
            f"the network fails on {shape} images; see --image_size ({first_line(problem)})"
        ) from problem
    found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if found != [len(sample), classes]:
        raise EnsbenchError(f"the network gives {found} for {len(sample)} images, but the data have {classes} classes")
    if logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-5:
        raise EnsbenchError("the network gives probabilities, but must give logits: remove its last softmax")


def in_layout(images: Tensor, layout: torch.memory_format) -> Tensor:
    """A copy. `contiguous` would leave a grey image's strides as they are, and convolutions go by those."""
    return images.clone(memory_format=layout)


@torch.no_grad()
def adopt_fastest_layout(network: nn.Module, sample: Tensor) -> torch.memory_format:
    """Channels-last, unless the network cannot take it, as when it flattens with `view`."""
    try:
        network.to(memory_format=torch.channels_last)
        network(in_layout(sample, torch.channels_last))
    except RuntimeError:
        network.to(memory_format=torch.contiguous_format)
        return torch.contiguous_format
    return torch.channels_last
