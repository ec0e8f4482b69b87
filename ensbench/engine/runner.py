"""Turn a network into a fast function from images to log-probs, on one device and at one precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, fx, nn

from ensbench.engine.precision import autocast, storage_type
from ensbench.engine.prediction import Batch, Predictor
from ensbench.engine.seeding import seeded, trying
from ensbench.errors import first_line
from ensbench.hashing import derive_seed
from ensbench.nets.folding import Folded
from ensbench.nets.fusion import fuse
from ensbench.nets.tracing import split_at_first_random, trace
from ensbench.nets.trial import adopt_fastest_layout, in_layout, logits_of
from ensbench.terminal import say

# On the CPU, a batch is cut so that its largest activation stays within the last-level cache.
CACHE_BYTES, FEWEST_IN_CHUNK = 8 << 20, 4
WIDENING = 20  # a typical ratio of the largest activation to the image, for networks that cannot be traced


@cache  # once, not for each member
def _log_unfused(network_name: str, reason: str) -> None:
    say(f"  {network_name} runs without layer fusion ({reason})")


@dataclass(frozen=True, eq=False)
class FastNetwork:
    """Images to log-probs [batch, classes]."""

    module: nn.Module
    layout: torch.memory_format
    chunk: int
    precision: str

    def __call__(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.precision):
            # Copied, because other members read these images and a network may write to its input.
            parts = (in_layout(part, self.layout) for part in images.split(self.chunk))
            logits = [logits_of(self.module(part)) for part in parts]
        return torch.cat(logits).float().log_softmax(-1)

    def refresh(self) -> None:
        """Follow a change of the original network's weights."""
        for layer in self.module.children():
            if isinstance(layer, Folded):
                layer.refresh()


@dataclass(frozen=True, eq=False)
class Runner:
    sample: Tensor  # a few real images, on the device
    precision: str = "float32"
    batch_size: int = 256
    shrunk: int = 1  # by what factor, since memory ran out

    @property
    def device(self) -> torch.device:
        return self.sample.device

    def adopt_layout(self, network: nn.Module) -> torch.memory_format:
        if (self.device.type, self.precision) == ("cuda", "float32"):  # only tensor cores gain from channels-last
            return torch.contiguous_format
        return adopt_fastest_layout(network, self.sample)

    def fixed(self, network: nn.Module) -> FastNetwork:
        """For a network that draws no random numbers."""
        layout = self.adopt_layout(network)
        graph = self.fused(network, layout)
        return FastNetwork(network if graph is None else graph, layout, self._chunk(graph), self.precision)

    def noisy(self, network: nn.Module, seeds: Sequence[int]) -> Predictor:
        """For a network that draws as it runs: one member a seed. Layers before the first draw run once for all."""
        layout = self.adopt_layout(network)
        graph = self.fused(network, layout)
        fixed, rest = (lambda images: (images,), network) if graph is None else split_at_first_random(graph)

        def draw(shared: tuple, seed: int) -> Tensor:
            with seeded(self.device, seed):
                return logits_of(rest(*(value.clone() if isinstance(value, Tensor) else value for value in shared)))

        def log_probs(batch: Batch) -> Tensor:
            logits = []
            with autocast(self.device, self.precision):
                for block, images in batch.blocks():
                    shared = fixed(in_layout(images, layout))
                    logits.append(torch.stack([draw(shared, derive_seed(seed, block)) for seed in seeds]))
            return torch.cat(logits, 1).float().log_softmax(-1)

        return log_probs

    @torch.no_grad()
    def fused(self, network: nn.Module, layout: torch.memory_format) -> fx.GraphModule | None:
        """The network with its layers merged, or None if that fails or gives another output on the sample."""
        sample = in_layout(self.sample, layout)
        try:
            graph = fuse(trace(network, sample), self.device, torch.float32)
            outputs = []
            for run in (network, graph):
                with trying(self.device):
                    outputs.append(logits_of(run(sample.clone())))
            if not (outputs[0] - outputs[1]).abs().max() <= 1e-4 * outputs[0].abs().max():
                _log_unfused(type(network).__name__, "fusion changes its output")
                return None
            if storage_type(self.precision) != torch.float32:
                graph = fuse(trace(network, sample), self.device, storage_type(self.precision))
                with autocast(self.device, self.precision):
                    graph(sample.clone())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # tracing runs a user's code on stand-ins for tensors, which can fail in any way
            _log_unfused(type(network).__name__, f"{type(error).__name__}: {first_line(error)}")
            return None
        return graph

    def _chunk(self, graph: fx.GraphModule | None) -> int:
        if self.device.type != "cpu":
            return self.batch_size
        shapes = [node.meta.get("shape") for node in graph.graph.nodes] if graph is not None else []
        largest = max((shape.numel() for shape in shapes if shape is not None), default=WIDENING * self.sample.numel())
        fitting = CACHE_BYTES * len(self.sample) // (largest * storage_type(self.precision).itemsize)
        return min(max(1 << (max(fitting, 1).bit_length() - 1), FEWEST_IN_CHUNK), self.batch_size)
