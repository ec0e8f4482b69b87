"""Snapshot ensembles (Huang et al. 2017): the weights at the end of each cycle of a cosine rate,

lr(t) = lr · (1 + cos(π t / T)) / 2,  for steps t = 0 … T − 1 of a cycle.
"""

from dataclasses import dataclass
from math import ceil, cos, pi
from typing import Any

from ensbench.engine.recipe import Recipe, Run, Setting
from ensbench.errors import EnsbenchError
from ensbench.methods.contract import Method
from ensbench.methods.regular import family, regular_sgd
from ensbench.options.base import flag
from ensbench.terminal import counted


@dataclass(frozen=True, kw_only=True)
class CosineCycles(Recipe):
    name = "sse"
    prefix = "SSE_"
    snapshots = True

    cycles: int = flag("How many cycles. Alone, this or --epochs keeps the recipe's length of a cycle where it can.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.cycles <= self.epochs:
            raise EnsbenchError(f"--cycles must be from 1 to --epochs ({self.epochs}), not {self.cycles}")

    @classmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        regular = regular_sgd(setting)
        if family(setting) == "cifar":
            return regular | {"epochs": 100 * 40, "cycles": 100, "lr": 0.2, "batch_size": 64, "momentum": 0.0}
        if family(setting) == "imagenet":
            return regular | {"epochs": 50 * 45, "cycles": 50}
        return regular | {"epochs": 10 * ceil(regular["epochs"] / 3), "cycles": 10}

    @classmethod
    def refit(cls, setting: Setting, defaults: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        length = defaults["epochs"] // defaults["cycles"]
        epochs = chosen.get("epochs", length * max(chosen.get("cycles", defaults["cycles"]), 1))
        return {"epochs": epochs, "cycles": chosen.get("cycles", min(max(round(epochs / length), 2), epochs))}

    def describe(self) -> str:
        return f"{counted(self.cycles, 'cosine cycle')} of {counted(round(self.epochs / self.cycles, 1), 'epoch')}"

    def cycle(self, epoch: int) -> range:
        """The epochs, from 0, of the cycle that holds this one. Cycles' lengths differ by one epoch at most."""
        number = epoch * self.cycles // self.epochs
        return range(*(ceil(edge * self.epochs / self.cycles) for edge in (number, number + 1)))

    def rate(self, run: Run) -> float:
        cycle = self.cycle(run.epoch)
        return (1 + cos(pi * (run.step / run.steps_per_epoch - cycle.start) / len(cycle))) / 2

    def after_epoch(self, run: Run) -> bool:
        return run.epoch == self.cycle(run.epoch - 1).stop


@dataclass(frozen=True)
class SnapshotEnsemble(Method):
    name = "sse"
    recipe = CosineCycles
    members_per_checkpoint = 1
