"""Find the checkpoints of a data set and a way of training."""

import os
import re
import resource
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ensbench.errors import EnsbenchError, blaming, reading
from ensbench.hashing import stamp
from ensbench.store.checkpoints import Contents, Meta, read_checkpoint, read_contents, split_file_key
from ensbench.store.published import SNAPSHOT_TRAININGS, Name, get_paper_dataset, parse_name
from ensbench.store.state_dicts import Shapes

FILE_NAME = re.compile(r"[^.].*(\.pt.*|\.safetensors)")
NOT_WEIGHTS = re.compile(r".*(\.(te?mp.*|part(ial)?|crdownload|resume|lock|np[yz]|json|log|txt|md5|sha\d+)|~)")
NO_METADATA_TAG = "untagged"
MAX_RETAINED_BYTES = 2**30  # of files that stay memory-mapped from discovery, through the digest, to loading


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path
    name: Name  # from the metadata where there is any, else from the file's name
    meta: Meta | None
    expected_shapes: Shapes | None = field(default=None, repr=False)  # of the network, if `meta` does not identify it
    file_stamp: str | None = None  # at discovery
    retained: Contents | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Another rank reads the file itself, possibly from a copy with another modification time."""
        return vars(self) | {"file_stamp": None, "retained": None}

    def read(self) -> Contents:
        if self.file_stamp not in (None, _get_file_stamp(self.path)):
            raise EnsbenchError(f"{self.path}: was modified while it was in use. Run the command again")
        return self.retained or read_contents(self.path)

    @property
    def digest(self) -> str:
        """Of the network's weights alone, so it is the same under any wrapper or container."""
        return self._digest_and_description[0]

    @property
    def selection_description(self) -> str:
        return self._digest_and_description[1]

    @cached_property
    def _digest_and_description(self) -> tuple[str, str]:
        contents = self.read()
        with blaming(self.path):
            selection = contents.saved.select(self.expected_shapes)
        return contents.compute_digest(selection.weights), selection.description

    @property
    def tag(self) -> str:
        return self.meta.tag if self.meta else NO_METADATA_TAG

    @property
    def recipe_id(self) -> str:
        return self.meta.recipe_id if self.meta else ""

    @property
    def place(self) -> tuple[tuple, tuple]:
        """(its run, its place in that run), in numeric order: snapshot 10 comes after snapshot 9."""
        if self.meta:
            meta = self.meta
            return (meta.seed, meta.member, "" if meta.snapshot else self.path.name), (meta.snapshot,)
        if self.name.training in SNAPSHOT_TRAININGS:
            return _natural(f"{self.name.run} {self.path.parent}"), _natural(self.path.name)
        return _natural(f"{self.path.name} {self.path.parent}"), ()


def _natural(text: str) -> tuple:
    return tuple(int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text)))


def find_checkpoints(folder: Path, dataset: str, training: str, architecture: str | None = None) -> list[Checkpoint]:
    """Ours are known by their metadata under any name, and all others by the protocol's names."""
    found, budget = [], _get_retention_budget()
    trainings = ("vi", "regular") if training == "vi" else (training,)  # a variational one may lack its prefix
    for path in _files(folder):
        name = parse_name(path.name, dataset)
        named_so = name is not None and name.training in trainings and architecture in (None, name.architecture)
        if not named_so and not _may_be_ours(path, dataset, training):
            continue
        try:
            checkpoint = _identify(path, name or Name("", "", ""), budget)
        except EnsbenchError:
            if named_so:
                raise
            continue
        same_data = checkpoint.meta is None or checkpoint.meta.dataset.lower() == dataset.lower()
        if same_data and checkpoint.name.training == training and architecture in (None, checkpoint.name.architecture):
            found.append(checkpoint)
            budget -= _get_retained_bytes(checkpoint)
    return found


def given_checkpoints(paths: Sequence[Path], training: str, dataset: str = "") -> list[Checkpoint]:
    """Files that a user names, which may be called anything. The names of those for the paper's data are parsed."""
    found, budget = [], _get_retention_budget()
    for path in paths:
        paper_dataset = get_paper_dataset(path.name)
        name = (parse_name(path.name, dataset) or parse_name(path.name, paper_dataset)) if paper_dataset else None
        found.append(_identify(path, name or Name(training, "", ""), budget))
        budget -= _get_retained_bytes(found[-1])
        if found[-1].name.training != training:
            raise EnsbenchError(
                f"{path}: comes from {found[-1].name.training} training, but this method needs {training}"
            )
    return found


def files_of_run(last: Path) -> list[Path]:
    """The snapshots that lie beside one of our runs' last checkpoint, and that one."""

    def run_of(path: Path) -> tuple | None:
        meta = read_checkpoint(path)[1]
        return (meta.recipe_id, meta.seed, meta.member) if meta and meta.snapshot else None

    run = run_of(last)
    return [path for path in _files(last.parent) if run_of(path) == run] if run else [last]


def _files(folder: Path) -> Iterator[Path]:
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = sorted(child for child in children if not child.startswith("."))
        yield from (
            Path(parent, name)
            for name in sorted(names)
            if FILE_NAME.fullmatch(name) and not NOT_WEIGHTS.fullmatch(name)
        )


def _may_be_ours(path: Path, dataset: str, training: str) -> bool:
    """Spares opening a study's thousands of other snapshots, and other people's files from before torch 1.6."""
    named_dataset = path.name.partition("-")[0]
    name = parse_name(path.name, named_dataset) if named_dataset in ("CIFAR10", "CIFAR100", "ImageNet") else None
    if name and name.run and name.training != "regular":
        return (name.training, named_dataset.lower()) == (training, dataset.lower())
    return zipfile.is_zipfile(path)


def _identify(path: Path, name: Name, retention_budget: int) -> Checkpoint:
    file_stamp, contents = _get_file_stamp(path), read_contents(path)
    if meta := contents.meta:
        name = Name(meta.training, meta.architecture, "")
    elif any(key.endswith("wlog_sigma") for key in contents.saved.get_default_weights()):
        name = replace(name, training="vi")
    checkpoint = Checkpoint(path, name, meta, file_stamp=file_stamp, retained=contents)
    return checkpoint if _get_retained_bytes(checkpoint) <= retention_budget else replace(checkpoint, retained=None)


def _get_file_stamp(path: Path) -> str:
    with reading(path, "a checkpoint"):
        return stamp(split_file_key(path)[0])


def _get_retention_budget() -> int:
    """Zero under `ulimit -v`, which counts mappings."""
    return MAX_RETAINED_BYTES if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY else 0


def _get_retained_bytes(checkpoint: Checkpoint) -> int:
    return split_file_key(checkpoint.path)[0].stat().st_size if checkpoint.retained else 0
