"""Data sets kept as one folder of image files for each class."""

import os
from bisect import insort
from pathlib import Path

import numpy as np

from ensbench.data.dataset import Dataset, Split
from ensbench.data.decoding import TORCHVISION_DECODING, Decoding
from ensbench.data.imagenet_labels import VALIDATION_IMAGE, read_validation_labels
from ensbench.data.images import ArrayImages, FileImages, Images
from ensbench.errors import EnsbenchError
from ensbench.terminal import counted, say

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".avif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
# Images of one size within these limits are decoded once and kept in memory; all others are streamed.
LARGEST_SMALL_SIDE, MOST_BYTES_IN_MEMORY = 128, 4 << 30


def open_folders(root: Path, name: str, *, stream: bool = False, test_directory: Path | None = None) -> Dataset:
    folders, classes = _layout(root, test_directory)

    def read(split: Split, decoding: Decoding) -> Images:
        images = FileImages(*_list_images(folders[split], classes), decoding)
        return images if stream else _in_memory_if_small(images)

    # Published ImageNet results, and the networks behind them, decode as torchvision does.
    return Dataset(name, classes, read, decoding=TORCHVISION_DECODING if name.lower() == "imagenet" else Decoding())


def list_splits(root: Path) -> list[list[str]]:
    """The training and the test files, with none decoded."""
    folders, classes = _layout(root)
    return [_list_images(folder, classes)[0].tolist() for folder in folders.values()]


def _layout(root: Path, test_directory: Path | None = None) -> tuple[dict[str, Path], tuple[str, ...]]:
    folders = {"train": root / "train", "test": test_directory or _select_test_directory(root)}
    if not any(folder.is_dir() for folder in folders.values()):  # nothing but a test set's classes
        folders["test"] = root
    classes = _class_names(folders["train"]) or tuple(
        sorted({*_class_names(folders["test"]), *_label_loose_images(folders["test"])[1]})
    )
    if not classes:
        raise EnsbenchError(f"{root}: expected train/ and test/ (or val/), each with one folder for each class")
    return folders, classes


def _select_test_directory(root: Path) -> Path:
    """test/, unless there is a val/ and test/ is unlabelled: flat, or with a placeholder class such as unknown/."""
    test, validation = root / "test", root / "val"
    test_classes = set(_class_names(test))
    known_classes = _class_names(root / "train") or _class_names(validation)
    is_labelled = len(test_classes) > 1 or not test_classes.isdisjoint(known_classes)
    return test if is_labelled or (test.is_dir() and not validation.is_dir()) else validation


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _class_names(folder: Path) -> tuple[str, ...]:
    """In plain string order, as torchvision numbers them."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return tuple(sorted(entry.name for entry in entries if entry.is_dir() and _is_visible(entry.name)))


def _is_image(name: str) -> bool:
    return _is_visible(name) and name.lower().endswith(SUFFIXES)


def _list_loose_images(directory: Path) -> list[str]:
    """The names of the images that are in no class directory."""
    return sorted(filter(_is_image, next(os.walk(directory), ("", [], []))[2]))


def _label_loose_images(directory: Path) -> tuple[dict[str, str], set[str]]:
    """The class of each one that is an ImageNet validation image, and all classes of the labels file."""
    if names := set(filter(VALIDATION_IMAGE.match, _list_loose_images(directory))):
        names -= {path.name for path in directory.glob("*/*")}  # which were copied into their class directories
    return read_validation_labels(directory, sorted(names)) if names else ({}, set())


def _list_images(directory: Path, classes: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Paths and labels, by class and then by name."""
    paths_by_class: dict[str, list[str]] = {name: [] for name in _class_names(directory)}
    other_files: list[str] = []
    for class_name, paths in paths_by_class.items():
        for parent, children, names in os.walk(directory / class_name, followlinks=True):
            children[:] = sorted(filter(_is_visible, children))
            for name in sorted(filter(_is_visible, names)):
                (paths if _is_image(name) else other_files).append(f"{parent}/{name}")
    loose_classes = _label_loose_images(directory)[0]
    for name, class_name in loose_classes.items():
        insort(paths_by_class.setdefault(class_name, []), str(directory / name), key=os.path.basename)
    class_indices = {name: index for index, name in enumerate(classes)}
    if unknown_classes := sorted(paths_by_class.keys() - class_indices.keys()):
        raise EnsbenchError(f"{directory / unknown_classes[0]}: this class has no folder under train/")
    examples = [(path, index) for name, index in class_indices.items() for path in paths_by_class.get(name, ())]
    if other_files:
        say(f"ignored {counted(len(other_files), 'file')} without an image's suffix, such as {other_files[0]}")
    if not examples:
        raise EnsbenchError(f"{directory}: found no images in class folders; expected {directory.name}/CLASS/IMAGE")
    if unlabelled := [name for name in _list_loose_images(directory) if name not in loose_classes]:
        say(f"ignored {counted(len(unlabelled), 'image')} in no class directory, such as {directory / unlabelled[0]}")
    return np.array([path for path, _ in examples]), np.array([label for _, label in examples], np.int64)


def _in_memory_if_small(images: FileImages) -> Images:
    (width, height), *others = set(images.sample_sizes())
    if others or max(width, height) > LARGEST_SMALL_SIDE or len(images) * width * height * 3 > MOST_BYTES_IN_MEMORY:
        return images
    pixels = np.empty((len(images), height, width, 3), np.uint8)
    grey = True
    for index, row in enumerate(pixels):
        picture = images.picture(index)
        if picture.size != (width, height):
            return images
        row[:] = np.asarray(picture)
        grey = grey and bool((row == row[..., :1]).all())
    return ArrayImages(pixels[..., :1].copy() if grey else pixels, images.labels)
