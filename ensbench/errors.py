"""The one error that bad input raises, and helpers that word it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from math import inf
from typing import Any


class EnsbenchError(ValueError):
    """Bad input. The message is one line that names the cause; commands print it without a traceback."""


class NotFitted(EnsbenchError, RuntimeError):
    """An estimator was used before `fit`."""


class NotFinite(EnsbenchError):
    """Training diverged, or predictions are NaN."""


class TemperatureBoundWarning(UserWarning):
    """The best temperature lies at or beyond a bound, as when every example is right, or every one wrong."""


def choose(name: str, known: Iterable[str], what: str, otherwise: str = "") -> str:
    """The known name that `name` spells in any letter case, or an error with a suggestion."""
    spellings = {option.lower(): option for option in known}
    if name.lower() in spellings:
        return spellings[name.lower()]
    close = get_close_matches(name.lower(), spellings, n=1)
    message = f"unknown {what} {name!r}." + (f" Did you mean {spellings[close[0]]}?" if close else "")
    if len(spellings) <= 20:
        message += f" Choose from {', '.join(spellings.values())}{otherwise}."
    raise EnsbenchError(message)


def checked_number(name: str, value: Any, kind: type, low: float = -inf, high: float = inf) -> Any:
    """The value as a plain, finite int, float or bool, which a saved file can hold."""
    plain = value.item() if getattr(value, "shape", None) == () else value  # NumPy's and torch's scalars
    if not (isinstance(plain, int | float if kind is float else int) and low <= plain <= high and abs(plain) < inf):
        span = "" if low == -inf else f" of at least {low:g}" if high == inf else f" from {low:g} to {high:g}"
        wanted = "True or False" if kind is bool else f"a {'whole ' * (kind is int)}number{span}"
        raise EnsbenchError(f"{name} must be {wanted}, not {value!r}")
    return kind(plain)


def first_line(problem: BaseException) -> str:
    return next(iter(str(problem).strip().splitlines()), type(problem).__name__)


def in_words(problem: EnsbenchError | OSError) -> str:
    return (
        f"{problem.filename}: {problem.strerror}" if isinstance(problem, OSError) and problem.filename else str(problem)
    )


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put the name of the file at fault in front of any EnsbenchError."""
    try:
        yield
    except EnsbenchError as problem:
        problem.args = (f"{source}: {problem}",)
        raise


@contextmanager
def reading(path: object, what: str) -> Iterator[None]:
    """Like `blaming`, around a library's reader, which may raise anything on a damaged file."""
    with blaming(path):
        try:
            yield
        except EnsbenchError:
            raise
        except FileNotFoundError as problem:
            raise EnsbenchError("no such file") from problem
        except Exception as problem:
            if "Python objects" in str(problem) or "allow_pickle" in str(problem):  # NumPy would advise unpickling
                raise EnsbenchError("holds pickled code, which is never run: save arrays of numbers only") from problem
            raise EnsbenchError(f"cannot be read as {what} ({first_line(problem)})") from problem
