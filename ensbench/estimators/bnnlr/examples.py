"""Labelled logits, checked once."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ensbench.errors import EnsbenchError
from ensbench.hashing import digest
from ensbench.scoring.inputs import Kind, as_array, as_labels, as_logits

HELD_OUT, FEWEST = 0.2, 10


@dataclass(frozen=True)
class Style:
    """How predictions were given. Later ones are read alike wherever their values leave any doubt."""

    kind: Kind
    one_column: bool  # a binary classifier's single score

    def read(self, predictions: Any, kind: str | None) -> tuple[np.ndarray, Kind]:
        array = as_array(predictions, "predictions")
        if array.shape[1:] in ((), (1,)) and not self.one_column:
            raise EnsbenchError("predictions must have shape [examples, classes]; for one example, give logits[None]")
        if kind in (None, "auto") and array.ndim and array.size and array.min() >= 0 and array.max() <= 1:
            rows = array.reshape(len(array), -1)
            sums_to_one = rows.shape[1] > 1 and np.allclose(rows.sum(1), 1)
            if self.kind == "probs" or (len(rows) < FEWEST and rows.shape[1] <= 2 and not sums_to_one):
                kind = self.kind
        elif kind in (None, "auto") and self.one_column and self.kind == "logits" and array.shape[1:] in ((), (1,)):
            kind = self.kind  # these may all be positive
        return as_logits(array, kind)


@dataclass(frozen=True, eq=False)
class Examples:
    logits: np.ndarray  # [examples, classes]
    labels: np.ndarray
    style: Style

    @classmethod
    def of(cls, predictions: Any, labels: Any, kind: str | None) -> Self:
        array = as_array(predictions, "predictions")
        logits, found = as_logits(array, kind)
        return cls(logits, as_labels(labels, *logits.shape), Style(found, array.size == len(logits)))

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def digest(self) -> str:
        return digest(self.logits.astype(np.float32, copy=False), self.labels.astype(np.int64))

    @cached_property
    def parts(self) -> tuple[Self, Self]:
        """80% to fit on and 20% to choose M on. No seed changes them, so that all runs are validated alike."""
        if len(self) < FEWEST:
            raise EnsbenchError(f"calibration needs at least {FEWEST} examples, not {len(self)}")
        order = np.random.default_rng(0).permutation(len(self))
        held, kept = (np.sort(rows) for rows in np.split(order, [round(HELD_OUT * len(self))]))
        return self._subset(kept), self._subset(held)

    def include(self, fitted_on: str) -> bool:
        """Whether that is the digest of these examples, or of their 80%."""
        return fitted_on == self.digest or (len(self) >= FEWEST and fitted_on == self.parts[0].digest)

    def shared_with(self, other: Self) -> int:
        """How many examples both have; 0 if their predictions are so coarse that rows repeat by chance."""
        own, others = self._distinct, other._distinct
        return len(own & others) if len(own) >= 0.99 * len(self) and len(others) >= 0.99 * len(other) else 0

    @cached_property
    def _distinct(self) -> set[int]:
        rows = (row.astype(np.float32).tobytes() for row in self.logits)
        return set(map(hash, zip(rows, self.labels.tolist(), strict=True)))

    def _subset(self, rows: np.ndarray) -> Self:
        return replace(self, logits=self.logits[rows], labels=self.labels[rows])
