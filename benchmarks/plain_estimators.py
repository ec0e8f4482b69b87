"""The estimators' work, one draw or one member at a time. The benchmarks' baseline, and the tests' oracle."""

from math import log, pi, sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def log_weight(
    layers: list[nn.Module], x: Tensor, y: Tensor, noise: Tensor, examples: int, prior_sigma: float, noise_sigma: float
) -> Tensor:
    """Rényi's log w for one draw of a ReLU network, whose `noise` is one vector for all weights and biases."""
    parts, total = iter(noise.split([each.numel() for layer in layers for each in (layer.weight, layer.bias)])), 0
    for layer in layers:
        drawn = []
        for mean, log_sigma in ((layer.weight, layer.wlog_sigma), (layer.bias, layer.blog_sigma)):
            z = next(parts).view_as(mean)
            drawn.append(mean + log_sigma.exp() * z)
            total = total + ((z.square() - (drawn[-1] / prior_sigma).square()) / 2 + log_sigma - log(prior_sigma)).sum()
        x = F.linear(x if layer is layers[0] else x.relu(), *drawn)
    log_likelihood = -((x[:, 0] - y) / noise_sigma).square().mean() / 2 - log(noise_sigma * sqrt(2 * pi))
    return total + examples * log_likelihood


def train_member(x: Tensor, y: Tensor, hidden: int, epochs: int) -> nn.Module:
    """One network of a deep ensemble, which predicts a mean and a variance."""
    network = nn.Sequential(nn.Linear(x.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, 2)).to(x.device)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=x.device).split(100):
            mean, raw = network(x[rows]).T
            variance = F.softplus(raw) + 1e-6
            optimizer.zero_grad()
            (((mean - y[rows]).square() / variance + variance.log()).mean() / 2).backward()
            optimizer.step()
    return network
