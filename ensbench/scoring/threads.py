"""Kernels release the GIL, so threads share their work wherever there is enough of it. No result depends on that."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numba
import numpy as np

from ensbench.scoring.kernels import LANES

MOST_THREADS, FEWEST_VALUES_A_THREAD = 8, 40_000


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """By process, since a fork inherits no threads."""
    return ThreadPoolExecutor(MOST_THREADS - 1)


def _threads(values: int) -> int:
    return max(min(numba.config.NUMBA_NUM_THREADS, MOST_THREADS, values // FEWEST_VALUES_A_THREAD), 1)


def side_by_side[T](works: Sequence[Callable[[], T]], values: int) -> list[T]:
    """Their results. `values` is how many numbers they go through in all."""
    if (threads := min(_threads(values), len(works))) == 1:
        return [work() for work in works]

    def share(first: int) -> list[T]:
        return [work() for work in works[first::threads]]

    others = [_pool(os.getpid()).submit(share, first) for first in range(1, threads)]
    shares = [share(0), *(other.result() for other in others)]
    return [shares[place % threads][place // threads] for place in range(len(works))]


def over_examples(kernel: Callable[..., None], logits: np.ndarray, *arguments: Any) -> None:
    """Calls it for spans of whole tiles."""
    parts = min(_threads(logits.size), max(len(logits) // LANES, 1))
    edges = [len(logits) * part // parts // LANES * LANES for part in range(parts)]
    side_by_side([partial(kernel, logits, *arguments, *span) for span in pairwise([*edges, len(logits)])], logits.size)
