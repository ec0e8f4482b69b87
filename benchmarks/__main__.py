"""Print the tables of docs/performance.md. Run it on an idle machine."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

import torch

from benchmarks.commands import COMMAND_CASES, command_seconds
from benchmarks.growth import GROWTH_CASES, seconds_and_megabytes
from benchmarks.jobs import TABLES, Job
from benchmarks.members import MEMBER_CASES, RANK, member_seconds, peak_weight_vectors
from benchmarks.parallel import RANK_CASES, RANKS_TARGET, rank_seconds
from benchmarks.timing import seconds
from ensbench.engine.devices import choose_device, device_name

MEMBER_TARGET = 1.15
MEMORY_CASE = "memory of training swag, WideResNet28x10"

Row = tuple[str, ...]


def _time(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def _ratio(value: float, met: bool) -> str:
    return f"{value:.3g}×" if met else f"**{value:.3g}×**"


@dataclass(frozen=True)
class Bench:
    words: list[str]
    device: str

    def wanted(self, names: Iterable[str], *, on_gpu: bool = True) -> list[str]:
        chosen = [name for name in names if any(word in name for word in self.words or [""])]
        return chosen if on_gpu or self.device == "cpu" else []

    @staticmethod
    def apart(function: Callable, *arguments: object) -> Any:
        """In a process of its own, so that no timing inherits another's heap or caches."""
        (context := get_context("forkserver")).set_forkserver_preload(["benchmarks.timing", "benchmarks.members"])
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()

    def ratios(self, jobs: dict[str, Job]) -> Iterator[Row]:
        kind = self.device.partition(":")[0]
        for name in self.wanted(name for name in jobs if kind in jobs[name].on):
            job, theirs = jobs[name], self.apart(seconds, name, True, self.device)
            target = job.gpu_target if kind == "cuda" and job.gpu_target else job.target
            for precision in ("auto", *job.precisions.get(kind, ())):
                ours = self.apart(seconds, name, False, self.device, precision)
                label = name + f", ours in {precision}" * (precision != "auto")
                yield label, _time(theirs), _time(ours), _ratio(theirs / ours, theirs / ours >= target), f"{target:g}×"

    def overheads(self) -> Iterator[Row]:
        for name in self.wanted(MEMBER_CASES):
            plain, ours = self.apart(member_seconds, MEMBER_CASES[name], self.device)
            cost = _ratio(ours / plain, ours / plain <= MEMBER_TARGET)
            yield name, _time(plain), _time(ours), cost, f"≤ {MEMBER_TARGET}×"
        for name in self.wanted([MEMORY_CASE]):
            plain, ours = (
                self.apart(peak_weight_vectors, each, "WideResNet28x10", self.device) for each in ("regular", "swag")
            )
            yield name, f"{plain:.1f} vectors", f"{ours:.1f} vectors", f"{ours - plain:+.1f}", f"≤ +{RANK + 2}"

    def ranks(self) -> Iterator[Row]:
        for name in self.wanted(RANK_CASES, on_gpu=False):
            one, two, both = rank_seconds(*RANK_CASES[name])
            ratio = _ratio(one / two, one / two >= RANKS_TARGET)
            yield name, _time(one), _time(two), ratio, f"{2 * one / both:.3g}×", f"{RANKS_TARGET}×"

    def growth(self) -> Iterator[Row]:
        for name in self.wanted(GROWTH_CASES, on_gpu=False):
            small, large = (self.apart(seconds_and_megabytes, name, factor) for factor in (1, 10))
            size, memory = GROWTH_CASES[name][1], f"{small[1]:,.0f} → {large[1]:,.0f}"
            yield name, f"{size:,} → {10 * size:,}", f"{small[0]:.2f} → {large[0]:.2f}", memory

    def commands(self) -> Iterator[Row]:
        return ((name, _time(command_seconds(name))) for name in self.wanted(COMMAND_CASES, on_gpu=False))


def print_table(header: Row, rows: Iterator[Row]) -> None:
    """As Markdown, a row at a time; nothing if it has none."""
    for number, row in enumerate(rows):
        if not number:
            print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose names hold one of these")
    parser.add_argument("--device", default="cpu")
    bench = Bench(**vars(parser.parse_args()))
    print(f"torch {torch.__version__}, {device_name(choose_device(bench.device))}. A ratio in bold misses its target.")
    for against, jobs in TABLES.items():
        print_table(("Job", against, "ensbench", "Ratio", "Target"), bench.ratios(jobs))
    print_table(("Job", "A plain one", "The method's", "Cost", "Target"), bench.overheads())
    print_table(("Job", "One rank", "Two", "Ratio", "The cores allow", "Target"), bench.ranks())
    print_table(("Command, and what grows", "Size", "Seconds", "Added MB"), bench.growth())
    print_table(("Whole command", "Time"), bench.commands())


if __name__ == "__main__":
    main()
