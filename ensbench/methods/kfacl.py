"""K-FAC Laplace (Ritter et al. 2018): each convolutional and linear layer of a regular network gains the noise

    scale · √P · E,  where E is matrix normal with covariances (G + √(λP/π) I)⁻¹ and (A + √(λPπ) I)⁻¹.

A and G are sums over the training set and a layer's P positions, and π is the ratio of their mean eigenvalues.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import inf, sqrt
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ensbench.data.feed import Feed
from ensbench.engine.memory import keep_freed_memory
from ensbench.engine.precision import tuned_cudnn
from ensbench.engine.recipe import Setting
from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError, choose
from ensbench.methods.contract import Half, Method, Source, State, Unsuitable
from ensbench.nets.kronecker import (
    Factors,
    as_parameters,
    cholesky,
    has_small_factors,
    kronecker_factors,
    matrix_normal,
)
from ensbench.nets.layers import Layer, treatable_layers
from ensbench.nets.trial import in_layout, logits_of
from ensbench.options.base import flag
from ensbench.store.weights import Weights
lazy from ensbench.scoring.curves import compute_metrics, fit_regularized_temperature

# Ashukha et al. 2020, table 3: without and with test-time augmentation.
PAPER_SCALES = {
    "CIFAR10-VGG16BN": (0.042, 0.042),
    "CIFAR10-PreResNet110": (0.213, 0.141),
    "CIFAR10-PreResNet164": (0.120, 0.105),
    "CIFAR10-WideResNet28x10": (0.022, 0.018),
    "CIFAR100-VGG16BN": (0.100, 0.100),
    "CIFAR100-PreResNet110": (0.478, 0.401),
    "CIFAR100-PreResNet164": (0.285, 0.225),
    "CIFAR100-WideResNet28x10": (0.022, 0.004),
    "ImageNet-ResNet50": (6.8, 2.0),
}
PRESETS = {name + ("", "-aug")[aug]: scale for name, pair in PAPER_SCALES.items() for aug, scale in enumerate(pair)}
PIXELS_IN_BATCH = {"cpu": 1 << 17, "cuda": 1 << 20}
SEARCH_DRAWS, COARSE_STRIDE, NEGLIGIBLE_LL = 2, 3, 1e-4


@dataclass(frozen=True)
class KfacLaplace(Method):
    name = "kfacl"
    prepare_ignores = ("scale", "preset", "scale_search", "gs_low", "gs_high", "gs_num", "use_validation")

    scale: float | None = flag("The factor on the noise. Without it or --preset, it is searched for.", None)
    preset: str | None = flag("One of the paper's scales, such as CIFAR10-VGG16BN-aug; paper picks the match.", None)
    wd: float | None = flag("λ, the prior precision. By default, the training set's size × its weight decay.", None)
    scale_search: bool = flag("Score every scale of the grid, and not just those on the way to the best.", False)
    gs_low: float = flag("log₁₀ of the grid's lowest scale, -4 by default. 0 is always tried too.", -4.0)
    gs_high: float = flag("log₁₀ of its highest, 1 by default.", 1.0)
    gs_num: int = flag("How many scales it has, 31 by default.", 31)
    use_validation: bool = flag("Changes nothing: each half of the test set is always tuned on the other.", False)

    def __post_init__(self) -> None:
        if (self.scale is not None) + (self.preset is not None) + self.scale_search > 1:
            raise EnsbenchError("give only one of --scale, --preset and --scale_search")
        if not (0 <= (self.scale or 0) < inf and (self.wd is None or 0 < self.wd < inf)):
            raise EnsbenchError("--scale must be at least 0, and --wd positive")
        if not (-30 <= self.gs_low <= self.gs_high <= 30 and 1 <= self.gs_num <= 1000):
            raise EnsbenchError("--gs_low and --gs_high must be in order from -30 to 30, and --gs_num from 1 to 1000")

    def settle(self, setting: Setting, augmented: bool) -> Self:
        if self.preset is None:
            return self
        match = f"{setting.dataset}-{setting.architecture}{'-aug' * augmented}"
        name = choose(match if self.preset.lower() == "paper" else self.preset, PRESETS, "preset")
        return replace(self, scale=PRESETS[name], preset=None)

    def does(self, step: str) -> bool:
        return self.scale is None if step == "tune" else super().does(step)

    def treated(self, source: Source) -> list[str]:
        if not (layers := _layers(source.network(), source.runner.sample)):
            raise Unsuitable("the network has no Conv2d or Linear layer that kfacl can treat")
        return list(layers)

    def prepare(self, source: Source, training: Feed) -> State:
        examples, sample = len(training.images), source.runner.sample
        if not (precision := self.wd or examples * source.recipe.wd):
            raise EnsbenchError("was trained without weight decay, so it has no prior. Give --wd")
        network = source.network()
        layers, layout = _layers(network, sample), source.runner.adopt_layout(network)
        usual = max(PIXELS_IN_BATCH[sample.device.type] // sample[0, 0].numel(), 8)
        batches = training.in_order(max(usual // source.runner.shrunk, 1))
        keep_freed_memory(sample.device)
        with tuned_cudnn(allow_tf32=False):
            factors = kronecker_factors(
                network,
                layers,
                ((in_layout(images, layout), labels) for images, labels in batches),
                lambda output, labels: nn.functional.cross_entropy(logits_of(output), labels, reduction="sum"),
            )
        return {name: damped_roots(factors.pop(name), examples, precision) for name in layers}

    def tune(self, source: Source, half: Half) -> State:
        # Each draw comes with its negative, which cancels the first-order noise that 100 draws would average away.
        with seeded(source.runner.device, source.seed(-1)):
            draws = [draw_noise(source) for _ in range(SEARCH_DRAWS)]
        scales, scores = [0.0, *np.logspace(self.gs_low, self.gs_high, self.gs_num).tolist()], {}

        @cache
        def score(index: int) -> float:
            steps = [(noise, sign * scales[index]) for noise in draws for sign in (1, -1)][: None if index else 1]
            runs = [source.with_weights(_moved(source, noise, step)) for noise, step in steps]
            members = half.predict(lambda batch: torch.stack([run(batch.images) for run in runs]), len(runs))
            scores[index] = _calibrated_ll(members, half.labels)
            return scores[index]

        best = max(range(len(scales)), key=score) if self.scale_search else descend(score, len(scales) - 1)
        tried = [[scales[index], ll if ll > -inf else None] for index, ll in sorted(scores.items())]
        return {"scale": scales[best], "tried": tried}

    def weights(self, source: Source, number: int) -> Weights:
        return _moved(source, draw_noise(source), source.tuned["scale"] if self.scale is None else self.scale)


def _layers(network: nn.Module, sample: Tensor) -> dict[str, Layer]:
    layers = treatable_layers(network, sample).items()
    return {name: layer for name, layer in layers if has_small_factors(layer)}


def damped_roots(factors: Factors, examples: int, precision: float) -> State:
    """Cholesky factors of the noise's row and column precisions, with √P taken into the first."""
    positions = factors.rows / examples
    diagonals = [matrix.diagonal(dim1=1, dim2=2) for matrix in (factors.inputs, factors.gradients)]
    ratio = diagonals[0].mean(1, keepdim=True) / diagonals[1].mean(1, keepdim=True)
    ratio = torch.where(ratio.isfinite() & (ratio > 0), ratio, 1)  # a dead layer has no gradients, or no inputs
    diagonals[0] += (precision * positions * ratio).sqrt()
    diagonals[1] += (precision * positions / ratio).sqrt()
    return {
        "rows": cholesky(factors.gradients).div_(sqrt(positions)).float(),
        "columns": cholesky(factors.inputs).float(),
    }


def draw_noise(source: Source) -> Weights:
    noise: Weights = {}
    for name, roots in source.prepared.items():
        parts = as_parameters(matrix_normal(roots["rows"], roots["columns"]), source.weights[f"{name}.weight"])
        noise |= {f"{name}.{key}": part for key, part in parts.items()}
    return noise


def _moved(source: Source, noise: Weights, scale: float) -> Weights:
    return {key: source.weights[key].add(part, alpha=scale) for key, part in noise.items()}


def _calibrated_ll(members: np.ndarray, labels: np.ndarray) -> float:
    if not np.isfinite(members).all():
        return -inf
    log_probs = np.logaddexp.reduce(members)
    temperature = fit_regularized_temperature(log_probs, labels, kind="logits")
    return compute_metrics(log_probs / temperature, labels, kind="logits")["ll"]


def descend(score: Callable[[int], float], top: int) -> int:
    """The best of 0…top, for a score that is level near 0, may rise, and then collapses. It calls `score` sparingly."""
    best = 0
    for index in range(top, 0, -COARSE_STRIDE):
        if score(index) > score(best):
            best = index
        elif best or score(0) - score(index) < NEGLIGIBLE_LL:
            break
    for direction in (-1, 1) if best else ():
        while 0 < best + direction <= top and score(best + direction) > score(best):
            best += direction
    return best
