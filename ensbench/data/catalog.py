"""From what a user types after `--dataset` to a data set."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
lazy import torchvision
lazy from sklearn.datasets import load_digits

from ensbench.data.dataset import Dataset, Split
from ensbench.data.decoding import Decoding
from ensbench.data.folders import list_splits, open_folders
from ensbench.data.images import ArrayImages, Images, balanced_subset
from ensbench.data.npz import open_npz
from ensbench.errors import EnsbenchError, choose, first_line
from ensbench.hashing import digest, stamp

DIGITS_TRAINING_SIZE = 600  # leaves 1,197 to test, enough to tell methods apart
TRAINING_SIZES = {"CIFAR10": 50_000, "CIFAR100": 50_000, "ImageNet": 1_281_167, "SVHN": 73_257, "FashionMNIST": 60_000}
TRAINING_SIZES["Digits"] = DIGITS_TRAINING_SIZE
NUMERALS = tuple("0123456789")


def open_dataset(spec: str, data_path: Path, train_size: int | None = None) -> Dataset:
    """A built-in name in any letter case, a folder of class folders, or an .npz file."""
    path = Path(spec).expanduser()
    if spec.lower() not in map(str.lower, BUILT_IN) and path.exists():
        dataset = open_folders(path, Path(os.path.normpath(path.absolute())).name) if path.is_dir() else open_npz(path)
    elif path.suffix or "/" in spec:
        raise EnsbenchError(f"{spec}: no such file or folder")
    else:
        name = choose(spec, BUILT_IN, "data set", ", a folder or an .npz file")
        dataset = BUILT_IN[name](name, data_path.expanduser())
    if train_size is None:
        return dataset

    def read(split: Split, decoding: Decoding) -> Images:
        images = dataset.read(split, decoding)
        return balanced_subset(images, train_size) if split == "train" else images

    return replace(dataset, read=read)


def describe_dataset(spec: str, data_path: Path) -> tuple[str, int, str]:
    """Its name, its training set's size, and a stamp that changes with its files. A built-in one need not be here."""
    if spec.lower() in map(str.lower, BUILT_IN):
        name = choose(spec, BUILT_IN, "data set")
        return name, TRAINING_SIZES[name], ""
    dataset, path = open_dataset(spec, data_path), Path(spec).expanduser()
    if path.is_dir():
        train, test = list_splits(path)
        return dataset.name, len(train), digest([(Path(file).parts[-3:], stamp(file)) for file in (*train, *test)])
    return dataset.name, len(dataset.train), stamp(path)


def own_dataset_stamp(spec: str) -> str:
    """The stamp of `describe_dataset`, without reading an .npz file's images."""
    path = Path(spec).expanduser()
    return describe_dataset(spec, Path())[2] if path.is_dir() else stamp(path)


def _digits(name: str, data_path: Path) -> Dataset:
    digits = load_digits()
    images = ArrayImages((digits.images * 255 / 16).round().astype(np.uint8)[..., None], digits.target.astype(np.int64))
    train, test = np.split(np.random.RandomState(0).permutation(len(images)), [DIGITS_TRAINING_SIZE])
    return Dataset(name, NUMERALS, lambda split, _: images.subset(train if split == "train" else test))


def _imagenet(name: str, data_path: Path) -> Dataset:
    for root in (data_path / "imagenet" / "raw-data", data_path):
        if (root / "val").is_dir():
            return replace(open_folders(root, name, stream=True, test_directory=root / "val"), mirror=True)
    raise EnsbenchError(f"{data_path}: ImageNet needs imagenet/raw-data/{{train,val}} or {{train,val}} here")


def _from_torchvision(name: str, data_path: Path, *, mirror: bool) -> Dataset:
    test = _download(name, data_path / name.lower(), "test")

    def read(split: Split, _: Decoding) -> ArrayImages:
        source = test if split == "test" else _download(name, data_path / name.lower(), split)
        pixels = np.asarray(source.data)
        pixels = pixels.transpose(0, 2, 3, 1) if name == "SVHN" else pixels.reshape(*pixels.shape[:3], -1)
        labels = source.labels if name == "SVHN" else source.targets
        return ArrayImages(np.ascontiguousarray(pixels), np.asarray(labels).astype(np.int64))

    return Dataset(name, tuple(getattr(test, "classes", NUMERALS)), read, mirror)


def _download(name: str, root: Path, split: Split) -> Any:
    which = {"split": split} if name == "SVHN" else {"train": split == "train"}
    load = partial(getattr(torchvision.datasets, name), root, **which)
    read_only = root.exists() and not os.access(root, os.W_OK)
    try:
        with nullcontext() if read_only else FileLock(root / ".download.lock"):  # one of many launches downloads
            try:
                return load()
            except RuntimeError:
                return load(download=True)
    except (OSError, RuntimeError) as problem:
        message = f"{root}: {name} is missing or damaged, and downloading it failed ({first_line(problem)})"
        raise EnsbenchError(message) from problem


BUILT_IN: dict[str, Callable[[str, Path], Dataset]] = {
    "CIFAR10": partial(_from_torchvision, mirror=True),
    "CIFAR100": partial(_from_torchvision, mirror=True),
    "ImageNet": _imagenet,
    "SVHN": partial(_from_torchvision, mirror=False),
    "FashionMNIST": partial(_from_torchvision, mirror=True),
    "Digits": _digits,
}
