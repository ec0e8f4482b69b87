"""BatchEnsemble (Wen et al. 2020): members share each layer's W, and member i has a bias of its own and the weights

    Wᵢ = W ⊙ rᵢ sᵢᵀ.

All train at once, on a batch that is tiled. Batch norm is shared.
"""

from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import torch
from torch import Tensor, nn

from ensbench.engine.recipe import Run, Setting
from ensbench.errors import EnsbenchError
from ensbench.methods.contract import Method, Source
from ensbench.methods.regular import Regular, family
from ensbench.nets.layers import Layer
from ensbench.nets.rank_one import make_rank_one, member_weights, scales
from ensbench.nets.stacked import tile
from ensbench.options.base import flag
from ensbench.store.weights import Weights


class Tiled(nn.Module):
    """Images [batch, …] to logits [members × batch, classes]."""

    def __init__(self, network: nn.Module, members: int) -> None:
        super().__init__()
        self.network, self.members = network, members

    def forward(self, images: Tensor) -> Any:
        return self.network(tile(images, self.members))


@dataclass(frozen=True, kw_only=True)
class RankOne(Regular):
    name = "batchens"
    prefix = "BatchEns_"
    layerwise = True

    ensemble_size: int = flag("How many members share the network.", 4)
    spread: float = flag("The standard deviation of r and s about 1, at the start.", 0.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.ensemble_size >= 1 and 0 <= self.spread < inf):
            raise EnsbenchError("--ensemble_size must be at least 1, and --spread at least 0")

    @classmethod
    def defaults(cls, setting: Setting) -> dict[str, Any]:
        regular = super().defaults(setting)
        gentle = {"spread": 0.1} if family(setting) == "fine-tuning" else {}  # or the pretrained features are lost
        return regular | {"epochs": ceil(1.5 * regular["epochs"])} | gentle

    def convert_layer(self, layer: Layer) -> None:
        make_rank_one(layer, self.ensemble_size, self.spread)

    def convert(self, network: nn.Module) -> nn.Module:
        return Tiled(network, self.ensemble_size)

    def optimizers(self, run: Run) -> list[torch.optim.Optimizer]:
        factors = scales(run.network)
        return [self.sgd(run.parameters_but(factors), self.wd), self.sgd(factors, 0.0)]

    def loss(self, run: Run, images: Tensor, labels: Tensor) -> Tensor:
        return super().loss(run, images, labels.repeat(self.ensemble_size))


@dataclass(frozen=True)
class BatchEnsemble(Method):
    """A member predicts from its explicit weights, which fuse as any network's do, and is faster for it."""

    name = "batchens"
    recipe = RankOne

    def capacity(self, source: Source) -> int:
        assert isinstance(source.recipe, RankOne)
        return source.recipe.ensemble_size

    def weights(self, source: Source, number: int) -> Weights:
        shared = {key.removeprefix("network."): value for key, value in source.weights.items()}
        plain = {key: value for key, value in shared.items() if not key.endswith((".input_scale", ".output_scale"))}
        return plain | member_weights(shared, number)
