"""Loops that numba compiles. Importing it takes a fifth of a second, so modules of kernels are imported on use."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(*signatures: tuple, **options: Any) -> Callable[[Callable], Any]:
    """Compiled once on a machine, and kept beside the source or in the user's cache. Division by zero gives inf."""
    options = {"error_model": "numpy", "fastmath": {"contract"}, "nogil": True} | options

    def compiled(function: Callable) -> Any:
        try:
            return numba.njit(list(signatures) or None, cache=True, **options)(function)
        except RuntimeError:  # neither can be written to, as in some containers
            return numba.njit(list(signatures) or None, **options)(function)

    return compiled
