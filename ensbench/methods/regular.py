"""Regular training: SGD with momentum on the cross-entropy, with the recipes of Ashukha et al. 2020."""

from dataclasses import dataclass
from math import ceil
from typing import Any, Literal

from ensbench.engine.recipe import Recipe, Run, Setting, trapezoid
from ensbench.options.base import flag
from ensbench.store.published import CIFARS

_VGG = {"epochs": 400, "lr": 0.05, "wd": 5e-4}
_PRERESNET = {"epochs": 300, "lr": 0.1, "wd": 3e-4}
PAPER_CIFAR: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("VGG16", "VGG16BN", "VGG19", "VGG19BN"), _VGG),
    **dict.fromkeys(("PreResNet110", "PreResNet164"), _PRERESNET),
    "WideResNet28x10": {"epochs": 300, "lr": 0.1, "wd": 5e-4},
    "WideResNet28x10do": {"epochs": 400, "lr": 0.1, "wd": 5e-4},
}
PAPER_IMAGENET = {"epochs": 130, "lr": 0.1, "wd": 1e-4, "batch_size": 256}
SHORT = {"epochs": 120, "lr": 0.05, "wd": 5e-4, "batch_size": 64}
FASTNET = {"epochs": 36, "lr": 0.2, "wd": 5e-4, "batch_size": 512}
FINE_TUNING = {"epochs": 10, "lr": 0.01, "wd": 1e-4, "batch_size": 64}
FEWEST_STEPS = {"short": 1200, "fine-tuning": 200}  # a tiny training set needs more epochs


def family(setting: Setting) -> Literal["cifar", "imagenet", "fine-tuning", "short"]:
    """Which recipes apply. The first two are the paper's."""
    if setting.pretrained:
        return "fine-tuning"
    if setting.dataset.lower() in CIFARS and setting.architecture in PAPER_CIFAR:
        return "cifar"
    return "imagenet" if setting.dataset.lower() == "imagenet" else "short"


def regular_sgd(setting: Setting) -> dict[str, Any]:
    """Regular training's values of the fields that every recipe has."""
    kind = family(setting)
    if kind in ("cifar", "imagenet"):
        return dict(PAPER_CIFAR[setting.architecture] if kind == "cifar" else PAPER_IMAGENET)
    recipe = FINE_TUNING if setting.pretrained else FASTNET if setting.architecture == "FastNet" else SHORT
    steps = FEWEST_STEPS[kind]
    steps_per_epoch = ceil(setting.examples / recipe["batch_size"]) if setting.examples else steps
    return {**recipe, "epochs": max(recipe["epochs"], ceil(steps / steps_per_epoch))}


def following_lr(defaults: dict[str, Any], chosen: dict[str, Any], *rates: str) -> dict[str, Any]:
    """A recipe's other rates, in their usual proportion to the `lr` that was chosen."""
    return {rate: defaults[rate] / defaults["lr"] * chosen["lr"] for rate in rates if "lr" in chosen}


@dataclass(frozen=True, kw_only=True)
class Regular(Recipe):
    name = "regular"

    schedule: Literal["trapezoid", "staircase"] = flag("How the rate falls.", "trapezoid")

    @classmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        return regular_sgd(setting) | ({"schedule": "staircase"} if family(setting) == "imagenet" else {})

    def rate(self, run: Run) -> float:
        steps = self.epochs * run.steps_per_epoch
        if self.schedule == "staircase":
            return 0.1 ** (run.step * 130 // (30 * steps))  # ÷10 every 30 of 130 epochs, shrunk to fit
        return trapezoid(run.step / steps)
