"""SWA-Gaussian (Maddox et al. 2019): a Gaussian fitted to the iterates of SGD at a constant rate. A member is

    θ = mean + √scale · (σ ⊙ z₁ + D z₂ / √(K − 1)),

where D holds the last K deviations from the running mean. Its batch norm is then estimated again.
"""

from dataclasses import dataclass
from math import ceil, inf, sqrt
from typing import Any

import torch

from ensbench.data.feed import Feed
from ensbench.engine.precision import autocast, tuned_cudnn
from ensbench.engine.recipe import Recipe, Run, Setting, trapezoid
from ensbench.engine.training import batch_sizes
from ensbench.errors import EnsbenchError
from ensbench.methods.contract import Method, Source, State, Unsuitable
from ensbench.methods.regular import family, following_lr, regular_sgd
from ensbench.nets.norms import estimate_norms, tracking_norms
from ensbench.nets.trial import in_layout
from ensbench.options.base import flag
from ensbench.store.weights import Weights
from ensbench.terminal import counted

LEAST_SHARE = 8


@dataclass(frozen=True, kw_only=True)
class CollectIterates(Recipe):
    name = "swag"
    prefix = "SWAG_"
    snapshots = True  # of which there is one, under the protocol's name

    swa_start: int = flag("Of --epochs, those in which the rate falls to --swa_lr, before any is collected.")
    swa_lr: float = flag("The constant rate at which iterates are collected.")
    rank: int = flag("K, the number of deviations kept; 0 gives a diagonal Gaussian.", 20)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.swa_start < self.epochs and 0 < self.swa_lr < inf and self.rank >= 0):
            raise EnsbenchError("--swa_start must be from 0 to below --epochs, --swa_lr positive, --rank at least 0")

    @classmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        regular = regular_sgd(setting)
        if family(setting) == "cifar":
            hot = setting.architecture.startswith("PreResNet") and setting.dataset.lower() == "cifar100"
            return regular | {"epochs": 300, "swa_start": 160, "swa_lr": 0.05 if hot else 0.01}
        short = family(setting) == "short"
        epochs, swa_lr = (
            (ceil(1.5 * regular["epochs"]), regular["lr"]) if short else (regular["epochs"], regular["lr"] / 10)
        )
        return regular | {"epochs": epochs, "swa_start": epochs * 160 // 300, "swa_lr": swa_lr}

    @classmethod
    def refit(cls, setting: Setting, defaults: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        epochs = (defaults | chosen)["epochs"]
        start = max(min(epochs * defaults["swa_start"] // defaults["epochs"], epochs - 2), 0)
        return {"swa_start": start, **following_lr(defaults, chosen, "swa_lr")}

    def describe(self) -> str:
        return f"{counted(self.swa_start, 'trapezoid epoch')}, then {self.epochs - self.swa_start} that are collected"

    def rate(self, run: Run) -> float:
        done = run.step / (self.swa_start * run.steps_per_epoch) if self.swa_start else 1
        return trapezoid(done, floor=self.swa_lr / self.lr)

    def after_epoch(self, run: Run) -> bool:
        if (count := run.epoch - self.swa_start) > 0:
            rank = min(self.rank, self.epochs - self.swa_start)
            for name, weights in run.network.named_parameters():
                if weights.requires_grad:
                    if count == 1:
                        block = weights.new_zeros(rank + 2, *weights.shape)
                        run.state[name] = {"mean": block[0], "variance": block[1], "deviations": block[2:]}
                    _collect(run.state[name], weights, count)
        return False

    def kept_state(self, run: Run) -> State:
        return run.state


def _collect(moments: State, weights: torch.Tensor, count: int) -> None:
    """Welford's update, in place: the mean of squares less the squared mean would lose most digits in float32."""
    step = weights - moments["mean"]
    moments["mean"].add_(step, alpha=1 / count)
    moments["variance"].mul_(1 - 1 / count).addcmul_(step, step, value=(count - 1) / count**2)
    if rank := len(moments["deviations"]):
        torch.sub(weights, moments["mean"], out=moments["deviations"][count % rank])


def draw_iterate(posterior: State, scale: float) -> Weights:
    first = next(iter(posterior.values()))["deviations"]
    shared = first.new_empty(len(first)).normal_(0, sqrt(scale / max(len(first) - 1, 1)))
    drawn = {}
    for name, moments in posterior.items():
        mean, deviations = moments["mean"], moments["deviations"]
        drawn[name] = torch.addcmul(mean, moments["variance"].sqrt(), torch.randn_like(mean), value=sqrt(scale))
        drawn[name].view(-1).addmv_(deviations.view(len(shared), mean.numel()).T, shared)
    return drawn


@dataclass(frozen=True)
class Swag(Method):
    name = "swag"
    recipe = CollectIterates

    scale: float = flag("The factor on the covariance, 0.5 by default; 0 gives the averaged weights.", 0.5)
    norm_images: int = flag(
        "The training images for the first member's batch norm, 20,480 by default. Member j gets 1/j of them, "
        "down to 1/8.",
        20_480,
    )

    def __post_init__(self) -> None:
        if not (0 <= self.scale < inf and self.norm_images >= 2):
            raise EnsbenchError("--scale must be at least 0, and --norm_images at least 2")

    def check(self, source: Source) -> None:
        if not source.state and self != Swag():
            raise Unsuitable("its files are samples that were already drawn, so --scale and --norm_images cannot apply")

    def capacity(self, source: Source) -> int | None:
        return None if source.state else 1  # a file with no posterior is one of the published samples

    def prepare_member(self, source: Source, number: int, training: Feed) -> State:
        network, runner = source.network(), source.runner
        if not (source.state and tracking_norms(network)):
            return {}
        network.load_state_dict(draw_iterate(source.state, self.scale), strict=False)
        layout, size = runner.adopt_layout(network), source.recipe.batch_size
        # An ensemble averages its members' errors, so later ones need fewer images for the same accuracy.
        wanted = size * ceil(self.norm_images / min(number + 1, LEAST_SHARE) / size)
        sizes = batch_sizes(min(wanted, len(training.images)), size)
        # Augmented, as were the batches that the weights were trained with.
        batches = training.batches(torch.randperm(len(training.images))[: sum(sizes)], sizes, [source.seed(number)])
        with autocast(runner.device, runner.precision), tuned_cudnn(allow_tf32=False):
            return estimate_norms(network, (in_layout(images, layout) for (images,) in batches))

    def weights(self, source: Source, number: int) -> Weights:
        return draw_iterate(source.state, self.scale) | source.prepared_members[number] if source.state else {}
