"""One log as a report sees it: a row of its tables, and a line in its figures."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from ensbench.scoring.dee import (
    NO_SCORES,
    TOLERANCE,
    check_baseline,
    dee_of_summaries,
    estimate_network_noise,
    summarise,
)
from ensbench.scoring.intervals import FEWEST_RUNS, Repeats
from ensbench.scoring.metrics import SCORING_VERSION
from ensbench.store.logs import Log

MIN_REGRESSION_NOISE = 0.05  # in ll, which is 5% of a predicted standard deviation


@dataclass(frozen=True, eq=False)
class Entry:
    log: Log
    variant: str = ""  # what tells it from other logs of its method in one table

    @cached_property
    def family(self) -> str:
        return self.log.family

    @cached_property
    def augmented(self) -> bool:
        return self.log.augmented

    @cached_property
    def label(self) -> str:
        return printable(self.log.method + f" ({self.variant})" * bool(self.variant))

    @cached_property
    def plain_label(self) -> str:
        """The same with and without augmentation."""
        return printable(self.family + f" ({self.variant})" * bool(self.variant))

    @cached_property
    def regression(self) -> bool:
        return ("rmse", False) in self.summaries and ("acc", False) not in self.summaries

    @cached_property
    def summaries(self) -> dict[tuple[str, bool], pd.DataFrame]:
        """Repeats that are one ensemble, as all orders of a whole deep ensemble are, have no deviation."""
        summaries = summarise(self.log.curves)
        spread = summaries.get(("ll", False), NO_SCORES)["std"]
        if not len(copies := spread.index[spread < TOLERANCE]):
            return summaries
        return {key: each.assign(std=each["std"].mask(each.index.isin(copies))) for key, each in summaries.items()}

    @cached_property
    def size(self) -> int:
        """Of the largest ensemble."""
        scores = self.scores("ll")
        return int(scores.index[-1] if len(scores) else self.log.curves["n_samples"].max())

    def scores(self, metric: str, calibrated: bool = True) -> pd.DataFrame:
        """`mean`, `std` and `count` by size; none if the log has none. Regression is never calibrated."""
        return self.summaries.get((metric, calibrated and not self.regression), NO_SCORES)

    @cached_property
    def error(self) -> pd.DataFrame:
        """In per cent, which no temperature changes; or the RMSE."""
        if self.regression:
            return self.scores("rmse")
        accuracy = max((self.scores("acc", calibrated) for calibrated in (False, True)), key=len)
        return accuracy.assign(mean=100 * (1 - accuracy["mean"]), std=100 * accuracy["std"])

    def dee(self, baseline: Entry, metric: str) -> pd.DataFrame:
        check_baseline(reference := baseline.scores(metric), metric)
        noise = self._estimate_noise(baseline, metric)
        table = dee_of_summaries(self.scores(metric), reference, metric, noise).set_index("n_samples")
        # Its repeats are other test sets, whose spread says nothing of a paired difference.
        return table.assign(dee_low=np.nan, dee_high=np.nan) if self.regression else table

    def _estimate_noise(self, baseline: Entry, metric: str) -> float:
        """How far its score can lie from that of the baseline's single network by chance."""
        if not self.regression:
            test_size = self.log.details.get("test_size") or baseline.log.details.get("test_size")
            return estimate_network_noise(baseline.scores(metric), metric, test_size)
        differences = self._get_ll_by_repeat(self.size) - baseline._get_ll_by_repeat(1)
        return float(np.fmax(2 * differences.std() / np.sqrt(differences.count()), MIN_REGRESSION_NOISE))

    def _get_ll_by_repeat(self, size: int) -> pd.Series:
        curves = self.log.curves
        return curves[(curves["metric"] == "ll") & (curves["n_samples"] == size)].groupby("repeat")["value"].mean()

    def has_better_network(self, baseline: Entry) -> bool:
        """Whether its first member alone clearly beats one network of the baseline, in calibrated `ll`."""
        value, curve = self.scores("ll")["mean"].get(1), baseline.scores("ll")["mean"]
        if self.regression or value is None or 1 not in curve:  # one member of a regression method is all of it
            return False
        networks = set(self.log.details.get("checkpoints") or self.log.details.get("members", ()))
        if networks and networks <= get_member_digests(baseline.log):  # the baseline's own, and so trained alike
            return False
        # Undertrained networks can vary widely, but no single one of them is expected to beat their whole ensemble.
        beats_ensemble = len(curve) >= FEWEST_RUNS and value > curve.max() + TOLERANCE
        return bool(beats_ensemble or value - curve[1] > self._estimate_noise(baseline, "ll"))

    @cached_property
    def has_old_scoring(self) -> bool:
        """Whether it was read from a file that does not record the current definition of the calibrated metrics."""
        is_current = any(record.get("scoring_version") == SCORING_VERSION for record in self.records)
        return not (is_current or self.regression or self.log.file == Path())

    @cached_property
    def records(self) -> list[dict]:
        """The repeats in the JSON file, if they hold what `ProfiledCurve` gives."""
        return [record for record in self.log.details.get("repeats", []) if "block_ll" in record]

    @cached_property
    def profiles(self) -> list[dict]:
        """The records of the repeats that reach the largest size; none unless they agree with the CSV file."""
        records = [each for each in self.records if max(map(int, each["block_ll"])) == self.size]
        if not records or len(records) != self.scores("ll")["count"].get(self.size):
            return []
        blocks = np.array([record["block_ll"][str(self.size)] for record in records])
        # Blocks differ in size by one example at most, which bounds how far their mean is from the whole's.
        slack = 1e-4 + blocks.std(1).mean() * blocks.shape[1] / self.log.details.get("test_size", np.inf)
        return records if abs(blocks.mean() - self.scores("ll")["mean"].iloc[-1]) <= slack else []

    @property
    def few_runs(self) -> bool:
        """Whether its intervals must borrow the baseline's variance among runs."""
        return self.repeats is not None and len(self.repeats.independent(self.size)) < FEWEST_RUNS

    @cached_property
    def repeats(self) -> Repeats | None:
        if not (records := self.profiles):
            return None
        blocks = {int(size): np.array([each["block_ll"][size] for each in records]) for size in records[0]["block_ll"]}
        # Predictions that were scored in their given order are taken for one run.
        runs = [each.get("runs") or [f"{self.log.file} {self.log.name} {place}"] for place, each in enumerate(records)]
        in_turn = [[own[member % len(own)] for member in range(self.size)] for own in runs]
        return Repeats(blocks, in_turn, [self._origin(own[0]) for own in runs])

    def _origin(self, checkpoint: str) -> str:
        cost = self.log.details.get("checkpoints", {}).get(checkpoint, {}).get("training_cost") or {}
        return cost.get("parent", {}).get("weights", checkpoint)


def compute_final_dee(log: Log, baseline: Log) -> float:
    """The DEE of the log's largest ensemble: 0 if it is clearly below 1, and inf beyond the baseline."""
    return float(Entry(log).dee(Entry(baseline), "ll")["dee"].iloc[-1])


def printable(name: str) -> str:
    return "".join(character if character.isprintable() else " " for character in name)


def get_member_digests(log: Log) -> set[str]:
    """The digests of its checkpoints and of their parents, or of its saved predictions."""
    checkpoints = log.details.get("checkpoints", {})
    parents = [(checkpoint.get("training_cost") or {}).get("parent") for checkpoint in checkpoints.values()]
    return {*checkpoints, *(parent["weights"] for parent in parents if parent), *log.details.get("members", ())}
