"""Several processes against one, as whole commands; and what decoding photographs costs an evaluation."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks import plain_networks
from benchmarks.commands import whole_command
from benchmarks.sides import Side, Work
from ensbench import build_network
from ensbench.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from ensbench.engine.devices import CPU, worker_count
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.evaluate import evaluate

PHOTOGRAPHS, DISTINCT_PHOTOGRAPHS, NETWORKS = {"cpu": 64, "cuda": 12_800}, 128, 8
RANKS_TARGET = 1.8
RANK_CASES = {
    "two ranks, deepens, 3 VGG16BN, 5,000 images": ("deepens", "VGG16BN", 3, 5000),
    "two ranks, dropout, VGG16BN, 10,000 images": ("dropout", "VGG16BN", 1, 10_000),
}


def rank_seconds(method: str, model: str, networks: int, size: int) -> list[float]:
    """Of one rank, of two ranks, and of two one-rank commands at once.

    The last shows what the machine allows: a virtual machine's two cores may be one core's two threads.
    """
    with TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        side = Side(False, CPU, Path(folder))
        images = side.images(size)
        np.savez(side.folder / "CIFAR10.npz", x_test=images.pixels, y_test=images.labels)
        for number in range(networks):
            torch.save(side.network(model).state_dict(), side.folder / f"CIFAR10-{model}-{number}.pt")
        line = f"eval {method} --dataset CIFAR10.npz --models_dir . --cache_dir {{new}}"
        one, two = (
            whole_command(side.folder, f"{line}-{each} --devices {each}", OMP_NUM_THREADS="1")
            for each in ("cpu", "cpu,cpu")
        )
        works = one, two, lambda: [each.result() for each in [threads.submit(one), threads.submit(one)]]
        return [timeit(work, number=1) for work in works]


def shared_gpu(side: Side, model: str, members: int, epochs: int) -> Work:
    images = side.images(10_000)
    np.savez(side.folder / "noise.npz", x_train=images.pixels, y_train=images.labels)
    flags = f"--model {model} --members {members} --epochs {epochs} --devices {'cuda' if side.plain else 'auto'}"
    return whole_command(side.folder, f"train regular --dataset noise.npz {flags} --models_dir {{new}}")


def _save_photographs(folder: Path, size: int) -> None:
    """Of ImageNet's usual 500×375 pixels and 110 kB."""
    generator = np.random.default_rng(0)
    for number in range(size):
        path = folder / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= DISTINCT_PHOTOGRAPHS:
            path.hardlink_to(path.with_stem(str(number % DISTINCT_PHOTOGRAPHS)))
            continue
        coarse = Image.fromarray(generator.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((500, 375))
        grainy = np.asarray(coarse) + generator.normal(0, 16, (375, 500, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=91)


def photographs(side: Side, against: str) -> Work:
    """A deep ensemble of ResNet-50s on JPEG files, against decoding them for each network or having them decoded."""
    size, runs, data = PHOTOGRAPHS[side.device.type], count(), side.folder / "photographs"
    files = [side.folder / f"{number}.pt" for number in range(NETWORKS)]
    for file in files:
        torch.save({"state_dict": side.network("ResNet50", 224, class_count=2).state_dict()}, file)
    if side.plain and against == "memory":
        pixels = np.resize(np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8), (size, 224, 224, 3))
        np.savez(data := data.with_suffix(".npz"), x_test=pixels, y_test=np.arange(size) % 2)
    else:
        _save_photographs(data, size)

    def plain() -> object:
        torch.backends.cudnn.benchmark = True
        steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()
        images = datasets.ImageFolder(
            data, transforms.Compose([*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
        )
        workers = {"num_workers": worker_count(10), "pin_memory": True} if side.device.type == "cuda" else {}
        network = build_network("ResNet50", 2).to(side.device).eval()
        return plain_networks.deep_ensemble(
            network, files, DataLoader(images, 256, **workers), np.array(images.targets)
        )

    def ours() -> object:
        places = {
            "logs_dir": side.folder,
            "cache_dir": side.folder / f".cache{next(runs)}",
            "checkpoints": tuple(files),
        }
        how = {"model": "ResNet50", "repeats": 1, "devices": side.device.type, "precision": side.precision}
        return list(evaluate(EvalOptions(method="deepens", dataset=str(data), **places, **how)))

    return plain if side.plain and against == "loader" else ours
