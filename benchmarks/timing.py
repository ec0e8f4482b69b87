"""Time one side of one job."""

import time
import warnings
from multiprocessing import set_start_method
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.jobs import JOBS
from benchmarks.sides import Side
from ensbench.engine.devices import choose_device
from ensbench.terminal import console

MOST_RUNS, ENOUGH_SECONDS = 21, {"cpu": 6, "cuda": 2}


def seconds(job: str, plain: bool, device: str, precision: str = "auto") -> float:
    """The median of up to 21 runs, stopping once they have taken long enough."""
    console.quiet = True
    set_start_method(None, force=True)  # data loaders start their workers as they do in a script
    warnings.simplefilter("ignore")  # untrained networks drive the temperature to its bound
    with TemporaryDirectory() as folder:
        side = Side(plain, choose_device(device), Path(folder), precision)
        work = JOBS[job].set_up(side, *JOBS[job].arguments)
        if side.device.type == "cuda":
            work()  # untimed: loading CUDA's libraries and timing cuDNN's algorithms take seconds, once a process
        times: list[float] = []
        while len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS[side.device.type]:
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    return median(times)
