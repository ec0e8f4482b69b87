"""Messages and progress bars go to standard error, which leaves standard output to results."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
lazy import pandas as pd

# No markup: brackets in a user's file name stay text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str) -> None:
    console.print(message)


def complain(level: str, message: object) -> None:
    print(f"ensbench: {level}: {' '.join(str(message).splitlines())}", file=sys.stderr, flush=True)


def complain_of_warnings(message: object, *_: object, **__: object) -> None:
    """Stands in for `warnings.showwarning`."""
    complain("warning", message)


@contextmanager
def silenced() -> Iterator[None]:
    """For a process whose messages and warnings another one gives already."""
    before, console.quiet = console.quiet, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        console.quiet = before


def without_bars() -> None:
    """For a process that shares its terminal with others, whose bars would overwrite its own."""
    console.is_interactive = False


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"


@contextmanager
def progress(description: str, total: float, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar. Without a terminal, as in a cluster's log, it prints a line at times."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=300)
    task = bar.add_task(description, total=total, completed=done)
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_line
        bar.advance(task, amount)
        if not console.is_interactive and time.monotonic() - last_line > SECONDS_BETWEEN_LOG_LINES:
            last_line, state = time.monotonic(), bar.tasks[0]
            left = "" if state.time_remaining is None else f", {timedelta(seconds=state.time_remaining)} left"
            say(f"{description}: {state.percentage:.0f}%{left}")

    if console.is_interactive:
        with bar:
            yield advance
    else:
        yield advance


def print_table(title: str, table: pd.DataFrame) -> None:
    print(table_text(title, table), flush=True)


def table_text(title: str, table: pd.DataFrame) -> str:
    widths = {name: max(len(str(name)), table[name].str.len().max()) + 1 for name in table}
    return f"\n{title}\n{table.to_string(index=False, col_space=widths)}\n"
