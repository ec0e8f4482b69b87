"""What has become of the jobs that were submitted to Slurm."""

import shutil
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ensbench.errors import EnsbenchError
from ensbench.store.files import write_text
from ensbench.study.jobs import Job, Training
from ensbench.study.slurm_environment import isolate_environment
from ensbench.terminal import say


class Queue:
    """A job's `.slurm` file holds the id under which it was last submitted, and then the study's name."""

    @cached_property
    def states(self) -> dict[tuple[str, str], str]:
        """By id and name: ids alone come round again."""
        if not shutil.which("squeue"):
            return {}
        listing = _ask("squeue", "--all", "--noheader", "--array", "--format=%i\t%T\t%r\t%j")
        rows = (row for line in listing.splitlines() if len(row := line.split("\t", 3)) == 4)
        return {(number, name): f"{state.lower()} ({why})".removesuffix(" (None)") for number, state, why, name in rows}

    @staticmethod
    def number(job: Job) -> str:
        return _submission(job.file("slurm"))[0]

    @staticmethod
    def note(job: Job, number: str, study: str) -> None:
        write_text(job.file("slurm"), f"{number} {study}")

    def state(self, job: Job) -> str:
        """Empty unless the job is in the queue."""
        key = self.number(job), job.folder.name
        return f"Slurm job {key[0]}, {self.states[key]}" if key[0] and key in self.states else ""

    def withdraw_outdated(self, study: str, jobs: Sequence[Job]) -> None:
        """Cancels what the study queued before an edit, if it would replace a log or the report. It names the rest."""

        def target(file: Path) -> tuple[str, str]:
            return file.parent.name.rpartition("-")[0], file.name

        planned = {job.file("slurm") for job in jobs}
        targets = {target(job.file("slurm")) for job in jobs if not isinstance(job, Training)}
        clashing: list[str] = []
        others: list[str] = []
        for file in sorted(set(jobs[0].folder.parent.glob("*/*.slurm")) - planned):
            number, submitter = _submission(file)
            if submitter == study and (number, file.parent.name) in self.states:
                (clashing if target(file) in targets else others).append(number)
        if clashing:
            _ask("scancel", *clashing)
            say(f"cancelled Slurm jobs {' '.join(clashing)}, which would write results of earlier settings")
        if others:
            say(f"queued jobs that the study no longer needs are left alone. To end them: scancel {' '.join(others)}")

    def output(self, job: Job) -> Path | None:
        """Slurm's own, which tells of time limits, memory limits and failures to start."""
        path = job.folder / "slurm" / f"{self.number(job)}_0_log.out"
        return path if path.exists() else None

    def died_unrecorded(self, job: Job) -> bool:
        """For one that is not in the queue: whether it was submitted after its record was last written."""
        record, submitted = job.file("json"), job.file("slurm")
        return submitted.exists() and (not record.exists() or record.stat().st_mtime < submitted.stat().st_mtime)


def _submission(file: Path) -> tuple[str, str]:
    number, _, study = (file.read_text() if file.exists() else "").partition(" ")
    return number, study


def _ask(*command: str) -> str:
    with isolate_environment():
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise EnsbenchError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
