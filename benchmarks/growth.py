"""Each command at one size and at ten times that: its seconds and the memory that it adds, without imports."""

import io
import re
import time
import warnings
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import workloads as w
from ensbench.cli.main import main

GROWTH_CASES: dict[str, tuple[Callable[[int], str], int]] = {
    "`score`, members of 10,000 × 10": (lambda n: w.score(n, 10_000, 10), 100),
    "`score`, examples of 2 classes, 10 members": (lambda n: w.score(10, n, 2), 10_000),
    "`score`, classes of 100,000 examples, 1 member": (lambda n: w.score(1, 100_000, n), 100),
    "`score`, rows of a CSV file": (lambda n: w.score_table(n, 10), 10_000),
    "`train`, images in an epoch": (w.train, 10_000),
    "`eval deepens`, images, 3 networks": (lambda n: w.evaluate("deepens", 3, n), 10_000),
    "`eval deepens`, networks, 100 images": (lambda n: w.evaluate("deepens", n, 100), 100),
    "`eval dropout`, samples, 100 images": (lambda n: w.evaluate("dropout", n, 100), 100),
    "`eval dropout`, classes, 10 × 10,000": (lambda n: w.evaluate("dropout", 10, 10_000, n), 100),
    "`eval onenet`, PNG files": (w.evaluate_files, 2000),
    "`calibrate train`, examples of 2 classes": (lambda n: w.calibrate(n, 2), 10_000),
    "`calibrate train`, classes of 5,000 examples": (lambda n: w.calibrate(5000, n), 100),
    "`regress`, pbp, rows": (lambda n: w.regress("pbp", n), 50_000),
    "`regress`, deepens, rows": (lambda n: w.regress("deepens", n), 50_000),
    "`report`, samples of 20 methods": (w.report, 100),
    "`study --dry_run`, networks": (w.plan_study, 1000),
}
WARM_UP = 50  # the size of a first run, which takes the imports


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def seconds_and_megabytes(name: str, factor: int) -> tuple[float, float]:
    """Call it in a new process, on Linux. A mapped file's pages count too."""
    (write_files, size), quiet = GROWTH_CASES[name], io.StringIO()
    warnings.simplefilter("ignore")
    for each in (min(WARM_UP, size // 10), size * factor):
        with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(quiet), redirect_stderr(quiet):
            words = write_files(each).format(new=".new").split()
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before, began = _megabytes("VmRSS"), time.perf_counter()
            if main(words):
                raise RuntimeError(quiet.getvalue())
            measured = time.perf_counter() - began, _megabytes("VmHWM") - before
    return measured
