"""One architecture's checkpoints as tensors and networks on a device."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ensbench.engine.recipe import Recipe
from ensbench.errors import blaming
from ensbench.methods.contract import State
from ensbench.nets.trial import check_output
from ensbench.store.checkpoints import Contents
from ensbench.store.discovery import Checkpoint
from ensbench.store.state_dicts import get_shapes
from ensbench.store.weights import Weights, fit_weights


def attach_expected_shapes(checkpoints: list[Checkpoint], network: nn.Module) -> list[Checkpoint]:
    """Without metadata, only the network's own keys tell its weights from a wrapper's, and a copy from an original."""
    shapes = get_shapes(network.state_dict(keep_vars=True))
    return [each if each.meta else replace(each, expected_shapes=shapes) for each in checkpoints]


def fitted_weights(checkpoint: Checkpoint, network: nn.Module, architecture: str, classes: int) -> Weights:
    return _fit_contents(checkpoint.path, checkpoint.read(), network, architecture, classes)


def _fit_contents(path: Path, contents: Contents, network: nn.Module, architecture: str, classes: int) -> Weights:
    own = network.state_dict()
    with blaming(path):
        return fit_weights(own, contents.saved.select(get_shapes(own)).weights, architecture, classes)


class Loader:
    """`template` is the form that `recipe` trains. Checkpoints load into copies of it."""

    def __init__(self, plain: nn.Module, recipe: Recipe, sample: Tensor, architecture: str, classes: int) -> None:
        self.recipe, self.sample, self.classes = recipe, sample, classes
        self.architecture = f"{architecture} trained by {recipe.name}" if recipe.layerwise else architecture
        if recipe.layerwise:  # whose form may give one row of logits for each member
            check_output(deepcopy(plain), sample, classes)
        self.template = recipe.trained_form(deepcopy(plain), sample).to(sample.device).eval()
        self._last: dict[Path, tuple[Weights, State]] = {}

    def tensors(self, checkpoint: Checkpoint) -> tuple[Weights, State]:
        if checkpoint.path not in self._last:  # by path, since a rank gets a new copy of a checkpoint with each task
            self._last.clear()
            self._last[checkpoint.path] = self._tensors(checkpoint)
        return self._last[checkpoint.path]

    def _tensors(self, checkpoint: Checkpoint) -> tuple[Weights, State]:
        contents = checkpoint.read()
        weights = _fit_contents(checkpoint.path, contents, self.template, self.architecture, self.classes)
        state = contents.state if type(self.recipe).kept_state is not Recipe.kept_state else {}
        return weights, tree_map_only(Tensor, lambda tensor: tensor.to(self.sample.device), state)

    def network(self, checkpoint: Checkpoint) -> nn.Module:
        network = deepcopy(self.template)
        network.load_state_dict(self.tensors(checkpoint)[0])
        return network

    def check(self, checkpoint: Checkpoint) -> None:
        self.tensors(checkpoint)  # outside `blaming`, as it names the file itself
        if not self.recipe.layerwise:
            with blaming(checkpoint.path):
                check_output(self.network(checkpoint), self.sample, self.classes)
