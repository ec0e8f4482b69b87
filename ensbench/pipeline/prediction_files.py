"""The files that `score` reads, with their rows, classes and labels brought into one order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod, sqrt

import numpy as np
import pandas as pd
from scipy.special import softmax

from ensbench.data.alignment import encode_labels, is_declared_id, match_classes, match_rows
from ensbench.data.predictions import Saved, parse_spec, read_labels, read_predictions
from ensbench.errors import EnsbenchError, blaming
from ensbench.hashing import digest
from ensbench.scoring.inputs import KIND_WORDS, ZERO_COUNTS_AS, as_labels, as_logits
from ensbench.terminal import counted, say

MAX_CACHED_VALUE_COUNT = 200_000_000
Z_SCORE_THRESHOLD = 2.5
MIN_MEAN_CLASS_SIZE = 10  # in a smaller set, classes are missing by chance


@dataclass(frozen=True)
class MemberSource:
    spec: str
    index: int
    in_stack: bool

    def __str__(self) -> str:
        return f"{self.spec}, member {self.index + 1}" if self.in_stack else self.spec


@dataclass(frozen=True)
class _Permutation:
    """Indices into a file's rows and columns; None leaves them in the file's order."""

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None

    def apply(self, logits: np.ndarray) -> np.ndarray:
        logits = logits if self.rows is None else logits.take(self.rows, axis=0)
        return logits if self.columns is None else logits.take(self.columns, axis=1)


class PredictionFiles:
    """Checks every file before any is scored, and caches only a bounded number of them.

    Rows follow the label file if it has ids, or else the first file. Classes follow the first file that names them.
    """

    labels: np.ndarray

    def __init__(self, labels_spec: str | None, kind: str) -> None:
        self.labels_spec, self.kind = labels_spec, kind
        self._shape: tuple[int, ...] = ()
        self._ids: list[pd.Index] = []
        self._class_names: Sequence[str] = ()
        self._embedded_labels: np.ndarray | None = None  # of the files that hold any, even under --labels
        self._permutations: dict[str, _Permutation] = {}
        self._id_names: dict[str, set[object]] = {}
        self._unverified_specs: list[str] = []  # files with neither declared ids nor labels
        self._has_verified_classes = False  # whether any file shows that all of its columns are classes
        self._cache: dict[str, Saved] = {}

    def add_files(self, specs: Iterable[str]) -> list[MemberSource]:
        """The members of the files. A file that is named twice counts once."""
        members: dict[tuple[object, ...], list[MemberSource]] = {}
        for spec in specs:
            saved = self._read_file(spec)
            if (identity := (parse_spec(spec)[0].resolve(), saved.key)) in members:
                say(f"{spec}: the same file as {members[identity][0].spec}, so it counts once")
                continue
            members[identity] = [
                MemberSource(spec, index, len(saved.members) > 1) for index in range(len(saved.members))
            ]
            logits, kind = self._read_logits(members[identity][0])
            if spec not in self._permutations:
                self._align_file(spec, saved, logits)
            name = f"{spec} ({saved.key})" if saved.key else spec
            shape = f"{counted(len(saved.members), 'member')} × {counted(len(logits), 'example')} × {logits.shape[1]}"
            ignored = f"; not classes: {', '.join(saved.ignored_columns)}" if saved.ignored_columns else ""
            say(f"{name}: {shape} classes, read as {KIND_WORDS[kind]}{ignored}")
        if not self.labels_spec:
            if self._embedded_labels is None:
                raise EnsbenchError(
                    f"{next(iter(self._permutations))}: holds no labels. "
                    "Give --labels FILE, or the true labels in a column or key named 'label'"
                )
            self.labels = self._embedded_labels
        self._check_permutations()
        self._check_unlabelled_classes()
        return [member for file_members in members.values() for member in file_members]

    def get_logits(self, member: MemberSource) -> np.ndarray:
        logits, _ = self._read_logits(member)
        if logits.shape != self._shape:
            raise EnsbenchError(f"{member}: has shape {list(logits.shape)}, expected {list(self._shape)}")
        return self._permutations[member.spec].apply(logits)

    def compute_digest(self, member: MemberSource) -> str:
        """In float32, so that a copy in another file format has the same digest."""
        return digest(self.get_logits(member).astype(np.float32, copy=False))

    def _read_file(self, spec: str) -> Saved:
        if spec not in self._cache:
            if sum(len(saved.members) for saved in self._cache.values()) * prod(self._shape) > MAX_CACHED_VALUE_COUNT:
                self._cache.popitem()
            self._cache[spec] = read_predictions(spec)
        return self._cache[spec]

    def _read_logits(self, member: MemberSource) -> tuple[np.ndarray, str]:
        predictions = self._read_file(member.spec).members[member.index]
        with blaming(member):
            return as_logits(predictions, self.kind)

    def _align_file(self, spec: str, saved: Saved, logits: np.ndarray) -> None:
        self._class_names = self._class_names or saved.class_names
        self._has_verified_classes |= not saved.has_unverified_classes
        if not self._shape:
            self._shape = logits.shape
            if self.labels_spec:
                self._read_label_file(self.labels_spec, spec, saved)
        with blaming(spec):
            if logits.shape != self._shape:
                first_spec = next(iter(self._permutations))
                raise EnsbenchError(f"has shape {list(logits.shape)}, but {first_spec} has {list(self._shape)}")
            columns = _omit_identity(matched_columns := match_classes(saved.class_names, self._class_names))
            names = self._class_names if matched_columns is not None else saved.class_names or self._class_names
            labels = None if saved.labels is None else as_labels(encode_labels(saved.labels, names), *self._shape)
            rows, uses_default_index = match_rows(saved.ids, self._ids)
            if uses_default_index and rows is not None and _omit_identity(rows) is not None:
                rows = self._choose_row_order(_Permutation(None, columns).apply(logits), labels, rows)
            if rows is None:
                self._ids += saved.ids
            self._permutations[spec] = _Permutation(_omit_identity(rows), columns)
            self._id_names[spec] = {ids.name for ids in saved.ids}
            if labels is None:
                self._unverified_specs += [spec] * (not any(map(is_declared_id, saved.ids)))
                return
            labels = labels if rows is None else labels[rows]
            if self._embedded_labels is not None and not np.array_equal(labels, self._embedded_labels):
                raise EnsbenchError("its labels differ from an earlier file's: another test set or order")
            self._embedded_labels = labels

    def _choose_row_order(
        self, logits: np.ndarray, own_labels: np.ndarray | None, rows: np.ndarray
    ) -> np.ndarray | None:
        """`rows`, or None to match by position. pandas writes a counter both for an index and in place of one."""
        if (labels := self.labels if self.labels_spec else self._embedded_labels) is not None:
            if own_labels is not None and np.array_equal(own_labels, labels) != np.array_equal(
                own_labels[rows], labels
            ):
                return None if np.array_equal(own_labels, labels) else rows
            if abs(z_score := _compare_likelihoods(logits[rows], logits, labels)) > Z_SCORE_THRESHOLD:
                return rows if z_score > 0 else None
        raise EnsbenchError(
            "cannot tell whether to match rows by position or by index, since one file's unnamed first column counts "
            "the rows and another's is shuffled: name both columns 'id', or save with index=False to match by position"
        )

    def _read_label_file(self, labels_spec: str, spec: str, predictions: Saved) -> None:
        saved = read_labels(labels_spec, self._shape[0])
        with blaming(f"{labels_spec} (for {spec})"):
            labels = encode_labels(saved.labels, self._class_names)
            if (columns := match_classes(saved.class_names, self._class_names)) is not None:
                labels = labels[:, columns]
            if (rows := match_rows(saved.ids, predictions.ids).rows) is not None:
                rows = np.sort(rows)  # the label file may cover more examples
                labels = labels[rows]
            self._ids = [ids if rows is None else ids[rows] for ids in saved.ids]
            self.labels = as_labels(labels, *self._shape)

    def _check_unlabelled_classes(self) -> None:
        """Among logits under bare names, a column that no label refers to may be no class at all."""
        row_count, class_count = self._shape
        if self._has_verified_classes or row_count < MIN_MEAN_CLASS_SIZE * class_count:
            return
        if len(unlabelled := np.setdiff1d(np.arange(class_count), self.labels)):
            raise EnsbenchError(
                f"{next(iter(self._permutations))}: none of the {row_count:,} labels is the class "
                f"{self._class_names[unlabelled[0]]!r}, so a column may not be a class: remove any such column, "
                "or head each class as logit_NAME"
            )

    def _check_permutations(self) -> None:
        """Where files differ in order, refuse inputs that do not say which of the orders they follow."""
        for spec, permutation in self._permutations.items():
            unverified = (
                other for other in self._unverified_specs if self._id_names[other].isdisjoint(self._id_names[spec])
            )
            if permutation.rows is not None and (other_spec := next(unverified, None)):
                raise EnsbenchError(
                    f"{other_spec}: has no ids, and the files that do are in different orders: "
                    "add ids to it, or save all files in one order"
                )
            if permutation.rows is None and permutation.columns is None:
                continue
            logits, _ = self._read_logits(MemberSource(spec, 0, in_stack=False))
            if _compare_likelihoods(logits, permutation.apply(logits), self.labels) > Z_SCORE_THRESHOLD:
                what = "columns" if permutation.rows is None else "rows"
                if spec == next(iter(self._permutations)):
                    reference, remedy = self.labels_spec, "remove the ids to match rows by position"
                else:
                    reference, remedy = "an earlier file", "name it first"
                raise EnsbenchError(
                    f"{spec}: its {what} are in another order than those of {reference}, but its log-likelihood is "
                    f"clearly higher before they are matched: correct the ids or headings, or {remedy}"
                )


def _compare_likelihoods(first: np.ndarray, second: np.ndarray, labels: np.ndarray) -> float:
    """The paired z-score of the log-likelihood of the logits `first` minus that of `second`."""
    first, second = (softmax(logits, axis=1)[np.arange(len(labels)), labels] for logits in (first, second))
    differences = np.log(first + ZERO_COUNTS_AS) - np.log(second + ZERO_COUNTS_AS)
    return float(differences.sum()) / (sqrt(np.square(differences).sum()) or 1)


def _omit_identity(indices: np.ndarray | None) -> np.ndarray | None:
    return None if indices is None or np.array_equal(indices, np.arange(len(indices))) else indices
