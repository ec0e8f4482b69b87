"""What a calibrator can be told. Each field is a keyword of `BNNLRCalibrator` and a flag, in the release's spelling."""

from dataclasses import dataclass, fields
from math import inf
from typing import Any, Self

import numpy as np

from ensbench.errors import EnsbenchError, checked_number, choose
from ensbench.estimators.bnnlr.presets import find_preset
from ensbench.options.base import flag

MOST_SAMPLES = 100_000
# With the residual form, ECE alone would pick 2 or 3 draws, by luck.
FEWEST_SAMPLES = {"residual": 100, "plain": 1}
PLAIN: dict[str, Any] = {"dkl_scale_factor": 1e-4, "prior_sigma": 1.0, "max_samples": 1000}
# A heavier KL, not divided by N, can make guessing the loss's optimum. The paper's weights of 0.01 to 1 work only with
# the release's gradient, which all but ignores the size of the noise.
HEAVIEST_EXACT_KL = 1e-4
RANGES: dict[str, tuple[type, float, float]] = {
    "n_layers": (int, 0, 100),
    "layer_dim": (int, 0, inf),
    "dkl_after_epochs": (int, -1, inf),
    "seed": (int, 0, inf),
    **dict.fromkeys(("MC_samples", "epochs", "batch", "stop_at"), (int, 1, inf)),
    **dict.fromkeys(("n_samples", "max_samples"), (int, 1, MOST_SAMPLES)),
    **dict.fromkeys(("lr", "prior_sigma"), (float, 1e-12, 1e12)),
    "dkl_scale_factor": (float, 0, 1e12),
    **dict.fromkeys(("prior_is_learnable", "exact_gradient"), (bool, 0, 1)),
}


def checked(name: str, value: Any) -> Any:
    return checked_number(name, value, *RANGES[name])


def spell(value: Any) -> str:
    """A setting as its flag takes it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return " ".join(map(str, value)) if isinstance(value, tuple) else "" if value is None else str(value)


@dataclass(frozen=True)
class Hyperparameters:
    """The network and its training. The defaults are the residual form's."""

    n_layers: int = flag("How many hidden layers, 1 by default. 0 makes the network linear.", 1)
    layer_dim: int = flag("Their width, 64 by default.", 64)
    MC_samples: int = flag("Draws for each example in a training step, 1 by default.", 1)
    epochs: tuple[int, ...] = flag("The length of each stage of training; by default one, of 25.", (25,))
    lr: tuple[float, ...] = flag("Adam's rate in each stage, 0.01 by default.", (0.01,))
    anneal: str = flag("Linear, the default, takes the last stage's rate down to 0. None keeps it.", "Linear")
    batch: int = flag("Examples a step, 100 by default.", 100)
    dkl_scale_factor: float = flag("The weight of KL / N, 1 by default; in the plain form, of the KL, 1e-4.", 1.0)
    dkl_after_epochs: int = flag(
        "Warm-up: epochs 0 to this one have no KL. -1, the default, is none.", -1, aliases=("--dkl_after_epoch",)
    )
    prior_is_learnable: bool = flag("Learn the prior's mean and variance, for each weight and bias.", False)
    prior_sigma: float = flag("The prior's standard deviation: 0.2, or 1 in the plain form.", 0.2)
    exact_gradient: bool = flag("Learn from the noise's size: yes, unless a plain form's KL weighs over 1e-4.", True)
    stop_at: int | None = flag("End after this many epochs of the schedule.", None)

    def __post_init__(self) -> None:
        for name, default, value in ((each.name, each.default, getattr(self, each.name)) for each in fields(self)):
            if isinstance(default, tuple):
                self._set(name, tuple(checked(name, stage) for stage in np.array(value, object, ndmin=1)))
            elif name in RANGES and not (value is None and default is None):
                self._set(name, checked(name, value))
        self._set("anneal", choose(str(self.anneal), ("Linear", "None"), "anneal"))
        self._set("layer_dim", self.layer_dim if self.n_layers else 0)
        if self.n_layers and not self.layer_dim:
            raise EnsbenchError("layer_dim must be at least 1, unless n_layers is 0")
        if not 0 < len(self.epochs) == len(self.lr):
            raise EnsbenchError(f"epochs {[*self.epochs]} and lr {[*self.lr]} must have one value each for every stage")
        if self.last_epoch > sum(self.epochs):
            raise EnsbenchError(f"stop_at is {self.stop_at}, but the schedule has {sum(self.epochs)} epochs")

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @property
    def last_epoch(self) -> int:
        return self.stop_at or sum(self.epochs)

    def rate(self, epoch: int) -> float:
        """In the epoch of this number, from 0."""
        for length, rate in zip(self.epochs[:-1], self.lr, strict=False):
            if epoch < length:
                return rate
            epoch -= length
        return self.lr[-1] * (1 - epoch / self.epochs[-1] if self.anneal == "Linear" else 1)


@dataclass(frozen=True)
class Settings(Hyperparameters):
    """Saved files hold these fields: add to them only with defaults, or with a migration."""

    form: str = flag("residual corrects the temperature-scaled logits; plain, the paper's, replaces them.", "residual")
    preset: str | None = flag("One of the paper's configurations: see `ensbench calibrate presets`.", None)
    n_samples: int | None = flag("M, the draws in a prediction. By default, the best by validation ECE.", None)
    max_samples: int = flag("The largest M to try: 200, or 1,000 in the plain form.", 200)
    seed: int = flag("Every random draw derives from this, 0 by default.", 0)

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        """The form's defaults, overridden by the preset's values and then by those given."""
        known = [each.name for each in fields(cls)]
        given = {choose(name, known, "setting"): value for name, value in given.items()}
        preset = {} if given.get("preset") is None else find_preset(given["preset"])
        if preset and "epochs" in given and np.array(given["epochs"], object, ndmin=1).tolist() != [*preset["epochs"]]:
            del preset["stop_at"]  # an epoch of another schedule
        if "max_samples" in given:
            preset.pop("n_samples", None)
        form = choose(str(given.get("form", "plain" if preset else "residual")), FEWEST_SAMPLES, "form")
        if preset and form != "plain":
            raise EnsbenchError("a preset is for the plain form")
        chosen: dict[str, Any] = (PLAIN if form == "plain" else {}) | preset | given
        chosen.update(form=form, preset=preset.get("preset"))
        if form == "plain" and checked("dkl_scale_factor", chosen["dkl_scale_factor"]) > HEAVIEST_EXACT_KL:
            chosen.setdefault("exact_gradient", False)
        return cls(**chosen)

    def topology(self, classes: int) -> tuple[int, ...]:
        return (classes, *[self.layer_dim] * self.n_layers, classes)
