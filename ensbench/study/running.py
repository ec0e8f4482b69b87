"""Run one job, on this machine or a node: under its lock, into its output file, and leave its record."""

import os
import platform
import re
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ensbench.engine.ranks import Ranks
from ensbench.errors import EnsbenchError, NotFinite, first_line, in_words
from ensbench.methods.contract import Unsuitable
from ensbench.store.locks import claim_any
from ensbench.study.jobs import Job
from ensbench.study.records import FINISHED, Record, stamps, write_record
from ensbench.terminal import complain, complain_of_warnings, say, without_bars


def run_job(job: Job, ranks: Ranks) -> Record | None:
    """Every rank calls it. None means that another process is running the job."""
    with claim_any([job.file("lock")] * ranks.leads) as claimed:
        claimed, record, inputs = ranks.from_leader(lambda: (claimed, job.record(), job.inputs()))
        if not claimed or ranks.from_leader(lambda: record.stands(job.folder, inputs)):
            return record if claimed else None
        running = Record("running", f"on {platform.node()}, {ranks.device}")
        ranks.from_leader(lambda: write_record(job.file("json"), running))
        with _output_to(job.file("out")):
            say(f"== {job.name}, {running.message}, {time.strftime('%Y-%m-%d %H:%M:%S')}")
            record = _attempt(job, ranks, inputs)
        if record.state in FINISHED:
            return write_record(job.file("json"), record) if ranks.leads else record
        with suppress(OSError):  # a full disk must not hide the message that says so
            if job.record() == running:  # the first rank to fail knows why
                write_record(job.file("json"), record)
        return record


def _attempt(job: Job, ranks: Ranks, inputs: str) -> Record:
    began = time.monotonic()
    doubts: dict[str, str] = {}  # of those that differ only in a number, the first

    def note(message: object, *_: object, **__: object) -> None:
        doubts.setdefault(re.sub(r"\d+", "", str(message)), f"warning: {message}")
        complain_of_warnings(message)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = note
            job.check_ready()
            results = stamps(job.run(ranks), job.folder)
        return Record("done", "; ".join(doubts.values()), inputs, results, round(time.monotonic() - began, 1))
    except Unsuitable as problem:
        return Record("skipped", str(problem), inputs)
    except (EnsbenchError, OSError) as problem:
        with suppress(OSError):
            complain("error", in_words(problem))
        return Record("NaN" if isinstance(problem, NotFinite) else "failed", in_words(problem))
    except Exception as problem:
        traceback.print_exc()
        return Record("failed", f"{type(problem).__name__}: {first_line(problem)}")


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """By descriptor, to catch what CUDA's libraries and data loaders' workers print too."""
    without_bars()
    before = {number: os.dup(number) for number in (1, 2)}
    with path.open("ab") as file:
        for number in before:
            os.dup2(file.fileno(), number)
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        for number, original in before.items():
            os.dup2(original, number)
            os.close(original)
