"""Switch a network's dropout on or off, and nothing else that its mode would."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ensbench.nets.trial import in_layout

DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


class _Watcher(TorchFunctionMode):
    """Notes which module is running whenever something is dropped."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[str] = []
        self.dropping: set[str] = set()

    def watch(self, name: str, module: nn.Module) -> None:
        def leave(*_: object) -> None:
            self.running.pop()

        module.register_forward_pre_hook(lambda *_: self.running.append(name))
        module.register_forward_hook(leave)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in DROPOUTS and kwargs and kwargs["training"] and kwargs["p"] > 0:
            self.dropping.add(self.running[-1])
        return func(*args, **(kwargs or {}))


def switch_dropout_on(network: nn.Module, sample: Tensor) -> bool:
    """Put just the modules that drop, by a layer or by `F.dropout`, in training mode. False if there are none."""
    trial, watcher = deepcopy(network).train(), _Watcher()
    for name, module in trial.named_modules():
        watcher.watch(name, module)
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.training = False
    with torch.no_grad(), watcher:
        trial(in_layout(sample, torch.contiguous_format))
    for name, module in network.named_modules():
        # In evaluation mode this layer runs one fused kernel, and never calls its dropout modules.
        hides_dropout = isinstance(module, nn.TransformerEncoderLayer) and module.dropout.p > 0
        module.training = name in watcher.dropping or hides_dropout
    return bool(watcher.dropping)


def switch_dropout_off(network: nn.Module) -> None:
    """In training mode too. Calls of `F.dropout` are beyond reach."""
    for layer in network.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0.0
