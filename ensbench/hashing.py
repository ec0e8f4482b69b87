"""Digests of content, and the seeds derived from them. Both are the same on every machine."""

import hashlib
import json
from pathlib import Path

import numpy as np


def digest(*parts: object) -> str:
    """128 bits, in hex, that identify a sequence of arrays and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True, default=str).encode() + b"\n")
    return hasher.hexdigest()[:32]


def file_digest(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def stamp(path: Path | str) -> str:
    """Changes when a file is written, and costs no reading. Unlike a digest, it differs for a copy."""
    status = Path(path).stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def derive_seed(*parts: int | str) -> int:
    """A 60-bit seed. Hashing, unlike seed + member, never gives (1, 2) the stream of (2, 1)."""
    return int(digest(*parts)[:15], 16)
