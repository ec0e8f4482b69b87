"""The logs that stand in one table, against one deep ensemble."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ensbench.report.entries import Entry, printable
from ensbench.report.marks import get_dee_marks, get_log_marks, has_mixed_scoring
from ensbench.scoring.dee import BELOW_ONE
from ensbench.scoring.intervals import dee_interval, margin


@dataclass(eq=False)
class Comparison:
    title: str
    stem: str  # of its files' names
    entries: list[Entry]
    baselines: dict[bool, Entry]  # by whether a method is augmented; empty if there is none
    problem: str  # why there is none
    metric: str = "ll"  # of DEE
    _dees: dict[Entry, pd.DataFrame] = field(default_factory=dict)
    _marks: dict[tuple[Entry, bool, bool], list[str]] = field(default_factory=dict)

    @property
    def regression(self) -> bool:
        return self.entries[0].regression

    @property
    def baseline(self) -> Entry | None:
        """The plain one, if there is one."""
        return self.baselines[min(self.baselines)] if self.baselines else None

    def score_name(self, metric: str = "ll") -> str:
        return printable(metric if self.regression or metric == "acc" else f"calibrated {metric}")

    @cached_property
    def settings(self) -> dict[bool, list[Entry]]:
        """Its entries without augmentation and with it, where there are any."""
        groups = {each: [entry for entry in self.entries if entry.augmented == each] for each in (False, True)}
        return {augmented: entries for augmented, entries in groups.items() if entries}

    def networks(self, entry: Entry) -> int:
        return self.baselines[entry.augmented].size

    def dee(self, entry: Entry) -> pd.DataFrame:
        if entry not in self._dees:
            self._dees[entry] = entry.dee(self.baselines[entry.augmented], self.metric)
        return self._dees[entry]

    def interval(self, entry: Entry) -> tuple[float, float]:
        """On the DEE of its largest ensemble; NaN where that is unknown, and for the baseline itself."""
        baseline = self.baselines[entry.augmented]
        if self.metric != "ll" or not (entry.repeats and baseline.repeats) or entry.log is baseline.log:
            return np.nan, np.nan
        value, curve = entry.scores("ll")["mean"].iloc[-1], baseline.scores("ll")["mean"].to_numpy()
        low, high = dee_interval(value, entry.repeats, entry.size, curve, baseline.repeats)
        if np.isnan(low) or not self.is_below_one(entry):
            return low, high
        upper_limit = value + margin(entry.repeats, entry.size, baseline.repeats, 1, baseline.repeats)
        return BELOW_ONE, BELOW_ONE if upper_limit < curve[0] else high

    def is_below_one(self, entry: Entry) -> bool:
        """Whether its largest ensemble is clearly worse than one network of the baseline."""
        return bool(self.baselines and self.dee(entry)["dee"].get(entry.size) == BELOW_ONE)

    @cached_property
    def mixed_scoring(self) -> bool:
        return has_mixed_scoring([*self.entries, *self.baselines.values()])

    def get_marks(self, entry: Entry, *, for_dee: bool = True, mixed_scoring: bool = False) -> list[str]:
        """The footnotes on its DEE, or else on its other figures. `mixed_scoring` is for a table with more logs."""
        mixed_scoring |= self.mixed_scoring
        if (key := (entry, for_dee and bool(self.baselines), mixed_scoring)) not in self._marks:
            self._marks[key] = self._find_marks(*key)
        return self._marks[key]

    def _find_marks(self, entry: Entry, for_dee: bool, mixed_scoring: bool) -> list[str]:
        if not for_dee:
            return get_log_marks(entry, mixed_scoring=mixed_scoring)
        baseline = self.baselines[entry.augmented]
        plain = next((each for each in self.settings.get(False, []) if each.plain_label == entry.plain_label), None)
        return get_dee_marks(entry, baseline, mixed_scoring=mixed_scoring, plain=None if baseline.augmented else plain)

    def lead(self, first: Entry, second: Entry) -> tuple[float, float]:
        """The first's calibrated `ll` less the second's, each at its largest ensemble; and its margin, or NaN."""
        if not (first.repeats and second.repeats):
            return np.nan, np.nan
        baseline = self.baseline.repeats if self.baseline else None
        difference = first.scores("ll")["mean"].iloc[-1] - second.scores("ll")["mean"].iloc[-1]
        return difference, margin(first.repeats, first.size, second.repeats, second.size, baseline)
