"""Which convolutional and linear layers a layerwise method can treat, and naming the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ensbench.nets.trial import in_layout
from ensbench.terminal import counted

Layer = nn.Conv2d | nn.Linear
MOST_NAMES_SHOWN = 3


def treatable_layers(network: nn.Module, sample: Tensor) -> dict[str, Layer]:
    """The plain, trainable Conv2d and Linear layers that the network calls, on inputs that run by example.

    That leaves out a subclass, a tied weight, a weight that is read outside its layer (as in attention), and a
    layer that sees the sequence before the batch. The network must be in evaluation mode.
    """
    owners = Counter(id(weights) for module in network.modules() for weights in module.parameters(recurse=False))
    layers = {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, Layer)
        and type(layer) in (nn.Conv2d, nn.Linear)
        and layer.weight.requires_grad
        and owners[id(layer.weight)] == 1
    }
    one = sample[:1]
    other = 1 - one.flip(-1) if one.is_floating_point() else sample[-1:].flip(-1)  # tokens must stay tokens
    first, second, both = (_inputs(network, layers, images) for images in (one, other, torch.cat([one, other])))
    return {
        name: layer
        for name, layer in layers.items()
        if both[layer] and all(map(_is_stacked, first[layer], second[layer], both[layer], strict=False))
    }


class _Watcher(TorchFunctionMode):
    """Notes each layer's inputs, and which layers' parameters are computed with while they are not running."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.owners = {id(weights): layer for layer in layers for weights in layer.parameters()}
        self.inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self.read_outside: set[nn.Module] = set()
        self.running: nn.Module | None = None

    def enter(self, layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self.running = layer
        self.inputs[layer] += [x.clone() for x in arguments]

    def leave(self, *_: object) -> None:
        self.running = None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(value, Tensor) for value in tree_leaves(result)):  # and not a weight's shape or type
            owners = (self.owners.get(id(value)) for value in tree_leaves((args, kwargs)))
            self.read_outside |= {layer for layer in owners if layer is not None and layer is not self.running}
        return result


@torch.no_grad()
def _inputs(network: nn.Module, layers: dict[str, Layer], images: Tensor) -> dict[nn.Module, list[Tensor]]:
    """What each layer was called on; nothing, for one whose parameters are also read elsewhere."""
    with _Watcher(layers.values()) as watcher, ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(watcher.enter))
            hooks.enter_context(layer.register_forward_hook(watcher.leave, prepend=True))
        network(in_layout(images, torch.contiguous_format))
    return {layer: [] if layer in watcher.read_outside else watcher.inputs[layer] for layer in layers.values()}


def _is_stacked(first: Tensor, second: Tensor, both: Tensor) -> bool:
    if first.ndim < 2 or not first.shape == second.shape == (len(both) / 2, *both.shape[1:]):
        return False
    # Loose, because a GPU rounds each batch size differently; another order of rows is out by the values' own size.
    return bool((torch.cat([first, second]) - both).abs().max() <= 0.05 * both.abs().max())


def fixed_layers(network: nn.Module, treated: Collection[str]) -> dict[str, str]:
    """The type of each module, by name, that has parameters of its own and is not treated."""
    return {
        name or "the network itself": type(module).__name__
        for name, module in network.named_modules()
        if name not in treated and list(module.parameters(recurse=False))
    }


def describe_layers(types: dict[str, str]) -> str:
    """Such as `2 BatchNorm2d layers (bn1, bn2); 1 Conv1d layer (head)`."""
    parts = []
    for kind in dict.fromkeys(types.values()):
        names = [name for name in types if types[name] == kind]
        shown = names if len(names) <= MOST_NAMES_SHOWN + 1 else [*names[:MOST_NAMES_SHOWN], "…", names[-1]]
        parts.append(f"{counted(len(names), f'{kind} layer')} ({', '.join(shown)})")
    return "; ".join(parts)
