"""Select the folds of a cross-validation."""

from math import ceil

import torch
from torch import Tensor

FOLD_COUNT = 5


def select_folds(row_count: int, min_held_out_count: int, generator: torch.Generator | None = None) -> list[Tensor]:
    """Return a boolean mask of the held-out rows of each random fold, until they contain `min_held_out_count` rows."""
    folds = torch.randperm(row_count, generator=generator).tensor_split(FOLD_COUNT)
    selected_count = ceil(min_held_out_count * FOLD_COUNT / row_count)
    return [torch.isin(torch.arange(row_count), fold) for fold in folds[:selected_count]]
