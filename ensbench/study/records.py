"""What a job leaves beside its output: how it ended, and stamps that show at a glance whether its result stands."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ensbench.hashing import stamp
from ensbench.store.files import write_text

FINISHED, FAILED = ("done", "skipped"), ("failed", "NaN")


@dataclass(frozen=True)
class Record:
    state: str = "waiting"
    message: str = ""
    inputs: str = ""  # a digest of the stamps of all that it read
    results: dict[str, str] = field(default_factory=dict)  # stamps, by path from the record's folder
    seconds: float = 0

    def paths(self, folder: Path) -> list[Path]:
        return [Path(os.path.normpath(folder / name)) for name in self.results]

    def stands(self, folder: Path, inputs: str) -> bool:
        try:
            return (
                self.state in FINISHED and self.inputs == inputs and self.results == stamps(self.paths(folder), folder)
            )
        except FileNotFoundError:
            return False


def stamps(paths: Iterable[Path], folder: Path) -> dict[str, str]:
    return {os.path.relpath(path, folder): stamp(path) for path in paths}


def read_record(path: Path) -> Record:
    """A record is only a shortcut: without one, the job finds its checkpoints or cached predictions by itself."""
    try:
        return Record(**json.loads(path.read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return Record()


def write_record(path: Path, record: Record) -> Record:
    write_text(path, json.dumps(asdict(record), indent=1) + "\n")
    return record
