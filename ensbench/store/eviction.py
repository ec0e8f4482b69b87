"""What a cache folder holds, and how it is kept small. Other jobs may be reading, writing and evicting meanwhile."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ENTRIES = "members"
SECONDS_TILL_ABANDONED = 3600  # a temporary file that has not grown for so long was a killed job's


class File(NamedTuple):
    last_used: int
    size: int
    path: Path


def contents(folder: Path) -> dict[str, list[File]]:
    return {
        "members' predictions": _files(folder / ENTRIES, "*.npz"),
        "prepared and tuned states": _files(folder / ENTRIES, "*.pt"),
        "ensembles' log-probs": _files(folder, "**/*.npy"),
        "unfinished writes": _temporary(folder),
    }


def evict(folder: Path, limit: float) -> int:
    """Delete the least recently used entries until the rest fit in `limit` bytes, and return their size."""
    for file in _temporary(folder):
        if time.time() - file.last_used / 1e9 > SECONDS_TILL_ABANDONED:
            file.path.unlink(missing_ok=True)
    entries = sorted(file for file in _files(folder / ENTRIES, "?" * 32 + ".*") if file.path.suffix in (".npz", ".pt"))
    used = sum(file.size for file in entries)
    for file in entries:
        if used <= limit:
            break
        file.path.unlink(missing_ok=True)
        used -= file.size
    return used


def _temporary(folder: Path) -> list[File]:
    return [file for place in (folder, folder / ENTRIES) for file in _files(place, f".{'[0-9a-f]' * 16}.tmp")]


def _files(folder: Path, pattern: str) -> list[File]:
    found = []
    for path in folder.glob(pattern):
        with suppress(FileNotFoundError):
            status = path.stat()
            found.append(File(status.st_mtime_ns, status.st_size, path))
    return found
