"""`ensbench study`, `status` and `demo`."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from filelock import FileLock

from ensbench.data.catalog import open_dataset
from ensbench.engine.ranks import under_torchrun
from ensbench.errors import EnsbenchError, blaming
from ensbench.options.study import DemoOptions, StatusOptions, StudyOptions
from ensbench.study.file import SHIPPED, Study, find_study, read_study
from ensbench.study.jobs import Job
from ensbench.study.local import choose_seats, run_here
from ensbench.study.planning import plan_jobs
from ensbench.study.records import FAILED, FINISHED, Record
from ensbench.study.slurm import submit
from ensbench.study.slurm_queue import Queue
from ensbench.study.survey import survey
from ensbench.terminal import counted, say


def status(options: StatusOptions) -> None:
    states = survey(_open(options)[1], Queue())
    _print_rows(["job", "state", "output", ""], _status_rows(states))
    print(f"\n{_summary(states)}")


def study(options: StudyOptions) -> list[Path]:
    """Returns the report's files, if the study is finished."""
    if under_torchrun():
        raise EnsbenchError("a study starts its own processes: run it without torchrun")
    if options.slurm and options.devices != "auto":
        raise EnsbenchError(
            "--devices is for this machine. With --slurm, the file's [slurm] table says what a job gets"
        )
    settings, jobs = _open(options)
    if options.dry_run:
        _dry_run(survey(jobs, Queue()))
        return []
    if options.slurm:
        with FileLock(settings.place("jobs") / ".submit.lock"):  # or two commands at once would both submit
            pending = _pending(settings, jobs, queue := Queue())
            for array, number in submit(settings.name, pending, queue) if pending else ():
                say(f"submitted {array[0].group} {_labels(array)} as Slurm job {number}")
        if pending:
            say("`ensbench status` shows how they are doing")
            return []
    elif pending := _pending(settings, jobs, Queue()):
        _run(settings, pending, choose_seats(jobs, options.devices))
    summary, page, *files = jobs[-1].results()
    print(summary.read_text("utf-8"))
    say(f"The report is {page}")
    return files


def demo(options: DemoOptions) -> None:
    files = study(StudyOptions(study=str(SHIPPED / "demo.toml"), out=options.out))
    (plot,) = (file for file in files if file.name.endswith("-dee.png"))
    print(f"The plot is {shutil.copyfile(plot, options.out / 'dee.png')}")


def _open(options: StatusOptions) -> tuple[Study, list[Job]]:
    settings = read_study(path := find_study(options.study), options)
    with blaming(path):
        return settings, plan_jobs(settings)


def _pending(settings: Study, jobs: list[Job], queue: Queue) -> list[Job]:
    queue.withdraw_outdated(settings.name, jobs)
    states = survey(jobs, queue, remember=True)
    say(f"study {settings.name}: {_summary(states)}")
    pending = [job for job in jobs if states[job].state not in FINISHED]
    for spec in settings.datasets if pending else ():
        open_dataset(spec, settings.data_path)  # downloads it here, since nodes often have no network
    return pending


def _run(settings: Study, pending: list[Job], devices: list[str]) -> None:
    say(f"running {len(devices)} at a time, on {', '.join(devices)}; their output is in {settings.place('jobs')}")
    failed, ended = [], 0
    for ended, (job, record) in enumerate(run_here(pending, devices), 1):
        notes = [f"{record.seconds} s" * bool(record.seconds), record.message]
        if record.state in FAILED:
            failed.append(job)
            notes.append(f"see {job.file('out')}")
        say(f"[{ended}/{len(pending)}] {job.name}: {'; '.join(filter(None, [record.state, *notes]))}")
    if failed:
        raise EnsbenchError(
            f"{counted(len(failed), 'job')} failed, such as {failed[0].name}, which kept {len(pending) - ended} from "
            "running. `ensbench status` says why, and running again tries them again"
        )


def _dry_run(states: dict[Job, Record]) -> None:
    rows = []
    for jobs, record in _alike(states):
        epochs = f"{len(jobs)} x {jobs[0].epochs:,} = {len(jobs) * jobs[0].epochs:,}" * bool(jobs[0].epochs)
        rows.append([f"{jobs[0].group} {_labels(jobs)}", record.state, epochs])
    _print_rows(["job", "state", "epochs"], rows)
    left = sum(job.epochs for job, record in states.items() if record.state not in FINISHED)
    print(f"\n{_summary(states)}; {left:,} of {counted(sum(job.epochs for job in states), 'epoch')} left to train")


def _status_rows(states: dict[Job, Record]) -> Iterator[list[str]]:
    for jobs, record in _alike(states):
        labels = jobs[0].label if len(jobs) == 1 else f"{{{_labels(jobs)}}}"  # which a shell expands
        output = f"{jobs[0].folder / labels}.out" if jobs[0].file("out").exists() else ""
        yield [f"{jobs[0].group} {_labels(jobs)}", record.state, output, record.message]


def _alike(states: dict[Job, Record]) -> Iterator[tuple[list[Job], Record]]:
    """Neighbours in a group that have the same to show."""

    def shown(job: Job) -> tuple:
        return job.folder, states[job].state, states[job].message, job.file("out").exists()

    for _, group in groupby(states, shown):
        jobs = list(group)
        yield jobs, states[jobs[0]]


def _labels(jobs: Sequence[Job]) -> str:
    labels = [job.label for job in jobs]
    in_a_row = len(labels) > 2 and int(labels[-1]) - int(labels[0]) == len(labels) - 1
    return f"{labels[0]}..{labels[-1]}" if in_a_row else ",".join(labels)


def _summary(states: dict[Job, Record]) -> str:
    counts = Counter(record.state for record in states.values())
    return f"{counted(len(states), 'job')}, {', '.join(f'{count:,} {state}' for state, count in counts.items())}"


def _print_rows(header: list[str], rows: Iterator[list[str]] | list[list[str]]) -> None:
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths, strict=False)).rstrip())
