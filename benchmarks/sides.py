"""What both sides of a job are given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import plain_networks
from ensbench import build_network
from ensbench.data.images import ArrayImages
from ensbench.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from ensbench.engine.devices import worker_count
from ensbench.nets.norms import estimate_norms

Work = Callable[[], object]
PREPROCESSING = Preprocessing((32, 32), IMAGENET_MEAN, IMAGENET_STD, flip=True)


@dataclass(frozen=True)
class Side:
    plain: bool
    device: torch.device
    folder: Path
    precision: str = "auto"  # of our evaluation; the plain side keeps PyTorch's defaults

    def images(self, on_cpu: int, pixels: int = 32) -> ArrayImages:
        """Noise, which costs what photographs cost. A GPU gets a whole CIFAR test set."""
        size, generator = on_cpu if self.device.type == "cpu" else 10_000, np.random.default_rng(0)
        return ArrayImages(
            generator.integers(256, size=(size, pixels, pixels, 3), dtype=np.uint8), np.arange(size) % 10
        )

    def loader(self, images: ArrayImages, *, training: bool = False) -> DataLoader:
        torch.backends.cudnn.benchmark = True
        pictures = plain_networks.Pictures(images.pixels, images.labels, IMAGENET_MEAN, IMAGENET_STD, training)
        # On the CPU, workers would only take cores from the network.
        workers = {"num_workers": worker_count(10), "pin_memory": True}
        loading = workers if self.device.type == "cuda" else {}
        return DataLoader(pictures, 128 if training else 256, training, **loading)

    def network(self, model: str, pixels: int = 32, class_count: int = 10) -> torch.nn.Module:
        """On a GPU its batch norm is fitted, as a trained network's is: otherwise activations overflow float16."""
        network = build_network(model, class_count).to(self.device).eval()
        if self.device.type == "cuda":
            estimate_norms(network, [torch.randn(64, 3, pixels, pixels, device=self.device)])
        return network
