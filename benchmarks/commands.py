"""Whole commands, imports included: through each way in, on inputs so small that starting is most of their time."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

from benchmarks import workloads
from benchmarks.sides import Work

ROOT = Path(__file__).parent.parent
CLI = (sys.executable, "-m", "ensbench")
SCRIPT = str(ROOT / "ens" / "ens-deepens.py")
ONE_NETWORK = partial(workloads.evaluate, "deepens", 1, 100)


def _for_a_script() -> str:
    return ONE_NETWORK().removeprefix("eval deepens")


def _for_the_launcher() -> str:
    return workloads.train(100).replace("train ", "--method ", 1)


def _in_python() -> str:
    Path("once.py").write_text("import ensbench\nensbench.compute_metrics([[1.0, 2.0]] * 100, [1] * 100)")
    return "once.py"


COMMAND_CASES: dict[str, tuple[tuple[str, ...], Callable[[], str]]] = {
    "`ensbench --help`": (CLI, lambda: "--help"),
    "Python, importing and calling `compute_metrics`": ((sys.executable,), _in_python),
    "`score`, 1 member × 100 × 2 classes": (CLI, partial(workloads.score, 1, 100, 2)),
    "`train`, 100 images": (CLI, partial(workloads.train, 100)),
    "the same by `train_cifar.sh`": (("bash", str(ROOT / "train" / "train_cifar.sh")), _for_the_launcher),
    "`eval`, 1 network, 100 images": (CLI, ONE_NETWORK),
    "the same by `python ens/…`": ((sys.executable, SCRIPT), _for_a_script),
    "the same by `ipython -- ens/…`": ((sys.executable, "-m", "IPython", "--", SCRIPT), _for_a_script),
    "`calibrate train`, 100 × 2 classes": (CLI, partial(workloads.calibrate, 100, 2)),
    "`regress`, pbp, 300 rows, 1 split": (CLI, partial(workloads.regress, "pbp", 300)),
    "`study --dry_run`, 100 networks": (CLI, partial(workloads.plan_study, 100)),
    "`report`, a zip of the paper's size, 1,020,000 rows": (CLI, partial(workloads.report, 100, 9)),
}


def whole_command(folder: Path, line: str, program: tuple[str, ...] = CLI, **environment: str) -> Work:
    """`{new}` stands for an empty folder."""
    runs = count()
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"} | environment

    def work() -> object:
        command = [*program, *line.format(new=f".{next(runs)}").split()]
        return subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)

    return work


def command_seconds(name: str) -> float:
    """The median of three runs."""
    program, write_files = COMMAND_CASES[name]
    with TemporaryDirectory() as folder, chdir(folder):
        return median(repeat(whole_command(Path(folder), write_files(), program), number=1, repeat=3))
