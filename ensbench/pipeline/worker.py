"""What one rank does in an evaluation: prepare, tune, and predict its pieces of trips."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ensbench.engine.batch_size import is_out_of_memory
from ensbench.engine.prediction import Pass, piece_of, predict
from ensbench.errors import EnsbenchError, blaming, first_line
from ensbench.methods.contract import Source, State
from ensbench.pipeline.lineup import Member
from ensbench.pipeline.precision_guard import PrecisionChoice
from ensbench.pipeline.sources import Sources
from ensbench.pipeline.trips import MOST_NETWORKS_SHARING_A_DECODE, Trip, chunks
from ensbench.terminal import say

Tunings = dict[tuple[int, int, int], State]  # by repeat, turn and part


@dataclass(frozen=True)
class Piece:
    """Some examples of some members."""

    rows: np.ndarray
    log_probs: list[np.ndarray]
    seconds: float
    choices: list[PrecisionChoice]  # of each member


@dataclass(eq=False)
class Worker:
    sources: Sources
    advance: Callable[[float], None] = field(default=lambda _: None)

    @property
    def networks_at_once(self) -> int:
        return max(MOST_NETWORKS_SHARING_A_DECODE // self.sources.runner.shrunk, 1)

    def ready(self, member: Member, part: int) -> State:
        """Leaves what the member needs in the cache, and returns what was tuned."""
        tuned = self._fitting(lambda: self._source([member], part, {})[0].tuned)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, tuned)

    def predict(self, trip: Trip, piece: int, tunings: Tunings) -> list[Piece]:
        """One for each part of the test set that has examples for it. `tunings` keep all ranks to one choice."""
        tunings = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.sources.device), tunings)

        def on_parts() -> list[Piece]:
            spans = [piece_of(len(rows), piece, trip.pieces) for rows, _ in self.sources.parts]
            return [self._predict(trip, part, span, tunings) for part, span in enumerate(spans) if span]

        return self._fitting(on_parts)

    def _predict(self, trip: Trip, part: int, span: range, tunings: Tunings) -> Piece:
        sources, (rows, feed) = self.sources, self.sources.parts[part]
        log_probs, choices, seconds = [], [], 0.0

        def predict_groups(groups: list[list[Member]], override: PrecisionChoice | None = None) -> list[tuple]:
            nonlocal seconds
            passes, used = zip(*(self._pass(group, part, tunings, override) for group in groups), strict=True)
            began = time.perf_counter()
            with blaming(f"{sources.method.name} {sources.architecture.spec}"):
                stacks = predict(passes, feed, sources.runner.batch_size, self.advance, span)
            seconds += time.perf_counter() - began
            return list(zip(groups, stacks, used, strict=True))

        for groups in chunks(trip.groups, self.networks_at_once):
            for group, stack, choice in predict_groups(groups):
                if choice.precision != sources.runner.precision and not np.isfinite(stack).all():
                    reason = f"in {choice.precision}, its log-probs overflow on an image outside the sample"
                    ((_, stack, choice),) = predict_groups([group], PrecisionChoice(sources.runner.precision, reason))
                log_probs += list(stack)
                choices += [choice] * len(group)
        return Piece(rows[span.start : span.stop], log_probs, seconds, choices)

    def _pass(
        self, group: list[Member], part: int, tunings: Tunings, override: PrecisionChoice | None
    ) -> tuple[Pass, PrecisionChoice]:
        source, choice = self._source(group, part, tunings, override)
        with blaming(group[0].checkpoint.path):
            predictor = self.sources.method.members(source, [member.number for member in group])
        return Pass(predictor, len(group), self.sources.augmentation(group[0], part)), choice

    def _source(
        self, group: list[Member], part: int, tunings: Tunings, override: PrecisionChoice | None = None
    ) -> tuple[Source, PrecisionChoice]:
        first, numbers = group[0], [member.number for member in group]
        tuned = tunings.get((first.repeat, first.turn, part))
        self.sources.loader.tensors(first.checkpoint)  # outside `blaming`, as it names the file itself
        with blaming(first.checkpoint.path):
            choice = override or self.sources.select_precision(first, part, tuned)
            return self.sources.ready(first, part, numbers, choice.precision, tuned), choice

    def _fitting[T](self, work: Callable[[], T]) -> T:
        """Tries again with half the batch and half the networks, as long as the GPU's memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.sources.runner.batch_size == self.networks_at_once == 1:
                    message = f"{self.sources.device} runs out of memory at the smallest batch ({first_line(error)})"
                    raise EnsbenchError(message) from error
            # Out here, where the traceback no longer holds the tensors.
            self.sources.shrink()
            torch.cuda.empty_cache()
            say(f"  {self.sources.device} ran out of memory: trying a batch of {self.sources.runner.batch_size}")
