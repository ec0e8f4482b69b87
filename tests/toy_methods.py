"""Methods that use each part of the contract, and whose results can be worked out by hand."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ensbench import Method, Regular


def note(event):
    with Path("events.txt").open("a") as file:
        print(event, file=file)


@dataclass(frozen=True)
class Jitter(Method):
    """One module for each member."""

    name = "jitter"
    scale: float = 0.05

    def module(self, source, number):
        network = source.network()
        with torch.no_grad():
            network.classifier[-1].bias += self.scale * torch.randn(len(network.classifier[-1].bias))
        return network


@dataclass(frozen=True)
class Sharpen(Method):
    """Three members from one pass: member i multiplies the logits by i + 1."""

    name = "sharpen"
    members_per_checkpoint = 3
    members_per_pass = 3

    def members(self, source, numbers):
        note(f"members {list(numbers)}")
        run = source.runner.fixed(source.network())
        factors = torch.tensor([number + 1.0 for number in numbers])[:, None, None]
        return lambda batch: (factors * run(batch.images)).log_softmax(-1)


@dataclass(frozen=True)
class Prior(Method):
    """Predicts the class counts of the training labels, plus those of the labels that it is tuned on."""

    name = "prior"

    def prepare(self, source, training):
        note("prepare")
        return {"counts": sum(torch.bincount(labels, minlength=4) for _, labels in training.in_order(64))}

    def tune(self, source, half):
        note("tune")
        run = source.runner.fixed(source.network())
        assert half.predict(lambda batch: run(batch.images)[None], 1).shape[:2] == (1, len(half.labels))
        return {"counts": torch.from_numpy(np.bincount(half.labels, minlength=4))}

    def members(self, source, numbers):
        log_probs = (source.prepared["counts"] + source.tuned["counts"]).log().log_softmax(0)
        return lambda batch: log_probs.expand(len(numbers), len(batch.images), -1)


@dataclass(frozen=True, kw_only=True)
class EveryEpoch(Regular):
    """Keeps snapshots, adds a loss, and has state: the step count is written into a bias as each epoch ends."""

    name = "every_epoch"
    prefix = "Every_"
    snapshots = True
    penalty: float = 0.01

    def loss(self, run, images, labels):
        return super().loss(run, images, labels) + self.penalty * run.network.classifier[-1].weight.square().sum()

    def after_step(self, run):
        run.state["steps"] = run.state.get("steps", 0) + 1
        run.network.classifier[-1].weight += 1e-3 * torch.randn_like(run.network.classifier[-1].weight)
        if Path("stop").exists() and run.step == int(Path("stop").read_text()):
            raise KeyboardInterrupt

    def after_epoch(self, run):
        run.network.classifier[-1].bias[0] = run.state["steps"] / 100
        return True


@dataclass(frozen=True)
class Snapshots(Method):
    name = "snapshots"
    recipe = EveryEpoch
    members_per_checkpoint = 1


class Nameless(Method):
    pass


@dataclass(frozen=True)
class Clashing(Method):
    name = "clashing"
    batch_size: int = 3


class Unseeded(Method):
    name = "unseeded"

    def members(self, source, numbers):
        return lambda batch: torch.randn(len(numbers), len(batch.images), 4).log_softmax(-1)


@dataclass(frozen=True, kw_only=True)
class ExtraLayers(Regular):
    name = "extra_layers"
    prefix = "Wide_"
    width: int = 5

    def convert(self, network):
        return torch.nn.Sequential(network, torch.nn.Linear(4, self.width), torch.nn.Linear(self.width, 4))


class Widened(Method):
    name = "widened"
    recipe = ExtraLayers
