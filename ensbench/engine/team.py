"""The leader hands tasks to whichever rank is free, itself included, and takes their results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from itertools import cycle, islice
from queue import SimpleQueue
from typing import Any, Self

from ensbench.engine.devices import choose_device
from ensbench.engine.processes import portable
from ensbench.engine.ranks import Ranks

TASKS_AHEAD = 2  # for each rank, so that none idles while the leader scores


class Team[W]:
    """A task is a function of a rank's own `worker`, and must pickle. The leader enters a team; the others `serve`."""

    def __init__(self, ranks: Ranks, worker: W) -> None:
        self.ranks, self.worker = ranks, worker
        # One thread for each rank, since the current device and what cuDNN has timed belong to a thread.
        own_device = partial(choose_device, str(ranks.device))
        self._lines = [ThreadPoolExecutor(1, initializer=own_device) for _ in range(ranks.size)]
        self._dispatchers = ThreadPoolExecutor(ranks.size)
        self._free: SimpleQueue[int] = SimpleQueue()
        for rank in range(ranks.size):
            self._free.put(rank)

    def map(self, tasks: Iterable[Callable[[W], Any]], *, in_turn: bool = False) -> Iterator[Any]:
        """`in_turn` gives task i to rank i, modulo their number, for ranks that keep what such a task needs."""
        if self.ranks.size == 1:
            yield from (task(self.worker) for task in tasks)
            return
        futures = (
            self._on(rank, task) if in_turn else self._dispatchers.submit(self._on_any, task)
            for rank, task in zip(cycle(range(self.ranks.size)), tasks)
        )
        ahead = deque(islice(futures, TASKS_AHEAD * self.ranks.size))
        while ahead:
            for future in as_completed(ahead):
                future.result()  # a later task's error need not wait for its turn
                if future is ahead[0]:
                    break
            ahead.extend(islice(futures, 1))
            yield ahead.popleft().result()

    def serve(self) -> None:
        while task := self.ranks.receive(0):
            try:
                result = task(self.worker)
            except Exception as problem:
                result = portable(problem)
            self.ranks.send(0, result)

    def _on(self, rank: int, task: Callable[[W], Any]) -> Future:
        return self._lines[rank].submit(self._run, rank, task)

    def _on_any(self, task: Callable[[W], Any]) -> Any:
        rank = self._free.get()
        try:
            return self._on(rank, task).result()
        finally:
            self._free.put(rank)

    def _run(self, rank: int, task: Callable[[W], Any]) -> Any:
        if not rank:
            return task(self.worker)
        self.ranks.send(rank, task)
        if isinstance(result := self.ranks.receive(rank), Exception):
            raise result
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        for threads in (self._dispatchers, *self._lines):
            threads.shutdown(wait=not failure, cancel_futures=True)
        for rank in range(1, self.ranks.size) if not failure else ():
            self.ranks.send(rank, None)
