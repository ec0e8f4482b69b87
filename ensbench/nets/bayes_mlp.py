"""A ReLU network whose weights and biases are all Gaussian, run for many draws at once."""

from collections.abc import Sequence
from itertools import pairwise
from math import log
from typing import cast

import torch
from torch import Tensor, nn

from ensbench.nets.local_draws import draw_outputs
from ensbench.nets.onednn import linear
from ensbench.nets.variational import BayesLinear, flat_draws, flat_gaussians, gaussian_kl, make_variational

Draws = list[tuple[Tensor, Tensor]]  # each layer's weights [draws, outputs, inputs] and biases [draws, outputs, 1]


class BayesMLP(nn.Module):
    """The prior is N(0, prior_sigma²). A learnt one starts there, with a mean and a σ for each weight and bias."""

    def __init__(self, widths: Sequence[int], log_sigma: float, prior_sigma: float, learn_prior: bool) -> None:
        super().__init__()
        self.widths = tuple(widths)
        self.layers = [_layer(inputs, outputs, log_sigma) for inputs, outputs in pairwise(widths)]
        for number, layer in enumerate(self.layers):
            self.add_module(str(number), layer)
        means = flat_gaussians(self.layers)[0].detach()
        self.prior_mean = nn.Parameter(torch.zeros_like(means)) if learn_prior else None
        self.prior_log_sigma = nn.Parameter(means.fill_(log(prior_sigma))) if learn_prior else log(prior_sigma)

    def forward(self, inputs: Tensor, draws: int, exact_gradient: bool = True) -> Tensor:
        """[examples, features] to [draws, examples, outputs], with new weights for each draw of each example."""
        for number, layer in enumerate(self.layers):
            inputs = draw_outputs(layer, inputs.relu_() if number else inputs, draws, exact_gradient)
        return inputs

    def kl(self) -> Tensor:
        means, log_sigmas = flat_gaussians(self.layers)
        offsets = means if self.prior_mean is None else means - self.prior_mean
        return gaussian_kl(offsets, log_sigmas, self.prior_log_sigma)

    def draw(self, seeds: Sequence[int]) -> Draws:
        """One set of weights for each seed."""
        shapes = [(outputs, columns) for inputs, outputs in pairwise(self.widths) for columns in (inputs, 1)]
        parts = flat_draws(self.layers, seeds).split([rows * columns for rows, columns in shapes], 1)
        stacks = [part.unflatten(1, shape).contiguous() for part, shape in zip(parts, shapes, strict=True)]
        return list(zip(stacks[::2], stacks[1::2], strict=True))


def run_draws(draws: Draws, inputs: Tensor) -> Tensor:
    """[features, examples] to [draws, outputs, examples]. With examples last, a softmax of few classes is fast."""
    (weights, biases), *later = draws
    values = linear(weights.flatten(0, 1), inputs.T).unflatten(0, weights.shape[:2]).add_(biases)
    for weights, biases in later:
        values = torch.bmm(weights, values.relu_()).add_(biases)
    return values


def _layer(inputs: int, outputs: int, log_sigma: float) -> BayesLinear:
    layer = nn.Linear(inputs, outputs, dtype=torch.float32)
    nn.init.zeros_(layer.bias)
    make_variational(layer, log_sigma, random_bias=True)
    return cast(BayesLinear, layer)
