"""What an ensembling method is. It sees networks and batches, and never a path or a rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from ensbench.data.feed import Feed
from ensbench.engine.prediction import Predictor
from ensbench.engine.recipe import Recipe, Setting
from ensbench.engine.runner import Runner
from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError
from ensbench.methods.regular import Regular
from ensbench.store.weights import Weights

State = dict[str, Any]  # of tensors and plain values, so that it can be cached


class Unsuitable(EnsbenchError):
    """Raised by `Method.check`: the method cannot treat this architecture."""


@dataclass(frozen=True)
class Source:
    """One checkpoint, in one repeat."""

    network: Callable[[], nn.Module]  # a fresh copy each call, on the device and in evaluation mode
    seed: Callable[[int], int]  # of a member, by its number
    runner: Runner
    recipe: Recipe  # what it was trained with; the defaults, if the file does not say
    weights: Weights  # the checkpoint's, on the device: read them, and never write
    state: State  # what its recipe kept beside them
    with_weights: Callable[[Weights], Callable[[Tensor], Tensor]]  # images to log-probs, with these weights replaced
    prepared: State = field(default_factory=dict)
    prepared_members: dict[int, State] = field(default_factory=dict)
    tuned: State = field(default_factory=dict)


@dataclass(frozen=True)
class Half:
    """The half of the test set that a method may tune on."""

    labels: np.ndarray
    predict: Callable[[Predictor, int], np.ndarray]  # (predictor, its members) to [members, examples, classes]


@dataclass(frozen=True)
class Method:
    """Subclass it as a frozen dataclass. Its fields are options: each is a flag, and part of the cache key."""

    name: ClassVar[str]
    recipe: ClassVar[type[Recipe]] = Regular
    # A repeat takes one training run, or with this, all runs in a new order.
    pools_runs: ClassVar[bool] = False
    # None for as many as are asked for.
    members_per_checkpoint: ClassVar[int | None] = None
    # How many numbers `members` may be given at once.
    members_per_pass: ClassVar[int] = 1
    # The fields that `prepare` does not read, so that a change of them does not repeat it.
    prepare_ignores: ClassVar[tuple[str, ...]] = ()

    def settle(self, setting: Setting, augmented: bool) -> Self:
        """The method, with any options that depend on the data set or the architecture filled in."""
        return self

    def capacity(self, source: Source) -> int | None:
        """`members_per_checkpoint`, for a method where that depends on the checkpoint."""
        return self.members_per_checkpoint

    def treated(self, source: Source) -> list[str] | None:
        """The layers in which members differ, so that the others can be named. None leaves that to the recipe."""
        return None

    def check(self, source: Source) -> None:
        """Raise `Unsuitable` if the architecture will not do."""

    def prepare(self, source: Source, training: Feed) -> State:
        """Work on the checkpoint's training images, once. The result is cached, and becomes `source.prepared`."""
        return {}

    def prepare_member(self, source: Source, number: int, training: Feed) -> State:
        """The same for one member, seeded as its `weights` are. It becomes `source.prepared_members[number]`."""
        return {}

    def tune(self, source: Source, half: Half) -> State:
        """Choose settings on one half of the test set. They become `source.tuned` while the other is predicted."""
        return {}

    def weights(self, source: Source, number: int) -> Weights:
        """Where member `number`, from 0, differs from the checkpoint, under the keys of the plain architecture.

        Torch's global streams are seeded for it. This is faster than `module`, which is traced and fused each time.
        """
        return {}

    def module(self, source: Source, number: int) -> nn.Module:
        """The member as a deterministic module, seeded likewise, where other weights are not enough."""
        return source.network()

    def members(self, source: Source, numbers: Sequence[int]) -> Predictor:
        """A function from a batch to log-probs [numbers, batch, classes]."""
        runs: list[Callable[[Tensor], Tensor]] = []
        for number in numbers:
            with seeded(source.runner.device, source.seed(number)):
                if self.does("module"):
                    runs.append(source.runner.fixed(self.module(source, number)))
                else:
                    runs.append(source.with_weights(self.weights(source, number)))
        return lambda batch: torch.stack([run(batch.images) for run in runs])

    def does(self, step: str) -> bool:
        """Whether the method has its own form of a step, such as `prepare` or `tune`, and wants it called."""
        return getattr(type(self), step) is not getattr(Method, step)
