"""Which checkpoint gives each member of each repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

from ensbench.hashing import derive_seed
from ensbench.methods.contract import Method
from ensbench.scoring.orders import distinct_orders
from ensbench.store.discovery import Checkpoint


@dataclass(frozen=True)
class Member:
    checkpoint: Checkpoint
    repeat: int  # from 1
    turn: int  # the checkpoint's place in its repeat
    number: int  # among that checkpoint's members


def line_up(
    method: Method, runs: Sequence[list[Checkpoint]], capacity: int | None, size: int, repeats: int, seed: int
) -> list[list[Member]]:
    """Each repeat's members, which take its checkpoints in turn. There may be fewer of either than were asked for."""
    if method.pools_runs:
        orders = distinct_orders(len(runs), size, repeats, derive_seed(seed, "orders"))
        pools = [[checkpoint for index in order for checkpoint in runs[index]] for order in orders]
    else:
        pools = list(runs[:repeats])
    each = capacity or size
    return [
        [
            Member(pool[position % len(pool)], repeat, position % len(pool), position // len(pool))
            for position in range(min(size, each * len(pool)))
        ]
        for repeat, pool in enumerate(pools, 1)
    ]
