"""Worker processes that decode images. They start once, and serve every pass of a job."""

import gc
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ensbench.errors import EnsbenchError

type Task = Callable[[], Tensor]  # must pickle

PREFETCHED_TASKS_PER_WORKER = 4


def exit_with_parent() -> None:
    """Ends this child process as soon as its parent ends, so that it keeps no inherited lock or pipe open."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


class WorkerPool:
    """The workers end when the pool is garbage-collected.

    They are forked, whatever Python's default start method is: a fork takes milliseconds, imports nothing, does not
    run the user's main script again, and keeps the signal dispositions that a Slurm job sets. Workers use neither
    CUDA nor OpenMP, which a fork would break.
    """

    def __init__(self, worker_count: int, pin_memory: bool) -> None:
        self.worker_count, self.pin_memory = worker_count, pin_memory
        self._idle_loaders: list[DataLoader] = []

    def run_tasks(self, tasks: Iterable[Task]) -> Iterator[Tensor]:
        """Yields the results in order."""
        # A loader has one iterator, so a pass that starts inside another one needs its own.
        loader = self._idle_loaders.pop() if self._idle_loaders else self._create_loader()
        assert isinstance(loader.sampler, _TaskSampler)
        loader.sampler.tasks = tasks
        try:
            for result in _start_pass(loader):
                if isinstance(result, str):
                    raise EnsbenchError(result)
                yield result
        except EnsbenchError, GeneratorExit:  # after any other exception, a worker may be dead
            self._idle_loaders.append(loader)
            raise
        self._idle_loaders.append(loader)

    def _create_loader(self) -> DataLoader:
        return DataLoader(
            _TaskRunner(),
            sampler=_TaskSampler(),
            batch_size=None,
            num_workers=self.worker_count,
            pin_memory=self.pin_memory,
            worker_init_fn=lambda _: exit_with_parent(),
            multiprocessing_context="fork",
            generator=torch.Generator(),  # or the loader would draw from the stream that dropout uses
            prefetch_factor=PREFETCHED_TASKS_PER_WORKER,
            persistent_workers=True,
        )


_pools: WeakValueDictionary[tuple[int, int, bool], WorkerPool] = WeakValueDictionary()


def get_worker_pool(worker_count: int, *, pin_memory: bool) -> WorkerPool:
    """Callers in one process share a pool, for as long as any of them keeps a reference to it."""
    return _pools.setdefault((os.getpid(), worker_count, pin_memory), WorkerPool(worker_count, pin_memory))


def _start_pass(loader: DataLoader) -> Iterator[Tensor | str]:
    gc.freeze()  # or a new worker would finalize the parent's garbage, which may hold other loaders and open files
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
            return iter(loader)
    finally:
        gc.unfreeze()


class _TaskSampler:
    tasks: Iterable[Task] = ()

    def __iter__(self) -> Iterator[tuple[Path, Task]]:
        directory = Path.cwd()  # paths may be relative, and it may have changed since the fork
        return ((directory, task) for task in self.tasks)


class _TaskRunner(Dataset):
    def __getitem__(self, request: tuple[Path, Task]) -> Tensor | str:
        directory, task = request
        os.chdir(directory)
        try:
            return task()
        except EnsbenchError as error:
            return str(error)  # if raised, it would come back wrapped in a traceback
