"""Writing files whole or not at all, under names that are safe."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from ensbench.errors import EnsbenchError
from ensbench.hashing import digest


@contextmanager
def atomic_write(path: Path, *, durable: bool = True, sole_writer: bool = False) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one. `durable` also outlasts a power cut, which a cache need not.

    A `sole_writer` reuses one temporary name, so that killed runs leave no pile of half-written files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.parent / f".{digest(path.name) if sole_writer else token_hex(8)}.tmp"
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as problem:
        raise OSError(problem.errno, problem.strerror or str(problem), str(path)) from problem
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> Path:
    with atomic_write(path) as file:
        file.write(text.encode())
    return path


def check_format(version: int, latest: int) -> None:
    if version > latest:
        raise EnsbenchError(f"has format {version}, from a later ensbench: upgrade to read it")


def check_name(name: str, what: str) -> str:
    """Names become parts of file names, and cells of a CSV file that a spreadsheet must not take for a formula.

    Returns the name without surrounding whitespace, which readers of logs strip too.
    """
    name = name.strip()
    if not re.fullmatch(r"[^\s=+\-@./\\][^/\\\x00-\x1f]{0,79}", name):
        raise EnsbenchError(
            f"{what} {name!r} must have 1 to 80 characters and no slash, and not begin with any of = + - @ ."
        )
    return name
