"""BNNLR's plain form, one draw at a time. The benchmarks' baseline, and the tests' oracle."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def forward(layers: list[nn.Module], values: Tensor) -> Tensor:
    for layer in layers:
        mean = F.linear(values, layer.weight, layer.bias)
        variance = F.linear(values.square(), (2 * layer.wlog_sigma).exp(), (2 * layer.blog_sigma).exp())
        values = mean + variance.sqrt() * torch.randn_like(mean)
        values = values if layer is layers[-1] else values.relu()
    return values


def kl(layers: list[nn.Module]) -> Tensor:
    pairs = (pair for layer in layers for pair in ((layer.weight, layer.wlog_sigma), (layer.bias, layer.blog_sigma)))
    return sum((((2 * log_sigma).exp() + mean.square() - 1) / 2 - log_sigma).sum() for mean, log_sigma in pairs)


def loss(layers: list[nn.Module], logits: Tensor, labels: Tensor, draws: int, kl_weight: float) -> Tensor:
    total = sum(F.cross_entropy(forward(layers, logits), labels) for _ in range(draws))
    return total / draws + kl_weight * kl(layers)


@torch.no_grad()
def running_means(layers: list[nn.Module], logits: Tensor, noises: Iterable[Tensor]) -> Iterator[Tensor]:
    """The mean probabilities of 1, 2, … draws. Each noise is one vector for all weights and biases."""
    total, sizes = 0, [part.numel() for layer in layers for part in (layer.weight, layer.bias)]
    for count, noise in enumerate(noises, 1):
        values, parts = logits, iter(noise.split(sizes))
        for layer in layers:
            weight = layer.weight + layer.wlog_sigma.exp() * next(parts).view_as(layer.weight)
            values = F.linear(values, weight, layer.bias + layer.blog_sigma.exp() * next(parts))
            values = values if layer is layers[-1] else values.relu()
        total = total + values.softmax(1)
        yield total / count


def ece(probabilities: Tensor, labels: Tensor) -> float:
    confidence, predicted = probabilities.max(1)
    bins = (confidence * 15).ceil() - 1
    gaps = confidence - (predicted == labels).float()
    return sum(gaps[bins == number].sum().abs() for number in range(15)).item() / len(labels)
