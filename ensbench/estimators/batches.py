"""An estimator's data, from a DataLoader or from a pair of arrays, as batches on its device."""

from collections.abc import Iterable, Iterator, Sized
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from ensbench.errors import EnsbenchError
from ensbench.nets.stacked import tile
from ensbench.scoring.inputs import as_array

PARTS = ("inputs", "targets")
INPUTS_IN_PASS = 1 << 19
BATCH = 100  # of arrays; a loader has its own
VALUES_IN_BULK, FEWEST_HELD_OUT = 1 << 14, 30
MIXED_WITH_BOOLEANS = ({*"bf"}, {*"bi"}, {*"bfi"})  # which pandas would hand over as objects
Batch = tuple[Tensor, Tensor]


def as_tensor(values: Any, like: Tensor, what: str) -> Tensor:
    """On the device of `like`, and of its type unless it holds whole numbers, such as classes or tokens."""
    if not isinstance(values, Tensor):
        if hasattr(values, "columns") and {each.kind for each in values.dtypes} in MIXED_WITH_BOOLEANS:
            values = values.astype(float)
        values = torch.from_numpy(np.array(as_array(values, what), order="C"))
    if not values.ndim or not len(values):
        raise EnsbenchError(f"{what} must have at least one row")
    if not values.sum().isfinite() and not (finite := values.isfinite()).all():  # the sum is the quicker test
        raise EnsbenchError(f"{what} hold NaN or infinity, in row {int(finite.logical_not().nonzero()[0, 0])}")
    return values.detach().to(like.device, like.dtype if values.is_floating_point() else None)


def column_names(values: Any) -> list[str] | None:
    """A data frame's."""
    return [str(name) for name in values.columns] if hasattr(values, "columns") else None


class Batches:
    """Shuffling draws from torch's global stream, as a DataLoader's does."""

    def __init__(self, data: Any, like: Tensor, what: str = "train_loader", *, floats: bool = False) -> None:
        self.like, self.what, self.floats, self.loader, self.arrays = like, what, floats, data, None
        self.columns: list[str] | None = None
        if isinstance(data, tuple | list) and len(data) == 2 and all(hasattr(part, "shape") for part in data):
            self.arrays, self.columns = self._checked(data, "the"), column_names(data[0])
            self.first, self.examples = (self.arrays[0][:BATCH], self.arrays[1][:BATCH]), len(self.arrays[0])
            return
        if isinstance(data, Iterator | Tensor | np.ndarray) or not hasattr(data, "__iter__"):
            raise EnsbenchError(f"{what} must be a DataLoader, a list of batches or a pair of arrays (X, y)")
        if (first := next(iter(data), None)) is None:
            raise EnsbenchError(f"{what} gives no batches")
        self.first, rows = self._checked(first), self._rows()
        self.examples = len(rows) if isinstance(rows, Sized) else sum(len(x) for x, _ in self)

    def _rows(self) -> Any:
        """A DataLoader's sampler, where that tells its examples."""
        loader = self.loader
        plain = isinstance(loader, DataLoader) and loader.batch_size and not isinstance(loader.dataset, IterableDataset)
        return loader.sampler if plain else None

    def _checked(self, batch: Any, whose: str = "a batch's") -> Batch:
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            raise EnsbenchError(f"{self.what} must give pairs of inputs and targets")
        x, y = (as_tensor(batch[place], self.like, f"{self.what}: {whose} {name}") for place, name in enumerate(PARTS))
        if len(x) != len(y):
            raise EnsbenchError(f"{self.what} has {len(y)} targets for {len(x)} inputs")
        return (x.to(self.like) if self.floats else x), y

    def __len__(self) -> int:
        """Batches in an epoch."""
        return ceil(self.examples / len(self.first[0]))

    def __iter__(self) -> Iterator[Batch]:
        return self.tiled(1)

    def tiled(self, count: int) -> Iterator[Batch]:
        """A batch for each of `count` members, one after another. From arrays, each has an order of its own."""
        if self.arrays is None:
            for x, y in map(self._checked, _quickly(self.loader)):
                yield tile(x, count), tile(y, count)  # a copy, since a network may write to its input
            return
        orders = torch.stack([torch.randperm(self.examples) for _ in range(count)]).to(self.like.device)
        for rows in orders.tensor_split(len(self), 1):
            yield self.arrays[0].index_select(0, rows.flatten()), self.arrays[1].index_select(0, rows.flatten())

    def whole(self) -> Batch:
        if self.arrays:
            return self.arrays
        x, y = (torch.cat(parts) for parts in zip(*self, strict=True))
        return x, y

    def in_bulk(self) -> Iterable[Batch]:
        """For scoring, in any order: arrays need no small batches."""
        if self.arrays is None:
            return self
        rows = max(VALUES_IN_BULK // self.arrays[0][0].numel(), 1)
        return ((x.clone(), y) for x, y in zip(*(part.split(rows) for part in self.arrays), strict=True))

    def hold_out(self, seed: int) -> tuple[Batches, Batches | None]:
        """The rest, and a tenth to validate on. A small table gives more, up to a quarter."""
        held = min(max(self.examples // 10, FEWEST_HELD_OUT), self.examples // 4)
        if not held:
            return self, None
        (x, y), order = self.whole(), torch.randperm(self.examples, generator=torch.Generator().manual_seed(seed))
        rest, valid = (Batches((x[rows], y[rows]), self.like, self.what) for rows in (order[held:], order[:held]))
        return rest, valid

    def sample(self, count: int) -> list[Batch]:
        """Up to `count` examples, at random wherever the data allow: the first ones may all be of one class."""
        loader, batches = self.loader, []
        source: Any = self
        if count < self.examples and isinstance(self._rows(), Sized):
            rows = list(loader.sampler)
            chosen = Subset(loader.dataset, [rows[place] for place in torch.randperm(len(rows))[:count]])
            options = {name: getattr(loader, name) for name in ("batch_size", "collate_fn", "num_workers")}
            source = map(self._checked, _quickly(DataLoader(chosen, **options)))
        for x, y in source:
            batches.append((x[:count], y[:count]))
            if (count := count - len(x)) <= 0:
                break
        return batches


def _quickly(loader: Any) -> Iterable:
    """A plain loader's own batches of tensors, gathered at once. It would take longer over them than a step does."""
    if type(loader) is not DataLoader or loader.collate_fn is not default_collate or loader.num_workers:
        return loader
    whole: Any = loader.dataset
    batches: Any = loader.batch_sampler
    if type(batches) is not BatchSampler or type(batches.sampler) not in (RandomSampler, SequentialSampler):
        return loader
    while type(whole) is Subset:
        whole, batches = whole.dataset, map(partial(map, whole.indices.__getitem__), batches)
    if type(whole) is not TensorDataset:
        return loader
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # the loader's first draw, for its workers
    return (whole[torch.from_numpy(np.fromiter(rows, np.int64))] for rows in batches)


def merged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Small batches, joined: a pass over a few rows of a table is all overhead."""
    held: list[Batch] = []
    for batch in batches:
        if held and (batch[0].shape[1:] != held[0][0].shape[1:] or len(held) * batch[0].numel() > INPUTS_IN_PASS):
            yield _joined(held)
        held.append(batch)
    yield _joined(held)


def _joined(held: list[Batch]) -> Batch:
    x, y = map(torch.cat, zip(*held, strict=True))
    held.clear()
    return x, y
