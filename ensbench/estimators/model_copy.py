"""Copy a user's model, and adapt the copy: its dtype, its sparse gradients and its normalized weights."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._pytree import tree_map_only

from ensbench.nets.layers import Layer

WEIGHT_NORM, SPECTRAL_NORM = (WeightNorm, _WeightNorm), (SpectralNorm, _SpectralNorm)  # (hook, parametrization)
HALF_DTYPES = (torch.float16, torch.bfloat16)
POWER_ITERATION_COUNT = 15  # as in torch's parametrization


def copy_model(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """`deepcopy` that accepts non-leaf tensor attributes, such as the `weight` that a `weight_norm` hook computes."""
    memo = {} if memo is None else memo
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return deepcopy(model, memo)


def disable_sparse_gradients(model: nn.Module) -> None:
    """Adam and per-example gradients require dense gradients."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False


def _cast_half_inputs(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor, arguments)


def convert_to_float32(model: nn.Module) -> None:
    """Convert a half-precision `model`. Its `forward` may still call `x.half()`, so each layer casts its inputs."""
    for module in model.float().modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(_cast_half_inputs)


def convert_to_half(model: nn.Module, dtype: torch.dtype) -> None:
    """Undo `convert_to_float32`."""
    for module in model.to(dtype).modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _cast_half_inputs]:
            del module._forward_pre_hooks[key]


def _get_reparametrizations(layer: nn.Module) -> list[Any]:
    if parametrize.is_parametrized(layer):
        by_tensor: Any = layer.parametrizations
        return list(by_tensor["weight"]) if list(by_tensor) == ["weight"] else []
    hooks = layer._forward_pre_hooks.values()
    return [hook for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm) and hook.name == "weight"]


def find_normalized_layers(model: nn.Module, types: tuple[type, ...]) -> list[str]:
    """Return the names of the trainable Linear and Conv2d layers whose weight is computed by `types` alone."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, Layer)
        and (reparametrizations := _get_reparametrizations(layer))
        and all(isinstance(reparametrization, types) for reparametrization in reparametrizations)
        and all(parameter.requires_grad for parameter in layer.parameters())
    ]


@torch.no_grad()
def converge_spectral_norms(model: nn.Module) -> None:
    """Run the power iteration of each `spectral_norm` hook, whose estimate is random until the model is trained."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            for _ in range(POWER_ITERATION_COUNT if isinstance(hook, SpectralNorm) else 0):
                hook.compute_weight(module, do_power_iteration=True)  # type: ignore[attr-defined]


@torch.no_grad()
def fold_normalization(layer: nn.Module) -> None:
    """Replace the normalized weight of `layer` by a parameter with its value in evaluation mode."""
    if parametrize.is_parametrized(layer):
        # `remove_parametrizations` edits the layer's class, which a deep copy shares with the user's model.
        weight, plain_type = layer.eval().weight, parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        layer.__class__ = plain_type
        layer.weight = nn.Parameter(weight.clone())  # type: ignore[operator]
    for hook in _get_reparametrizations(layer):
        (nn.utils.remove_weight_norm if isinstance(hook, WeightNorm) else nn.utils.remove_spectral_norm)(layer)
    layer._load_state_dict_pre_hooks.clear()  # torch leaves the one that requires `weight_orig`
