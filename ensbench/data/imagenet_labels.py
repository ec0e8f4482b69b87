"""The labels of ImageNet's validation images, which are published in one directory and without class names."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
lazy import pandas as pd
lazy from scipy.io import loadmat

from ensbench.errors import EnsbenchError, reading

VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_(\d+)")
MAX_SEARCH_DEPTH = 4  # Kaggle's archive has its labels four levels above val/


def _read_kaggle_solution(path: Path) -> dict[int, str]:
    table = pd.read_csv(path)
    numbers = table["ImageId"].str.extract(VALIDATION_IMAGE, expand=False).astype(int)
    return dict(zip(numbers, table["PredictionString"].str.split().str[0], strict=True))


def _read_devkit(path: Path) -> dict[int, str]:
    """Its class ids are not in the order of the synsets' names, so meta.mat must translate them."""
    with (
        reading(path.with_name("meta.mat"), "the devkit's list of synsets"),
        path.with_name("meta.mat").open("rb") as file,
    ):
        synsets = loadmat(file, squeeze_me=True)["synsets"]
        names = dict(zip(synsets["ILSVRC2012_ID"], synsets["WNID"], strict=True))
    return {number: str(names[class_id]) for number, class_id in enumerate(np.loadtxt(path, int, ndmin=1), 1)}


def _read_synset_list(path: Path) -> dict[int, str]:
    return dict(enumerate(path.read_text("utf-8-sig").split(), 1))


LABEL_READERS: dict[str, Callable[[Path], dict[int, str]]] = {
    "LOC_val_solution.csv": _read_kaggle_solution,
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": _read_devkit,
    "imagenet_2012_validation_synset_labels.txt": _read_synset_list,
    "ILSVRC2012_validation_ground_truth.txt": _read_devkit,
}


def read_validation_labels(directory: Path, file_names: list[str]) -> tuple[dict[str, str], set[str]]:
    """The synset of each of `file_names`, and all synsets, from a labels file in or above `directory`."""
    search_directories = [directory.absolute(), *directory.absolute().parents[:MAX_SEARCH_DEPTH]]
    candidates = ((parent / name, reader) for name, reader in LABEL_READERS.items() for parent in search_directories)
    for path, reader in candidates:
        if path.is_file():
            with reading(path, "ImageNet's validation labels"):
                synsets = reader(path)
                return {name: _get_synset(name, synsets) for name in file_names}, set(synsets.values())
    raise EnsbenchError(
        f"{directory}: {file_names[0]} is not in a class directory, and no labels file was found. Put the unpacked "
        f"ILSVRC2012_devkit_t12/ or Kaggle's LOC_val_solution.csv in {directory.parent}, or move each image into "
        f"{directory.name}/SYNSET/"
    )


def _get_synset(file_name: str, synsets: dict[int, str]) -> str:
    match = VALIDATION_IMAGE.match(file_name)
    if not match or int(match[1]) not in synsets:
        raise EnsbenchError(f"has {len(synsets):,} labels, and none for {file_name}")
    return synsets[int(match[1])]
