"""Many sets of weights on one architecture, without tracing and fusing it again for each."""

import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ensbench.engine.runner import FastNetwork, Runner
from ensbench.engine.seeding import trying
from ensbench.errors import EnsbenchError
from ensbench.store.weights import Weights


@dataclass(frozen=True)
class _Slot:
    fast: FastNetwork
    tensors: Weights  # the original network's own


class Variants:
    """Keeps as many fused networks as are in use at once, and loads new weights into one that is free."""

    def __init__(self, runner: Runner, template: nn.Module) -> None:
        self.runner, self.template = runner, template
        self.tensors = template.state_dict(keep_vars=True)
        self.free: list[_Slot] = []
        self.reusable: bool | None = None

    def fast(self, weights: Weights, changes: Weights) -> Callable[[Tensor], Tensor]:
        """Images to log-probs, for the network that has `changes`, and those of `weights` that it has keys for."""
        whole = self._merge(weights, changes)
        if self.reusable is None:
            self.reusable = self._agree(self._reloaded(whole), self._fresh(whole))
        return self._reloaded(whole) if self.reusable else self._fresh(whole)

    def _merge(self, weights: Weights, changes: Weights) -> Weights:
        own = self.tensors
        # By tensor and not by key, so that a change reaches a tied weight under all of its names.
        values = {own[key]: value for key, value in (*weights.items(), *changes.items()) if key in own}
        misfits = [key for key in own if own[key] not in values or values[own[key]].shape != own[key].shape]
        if misfits := misfits + [key for key in changes if key not in own]:
            raise EnsbenchError(f"the method's weights do not fit the network at {misfits[0]}")
        return {key: values[tensor] for key, tensor in own.items()}

    def _fresh(self, weights: Weights) -> FastNetwork:
        network = deepcopy(self.template)
        network.load_state_dict(weights)
        return self.runner.fixed(network)

    @torch.no_grad()
    def _reloaded(self, weights: Weights) -> Callable[[Tensor], Tensor]:
        if not self.free:
            network = deepcopy(self.template)
            self.free.append(_Slot(self.runner.fixed(network), network.state_dict(keep_vars=True)))
        slot = self.free.pop()
        for key, tensor in slot.tensors.items():
            tensor.copy_(weights[key])
        slot.fast.refresh()

        def log_probs(images: Tensor) -> Tensor:
            return slot.fast(images)

        weakref.finalize(log_probs, self.free.append, slot).atexit = False
        return log_probs

    @torch.no_grad()
    def _agree(self, *runs: Callable[[Tensor], Tensor]) -> bool:
        """They do not if the network keeps something that it worked out from the template's untrained weights."""
        with trying(self.runner.device):
            reloaded, fresh = (run(self.runner.sample) for run in runs)
        return torch.allclose(reloaded, fresh, rtol=1e-6, atol=1e-6)
