"""The flags of `study`, `status` and `demo`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from ensbench.options.base import Options


@dataclass(frozen=True, kw_only=True)
class StatusOptions(Options):
    """Show which of a study's jobs are done, running, queued, failed or NaN, and where their output is."""

    study: Positional[str]
    """A .toml file, or one that ships with ensbench: demo, cifar10-fast, cifar10, cifar100 or imagenet."""
    out: Path | None = None
    """Overrides the file's: the folder that holds models/, logs/, .megacache/, jobs/ and reports/."""
    data_path: Path | None = None
    """Overrides the file's: where the named data sets are kept."""


@dataclass(frozen=True, kw_only=True)
class StudyOptions(StatusOptions):
    """Train, evaluate and report whatever a study file names and is not yet done."""

    devices: str = "auto"
    """auto is every visible GPU, or else the CPU's cores. Or one entry for each job at a time: 0,1 or cpu,cpu."""
    slurm: bool = False
    """Submit the jobs to Slurm, and return."""
    dry_run: bool = False
    """List the jobs and their cost in epochs, and run nothing."""


@dataclass(frozen=True, kw_only=True)
class DemoOptions(Options):
    """Train on Digits, evaluate every method, print the DEE table and save its plot."""

    out: Path = Path("demo")
    """The folder for checkpoints, logs and the plot."""
