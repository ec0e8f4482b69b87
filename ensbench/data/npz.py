"""Data sets kept as one .npz file."""

from pathlib import Path

import numpy as np

from ensbench.data.archives import load_arrays
from ensbench.data.dataset import Dataset, Split
from ensbench.data.decoding import Decoding
from ensbench.data.images import ArrayImages
from ensbench.errors import EnsbenchError, reading

MOST_CLASSES, MOST_CHANNELS = 1_000_000, 64


def open_npz(path: Path) -> Dataset:
    with reading(path, "an .npz data set"), _open(path) as file:
        labels = {
            split: _labels(file[f"y_{split}"], f"y_{split}") for split in ("train", "test") if f"y_{split}" in file
        }
        if not labels:
            raise EnsbenchError(f"expected x_train, y_train, x_test and y_test, but found {', '.join(file.files)}")
        if "class_names" in file:
            classes = tuple(file["class_names"].astype(str).tolist())
        else:
            classes = tuple(map(str, range(max(labels.get("train", labels.get("test", ()))) + 1)))
        for split, numbers in labels.items():
            if numbers.max() >= len(classes):
                hint = ". The labels look 1-based: subtract 1" * bool(
                    numbers.min() == 1 and numbers.max() == len(classes)
                )
                raise EnsbenchError(
                    f"label {numbers.max()} in y_{split} is out of range for {len(classes)} classes{hint}"
                )

    def read(split: Split, _: Decoding) -> ArrayImages:
        with reading(path, "an .npz data set"), _open(path) as file:
            if f"x_{split}" not in file or split not in labels:
                raise EnsbenchError(f"needs both x_{split} and y_{split}")
            return ArrayImages(_pixels(file[f"x_{split}"], f"x_{split}", len(labels[split])), labels[split])

    return Dataset(path.stem, classes, read)


def _open(path: Path) -> np.lib.npyio.NpzFile:
    if isinstance(content := load_arrays(path), np.ndarray):
        raise EnsbenchError("holds one array, and not x_train, y_train, x_test and y_test")
    return content


def _labels(array: np.ndarray, key: str) -> np.ndarray:
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():  # one-hot
        array = array.argmax(1)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "biuf":
        raise EnsbenchError(f"{key} must hold one class number for each image, not {array.dtype} {array.shape}")
    wrong = ~((array >= 0) & (array < MOST_CLASSES) & (array == np.floor(array)))
    if wrong.any():
        raise EnsbenchError(
            f"label {array[wrong][0]} in {key} is out of range: expected an integer from 0 to {MOST_CLASSES - 1:,} "
            f"(the limit is {MOST_CLASSES:,} classes)"
        )
    return array.astype(np.int64)


def _pixels(array: np.ndarray, key: str, count: int) -> np.ndarray:
    if array.dtype != np.uint8:
        raise EnsbenchError(f"{key} must be uint8, from 0 to 255, not {array.dtype}")
    pixels = array[..., None] if array.ndim == 3 else array
    if pixels.ndim != 4 or 0 in pixels.shape[1:] or pixels.shape[1] <= 4 < pixels.shape[3]:
        raise EnsbenchError(f"{key} must be N×H×W×C (channels last) or N×H×W, not {array.shape}")
    if pixels.shape[3] > MOST_CHANNELS:
        raise EnsbenchError(
            f"{key} has shape {array.shape}, so {pixels.shape[3]} channels (channels last), "
            f"and the limit is {MOST_CHANNELS}"
        )
    if len(pixels) != count:
        raise EnsbenchError(f"{key} has {len(pixels)} images, but there are {count} labels")
    return np.ascontiguousarray(pixels)
