"""Cut the members that must be computed into trips over the test images, and those into pieces for the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ensbench.pipeline.lineup import Member

MOST_NETWORKS_SHARING_A_DECODE = 8


@dataclass(frozen=True)
class Trip:
    groups: list[list[Member]]  # each is one predictor's
    pieces: int = 1  # of the examples

    @property
    def members(self) -> list[Member]:
        return [member for group in self.groups for member in group]


def plan_trips(members: Sequence[Member], per_group: int, room: int, *, streamed: bool, ranks: int) -> list[Trip]:
    """In the order in which their members are needed, with no more than `room` members' results waiting at once.

    A trip goes whole to one rank. Those too few to go round are split by example, and so are all trips over image
    files, so that no two ranks decode the same one.
    """
    sharing, room = (MOST_NETWORKS_SHARING_A_DECODE, room) if streamed else (1, max(room // ranks, 1))
    trips: list[list[list[Member]]] = []
    for window in chunks(members, min(room, MOST_NETWORKS_SHARING_A_DECODE * per_group)):
        by_checkpoint: dict[tuple[int, int], list[Member]] = {}
        for member in window:
            by_checkpoint.setdefault((member.repeat, member.turn), []).append(member)
        trips += chunks([group for own in by_checkpoint.values() for group in chunks(own, per_group)], sharing)
    whole = 0 if streamed else len(trips) - len(trips) % ranks
    return [Trip(groups, 1 if number < whole else ranks) for number, groups in enumerate(trips)]


def chunks[T](items: Sequence[T], size: int) -> Iterator[list[T]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))
