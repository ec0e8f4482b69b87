"""Run any network with many sets of weights in one pass: its batch is tiled, and each set takes its own tile."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ensbench.errors import EnsbenchError
from ensbench.nets.layers import Layer
from ensbench.nets.trial import logits_of

Stacks = dict[str, tuple[Tensor, Tensor | None]]  # by layer, the weights and biases of each set, along a first axis


def run_stacked(network: nn.Module, layers: Mapping[str, Layer], stacks: Stacks, tiled: Tensor) -> Tensor:
    """[sets × examples, …] to [sets, examples, …]. The layers must be treatable."""
    with _replace_forward({layer: partial(_forward, layer, *stacks[name]) for name, layer in layers.items()}):
        return get_batch_outputs(network(tiled), len(tiled)).unflatten(0, (_count_sets(stacks), -1))


def run_looped(network: nn.Module, layers: Mapping[str, Layer], stacks: Stacks, tiled: Tensor) -> Tensor:
    """Compute what `run_stacked` does, with one forward pass of the plain layers for each set."""
    tensors = {
        f"{name}.{key}".lstrip("."): stack
        for name, pair in stacks.items()
        for key, stack in zip(("weight", "bias"), pair, strict=True)
        if stack is not None
    }
    outputs = []
    with _replace_forward({layer: partial(get_plain_type(layer).forward, layer) for layer in layers.values()}):
        for index, inputs in enumerate(tiled.chunk(_count_sets(stacks))):
            weights = {key: stack[index] for key, stack in tensors.items()}
            outputs.append(get_batch_outputs(functional_call(network, weights, (inputs.clone(),)), len(inputs)))
    return torch.stack(outputs)


def get_batch_outputs(output: Any, example_count: int) -> Tensor:
    """Unwrap a model's `output` as [examples, outputs, …], restoring the axes that a final `squeeze` removes."""
    outputs = logits_of(output)
    if not isinstance(outputs, Tensor):
        received = f"keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
        raise EnsbenchError(
            f"model output: expected a tensor, a tuple that starts with one, or a `logits` entry, got {received}"
        )
    return outputs if outputs.ndim > 1 and len(outputs) == example_count else outputs.reshape(example_count, -1)


def _count_sets(stacks: Stacks) -> int:
    return len(next(iter(stacks.values()))[0])


def get_plain_type(layer: nn.Module) -> type[nn.Module]:
    return nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Linear


@contextmanager
def _replace_forward(functions: Mapping[Layer, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    for layer, function in functions.items():
        vars(layer)["forward"] = function
    try:
        yield
    finally:
        for layer in functions:
            del vars(layer)["forward"]


def set_weights(network: nn.Module, stacks: Stacks) -> None:
    """Give the layers the first set as their own."""
    for name, pair in stacks.items():
        for key, stack in zip(("weight", "bias"), pair, strict=True):
            if stack is not None:
                own = stack[0].clone(memory_format=torch.contiguous_format)
                setattr(network.get_submodule(name), key, nn.Parameter(own))


def tile(x: Tensor, count: int) -> Tensor:
    return torch.cat([x] * count)


def _forward(layer: Layer, weights: Tensor, biases: Tensor | None, x: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        each = zip(x.chunk(len(weights)), weights, [None] * len(weights) if biases is None else biases, strict=True)
        return torch.cat([layer._conv_forward(*one) for one in each])
    rows = x.reshape(len(weights), -1, x.shape[-1])
    outputs = torch.bmm(rows, weights.mT) if biases is None else torch.baddbmm(biases[:, None], rows, weights.mT)
    return outputs.view(*x.shape[:-1], -1)
