"""Layers that hold several members, of weights W ⊙ r sᵀ with a shared W. Their input is one batch for each member,
member after member."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensbench.errors import EnsbenchError, checked_number
from ensbench.nets.layers import Layer


class RankOneConv2d(nn.Conv2d):
    output_scale: nn.Parameter  # r, [members, outputs]; the bias has that shape too
    input_scale: nn.Parameter  # s, [members, inputs]

    def forward(self, input: Tensor) -> Tensor:
        shared = self._conv_forward(_by_member(input, 1, self.input_scale), self.weight, None)
        return _by_member(shared, 1, self.output_scale, self.bias)


class RankOneLinear(nn.Linear):
    output_scale: nn.Parameter
    input_scale: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        shared = F.linear(_by_member(input, -1, self.input_scale), self.weight)
        return _by_member(shared, -1, self.output_scale, self.bias)


class BatchLinear(RankOneLinear):
    """A linear layer of `ensemble_size` members (Wen et al. 2020), whose weights are W ⊙ r sᵀ with a shared W.

    Its input is [ensemble_size × batch, …, in_features], member after member: `x.repeat(ensemble_size, 1)` shows one
    batch to all. r is `output_scale` and s `input_scale`; they start at N(1, spread²).
    """

    def __init__(
        self, in_features: int, out_features: int, ensemble_size: int, bias: bool = True, *, spread: float = 0.5
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.ensemble_size = checked_number("ensemble_size", ensemble_size, int, 1)
        _add_members(self, self.ensemble_size, checked_number("spread", spread, float, 0))

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim < 2 or len(input) % self.ensemble_size:
            raise EnsbenchError(f"the input {[*input.shape]} is not one batch for each of {self.ensemble_size} members")
        return super().forward(input)

    def member_weights(self) -> Tensor:
        """[ensemble_size, out_features, in_features]."""
        return effective_weights(self.weight, self.output_scale, self.input_scale)


def _by_member(x: Tensor, axis: int, scale: Tensor, shift: Tensor | None = None) -> Tensor:
    """x·scale + shift along `axis`, with each member's own row of both."""
    members = x.movedim(axis, -1).unflatten(0, (len(scale), -1))
    shape = (len(scale), *(1,) * (members.ndim - 2), -1)
    scale = scale.to(x.dtype).view(shape)
    result = members * scale if shift is None else torch.addcmul(shift.to(x.dtype).view(shape), members, scale)
    return result.flatten(0, 1).movedim(-1, axis)


def make_rank_one(layer: Layer, members: int, spread: float) -> None:
    """In place. r and s start at N(1, spread²), and each member's bias at the layer's."""
    layer.__class__ = RankOneConv2d if isinstance(layer, nn.Conv2d) else RankOneLinear
    _add_members(layer, members, spread)


def _add_members(layer: Layer, members: int, spread: float) -> None:
    outputs, inputs = len(layer.weight), layer.weight.shape[1] * getattr(layer, "groups", 1)
    for name, size in (("output_scale", outputs), ("input_scale", inputs)):
        layer.register_parameter(name, nn.Parameter(layer.weight.new_empty(members, size).normal_(1, spread)))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.detach().repeat(members, 1))


def scales(network: nn.Module) -> list[nn.Parameter]:
    layers = [layer for layer in network.modules() if isinstance(layer, RankOneConv2d | RankOneLinear)]
    return [scale for layer in layers for scale in (layer.output_scale, layer.input_scale)]


def effective_weights(shared: Tensor, r: Tensor, s: Tensor) -> Tensor:
    """W ⊙ r sᵀ of each member: [members, *shared.shape]."""
    by_group = s.view(len(s), -1, 1, shared.shape[1])
    factor = r.view(*by_group.shape[:2], -1, 1) * by_group
    return shared * factor.view(len(s), *shared.shape[:2], *(1,) * (shared.ndim - 2))


def member_weights(state_dict: dict[str, Tensor], member: int) -> dict[str, Tensor]:
    """That member's weights and biases, under the plain network's keys."""
    weights = {}
    for layer in (key.removesuffix("input_scale") for key in state_dict if key.endswith("input_scale")):
        r, s = (state_dict[f"{layer}{side}_scale"][member, None] for side in ("output", "input"))
        weights[f"{layer}weight"] = effective_weights(state_dict[f"{layer}weight"], r, s)[0]
        if f"{layer}bias" in state_dict:
            weights[f"{layer}bias"] = state_dict[f"{layer}bias"][member]
    return weights
