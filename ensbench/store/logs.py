"""CSV logs: writing ours with a JSON file of details beside it, and reading ours or the paper's."""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from glob import escape
from pathlib import Path
from typing import Any

import pandas as pd

from ensbench.data.archives import check_entries
from ensbench.errors import EnsbenchError, blaming, reading
from ensbench.store.experiments import Experiment
from ensbench.store.files import atomic_write, check_format
from ensbench.store.locks import lock_directory
from ensbench.store.log_rows import (
    COLUMNS,
    HEADER_BYTES,
    has_log_header,
    map_cells,
    read_rows,
)
from ensbench.terminal import say

FORMAT_VERSION = 1
SCORE_KEY = ["n_samples", "metric", "calibrated"]
CALIBRATED, AUGMENTED = " (ts)", "_augment"
MOST_ZIPPED_BYTES, MOST_BYTES_A_ZIPPED_FILE = 2 * 10**9, 250 * 10**6  # a million rows are 80 MB
SUFFIXES = (".csv", ".cvs")  # the paper's code misspells it


@dataclass(frozen=True, eq=False)
class Log:
    """One method's curves on one data set and architecture."""

    dataset: str
    architecture: str
    method: str
    fname: str
    curves: pd.DataFrame  # the columns of `score_curve`, and `repeat`
    details: dict[str, Any] = field(default_factory=dict)  # empty for the paper's
    file: Path = Path()  # that it was read from

    @property
    def name(self) -> str:
        return "-".join(filter(None, (self.dataset, self.architecture, self.method, self.fname)))

    @property
    def experiment(self) -> Experiment:
        return Experiment(self.details, self.curves)

    @property
    def family(self) -> str:
        """The method, whether augmented or not."""
        return self.method.removesuffix(AUGMENTED)

    @property
    def augmented(self) -> bool:
        return self.method.endswith(AUGMENTED)

    @property
    def plain_architecture(self) -> str:
        """The architecture whose deep ensemble this is measured against."""
        name = self.architecture.removeprefix("Bayes") if self.method.partition("_")[0] == "vi" else self.architecture
        return "WideResNet28x10" if name == "WideResNet28x10do" else name


def write_log(directory: Path, log: Log) -> Path:
    """Replaces only an earlier log of the same experiment. If another has its name, the fname gains a suffix."""
    with lock_directory(directory):
        path = default_path = directory / f"{log.name}.csv"
        if previous := find_previous_log(directory, log):
            path = previous.file
        elif default_path.exists():
            path = default_path.with_stem(f"{log.name}-{log.experiment.short_id}")
        _write_files(path, log)
    if path != default_path and default_path.exists():
        say(f"  kept {default_path}, which is another experiment or a larger run of this one")
    return path


def find_previous_log(directory: Path, log: Log) -> Log | None:
    """The log in `directory` that `log` repeats or extends."""
    experiment, suffixed = log.experiment, directory.glob(f"{escape(log.name)}-{'[0-9a-f]' * 8}.csv")
    for path in (directory / f"{log.name}.csv", *sorted(suffixed)):
        with suppress(EnsbenchError):  # a file that cannot be read is never replaced
            stored = read_logs(path)
            if len(stored) == 1 and stored[0].method == log.method and experiment.includes(stored[0].experiment):
                return stored[0]
    return None


def _write_files(path: Path, log: Log) -> None:
    curves = log.curves
    rows = curves.assign(
        dataset=log.dataset,
        architecture=log.architecture,
        ensemble_method=[log.method + CALIBRATED * calibrated for calibrated in curves["calibrated"]],
        info=[f"repeat={repeat} seed={log.details['seed']}" for repeat in curves["repeat"]],
    )
    text = rows[COLUMNS].reset_index(drop=True).to_csv(index_label="rowid", lineterminator="\n")
    details = json.dumps({"format_version": FORMAT_VERSION, **log.details}, indent=1)
    # Both are written before either is put in place, so that a full disk leaves the old pair.
    with atomic_write(path) as table, atomic_write(path.with_suffix(".json")) as sidecar:
        for file, content in ((table, text), (sidecar, details + "\n")):
            file.write(content.encode())
            file.flush()


def holds_logs(path: Path) -> bool:
    """Tells logs from predictions, which may be CSV files too."""
    if path.is_dir() or path.suffix.lower() == ".zip":
        return True
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        return has_log_header(file.read(HEADER_BYTES))


def read_logs(path: Path) -> list[Log]:
    """All the logs in a file, a folder or a zip."""
    logs: list[Log] = []
    for file, content, sidecar in _log_files(path):
        with reading(file, "a log"):
            details = json.loads(sidecar) if sidecar else {}
            check_format(details.get("format_version", 0), FORMAT_VERSION)
            logs += _parse(file, content, details)
    return _joined(logs)


def _log_files(path: Path) -> Iterator[tuple[Path, bytes, bytes | None]]:
    if path.suffix.lower() == ".zip":
        with reading(path, "a zip of logs"), zipfile.ZipFile(path) as archive:
            yield from ((path / name, content, sidecar) for name, content, sidecar in _zipped_logs(archive))
        return
    files = [path]
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_log_name(file.name) and holds_logs(file)]
    for file in files:
        with reading(file, "a log"):
            content, beside = file.read_bytes(), file.with_suffix(".json")
        yield file, content, beside.read_bytes() if beside.exists() else None


def _zipped_logs(archive: zipfile.ZipFile) -> Iterator[tuple[str, bytes, bytes | None]]:
    """Whatever else it holds is neither unpacked nor counted."""
    entries, sidecars = {entry.filename: entry for entry in archive.infolist()}, {}
    for name in filter(_is_log_name, entries):
        with archive.open(name) as file:
            if has_log_header(file.read(HEADER_BYTES)):
                sidecars[name] = entries.get(name[: -len(".csv")] + ".json")
    wanted = [*map(entries.__getitem__, sidecars), *filter(None, sidecars.values())]
    check_entries(wanted, MOST_ZIPPED_BYTES)
    for entry in wanted:
        with blaming(entry.filename):
            check_entries([entry], MOST_BYTES_A_ZIPPED_FILE)
    for name, sidecar in sidecars.items():
        yield name, _unpacked(archive, entries[name]), _unpacked(archive, sidecar) if sidecar else None


def _unpacked(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with archive.open(entry) as file:
        return file.read(entry.file_size + 1)  # with no size, it would inflate up to 2 GB before it looked


def _is_log_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and "__MACOSX" not in name and not Path(name).name.startswith(".")


def _parse(file: Path, content: bytes, details: dict[str, Any]) -> Iterator[Log]:
    rows, theirs = read_rows(content)
    methods = map_cells(rows["ensemble_method"], lambda name: name.replace("KFACLaplace", "kfacl"))
    rows["calibrated"] = map_cells(methods, lambda name: name.endswith(CALIBRATED)).astype(bool)
    rows["method"] = map_cells(methods, lambda name: name.removesuffix(CALIBRATED))
    rows["repeat"] = map_cells(rows["info"], lambda info: int((re.findall(r"repeat=(\d+)", info) or [0])[0])).astype(
        int
    )
    for names, group in rows.groupby(["dataset", "architecture", "method"], sort=False, observed=True):
        dataset, architecture, method = map(str, names)
        curves = group[[*SCORE_KEY, "value", "repeat"]].reset_index(drop=True)
        if not curves["repeat"].all():
            curves["repeat"] = curves["repeat"].where(curves["repeat"] > 0, _counted_repeats(curves))
        fname = file.stem.removeprefix(f"{dataset}-{architecture}-{method}-")
        if theirs and fname == file.stem:  # its code may name a file after another of the methods or models in it
            fname = "".join(re.findall(rf"^{re.escape(dataset)}-[^-]+-[^-]+-(.+)", file.stem))
        yield Log(dataset, architecture, method, fname, curves.astype({"metric": str}), details, file)


def _counted_repeats(curves: pd.DataFrame) -> pd.Series:
    """The paper's logs mark no repeat: a row that comes again belongs to the next one."""
    return curves.groupby(SCORE_KEY, observed=True, sort=False).cumcount() + 1


def _joined(logs: list[Log]) -> list[Log]:
    """The paper's files that have no fname are further repeats of one another, as in its notebooks, unless copies."""
    groups: dict[object, list[Log]] = {}
    for log in logs:
        group = groups.setdefault(log if log.fname else log.name, [])
        if not any(log.curves.equals(other.curves) for other in group):
            group.append(log)
    joined = []
    for first, *more in groups.values():
        if more:
            curves = pd.concat([log.curves for log in (first, *more)], ignore_index=True)
            first = replace(first, curves=curves.assign(repeat=_counted_repeats(curves)))
        joined.append(first)
    return joined
