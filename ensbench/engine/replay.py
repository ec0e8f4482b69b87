"""Record a training step's forward and backward passes as a CUDA graph, and replay it.

On small images a GPU finishes each kernel before Python can launch the next. A replay runs no Python at all, so it is
used only where we know that the Python does the same at every step.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ensbench.data.feed import Feed
from ensbench.engine.recipe import Recipe

KNOWN_MODULES = ("torch.nn.modules.", "torchvision.models.resnet", "ensbench.")
MOST_PIXELS = 1 << 19  # in a batch. Larger ones keep a GPU busy, and a graph would hold their activations twice.
STEPS_BEFORE_RECORDING = 2  # in which cuDNN times its algorithms, which it cannot do while recorded


def is_replayable(network: nn.Module, recipe: Recipe, feed: Feed) -> bool:
    height, width = feed.preprocessing.size
    return (
        feed.device.type == "cuda"
        and recipe.batch_size * height * width <= MOST_PIXELS
        and type(recipe).loss.__module__.startswith("ensbench.")
        and runs_alike_each_step(network)
    )


def runs_alike_each_step(network: nn.Module) -> bool:
    return all(map(_is_known, network.modules()))


def _is_known(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    counts_batches = getattr(module, "momentum", 0) is None  # which batch norm reads back from the GPU
    known = type(module).__module__.startswith(KNOWN_MODULES) and "forward" not in vars(module)
    return known and not any(hooks) and not counts_batches


class Replay:
    """`losses` gives the loss to report and the one to differentiate."""

    def __init__(self, losses: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], network: nn.Module) -> None:
        self.losses, self.parameters = losses, [each for each in network.parameters() if each.requires_grad]
        self.graph = torch.cuda.CUDAGraph()
        self.batch: tuple[Tensor, Tensor] | None = None
        self.steps = 0

    def backward(self, images: Tensor, labels: Tensor) -> Tensor | None:
        """Sets the gradients and returns the loss, or returns None for a step that must run in the usual way."""
        self.batch = self.batch or (images.clone(), labels.clone())
        if images.shape != self.batch[0].shape:
            return None
        self.steps += 1
        if self.steps <= STEPS_BEFORE_RECORDING:
            return None
        if self.steps == STEPS_BEFORE_RECORDING + 1:
            # thread_local, because a data loader's thread may be pinning memory meanwhile.
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.loss, scaled = self.losses(*self.batch)
                scaled.backward()
            self.gradients = [parameter.grad for parameter in self.parameters]
        self.batch[0].copy_(images)
        self.batch[1].copy_(labels)
        self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return self.loss
