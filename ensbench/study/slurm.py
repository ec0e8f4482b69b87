"""Submit a study's jobs through submitit, and be one of them on its node."""

import os
import shutil
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

lazy import submitit
lazy from submitit import JobEnvironment
lazy from submitit.helpers import DelayedSubmission, TorchDistributedEnvironment

from ensbench.engine.devices import choose_device
from ensbench.engine.ranks import Ranks, from_torchrun
from ensbench.errors import EnsbenchError, first_line
from ensbench.pipeline.trips import chunks
from ensbench.study.file import Slurm
from ensbench.study.jobs import Job
from ensbench.study.records import FINISHED
from ensbench.study.running import run_job
from ensbench.study.slurm_environment import get_literal_path, isolate_environment
from ensbench.study.slurm_queue import Queue

LARGEST_ARRAY = 1000  # within Slurm's default MaxArraySize
SECONDS_BETWEEN_TRIES = 5


def submit(study: str, pending: Sequence[Job], queue: Queue) -> Iterator[tuple[list[Job], str]]:
    """One array for a group's jobs that wait for the same others, unless they are queued. Yields each with its id."""
    if not shutil.which("sbatch"):
        raise EnsbenchError("--slurm needs Slurm's sbatch, which is not on the PATH")
    numbers = {job: queue.number(job) for job in pending if queue.state(job)}
    unfinished = set(pending)

    def alike(job: Job) -> tuple[Path, list[Job]]:
        return job.folder, [need for need in job.needs if need in unfinished]

    for (folder, needs), group in groupby([job for job in pending if job not in numbers], alike):
        for array in chunks(list(group), LARGEST_ARRAY):
            settings = array[0].slurm
            executor = submitit.SlurmExecutor(get_literal_path(folder / "slurm"), settings.max_num_timeout)
            executor.update_parameters(job_name=folder.name, **_parameters(settings, [numbers[need] for need in needs]))
            try:
                with isolate_environment(_get_option_names(settings)):
                    submitted = executor.submit_array([_Task(job) for job in array])
            except submitit.core.utils.FailedJobError as problem:
                tables = f"[slurm] and [slurm.{array[0].group.split()[0]}]"
                raise EnsbenchError(
                    f"Slurm refused {array[0].group}; see {tables} ({first_line(problem)})"
                ) from problem
            for job, theirs in zip(array, submitted, strict=True):
                numbers[job] = theirs.job_id
                queue.note(job, theirs.job_id, study)
            yield array, submitted[0].job_id.partition("_")[0]


def _parameters(settings: Slurm, needed: list[str]) -> dict[str, Any]:
    # Without the second, the jobs that need a failed one would stay in the queue for ever.
    flags = {"requeue": True, "kill-on-invalid-dep": "yes"} | settings.additional_options
    dependencies = [f"afterok:{':'.join(needed)}" if needed else None, flags.pop("dependency", None)]
    return {key: value for key, value in asdict(settings).items() if key != "max_num_timeout"} | {
        "gpus_per_node": None if settings.gpus_in_gres else settings.gpus or None,
        "ntasks_per_node": settings.ntasks_per_node or settings.gpus or 1,
        "dependency": ",".join(map(str, filter(None, dependencies))) or None,
        # From Slurm 22.05, srun does not take its CPUs from sbatch.
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={settings.cpus_per_task}"],
        "setup": list(settings.setup),
        "stderr_to_stdout": True,
        "additional_parameters": {name: value for name, value in flags.items() if value is not False},
    }


def _get_option_names(settings: Slurm) -> list[str]:
    """The sbatch options that the study file sets, including those that it turns off with `false`."""
    return [*(name for name, value in asdict(settings).items() if value is not None), *settings.additional_options]


@dataclass(frozen=True)
class _Task:
    job: Job

    def __call__(self) -> None:
        # Or each data loader's worker would inherit submitit's handler, and requeue the job too.
        requeue_signal = getattr(signal, f"SIG{JobEnvironment.USR_SIG}")
        os.register_at_fork(after_in_child=lambda: signal.signal(requeue_signal, signal.SIG_IGN))
        terminations: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: terminations.append(number))
        settings = self.job.slurm  # a node may show GPUs that the job has not asked for
        enabled = [option for option in settings.additional_options.items() if option[1] is not False]
        devices = "auto" if settings.gpus or "gpu" in str(enabled) else "cpu"
        several = int(os.environ["SLURM_NTASKS"]) > 1
        if several:
            TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        with from_torchrun(devices) if several else nullcontext(Ranks(choose_device(devices))) as ranks:
            while (record := run_job(self.job, ranks)) is None:
                time.sleep(SECONDS_BETWEEN_TRIES)
            if record.state not in FINISHED:
                # Pre-emption's warning kills a data loader's workers, and Slurm requeues only a living job.
                time.sleep(1)
                while terminations:
                    time.sleep(SECONDS_BETWEEN_TRIES)
                raise EnsbenchError(record.message)

    def checkpoint(self) -> Any:
        """Has submitit requeue the job before its time runs out. It goes on from what it has saved."""
        return DelayedSubmission(self)
