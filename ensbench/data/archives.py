"""Zips and NumPy's files, opened without unpickling anything, or unpacking more than a limit."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import ZipInfo

import numpy as np

from ensbench.errors import EnsbenchError

MOST_ARRAY_BYTES = 64 * 10**9  # a hundred members' log-probs on ImageNet are 20 GB


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise EnsbenchError(f"would unpack to {size / 1e9:,.2f} GB, and the limit is {limit / 1e9:g} GB")


def check_entries(entries: Iterable[ZipInfo], limit: int = MOST_ARRAY_BYTES) -> None:
    """No reader goes past the size that an entry declares."""
    check_size(sum(entry.file_size for entry in entries), limit)


def load_arrays(path: Path) -> Any:
    """An .npy file, mapped; or an .npz file, whose arrays are read on use."""
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):  # or NumPy would advise unpickling it
            raise EnsbenchError("is damaged, or is not a NumPy file")
    content = np.load(path, mmap_mode="r")
    if not isinstance(content, np.ndarray):
        check_entries(content.zip.infolist())
    return content
