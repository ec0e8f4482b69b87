"""Start a process for each device on this machine. None outlives its parent, or another that has failed."""

import multiprocessing
import os
import signal
import socket
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ensbench.data.workers import exit_with_parent
from ensbench.engine.devices import choose_device, list_devices
from ensbench.engine.ranks import Ranks, from_torchrun, joined, under_torchrun
from ensbench.engine.server import fresh_context, start_process
from ensbench.errors import EnsbenchError
from ensbench.terminal import complain_of_warnings, without_bars

type Work[T] = Callable[[Ranks], Iterable[T]]


def threads_each(processes: int) -> int:
    return max(torch.get_num_threads() // processes, 1)


def settle_in(threads: int) -> None:
    """The first thing that a new process does."""
    exit_with_parent()
    multiprocessing.set_start_method(None, force=True)  # as in the parent, for a user's own code
    torch.set_num_threads(threads)
    warnings.showwarning = complain_of_warnings


def on_ranks[T](work: Work[T], devices: str) -> Iterator[T]:
    """What the leader's `work` yields. The ranks are torchrun's, or else one for each device."""
    if under_torchrun():
        with from_torchrun(devices) as ranks:
            yield from work(ranks)
    else:
        yield from on_devices(work, list_devices(devices), together=True)


def on_devices[T](work: Work[T], devices: Sequence[str], *, together: bool) -> Iterator[T]:
    """What the first device's `work` yields. Unless they are `together`, each process works as if alone."""
    if len(devices) == 1:
        yield from work(Ranks(choose_device(devices[0])))
        return
    context, children = fresh_context(__name__, getattr(work, "func", work).__module__), {}
    with TemporaryDirectory() as folder:
        meeting_place = f"file://{Path(folder, 'ranks')}" if together else None
        try:
            for rank in range(len(devices)):
                line, theirs = context.Pipe(duplex=False)
                arguments = (work, devices, rank, meeting_place, threads_each(len(devices)), theirs)
                child = context.Process(target=_child, args=arguments, name=f"process {rank} ({devices[rank]})")
                start_process(child)
                children[line] = child
                theirs.close()
            yield from _watch(dict(children))
        finally:
            for child in children.values():
                child.kill()
            for child in children.values():
                child.join()


def _watch(running: dict[Connection, Any]) -> Iterator[Any]:
    while running:
        wait([*running, *(child.sentinel for child in running.values())])
        for line, child in list(running.items()):
            content: Any = None
            kind = "silent" if child.is_alive() else "died"
            if line.poll():
                kind = "died"
                with suppress(EOFError, OSError):
                    kind, content = line.recv()
            if kind == "result":
                yield content
            elif kind == "done":
                del running[line]
            elif kind == "died":
                raise _death(child)
            elif kind == "error":
                others = [other.sentinel for other in running.values()]
                # A rank's broken connection may be news that travels faster than the death that caused it.
                dead = wait(others, timeout=0.5 * isinstance(content, RuntimeError))
                raise next((_death(other) for other in running.values() if other.sentinel in dead), content)


def _death(child: Any) -> EnsbenchError:
    return EnsbenchError(f"{child.name} {how_it_ended(child)}. Run again to go on from what is saved")


def how_it_ended(child: Any) -> str:
    child.join()
    return f"was killed by {signal.Signals(-child.exitcode).name}" if child.exitcode < 0 else "ended early"


def _child(
    work: Work[Any], devices: Sequence[str], rank: int, meeting_place: str | None, threads: int, line: Connection
) -> None:
    settle_in(threads)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback: no other machine may reach these ranks
    try:
        device = choose_device(devices[rank])
        if not meeting_place:
            without_bars()
        ranks_context = joined(device, rank, len(devices), meeting_place) if meeting_place else None
        with ranks_context or nullcontext(Ranks(device)) as ranks:
            for result in work(ranks):
                if rank == 0:
                    line.send(("result", result))
        line.send(("done", None))
    except Exception as problem:
        line.send(("error", portable(problem)))
    threading.Event().wait()  # for the parent to end it: leaving first would break the others' connections


def portable(problem: Exception) -> Exception:
    """For another process to raise. A user's own exception may not unpickle, and none keeps its traceback."""
    if isinstance(problem, EnsbenchError | OSError):
        return problem
    return RuntimeError("in another process:\n" + "".join(traceback.format_exception(problem)))
