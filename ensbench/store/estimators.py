"""Saved estimators: tensors and plain values, under the estimator's name and a format version."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ensbench import __version__
from ensbench.data.tensors import load_tensors
from ensbench.errors import EnsbenchError, reading
from ensbench.store.checkpoints import save_tensors
from ensbench.store.files import check_format

FORMAT_VERSION = 1


def save_estimator(path: Path | str, estimator: str, content: dict[str, Any]) -> None:
    header = {"estimator": estimator, "format_version": FORMAT_VERSION, "package_version": __version__}
    save_tensors(Path(path).expanduser(), header | content, sole_writer=False)


@contextmanager
def open_estimator(path: Path | str, estimator: str) -> Iterator[dict[str, Any]]:
    """Yields the content. Whatever fails while it is being used is blamed on the file."""
    with reading(path, f"a saved {estimator}"):
        content = load_tensors(Path(path).expanduser(), strict=True)
        if not isinstance(content, dict) or content.get("estimator") != estimator:
            raise EnsbenchError(f"is not a saved {estimator}")
        check_format(content["format_version"], FORMAT_VERSION)
        yield content
