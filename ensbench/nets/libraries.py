"""Networks from torchvision and timm, and the input that each library says they expect."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
lazy from torchvision import models

from ensbench.errors import EnsbenchError, choose


def torchvision_name(name: str) -> str:
    return choose(name, models.list_models(models), "torchvision model")


def torchvision_network(
    name: str, num_classes: int, pretrained: bool, weights: str = "DEFAULT", **arguments: Any
) -> nn.Module:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about GoogLeNet's initialisation
        network = models.get_model(name, num_classes=num_classes, **arguments)
    if isinstance(network, models.MNASNet):  # it refuses a state dict without version metadata, as checkpoints are
        network._load_from_state_dict = MethodType(nn.Module._load_from_state_dict, network)
    if pretrained:
        _load_backbone(network, name, models.get_model_weights(name)[weights])
    return network


def _load_backbone(network: nn.Module, name: str, weights: Any) -> None:
    """Through the library's own builder, which renames the keys of old files. Only classifiers may differ."""
    with torch.random.fork_rng(devices=[]):
        state_dict = models.get_model(name, weights=weights).state_dict()
    for key, own in network.state_dict().items():
        published = state_dict[key]
        if own.shape != published.shape and published.shape == (len(weights.meta["categories"]), *own.shape[1:]):
            state_dict[key] = own
    network.load_state_dict(state_dict)


def get_torchvision_arguments(name: str) -> dict[str, Any]:
    """The constructor arguments that `get_model(name, weights="DEFAULT")` changes from their defaults."""
    arguments: dict[str, dict[str, Any]] = {
        "googlenet": {"transform_input": True, "aux_logits": False},
        "inception_v3": {"transform_input": True},
        "vit_h_14": {"image_size": 518},
    }
    return arguments.get(name, {})


def torchvision_input(name: str, weights: str = "DEFAULT") -> dict[str, Any]:
    preset = models.get_model_weights(name)[weights].transforms()
    return {
        "size": (preset.crop_size[0],) * 2,
        "resize": preset.resize_size[0],
        "interpolation": preset.interpolation.value,
        "mean": tuple(preset.mean),
        "std": tuple(preset.std),
    }


def _timm() -> Any:
    try:
        import timm
    except ImportError as problem:
        raise EnsbenchError("timm: models need the timm package: pip install timm") from problem
    return timm


def timm_name(name: str) -> str:
    architecture, dot, tag = name.partition(".")
    architecture = choose(architecture, _timm().list_models(), "timm model")
    if dot:
        return choose(f"{architecture}.{tag}", _timm().list_pretrained(f"{architecture}.*"), "timm model")
    return architecture


def timm_network(name: str, num_classes: int, pretrained: bool, **arguments: Any) -> nn.Module:
    return _timm().create_model(name, num_classes=num_classes, pretrained=pretrained, **arguments)


def get_timm_arguments(name: str) -> dict[str, Any]:
    """The constructor arguments that `create_model(name, pretrained=True)` changes from their defaults."""
    return {"bn_eps": 1e-3} if name.partition(".")[0] == "fbnetc_100" else {}


def timm_input(name: str, size: tuple[int, int] | None = None) -> dict[str, Any]:
    """What `timm.data.create_transform` does in evaluation, at `size` or else at the model's own."""
    config = _timm().get_pretrained_cfg(name)
    if config is None:
        return {}
    size = size or tuple(config.input_size[1:])
    height, width = (int(side / config.crop_pct) for side in size)
    return {
        "size": size,
        "resize": height if height == width else (height, width),
        "crop_mode": config.crop_mode,
        "interpolation": config.interpolation,
        "mean": tuple(config.mean),
        "std": tuple(config.std),
    }


LIBRARIES: dict[str, tuple[Callable[..., Any], ...]] = {
    "torchvision": (torchvision_name, torchvision_network, torchvision_input, get_torchvision_arguments),
    "timm": (timm_name, timm_network, timm_input, get_timm_arguments),
}
