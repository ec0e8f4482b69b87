"""The three kinds of job: train one run, evaluate one method into one log, and report."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ensbench
from ensbench.data.catalog import own_dataset_stamp
from ensbench.engine.ranks import Ranks
from ensbench.errors import EnsbenchError
from ensbench.hashing import digest, stamp
from ensbench.methods.catalog import find_method
from ensbench.nets.catalog import find_architecture
from ensbench.options.benchmark import EvalOptions, TrainOptions
from ensbench.pipeline.evaluate import evaluate_on
from ensbench.pipeline.train import train_on
from ensbench.store.checkpoints import read_checkpoint
from ensbench.store.discovery import files_of_run
from ensbench.store.files import write_text
from ensbench.study.file import Slurm
from ensbench.study.records import Record, read_record

STAMPS: dict[str, Callable[[str], str]] = {
    "data": own_dataset_stamp,
    "model": lambda spec: find_architecture(spec).source_digest,
    "method": lambda spec: find_method(spec).source_digest,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(ABC):
    group: str  # of jobs that differ only in `label`, and form one array
    label: str
    folder: Path  # the group's; its name holds a digest of the settings
    sources: dict[tuple[str, str], str]  # the user's own data and code, with the stamps that they had when planned
    context: list[str]  # anything else that a result depends on: where it goes, the package's version
    needs: tuple[Job, ...]
    slurm: Slurm
    epochs: int = 0

    @property
    def name(self) -> str:
        return f"{self.group} {self.label}"

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.label}.{suffix}"

    def record(self) -> Record:
        return read_record(self.file("json"))

    def results(self) -> list[Path]:
        return self.record().paths(self.folder)

    def inputs(self) -> str:
        return digest(list(self.sources.values()), self.context, [need.record().results for need in self.needs])

    def is_done(self) -> bool:
        return self.record().stands(self.folder, self.inputs())

    def check_ready(self) -> None:
        """Days may have passed in a queue, and Slurm takes a cancelled task of an array for one that succeeded."""
        for need in (need for need in self.needs if not need.is_done()):
            raise EnsbenchError(f"needs {need.name}, which is not done")
        for (kind, spec), planned in self.sources.items():
            if STAMPS[kind](spec) != planned:
                raise EnsbenchError(f"{spec} has changed since the job was planned. Run the study again")

    @abstractmethod
    def run(self, ranks: Ranks) -> list[Path]:
        """Returns the files that hold its result."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Training(Job):
    options: TrainOptions
    own: dict[str, Any]
    pattern: str  # that our names for its checkpoints match, whatever their tag

    def settled_options(self, parent: Path | None) -> TrainOptions:
        meta = read_checkpoint(parent)[1] if parent else None
        return replace(self.options, parent_tag=meta.tag if meta else None)

    def run(self, ranks: Ranks) -> list[Path]:
        options = self.settled_options(self.needs[0].results()[0] if self.needs else None)
        (last,) = train_on(ranks, options, self.own)
        return files_of_run(last) if ranks.leads else []


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation(Job):
    options: EvalOptions
    own: dict[str, Any]

    def run(self, ranks: Ranks) -> list[Path]:
        """On the study's own runs, whatever else the folder holds."""
        options = replace(self.options, checkpoints=tuple(path for need in self.needs for path in need.results()))
        logs = list(evaluate_on(ranks, options, self.own))
        return [log.file.with_suffix(suffix) for log in logs for suffix in (".csv", ".json")]


@dataclass(frozen=True, eq=False, kw_only=True)
class Report(Job):
    logs_dir: Path
    reports_dir: Path

    def inputs(self) -> str:
        """A baseline may come from outside the study."""
        return digest(super().inputs(), list(map(stamp, self._baselines())))

    def _baselines(self) -> list[Path]:
        return sorted(self.logs_dir.glob("*-deepens-*.c[sv][sv]"))

    def run(self, ranks: Ranks) -> list[Path]:
        """Returns the summary's file, then the page, then the rest."""
        if not ranks.leads:
            return []
        logs = [path for need in self.needs for path in need.results() if path.suffix == ".csv"]
        # Where the study has its own deep ensemble, another log of that name is from an earlier version of its file.
        own = {path.resolve(): _get_baseline_group(path) for path in logs if "-deepens-" in path.name}
        baselines = [
            path for path in self._baselines() if path.resolve() in own or _get_baseline_group(path) not in own.values()
        ]
        report = ensbench.Report(logs, baseline=baselines)  # imported on use: matplotlib is slow
        return [write_text(self.reports_dir / "dee.txt", report.summary()), *report.write(self.reports_dir)]


def _get_baseline_group(path: Path) -> str:
    """`{dataset}-{architecture}` of a deep ensemble's log."""
    return path.name.partition("-deepens-")[0]
