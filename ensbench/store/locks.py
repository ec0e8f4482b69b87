"""Locks that launches claim work with. The system frees a lock when its holder dies."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


def lock_directory(directory: Path) -> FileLock:
    """Held while a job chooses names in `directory` and writes them, so that two jobs never choose the same."""
    return FileLock(directory / ".lock")


@contextmanager
def claim_any(paths: Iterable[Path]) -> Iterator[bool]:
    """Hold the first of these locks that is free. Yields False, without waiting, if none is."""
    for path in paths:
        try:
            held = FileLock(path).acquire(blocking=False)
        except Timeout:
            continue
        with held:
            yield True
        return
    yield False
