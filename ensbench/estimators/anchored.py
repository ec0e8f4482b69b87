"""A BatchEnsemble (Wen et al. 2020) with anchors (Pearce et al. 2020). Member j, of weights W ⊙ rⱼ sⱼᵀ, minimises

    its mean Gaussian negative log-likelihood + ‖θⱼ − θⱼ⁰‖² / (2 σ² N),

where θⱼ is those weights and its biases, and its anchor θⱼ⁰ is drawn once from the prior N(0, σ²).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ensbench.errors import checked_number
from ensbench.estimators.gaussian_ensemble import GaussianEnsemble
from ensbench.nets.rank_one import effective_weights, make_rank_one
from ensbench.nets.stacked import Stacks

SPREAD = 1.0  # of r and s; at 0.5, members are so alike that intervals are too narrow


class AnchoredBatchEnsemble(GaussianEnsemble):
    """For regression. Give `layer_sizes`, such as [8, 50, 1], or a `model` with two outputs for each target.

    `predict` gives the mean, the aleatoric variance and the epistemic variance. `anchored=False` leaves the prior out.
    """

    _added = ("output_scale", "input_scale")

    def __init__(
        self,
        model: nn.Module | None = None,
        layer_sizes: Sequence[int] | None = None,
        ensemble_size: int = 10,
        prior_sigma: float = 1.0,
        anchored: bool = True,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(model, layer_sizes, ensemble_size, seed)
        self.prior_sigma, self.anchored = checked_number("prior_sigma", prior_sigma, float, 1e-12), bool(anchored)

    def _convert(self) -> None:
        for layer in self.layers.values():
            make_rank_one(layer, self.ensemble_size, SPREAD)
        if self.anchored:
            self.model.register_buffer("anchors", self.prior_sigma * torch.randn_like(_flat(self._all_stacks())))

    def _all_stacks(self) -> Stacks:
        layers: dict[str, Any] = self.layers
        return {
            name: (effective_weights(layer.weight, layer.output_scale, layer.input_scale), layer.bias)
            for name, layer in layers.items()
        }

    def _penalty(self, stacks: Stacks) -> Tensor | float:
        if not self.anchored:
            return 0.0
        distances = (_flat(stacks) - self.model.get_buffer("anchors")).square().sum()
        return distances / (2 * self.prior_sigma**2 * self.ensemble_size)

    def _plain(self) -> nn.Module:
        model = super()._plain()
        model._buffers.pop("anchors", None)
        return model

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"prior_sigma": self.prior_sigma, "anchored": self.anchored}


def _flat(stacks: Stacks) -> Tensor:
    """[members, weights]."""
    return torch.cat([stack.flatten(1) for pair in stacks.values() for stack in pair if stack is not None], 1)
