"""How often the 95% intervals hold the truth, in simulated studies: `python -m benchmarks.dee_coverage [TRIALS]`.

Each trial draws a new test set, new networks and new runs of two methods, and scores them as `eval` does. The truth
is the DEE of the mean curves of all trials.
"""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ensbench.report.comparisons import Comparison
from ensbench.report.grouping import group_logs
from ensbench.scoring.dee import deep_ensemble_equivalent
from ensbench.scoring.orders import distinct_orders
from ensbench.scoring.profile import ProfiledCurve
from ensbench.store.logs import Log

CLASSES, BOOST, NOISE, SAMPLES = 5, 2.0, 0.7, 3


@dataclass(frozen=True)
class World:
    examples: int
    networks: int
    runs: int  # of each method
    quality: float  # the standard deviation of a run's skill, which no test set averages away
    shared: float = 0.15  # the part of its members' noise variance that a method's run has in common
    method_quality: float = 1  # its runs' spread in skill, over the networks'


WORLDS = {
    "runs of equal skill": World(2000, 10, 5, 0.0),
    "runs of unequal skill": World(2000, 10, 5, 0.05),
    "one run": World(2000, 10, 1, 0.015),
    "one run, of very unequal skill": World(2000, 10, 1, 0.05),
    "two runs, a small test set": World(400, 10, 2, 0.015),
    "runs three times as unequal as the networks": World(2000, 10, 5, 0.015, method_quality=3),
    "a method worth little, against three networks": World(2000, 3, 3, 0.015, shared=0.7),
    "one run, and runs three times as unequal as the networks": World(2000, 10, 1, 0.015, method_quality=3),
}


def log_of(method: str, repeats: list[list[tuple[str, np.ndarray]]], labels: np.ndarray) -> Log:
    """From each repeat's members, as pairs of a run's name and logits."""
    tables, records = [], []
    for repeat, members in enumerate(repeats, 1):
        curve = ProfiledCurve(labels, splits=2, seed=0)
        for _, logits in members:
            curve.add(logits)
        tables.append(curve.table().assign(repeat=repeat))
        records.append({"runs": [run for run, _ in members], **curve.profile()})
    return Log("Simulated", "Net", method, "trial", pd.concat(tables), {"test_size": len(labels), "repeats": records})


def trial(world: World, seed: int) -> Comparison:
    """Of a deep ensemble and two methods, `first` and `second`, that are alike in truth."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(CLASSES, size=world.examples)

    def noise() -> np.ndarray:
        return generator.standard_normal((world.examples, CLASSES))

    truth, hardness = np.eye(CLASSES)[labels], noise()

    def run(name: str, members: int, shared: float, quality: float) -> list[tuple[str, np.ndarray]]:
        centre = hardness + truth * generator.normal(BOOST, quality) + NOISE * shared**0.5 * noise()
        return [(name, 2 * (centre + NOISE * (1 - shared) ** 0.5 * noise())) for _ in range(members)]

    networks = [run(str(number), 1, 0, world.quality)[0] for number in range(world.networks)]
    orders = distinct_orders(world.networks, world.networks, 5, seed)
    logs = [log_of("deepens", [[networks[number] for number in order] for order in orders], labels)]
    for method in ("first", "second"):
        traits = SAMPLES, world.shared, world.quality * world.method_quality
        logs.append(log_of(method, [run(f"{method} {number}", *traits) for number in range(world.runs)], labels))
    return group_logs(logs, logs, "ll", augmented_baseline=False)[0]


def simulate(world: World, trials: int) -> dict[str, float]:
    curves, values, intervals, wrong_verdicts = [], [], [], 0
    for seed in range(trials):
        comparison = trial(world, seed)
        baseline, *methods = comparison.entries
        curves.append(baseline.scores("ll")["mean"].to_numpy())
        values += [method.scores("ll")["mean"].iloc[-1] for method in methods]
        intervals += map(comparison.interval, methods)
        difference, margin = comparison.lead(*methods)
        wrong_verdicts += not abs(difference) <= margin
    truth = deep_ensemble_equivalent(np.mean(values), np.mean(curves, axis=0))
    low, high = np.array(intervals).T
    return {
        "true DEE": truth,
        "median low": np.median(low),
        "median high": np.median(high),
        "coverage": np.mean((low <= truth) & (truth <= high)),
        "wrong verdicts": wrong_verdicts / trials,
    }


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 300
    results = pd.DataFrame({name: simulate(world, count) for name, world in WORLDS.items()})
    print(results.T.to_string(float_format="{:.3f}".format))
