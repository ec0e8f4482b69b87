"""Select the fastest precision at which a checkpoint's members predict as they do in float32."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ensbench.data.feed import Feed
from ensbench.engine.drift import find_precision_problem
from ensbench.engine.prediction import Predictor
from ensbench.errors import first_line

SAMPLE_BATCH_SIZE, MAX_SAMPLE_SIZE = 256, 2048

type BuildPredictors = Callable[[str], tuple[Predictor, Predictor]]


@dataclass(frozen=True)
class PrecisionChoice:
    precision: str
    fallback_reason: str = ""  # why the faster precisions were rejected


class PrecisionGuard:
    """`precisions` are ordered from fastest to most accurate. The last is the reference, and is never checked."""

    def __init__(self, precisions: tuple[str, ...], test_feed: Feed) -> None:
        self.precisions, self.test_feed = precisions, test_feed
        self._choices: dict[Hashable, PrecisionChoice] = {}
        self._sample_feeds: list[Feed] = []

    def select_precision(self, key: Hashable, build_predictors: BuildPredictors) -> PrecisionChoice:
        """`build_predictors(precision)` returns the same members at that precision and at the reference's."""
        if key not in self._choices:
            reasons = []
            for precision in self.precisions:
                if precision == self.precisions[-1]:
                    break
                if not (problem := self._find_problem(precision, build_predictors)):
                    break
                reasons.append(f"in {precision}, {problem}")
            self._choices[key] = PrecisionChoice(precision, "; ".join(reasons))
        return self._choices[key]

    def _find_problem(self, precision: str, build_predictors: BuildPredictors) -> str | None:
        sample, test_size = self._iterate_sample(), len(self.test_feed.images)
        try:
            return find_precision_problem(precision, *build_predictors(precision), sample, test_size)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a user's code may not support autocast; any other error recurs in float32
            return f"it raises {type(error).__name__}: {first_line(error)}"

    def _iterate_sample(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The same random test images for every network, rank and batch size."""
        images = self.test_feed.images
        indices = np.random.RandomState(0).permutation(len(images))[:MAX_SAMPLE_SIZE]
        for batch_index, start in enumerate(range(0, len(indices), SAMPLE_BATCH_SIZE)):
            if batch_index == len(self._sample_feeds):
                subset = images.subset(indices[start : start + SAMPLE_BATCH_SIZE])
                self._sample_feeds.append(replace(self.test_feed, images=subset))
            yield from self._sample_feeds[batch_index].in_order(SAMPLE_BATCH_SIZE)
