"""The orders in which repeats take a deep ensemble's networks."""

from math import perm

import numpy as np


def distinct_orders(networks: int, length: int, repeats: int, seed: int) -> list[tuple[int, ...]]:
    """Up to `repeats` random orders, cut to `length`, no two alike.

    Repeat r begins with network r, as the single-network methods do, so that their comparison at l = 1 is paired.
    """
    length, generator = min(length, networks), np.random.default_rng(seed)
    orders: dict[tuple[int, ...], None] = {}
    while len(orders) < min(repeats, perm(networks, length)):
        first = len(orders) % networks
        rest = generator.permutation(np.delete(np.arange(networks), first))
        orders[first, *rest[: length - 1].tolist()] = None
    return list(orders)
