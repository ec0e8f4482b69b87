"""Fast geometric ensembling (Garipov et al. 2018): a trained network wanders under a triangular rate,

    lr(t) = low_lr + (high_lr − low_lr) · (1 − |2t − 1|),  for t from 0 to 1 between two members,

and a member is the weights at each lowest rate.
"""

from bisect import bisect
from dataclasses import dataclass
from functools import cached_property
from math import ceil, inf
from typing import Any, Literal

from ensbench.engine.recipe import Recipe, Run, Setting, trapezoid
from ensbench.errors import EnsbenchError
from ensbench.methods.contract import Method
from ensbench.methods.regular import family, following_lr, regular_sgd
from ensbench.options.base import flag
from ensbench.terminal import counted


@dataclass(frozen=True, kw_only=True)
class TriangularCycles(Recipe):
    name = "fge"
    prefix = "FGE_"
    snapshots = True

    start: Literal["scratch", "regular"] = flag(
        "scratch: pretrain at --lr, then begin at the high rate. "
        "regular: begin at the low rate from a regular network, which is member 1."
    )
    pretraining_epochs: int = flag("Of --epochs, those that come before the cycles.")
    cycles: int = flag("How many cycles. Alone, this or --epochs keeps the recipe's length of a cycle where it can.")
    high_lr: float = flag("The highest rate of a cycle.")
    low_lr: float = flag("The lowest rate of a cycle.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.cycles <= self.epochs - self.pretraining_epochs <= self.epochs:
            raise EnsbenchError("--cycles must be at least 1, and --epochs at least --pretraining_epochs + --cycles")
        if not 0 <= self.low_lr <= self.high_lr < inf:
            raise EnsbenchError(f"--low_lr ({self.low_lr:g}) must be from 0 to --high_lr ({self.high_lr:g})")
        if self.starts_from_regular and self.pretraining_epochs:
            raise EnsbenchError("--pretraining_epochs needs --start scratch")

    @classmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        regular = regular_sgd(setting)
        if family(setting) == "cifar":
            length, high = (2, 1e-2) if setting.architecture.startswith("VGG") else (4, 5e-2)
            own = {"start": "scratch", "pretraining_epochs": 160, "cycles": 100, "high_lr": high, "low_lr": 5e-4}
        elif family(setting) == "imagenet":
            length, own = 2, {"start": "regular", "cycles": 49, "high_lr": 1e-3, "low_lr": 1e-5}
        else:
            length = ceil(regular["epochs"] / 30)
            own = {"start": "regular", "cycles": 19, "high_lr": regular["lr"], "low_lr": regular["lr"] / 100}
        values: dict[str, Any] = regular | {"pretraining_epochs": 0} | own
        return values | {"epochs": values["pretraining_epochs"] + ceil(length * _whole_cycles(values))}

    @classmethod
    def refit(cls, setting: Setting, defaults: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        values, rates = defaults | chosen, following_lr(defaults, chosen, "high_lr", "low_lr")
        length = (defaults["epochs"] - defaults["pretraining_epochs"]) / _whole_cycles(defaults)
        usual = 0 if values["start"] == "regular" else defaults["pretraining_epochs"] or regular_sgd(setting)["epochs"]
        if "epochs" not in chosen:
            pretraining = chosen.get("pretraining_epochs", usual)
            cycling = max(ceil(length * _whole_cycles(values)), values["cycles"], 1)
            return rates | {"pretraining_epochs": pretraining, "epochs": pretraining + cycling}
        shrunk = int(usual * min(values["epochs"] / (usual + length * _whole_cycles(defaults)), 1))
        pretraining = chosen.get("pretraining_epochs", shrunk)
        cycling = values["epochs"] - pretraining
        return rates | {"pretraining_epochs": pretraining, "cycles": min(max(ceil(cycling / length), 2), cycling)}

    @property
    def starts_from_regular(self) -> bool:
        return self.start == "regular"

    keeps_start = starts_from_regular

    @cached_property
    def length(self) -> float:
        return (self.epochs - self.pretraining_epochs) / _whole_cycles(vars(self))

    @cached_property
    def dips(self) -> list[int]:
        """The epochs after which the rate is lowest. The run ends at the last, since no member would follow it."""
        return [self.epochs - int(self.length * later) for later in reversed(range(self.cycles))]

    def describe(self) -> str:
        first = "a regular network" if self.starts_from_regular else counted(self.pretraining_epochs, "trapezoid epoch")
        return f"{first}, then {counted(self.cycles, 'triangular cycle')} of {counted(round(self.length, 1), 'epoch')}"

    def rate(self, run: Run) -> float:
        now = run.step / run.steps_per_epoch
        if now < self.pretraining_epochs:
            return trapezoid(now / self.pretraining_epochs)
        passed = bisect(self.dips, now)
        begun = self.dips[passed - 1] if passed else self.pretraining_epochs
        done = (now - begun) / (self.dips[passed] - begun)
        height = 1 - abs(2 * done - 1) if passed or self.starts_from_regular else 1 - done
        return (self.low_lr + (self.high_lr - self.low_lr) * height) / self.lr

    def after_epoch(self, run: Run) -> bool:
        return run.epoch in self.dips


def _whole_cycles(values: dict[str, Any]) -> float:
    """From the high rate, the first member comes after half of one."""
    return values["cycles"] - 0.5 * (values["start"] == "scratch")


@dataclass(frozen=True)
class FastGeometricEnsemble(Method):
    name = "fge"
    recipe = TriangularCycles
    members_per_checkpoint = 1
