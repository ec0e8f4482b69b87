"""The prediction cache: final log-probs under the protocol's names, and members' under their keys."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from ensbench.data.tensors import write_tensors
from ensbench.store.eviction import ENTRIES, evict
from ensbench.store.files import atomic_write


@dataclass(frozen=True)
class MemberPrediction:
    log_probs: np.ndarray
    seconds: float  # what it took when it was computed, so that a logged cost does not depend on the cache
    precision: str
    fallback_reason: str  # why a faster precision was rejected, if one was


def save_array(folder: Path, name: str, array: np.ndarray) -> Path:
    with atomic_write(folder / f"{name}.npy", durable=False) as file:
        np.save(file, array)
    return folder / f"{name}.npy"


class Cache:
    """Entries under `members/` can be computed again, and are evicted, least recently used first."""

    def __init__(self, folder: Path, gigabytes: float) -> None:
        self.entries, self.limit = folder / ENTRIES, gigabytes * 1e9
        self.used = evict(folder, self.limit) if gigabytes else 0

    def has_member(self, key: str) -> bool:
        return (self.entries / f"{key}.npz").exists()

    def load_member(self, key: str) -> MemberPrediction | None:
        def read(file: BinaryIO) -> MemberPrediction:
            with np.load(file) as arrays:  # a zip, whose checksum shows any damage
                scalars = (arrays[name].item() for name in ("seconds", "precision", "fallback_reason"))
                return MemberPrediction(arrays["log_probs"], *scalars)

        return self._load(f"{key}.npz", read)

    def save_member(self, key: str, member: MemberPrediction) -> None:
        self._save(f"{key}.npz", lambda file: np.savez(file, **vars(member)))

    def state(self, key: str, compute: Callable[[], dict[str, Any]], device: torch.device) -> dict[str, Any]:
        """The result of a method's `prepare`, `prepare_member` or `tune` step."""
        state = self._load(f"{key}.pt", lambda file: torch.load(file, map_location=device, weights_only=True))
        if state is None:
            state = compute()
            self._save(f"{key}.pt", lambda file: write_tensors(state, file))
        return state

    def _load[T](self, name: str, read: Callable[[BinaryIO], T]) -> T | None:
        if not self.limit:
            return None
        try:
            with (self.entries / name).open("rb") as file:
                entry = read(file)
        except Exception:  # missing, evicted by another job, or damaged
            return None
        with suppress(OSError):
            os.utime(self.entries / name)
        return entry

    def _save(self, name: str, write: Callable[[BinaryIO], None]) -> None:
        if self.limit:
            with atomic_write(self.entries / name, durable=False) as file:
                write(file)
                self.used += file.tell()
            if self.used > self.limit:
                self.used = evict(self.entries.parent, self.limit)
