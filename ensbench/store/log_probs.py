"""Ensembles' log-probs and their labels, under the protocol's names. Another experiment's are never replaced."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from ensbench.hashing import digest
from ensbench.store.cache import save_array
from ensbench.store.locks import lock_directory

EXPERIMENTS = "experiments"


class LogProbWriter:
    """Holds one evaluation's arrays in a temporary file, since their directory depends on all of them."""

    def __init__(self, directory: Path, spool: IO[bytes]) -> None:
        self.directory, self._spool = directory, spool
        self._digests: dict[str, str] = {}  # by file name

    def add_array(self, stem: str, array: np.ndarray) -> None:
        np.save(self._spool, array)
        self._digests[f"{stem}.npy"] = digest(array)

    def save_arrays(
        self, labels_stem: str, labels: np.ndarray, experiment_id: str, replaceable: dict[str, str]
    ) -> dict[str, str]:
        """Returns the digests of the log-probs, by their paths relative to `directory`.

        `replaceable` is that result of an earlier run of this experiment. Where any other content has one of the
        names, all files go to `experiments/{experiment_id}/`.
        """
        expected = self._digests | {f"{labels_stem}.npy": digest(labels)}

        def is_free(subdirectory: Path) -> bool:
            return all(
                _read_digest(self.directory / subdirectory / name)
                in (None, own, replaceable.get(str(subdirectory / name)))
                for name, own in expected.items()
            )

        with lock_directory(self.directory):
            stored = (path.relative_to(self.directory) for path in self.directory.glob(f"{EXPERIMENTS}/*/*.npy"))
            previous = [path.parent for path in stored if str(path) in replaceable][:1]
            subdirectory = next(filter(is_free, [*previous, Path()]), Path(EXPERIMENTS, experiment_id))
            self._spool.seek(0)
            for name in self._digests:
                save_array(self.directory / subdirectory, name.removesuffix(".npy"), np.load(self._spool))
            save_array(self.directory / subdirectory, labels_stem, labels)
        return {str(subdirectory / name): own for name, own in self._digests.items()}


@contextmanager
def open_log_prob_writer(directory: Path) -> Iterator[LogProbWriter]:
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=directory) as spool:
        yield LogProbWriter(directory, spool)


def _read_digest(path: Path) -> str | None:
    """None for a file that is missing or truncated, and so holds no result."""
    try:
        return digest(np.load(path, mmap_mode="r"))
    except FileNotFoundError, EOFError, ValueError:
        return None
