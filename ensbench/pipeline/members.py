"""Members' predictions, each computed once: from memory, else from the cache, else by the ranks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import methodcaller

import numpy as np

from ensbench.engine.team import Team
from ensbench.errors import EnsbenchError, NotFinite
from ensbench.methods.contract import State
from ensbench.pipeline.lineup import Member
from ensbench.pipeline.trips import Trip, plan_trips
from ensbench.pipeline.worker import Piece, Tunings, Worker
from ensbench.store.cache import MemberPrediction
from ensbench.terminal import say

MOST_BYTES_HELD = 2 << 30  # of predictions: once for those of a trip, and once for those kept for later repeats


class Predictions:
    """The leader's. With several ranks its worker runs in another thread, so this never touches a device."""

    def __init__(self, team: Team[Worker], lineup: list[list[Member]]) -> None:
        self.team, self.sources = team, team.worker.sources
        self.cache, self.ranks = self.sources.cache, team.ranks.size
        self.keys = {member: self.sources.key(member) for repeat in lineup for member in repeat}
        self.uses_left = Counter(self.keys.values())
        self.promised: dict[str, Iterator[dict[str, MemberPrediction]]] = {}  # the trips that will bring each
        self.fresh: dict[str, MemberPrediction] = {}
        self.held: dict[str, MemberPrediction] = {}
        self.tunings: Tunings = {}
        self.seconds: dict[str, float] = {}
        self.precisions: dict[str, str] = {}
        self._logged_fallbacks: set[str] = set()
        self.shape = (len(self.sources.dataset.test), len(self.sources.dataset.classes))
        self.room = max(MOST_BYTES_HELD // (4 * self.shape[0] * self.shape[1]), 1)

    def missing(self) -> int:
        """How many images must still pass through a member."""
        return self.shape[0] * sum(not self.cache.has_member(key) for key in self.uses_left)

    def stream(self, advance: Callable[[float], None]) -> Iterator[np.ndarray]:
        """The log-probs of each repeat's members, in order. `advance` counts as `missing` does."""
        if self.ranks == 1:  # it can report each batch
            self.team.worker.advance, advance = advance, lambda _: None
        members = list(self.keys)
        for position, key in enumerate(self.keys.values()):
            prediction = self.held.pop(key, None) or (None if key in self.promised else self.cache.load_member(key))
            if prediction is None:
                if key not in self.promised:
                    self._promise(members[position:], advance)
                while key not in self.fresh:
                    self.fresh |= next(self.promised[key])
                prediction = self.fresh.pop(key)
                del self.promised[key]
            self.seconds[key] = prediction.seconds
            self.precisions[key] = prediction.precision
            self._log_fallback(members[position], prediction)
            self.uses_left[key] -= 1
            if self.uses_left[key] and len(self.held) < self.room:
                self.held[key] = prediction
            yield prediction.log_probs

    def _log_fallback(self, member: Member, prediction: MemberPrediction) -> None:
        message = f"  {member.checkpoint.path} runs in {prediction.precision}: {prediction.fallback_reason}"
        if prediction.fallback_reason and message not in self._logged_fallbacks:
            self._logged_fallbacks.add(message)
            say(message)

    def tuned(self, member: Member, part: int) -> State:
        if self.ranks == 1:
            return self.sources.tuned(member, part)
        self._settle([member])
        return self.tunings[member.repeat, member.turn, part]

    def _promise(self, members: Sequence[Member], advance: Callable[[float], None]) -> None:
        """Plans the first, and all later ones that are neither at hand nor on their way."""
        sources, wanted = self.sources, {self.keys[members[0]]: members[0]}
        for member in members:
            key = self.keys[member]
            if not (key in wanted or key in self.promised or key in self.held or self.cache.has_member(key)):
                wanted[key] = member
        trips = plan_trips(
            [*wanted.values()], sources.group_size, self.room, streamed=sources.feed.streamed, ranks=self.ranks
        )
        self.promised |= dict.fromkeys(wanted, self._arrivals(trips, advance))

    def _arrivals(self, trips: list[Trip], advance: Callable[[float], None]) -> Iterator[dict[str, MemberPrediction]]:
        if self.ranks > 1:  # shared out beforehand, or each rank would do them all
            self._settle([member for trip in trips for member in trip.members])
            if self.sources.method.does("prepare_member") and self.cache.limit:
                split = (member for trip in trips if trip.pieces > 1 for member in trip.members)
                list(self.team.map(methodcaller("ready", member, 0) for member in split))
        tasks = (
            methodcaller("predict", trip, piece, self._tunings_of(trip))
            for trip in trips
            for piece in range(trip.pieces)
        )
        results = self.team.map(tasks, in_turn=self.sources.feed.streamed)  # each rank keeps its piece decoded
        for trip in trips:
            computed = self._whole(trip, [piece for pieces in islice(results, trip.pieces) for piece in pieces])
            advance(len(computed) * self.shape[0])
            yield computed

    def _settle(self, members: Sequence[Member]) -> None:
        """Prepares and tunes each of their checkpoints, once."""
        method = self.sources.method
        if method.does("tune") or (method.does("prepare") and self.cache.limit):
            todo = {
                (member.repeat, member.turn, part): methodcaller("ready", member, part)
                for part in range(len(self.sources.parts))
                for member in members
                if (member.repeat, member.turn, part) not in self.tunings
            }
            self.tunings |= zip(todo, self.team.map(todo.values()), strict=True)

    def _tunings_of(self, trip: Trip) -> Tunings:
        turns = {(group[0].repeat, group[0].turn) for group in trip.groups}
        return {key: state for key, state in self.tunings.items() if key[:2] in turns}

    def _whole(self, trip: Trip, pieces: list[Piece]) -> dict[str, MemberPrediction]:
        sources, computed = self.sources, {}
        seconds = sum(piece.seconds for piece in pieces) / len(trip.members)
        for index, member in enumerate(trip.members):
            values = np.empty(self.shape, np.float32)
            for piece in pieces:
                if (classes := piece.log_probs[index].shape[1]) != self.shape[1]:
                    raise EnsbenchError(f"the method's members gave {classes} classes, not {self.shape[1]}")
                values[piece.rows] = piece.log_probs[index]
            choices = [piece.choices[index] for piece in pieces]
            choice = max(choices, key=lambda choice: sources.precisions.index(choice.precision))
            if not values.max() < np.inf:
                hint = "" if choice.precision == "float32" else f" in {choice.precision}"
                raise NotFinite(f"{member.checkpoint.path}: its {sources.method.name} predictions are NaN{hint}")
            computed[self.keys[member]] = MemberPrediction(values, seconds, choice.precision, choice.fallback_reason)
            self.cache.save_member(self.keys[member], computed[self.keys[member]])
        return computed
