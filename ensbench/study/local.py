"""Run a study's jobs on this machine: one process for each device, which takes the next job whose needs are met."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from ensbench.engine.devices import CPU, choose_device, list_devices
from ensbench.engine.processes import how_it_ended, settle_in, threads_each
from ensbench.engine.ranks import Ranks
from ensbench.engine.server import fresh_context, start_process
from ensbench.errors import EnsbenchError, in_words
from ensbench.pipeline.packing import runs_per_gpu
from ensbench.pipeline.training_plan import plan
from ensbench.study.jobs import Job, Training
from ensbench.study.records import FINISHED, Record, write_record
from ensbench.study.running import run_job
from ensbench.terminal import silenced

MOST_CPU_PROCESSES = 8  # each holds its own copy of the data
SECONDS_BETWEEN_TRIES = 1.0


def choose_seats(jobs: Sequence[Job], asked: str) -> list[str]:
    """A device for each job that runs at once. It follows from all jobs, so that a resumed run keeps its threads."""
    devices, trainings = list_devices(asked), [job for job in jobs if isinstance(job, Training)]
    if asked.lower() != "auto":
        return devices
    if devices == ["cpu"]:
        return devices * min(torch.get_num_threads(), len(trainings), MOST_CPU_PROCESSES)
    runs = []
    for job in {job.folder: job for job in trainings if not job.needs}.values():
        with silenced():
            runs.append(runs_per_gpu(plan(job.options, job.own, Ranks(CPU)), len(devices)))
        if runs[-1] == 1:
            break
    return devices * min(runs)


def run_here(pending: Sequence[Job], devices: Sequence[str]) -> Iterator[tuple[Job, Record]]:
    """Yields each job as it ends. Those that need a failed one never start."""
    left = set(pending)
    order = TopologicalSorter({job: left.intersection(job.needs) for job in pending})
    order.prepare()
    seats = [_Seat(device, threads_each(len(devices))) for device in devices]
    ready: dict[Job, float] = {}  # with the time from which each may be tried
    try:
        while True:
            ready |= dict.fromkeys(order.get_ready(), 0.0)
            due = sorted((job for job in ready if ready[job] <= time.monotonic()), key=lambda job: -job.epochs)
            for seat, job in zip([seat for seat in seats if not seat.job], due, strict=False):
                del ready[job]
                seat.start(job)
            if not (ready or any(seat.job for seat in seats)):
                return
            wait([each for seat in seats if seat.job for each in seat.signals], SECONDS_BETWEEN_TRIES)
            for job, record in filter(None, (seat.outcome() for seat in seats)):
                if record is None:  # another launch has it
                    ready[job] = time.monotonic() + SECONDS_BETWEEN_TRIES
                    continue
                if record.state in FINISHED:
                    order.done(job)
                yield job, record
    finally:
        for seat in seats:
            seat.close()


class _Seat:
    """A process that is kept from job to job, and replaced after one fails: CUDA does not recover from every error."""

    def __init__(self, device: str, threads: int) -> None:
        self.device, self.threads = device, threads
        self.job: Job | None = None
        self.process: Any = None
        self.signals: list = []

    def start(self, job: Job) -> None:
        if not (self.signals and self.process.is_alive()):
            context = fresh_context(__name__, "torch._dynamo")  # which every optimiser imports, in a second
            self.line, theirs = context.Pipe()
            self.process = context.Process(target=_work, args=(theirs, self.device, self.threads))
            start_process(self.process)
            theirs.close()
            self.signals = [self.line, self.process.sentinel]
        self.job = job
        with suppress(OSError):  # `outcome` will tell of its death
            self.line.send(job)

    def outcome(self) -> tuple[Job, Record | None] | None:
        if not (job := self.job) or not wait(self.signals, 0):
            return None
        self.job = None
        try:
            if not self.line.poll():
                raise EOFError
            record = self.line.recv()
        except EOFError, OSError:
            record = write_record(job.file("json"), Record("failed", how_it_ended(self.process)))
        if record and record.state not in FINISHED:
            self.close()
        return job, record

    def close(self) -> None:
        if self.signals:
            self.process.kill()
            self.process.join()
            self.signals = []


def _work(line: Connection, device: str, threads: int) -> None:
    settle_in(threads)
    with suppress(EOFError):
        while job := line.recv():
            try:
                record = run_job(job, Ranks(choose_device(device)))
            except (EnsbenchError, OSError) as problem:
                record = Record("failed", in_words(problem))
            torch.cuda.empty_cache()
            line.send(record)
