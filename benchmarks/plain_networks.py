"""Prediction and training the slow, obvious way, as the paper's code goes about them: baseline and oracle.

Each image passes through PIL and torchvision by itself; networks run eagerly, in float32 and NCHW.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks import plain_scoring


class Pictures(Dataset):
    def __init__(
        self, pixels: np.ndarray, labels: np.ndarray, mean: Sequence[float], std: Sequence[float], augment: bool = False
    ) -> None:
        moves = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()] if augment else []
        self.transform = transforms.Compose([*moves, transforms.ToTensor(), transforms.Normalize(mean, std)])
        self.pixels, self.labels = pixels, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


@torch.no_grad()
def predict(network: nn.Module, loader: Iterable, *, dropout: bool = False) -> np.ndarray:
    device = next(network.parameters()).device
    for layer in network.eval().modules():
        if dropout and isinstance(layer, nn.Dropout):
            layer.train()
    return np.vstack([network(images.to(device)).log_softmax(1).cpu().numpy() for images, _ in loader])


def deep_ensemble(network: nn.Module, files: Sequence[Path], loader: DataLoader, labels: np.ndarray) -> pd.DataFrame:
    """One repeat, in the order of `files`."""
    members = []
    for file in files:
        network.load_state_dict(torch.load(file)["state_dict"])
        members.append(predict(network, loader))
    return plain_scoring.curve(members, labels)


def mc_dropout(network: nn.Module, file: Path, loader: DataLoader, labels: np.ndarray, samples: int) -> pd.DataFrame:
    network.load_state_dict(torch.load(file)["state_dict"])
    return plain_scoring.curve([predict(network, loader, dropout=True) for _ in range(samples)], labels)


def train_epoch(network: nn.Module, loader: Iterable, optimizer: torch.optim.Optimizer) -> float:
    device, total = next(network.train().parameters()).device, 0.0
    for images, labels in loader:
        loss = nn.functional.cross_entropy(network(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(labels)
    return total
