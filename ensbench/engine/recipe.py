"""What a method tells the one training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from ensbench.errors import EnsbenchError
from ensbench.nets.attention import disable_fused_transformers
from ensbench.nets.layers import Layer, treatable_layers
from ensbench.nets.trial import logits_of


def trapezoid(done: float, floor: float = 0.01) -> float:
    """1 for the first half of a run, then linear down to `floor` at 90%."""
    return float(np.interp(done, (0.5, 0.9), (1, floor)))


@dataclass(frozen=True)
class Setting:
    """What is being trained, which is all that a recipe's defaults may depend on."""

    dataset: str
    architecture: str
    examples: int | None  # unknown for a checkpoint without metadata
    pretrained: bool = False


@dataclass(eq=False)
class Run:
    """A training run in progress. `state` is a recipe's own, and survives a resume: tensors and plain values."""

    network: nn.Module
    examples: int
    steps_per_epoch: int
    step: int = 0  # steps finished
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def epoch(self) -> int:
        """Epochs finished."""
        return self.step // self.steps_per_epoch

    def parameters_but(self, others: Iterable[Tensor]) -> list[nn.Parameter]:
        left_out = set(others)
        return [parameter for parameter in self.network.parameters() if parameter not in left_out]


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """Its fields are hyperparameters: each is a flag of `ensbench train`, and is recorded in the checkpoint."""

    name: ClassVar[str]
    prefix: ClassVar[str] = ""  # stands before the architecture in file names
    snapshots: ClassVar[bool] = False  # whether a run leaves many checkpoints, at the epochs that `after_epoch` picks
    layerwise: ClassVar[bool] = False  # whether `convert_layer` is called

    epochs: int
    lr: float
    wd: float
    batch_size: int = 128
    momentum: float = 0.9

    def __post_init__(self) -> None:
        if not (self.epochs >= 1 and self.batch_size >= 1 and self.lr > 0 and self.wd >= 0 and 0 <= self.momentum < 1):
            raise EnsbenchError("epochs, batch_size and lr must be positive, wd at least 0, and momentum in [0, 1)")

    @classmethod
    @abstractmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        """Values of the fields, before flags override them."""

    @classmethod
    def resolve(cls, setting: Setting, given: dict[str, Any]) -> Self:
        """The defaults, overridden by those of `given` that are fields and are not None."""
        chosen = {each.name: given[each.name] for each in fields(cls) if given.get(each.name) is not None}
        defaults = cls.defaults(setting)
        return cls(**defaults | cls.refit(setting, defaults, chosen) | chosen)

    @classmethod
    def refit(cls, setting: Setting, defaults: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        """Values that follow from what flags have chosen, as a schedule shrinks with `epochs`."""
        return {}

    @property
    def starts_from_regular(self) -> bool:
        """Whether a run starts from the weights of the regular network of its seed and number."""
        return False

    @property
    def keeps_start(self) -> bool:
        """Whether the weights that a run starts from are its first snapshot."""
        return False

    def describe(self) -> str:
        """The schedule in words, where the fields do not show it."""
        return ""

    def convert_layer(self, layer: Layer) -> None:  # noqa: B027
        """Change one convolutional or linear layer, in place, before `convert`."""

    def convert(self, network: nn.Module) -> nn.Module:
        """The form of an architecture that this recipe trains, and that its checkpoints load into."""
        return network

    def trained_form(self, network: nn.Module, sample: Tensor) -> nn.Module:
        if self.layerwise:
            if not (layers := treatable_layers(network, sample)):
                raise EnsbenchError(f"the network has no Conv2d or Linear layer that {self.name} can treat")
            for layer in layers.values():
                self.convert_layer(layer)
            disable_fused_transformers(network)
        return self.convert(network)

    def optimizers(self, run: Run) -> list[torch.optim.Optimizer]:
        return [self.sgd(run.network.parameters(), self.wd)]

    def sgd(self, parameters: Iterable[Tensor], wd: float) -> torch.optim.Optimizer:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, self.lr, self.momentum, weight_decay=wd, fused=True)
        # Fused SGD would leave these uninitialised if its first step were skipped, as float16's often is.
        for parameter in trained if self.momentum else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    @abstractmethod
    def rate(self, run: Run) -> float:
        """The factor on every optimiser's initial learning rate, for the step about to be taken.

        A parameter group with `"constant": True` keeps its rate.
        """

    def loss(self, run: Run, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits_of(run.network(images)), labels)

    def after_step(self, run: Run) -> None:  # noqa: B027
        """Called without gradients, after the optimisers."""

    def after_epoch(self, run: Run) -> bool:
        """Called without gradients. True keeps the weights as a checkpoint; the last epoch's are always kept."""
        return False

    def kept_state(self, run: Run) -> dict[str, Any]:
        """What a checkpoint holds beside the weights: tensors and plain values."""
        return {}
