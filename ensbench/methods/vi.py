"""Variational inference with a factorised Gaussian (Blundell et al. 2015): from a regular network, minimise

    mean loss at W = μ + σ ⊙ z  +  wd ‖μ‖² / 2  +  (β / N) · KL(N(0, σ²) ‖ N(0, 1 / (N · wd))).

Weight decay is the means' part of the KL. A member is one draw of all weights.
"""

from dataclasses import dataclass
from math import ceil, inf, isfinite, log
from typing import Any

import torch
from torch import Tensor, nn

from ensbench.engine.recipe import Recipe, Run, Setting, trapezoid
from ensbench.errors import EnsbenchError
from ensbench.methods.contract import Method, Source
from ensbench.methods.regular import family, regular_sgd
from ensbench.nets.dropout import switch_dropout_off
from ensbench.nets.layers import Layer
from ensbench.nets.variational import INITIAL_LOG_SIGMA, draw_weights, gaussian_kl, log_sigmas, make_variational
from ensbench.options.base import flag
from ensbench.store.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Variational(Recipe):
    name = "vi"
    prefix = "Bayes"
    layerwise = True

    beta: float = flag("β, the weight of the variances' part of the KL.")
    log_sigma: float = flag("Where the log of each weight's standard deviation starts.", INITIAL_LOG_SIGMA)
    sigma_lr: float = flag("Adam's constant rate for log σ.", 1e-3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.wd > 0 and 0 <= self.beta < inf and 0 <= self.sigma_lr < inf and isfinite(self.log_sigma)):
            raise EnsbenchError(
                "vi needs a positive --wd, which sets its prior, and --beta and --sigma_lr of at least 0"
            )

    @classmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        regular = regular_sgd(setting)
        if family(setting) == "cifar":
            return regular | {"epochs": 100, "lr": 1e-3, "beta": 1e-5 if "Wide" in setting.architecture else 1e-4}
        if family(setting) == "imagenet":
            return regular | {"epochs": 45, "lr": 0.01, "beta": 1e-3, "log_sigma": -6.0}
        # At a small rate and without its dropout, the network only overfits, and ends worse than it began.
        return regular | {"epochs": ceil(regular["epochs"] / 3), "beta": 1e-2 if family(setting) == "short" else 1e-4}

    @property
    def starts_from_regular(self) -> bool:
        return True

    def convert_layer(self, layer: Layer) -> None:
        make_variational(layer, self.log_sigma)

    def convert(self, network: nn.Module) -> nn.Module:
        switch_dropout_off(network)
        return network

    def optimizers(self, run: Run) -> list[torch.optim.Optimizer]:
        spreads = log_sigmas(run.network)
        adam = torch.optim.Adam([{"params": spreads, "constant": True}], self.sigma_lr, fused=True)
        return [self.sgd(run.parameters_but(spreads), self.wd), adam]

    def rate(self, run: Run) -> float:
        done = 2 * run.step / (self.epochs * run.steps_per_epoch)
        return trapezoid(done) if done <= 1 else 0.001

    def loss(self, run: Run, images: Tensor, labels: Tensor) -> Tensor:
        spreads = run.optimizers[1].param_groups[0]["params"]
        kl = sum(gaussian_kl(None, log_sigma, -log(run.examples * self.wd) / 2) for log_sigma in spreads)
        return super().loss(run, images, labels) + self.beta / run.examples * kl


@dataclass(frozen=True)
class VariationalInference(Method):
    name = "vi"
    recipe = Variational

    def weights(self, source: Source, number: int) -> Weights:
        return draw_weights(source.weights)
