"""Processes that do one job together, through torch.distributed. Rank 0 leads: it alone prints and writes results."""

import atexit
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
from torch import distributed as dist

from ensbench.engine.devices import choose_device, list_devices
from ensbench.errors import EnsbenchError
from ensbench.terminal import complain, silenced

TIME_TO_JOIN = timedelta(minutes=5)
SECONDS_BETWEEN_BEATS, LONGEST_SILENCE = 0.5, timedelta(seconds=60)
LONGEST_WAIT = timedelta(days=14)  # for another rank's work or lock. It is the heartbeat that notices a death.


@dataclass(frozen=True, eq=False)
class Ranks:
    """As one of them sees them. By default, a process that works alone."""

    device: torch.device
    rank: int = 0
    size: int = 1
    messages: Any = None  # a gloo group

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader[T](self, compute: Callable[[], T]) -> T:
        """Only the leader calls it, so that all act on one view of a folder that other jobs are changing."""
        box: list[Any] = [compute() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.messages)
        return box[0]

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.messages)
        return values

    def agree(self, **facts: object) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in (name for name in first if first[name] != theirs[name]):
                raise EnsbenchError(f"ranks 0 and {rank} differ in their {name.replace('_', ' ')}")

    def send(self, rank: int, message: object) -> None:
        dist.send_object_list([message], rank, self.messages)

    def receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, rank, self.messages)
        return box[0]

    @cached_property
    def tensors(self) -> Any:
        """The group for gradients: NCCL, unless it would refuse because ranks share a GPU."""
        gpu = str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else None
        own_gpus = gpu and len(set(self.gather((platform.node(), gpu)))) == self.size
        return dist.new_group(timeout=LONGEST_WAIT, backend="nccl" if own_gpus else "gloo")


def under_torchrun() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def from_torchrun(devices: str) -> Iterator[Ranks]:
    """Each rank on a machine takes the next of its devices."""
    names = list_devices("auto" if devices.lower() == "cuda" else devices)
    device = choose_device(names[int(os.environ.get("LOCAL_RANK", 0)) % len(names)])
    with joined(device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://") as ranks, _Heartbeat(ranks):
        yield ranks


@contextmanager
def joined(device: torch.device, rank: int, size: int, meeting_place: str) -> Iterator[Ranks]:
    dist.init_process_group("gloo", meeting_place, TIME_TO_JOIN, size, rank)
    ranks = Ranks(device, rank, size, dist.new_group(timeout=LONGEST_WAIT))
    ranks.agree(kind_of_device=device.type)
    with nullcontext() if ranks.leads else silenced():
        yield ranks
    dist.barrier(ranks.messages)
    dist.destroy_process_group()


class _Heartbeat(threading.Thread):
    """Ends this process once another rank has died or its machine has gone silent, whatever this one is doing.

    torchrun ends only the ranks on the dead one's machine, and NCCL may wait for ever.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(daemon=True)
        self.rank = ranks.rank
        self.group: Any = dist.new_group(timeout=LONGEST_SILENCE)
        self.leaving, self.failed = threading.Event(), False

    def run(self) -> None:
        try:
            while not self.failed:
                all_done = torch.tensor(int(self.leaving.wait(SECONDS_BETWEEN_BEATS) and not self.failed))
                dist.all_reduce(all_done, dist.ReduceOp.MIN, self.group)
                if all_done:
                    return
        except RuntimeError:
            if not self.failed:
                complain("error", f"rank {self.rank} lost another rank, whose output says why. Run again to go on")
                os._exit(1)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, kind: type | None, problem: BaseException | None, _: object) -> None:
        if isinstance(problem, RuntimeError):  # as a broken connection is: give the plainer message time to come first
            self.join(4 * SECONDS_BETWEEN_BEATS)
        self.failed = problem is not None
        self.leaving.set()
        self.join()
        if self.failed:  # once the error is printed: with groups still open, Python's shutdown aborts or hangs
            atexit.register(os._exit, 1)
