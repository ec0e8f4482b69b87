"""The process that others are forked from. It imports torch once for all of them, and runs nothing.

A plain fork would inherit CUDA and OpenMP in a broken state. This file imports no torch, so that a command can start
the server first and import torch meanwhile.
"""

import multiprocessing
import signal
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from types import ModuleType


def fresh_context(*preloaded: str) -> ForkServerContext:
    forkserver.set_forkserver_preload(list(preloaded))
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # which they inherit: Ctrl-C is for this process to act on
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, usual)
    return multiprocessing.get_context("forkserver")


def start_process(process: BaseProcess) -> None:
    """Starts it without importing the main script there, which would run again if it has no `__main__` guard."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main_module
