"""Cyclical stochastic gradient Langevin dynamics (Zhang et al. 2020): cosine cycles, whose last epochs sample with

θ ← θ − lr · ∇(mean loss + wd ‖θ‖² / 2) + √(2 · lr · τ / N) · z.
"""

from dataclasses import dataclass
from math import ceil, inf, sqrt
from typing import Any

from ensbench.engine.recipe import Run, Setting
from ensbench.errors import EnsbenchError
from ensbench.methods.contract import Method
from ensbench.methods.regular import family, regular_sgd
from ensbench.methods.sse import CosineCycles
from ensbench.nets.noise import noise_like
from ensbench.options.base import flag

CIFAR_EXAMPLES = 50_000


@dataclass(frozen=True, kw_only=True)
class LangevinCycles(CosineCycles):
    name = "csgld"
    prefix = "cSGLD_"

    sampling_epochs: int = flag("How many epochs at the end of each cycle add noise, and leave a member.", 3)
    temperature: float = flag("τ: 1 samples the posterior itself, and less a sharper one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (1 <= self.sampling_epochs <= self.epochs // self.cycles and 0 <= self.temperature < inf):
            raise EnsbenchError("--sampling_epochs must be from 1 to a cycle's length, and --temperature at least 0")
        if self.momentum:
            raise EnsbenchError("csgld takes no --momentum: its noise would sample at another temperature")

    @classmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        regular = regular_sgd(setting) | {"momentum": 0.0}
        if family(setting) == "cifar":
            return regular | {"epochs": 34 * 50, "cycles": 34, "lr": 0.5, "batch_size": 64}
        cycles, length = (17, 45) if family(setting) == "imagenet" else (10, ceil(regular["epochs"] / 3))
        # Without momentum 0.9, ten times the rate takes steps of the same size.
        return regular | {"epochs": cycles * length, "cycles": cycles, "lr": 10 * regular["lr"], "temperature": 0.1}

    @classmethod
    def refit(cls, setting: Setting, defaults: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        fitted = super().refit(setting, defaults, chosen)
        fitted["sampling_epochs"] = min(max(fitted["epochs"] // max(fitted["cycles"], 1) // 4, 1), 3)
        if "temperature" not in defaults:  # the paper's noise is divided by the number of batches, and not by √N
            examples = setting.examples or CIFAR_EXAMPLES
            fitted["temperature"] = examples / ceil(examples / (defaults | chosen)["batch_size"]) ** 2
        return fitted

    def describe(self) -> str:
        return f"{super().describe()}, each sampling in its last {self.sampling_epochs}"

    def samples_in(self, epoch: int) -> bool:
        return epoch >= self.cycle(epoch).stop - self.sampling_epochs

    def after_step(self, run: Run) -> None:
        if self.samples_in((run.step - 1) // run.steps_per_epoch):
            for group in run.optimizers[0].param_groups:
                std = sqrt(2 * group["lr"] * self.temperature / run.examples)
                for weights in group["params"]:
                    weights.add_(noise_like(weights), alpha=std)

    def after_epoch(self, run: Run) -> bool:
        return self.samples_in(run.epoch - 1)


@dataclass(frozen=True)
class CyclicalSGLD(Method):
    name = "csgld"
    recipe = LangevinCycles
    members_per_checkpoint = 1
