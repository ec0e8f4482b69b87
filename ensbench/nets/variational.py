"""Layers with factorised Gaussian weights: q(W) = N(weight, exp(wlog_sigma)²), under the published key names.

A bias is random too if the layer has a `blog_sigma`.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import e

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensbench.nets.layers import Layer
from ensbench.nets.noise import example_noise, noise_like, seeded_noise

LOG_SIGMA = "wlog_sigma"
INITIAL_LOG_SIGMA = -5.0
VARIANCE_FLOOR = 1e-8  # keeps the gradient of a square root finite on an input of zeros


def draw(mean: Tensor, log_sigma: Tensor) -> Tensor:
    return torch.addcmul(mean, log_sigma.exp(), noise_like(log_sigma))


def gaussian_kl(mean: Tensor | None, log_sigma: Tensor, prior_log_sigma: Tensor | float) -> Tensor:
    """KL(N(mean, σ²) ‖ N(0, the prior's σ²)), summed. With no mean, the part that depends on σ alone."""
    log_ratio = 2 * (log_sigma - prior_log_sigma)
    terms = log_ratio.expm1() - log_ratio
    return (terms if mean is None else terms + mean.square() * e ** (-2 * prior_log_sigma)).sum() / 2


class BayesConv2d(nn.Conv2d):
    wlog_sigma: nn.Parameter
    blog_sigma: nn.Parameter | None

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, *_drawn(self))


class BayesLinear(nn.Linear):
    wlog_sigma: nn.Parameter
    blog_sigma: nn.Parameter | None

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 2:  # an example's positions must share one draw
            return F.linear(input, *_drawn(self))
        # Local reparameterisation (Kingma et al. 2015): each example gets its own draw, for two products.
        mean = F.linear(input, self.weight, self.bias)
        with torch.autocast(input.device.type, enabled=False):  # σ² underflows in float16
            variance = F.linear(input.to(self.weight.dtype).square(), *self.variances())
        return mean + (variance.sqrt() * example_noise(variance)).to(mean.dtype)

    def variances(self) -> tuple[Tensor, Tensor]:
        """Of the weights and of the bias."""
        of_bias = self.weight.new_zeros(len(self.weight)) if self.blog_sigma is None else (2 * self.blog_sigma).exp()
        return (2 * self.wlog_sigma).exp(), of_bias + VARIANCE_FLOOR


BayesLayer = BayesConv2d | BayesLinear


def _drawn(layer: BayesLayer) -> tuple[Tensor, Tensor | None]:
    fixed = layer.bias is None or layer.blog_sigma is None
    return draw(layer.weight, layer.wlog_sigma), layer.bias if fixed else draw(*gaussians(layer)[1])


def gaussians(layer: BayesLayer) -> list[tuple[Tensor, Tensor]]:
    """The mean and log σ of the weights, and then of the bias if that is random."""
    pairs = [(layer.weight, layer.wlog_sigma), (layer.bias, layer.blog_sigma)]
    return [(mean, log_sigma) for mean, log_sigma in pairs if mean is not None and log_sigma is not None]


def flat_gaussians(layers: Iterable[BayesLayer]) -> tuple[Tensor, Tensor]:
    """All of those means and log σ, as two vectors."""
    means, spreads = zip(*(pair for layer in layers for pair in gaussians(layer)), strict=True)
    return torch.cat([mean.flatten() for mean in means]), torch.cat([spread.flatten() for spread in spreads])


def flat_draws(layers: Iterable[BayesLayer], seeds: Sequence[int]) -> Tensor:
    """One draw of that vector for each seed, without gradients."""
    means, spreads = (each.detach() for each in flat_gaussians(layers))
    return seeded_noise(seeds, means).mul_(spreads.exp()).add_(means)


def make_variational(layer: Layer, log_sigma: float, *, random_bias: bool = False) -> None:
    """In place, so that the layer keeps its weights as the means, its hooks, and every name that it goes by."""
    layer.__class__ = BayesConv2d if isinstance(layer, nn.Conv2d) else BayesLinear
    layer.register_parameter(LOG_SIGMA, nn.Parameter(torch.full_like(layer.weight, log_sigma)))
    bias = layer.bias if random_bias else None
    layer.register_parameter("blog_sigma", None if bias is None else nn.Parameter(torch.full_like(bias, log_sigma)))


def log_sigmas(network: nn.Module) -> list[nn.Parameter]:
    return [layer.wlog_sigma for layer in network.modules() if isinstance(layer, BayesLayer)]


def draw_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One draw of every variational weight, under the plain network's keys."""
    layers = [key.removesuffix(LOG_SIGMA) for key in state_dict if key.endswith(LOG_SIGMA)]
    return {f"{layer}weight": draw(state_dict[f"{layer}weight"], state_dict[layer + LOG_SIGMA]) for layer in layers}
