"""From what a user types after `--model` to a network."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from ensbench.errors import EnsbenchError, choose, first_line
from ensbench.nets.convnet import ConvNet
from ensbench.nets.dropout import switch_dropout_off
from ensbench.nets.fastnet import FastNet
from ensbench.nets.layers import Layer
from ensbench.nets.libraries import LIBRARIES, torchvision_input, torchvision_network
from ensbench.nets.preresnet import PreResNet
from ensbench.nets.variational import INITIAL_LOG_SIGMA, make_variational
from ensbench.nets.vgg import VGG
from ensbench.nets.wideresnet import WideResNet
from ensbench.plugins import is_plugin, load_plugin

PAPER_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "VGG16": partial(VGG, depth=16, batch_norm=False),
    "VGG16BN": partial(VGG, depth=16, batch_norm=True),
    "VGG19": partial(VGG, depth=19, batch_norm=False),
    "VGG19BN": partial(VGG, depth=19, batch_norm=True),
    "PreResNet110": partial(PreResNet, depth=110),
    "PreResNet164": partial(PreResNet, depth=164),
    "WideResNet28x10": partial(WideResNet, dropout=0.0),
    "WideResNet28x10do": partial(WideResNet, dropout=0.3),
    "ResNet50": partial(torchvision_network, "resnet50", weights="IMAGENET1K_V1"),
}
BUILT_IN = {**PAPER_NETWORKS, "ConvNet": ConvNet, "FastNet": FastNet}


@dataclass(frozen=True)
class Architecture:
    spec: str  # what finds it again after `--model`
    name: str  # what stands in file names and logs
    factory: Callable[..., nn.Module]
    source_digest: str = ""  # of a user's own code
    library_input: Callable[..., dict[str, Any]] = dict  # the size and normalisation that timm or torchvision gives
    pretrained_arguments: dict[str, Any] = field(default_factory=dict)  # of the constructor, implied by the weights
    arguments: dict[str, Any] = field(default_factory=dict)  # of the constructor, in every build

    def with_arguments(self, arguments: dict[str, Any]) -> Architecture:
        """A checkpoint supplies these, so only the ones that the pretrained weights imply are accepted."""
        if unexpected := {
            key: value for key, value in arguments.items() if self.pretrained_arguments.get(key) != value
        }:
            raise EnsbenchError(
                f"model_arguments of {self.spec}: expected a subset of {self.pretrained_arguments}, got {unexpected}"
            )
        return replace(self, arguments=arguments)

    def build(self, num_classes: int, in_channels: int = 3, *, pretrained: bool = False) -> nn.Module:
        """The factory gets the class count, and `in_channels` and `pretrained` if it has such parameters."""
        accepted = inspect.signature(self.factory).parameters
        if pretrained and "pretrained" not in accepted:
            raise EnsbenchError(f"{self.spec} has no pretrained weights; ResNet50, torchvision: and timm: models do")
        offered = {"num_classes": num_classes, "in_channels": in_channels, "pretrained": pretrained}
        positional = [num_classes] if accepted and "num_classes" not in accepted else []
        keywords = {key: value for key, value in offered.items() if key in accepted}
        keywords |= self.pretrained_arguments if pretrained else self.arguments
        try:
            network = self.factory(*positional, **keywords)
        except Exception as problem:
            raise EnsbenchError(f"{self.spec}: building the network failed ({first_line(problem)})") from problem
        if not isinstance(network, nn.Module):
            raise EnsbenchError(f"{self.spec}: gave {type(network).__name__}, not a torch.nn.Module")
        return network


def find_architecture(spec: str) -> Architecture:
    if is_plugin(spec):
        plugin = load_plugin(spec)
        if not callable(plugin.value):
            raise EnsbenchError(f"{spec}: must be a function or class that takes num_classes")
        name = _file_safe(f"{plugin.path.stem}_{plugin.name}")
        return Architecture(f"{plugin.path.name}:{plugin.name}", name, plugin.value, plugin.source_digest)
    library, _, model = spec.partition(":")
    if library.lower() in LIBRARIES and model:
        find_name, factory, describe_input, get_arguments = LIBRARIES[library.lower()]
        model = find_name(model)
        spec = f"{library.lower()}:{model}"
        return Architecture(
            spec, _file_safe(spec), partial(factory, model), "", partial(describe_input, model), get_arguments(model)
        )
    name = choose(spec, BUILT_IN, "model", ", torchvision:NAME, timm:NAME or file.py:factory")
    if name == "ResNet50":
        return Architecture(name, name, BUILT_IN[name], "", partial(torchvision_input, "resnet50", "IMAGENET1K_V1"))
    return Architecture(name, name, BUILT_IN[name])


def build_network(name: str, num_classes: int, *, in_channels: int = 3, pretrained: bool = False) -> nn.Module:
    """A new network, by a built-in name, `torchvision:NAME`, `timm:NAME` or `file.py:factory`.

    `Bayes` before a built-in name gives its variational form, which draws new weights at every call.
    """
    plain = {f"bayes{known.lower()}": known for known in BUILT_IN}.get(name.lower())
    network = find_architecture(plain or name).build(num_classes, in_channels, pretrained=pretrained)
    if plain:
        for layer in network.modules():
            if isinstance(layer, Layer):
                make_variational(layer, INITIAL_LOG_SIGMA)
        switch_dropout_off(network)
    return network


def input_channels(network: nn.Module, otherwise: int) -> int:
    return next((layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), otherwise)


def _file_safe(name: str) -> str:
    return re.sub(r"[^\w.]", "_", name)
