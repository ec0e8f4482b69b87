"""The `ensbench` command. It imports only what the chosen subcommand needs."""

import os
import sys
import warnings
from argparse import REMAINDER, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence

from ensbench import __version__
from ensbench.errors import EnsbenchError, choose, first_line, in_words
from ensbench.terminal import complain, complain_of_warnings
lazy from ensbench.cli import commands

COMMANDS = {
    "demo": "train and evaluate every method on the embedded digits",
    "train": "train networks for a method",
    "eval": "evaluate a method's checkpoints: log-probs, a log and DEE",
    "report": "make tables, figures and a web page from logs, ours or the paper's",
    "study": "run a study file's training, evaluation and report, here or on Slurm",
    "status": "show the state of a study's jobs",
    "cache": "show the prediction cache's size, or prune it",
    "score": "score your own saved predictions",
    "calibrate": "calibrate a classifier's logits with a Bayesian network: train, predict, sweep, presets",
    "regress": "benchmark uncertainty methods on a table, or predict its new rows with intervals",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(
        prog="ensbench",
        description="How many independently trained networks is an ensembling method worth?",
        epilog="commands:\n" + "\n".join(f"  {name:11}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"ensbench {__version__}")
    parser.add_argument("command", nargs="?", help="one of those below")
    parser.add_argument("flags", nargs=REMAINDER, help="see `ensbench COMMAND --help`")
    parsed = parser.parse_args(arguments)
    if parsed.command is None:
        parser.print_help()
        return 2
    try:
        name = choose(parsed.command, COMMANDS, "command")
        with warnings.catch_warnings():
            warnings.showwarning = complain_of_warnings
            getattr(commands, f"run_{name}")(parsed.flags)
    except (EnsbenchError, OSError) as problem:
        complain("error", in_words(problem))
        return 1
    except MemoryError as problem:
        complain("error", f"out of memory ({first_line(problem)})")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def run_ens_script(method: str) -> None:
    """`ens/ens-<method>.py …` is `ensbench eval <method> …`, under python and under `ipython --`."""
    try:
        status = main(["eval", method, *sys.argv[1:]])
    except SystemExit as stop:
        status = int(stop.code or 0)
    if status and _ipython_will_exit():  # IPython would bury the message under a traceback of SystemExit
        sys.stdout.flush()
        os._exit(status)
    if status:
        sys.exit(status)


def _ipython_will_exit() -> bool:
    """False in a notebook or an interactive shell, whose process must live on."""
    app = getattr(sys.modules.get("IPython.terminal.ipapp"), "TerminalIPythonApp", None)
    return app is not None and app.initialized() and not app.instance().interact
