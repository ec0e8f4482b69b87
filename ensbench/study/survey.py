"""The state of each job now, from its record, its lock, Slurm's queue and the checkpoints that exist."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ensbench.engine.devices import CPU
from ensbench.engine.ranks import Ranks
from ensbench.errors import EnsbenchError
from ensbench.pipeline.training_plan import plan
from ensbench.store.discovery import files_of_run
from ensbench.store.locks import claim_any
from ensbench.study.jobs import Job, Training
from ensbench.study.records import FAILED, FINISHED, Record, stamps, write_record
from ensbench.study.slurm_queue import Queue
from ensbench.terminal import silenced


def survey(jobs: Sequence[Job], queue: Queue, *, remember: bool = False) -> dict[Job, Record]:
    """With `remember`, runs that were trained outside the study get a record."""
    states: dict[Job, Record] = {}
    trained: dict[Path, dict[int, Path]] = {}
    for job in jobs:
        in_queue, record = queue.state(job), job.record()
        ready = all(states[need].state in FINISHED for need in job.needs)
        if ready and record.stands(job.folder, job.inputs()):
            pass
        elif record.state == "running" and _is_held(job.file("lock")):
            record = replace(record, message=record.message + f", {in_queue}" * bool(in_queue))
        elif in_queue:
            record = Record("queued", in_queue)
        elif ready and isinstance(job, Training) and (found := _trained_outside(job, states, trained)):
            record = write_record(job.file("json"), found) if remember else found
        elif blocker := next((need for need in job.needs if states[need].state in (*FAILED, "blocked")), None):
            record = Record("blocked", f"by {blocker.name}")
        elif record.state == "running" or (record.state not in FAILED and queue.died_unrecorded(job)):
            record = job.record()  # it may have ended a moment ago
            if not (record.state in FAILED or record.stands(job.folder, job.inputs())):
                output = queue.output(job)
                record = Record("failed", "was killed or cancelled" + f"; see {output}" * bool(output))
        elif record.state in FINISHED:
            record = Record("waiting", "its files, or those that it read, have changed")
        states[job] = record
    return states


def _is_held(lock: Path) -> bool:
    with claim_any([lock]) as free:
        return not free


def _trained_outside(job: Training, states: dict[Job, Record], trained: dict[Path, dict[int, Path]]) -> Record | None:
    """Telling takes reading the training images, so it is tried only where a checkpoint has a likely name."""
    if job.record().state in ("running", *FAILED) and not job.pattern.endswith(".pt"):
        return None  # its own unfinished snapshots
    if job.folder not in trained:
        if not any(job.options.models_dir.glob(job.pattern)):
            return None
        parent = next((states[need].paths(need.folder)[0] for need in job.needs), None)
        try:
            with silenced():
                trained[job.folder] = plan(job.settled_options(parent), job.own, Ranks(CPU)).finished()
        except EnsbenchError:  # which the job will report
            trained[job.folder] = {}
    last = trained[job.folder].get(int(job.label))
    return Record("done", "", job.inputs(), stamps(files_of_run(last), job.folder)) if last else None
