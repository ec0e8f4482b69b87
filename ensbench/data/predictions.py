"""A user's saved predictions and labels: .npy, .npz, .pt, .safetensors or .csv, with `FILE:KEY` to pick an array."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensbench.data.alignment import encode_labels, get_class_order, make_ids
from ensbench.data.archives import load_arrays
from ensbench.data.headings import SPLITS, is_id_name, is_label_name, is_prediction_name, remove_split, split_words
from ensbench.data.score_columns import (
    Columns,
    are_classes_unverified,
    get_class_columns,
    get_id_columns,
    get_label_file_columns,
    get_labels,
    read_columns,
)
from ensbench.errors import EnsbenchError, choose, reading
lazy from ensbench.data.tensors import load_tensors

TABLES, TENSORS = (".csv", ".tsv", ".txt"), (".pt", ".pth", ".safetensors")
CLASS_NAMES_KEY = re.compile(r"classes|(class|label|target) names")


@dataclass(frozen=True)
class Saved:
    members: list[Any]  # each [examples, classes]; a stack's are views of a file that is mapped, not read
    labels: Any | None
    key: str | None = None  # which array of several
    ids: Sequence[pd.Index] = ()  # each array or column that may identify the rows
    class_names: Sequence[str] = ()  # of the members' columns, or of one-hot labels
    ignored_columns: Sequence[str] = ()
    has_unverified_classes: bool = False  # a column of another quantity may stand among the classes

    def only_member(self) -> Any:
        if len(self.members) > 1:
            raise EnsbenchError("holds a stack of members, and not one classifier's [examples, classes]")
        return self.members[0]


def read_predictions(spec: str) -> Saved:
    with reading(spec, "predictions"):
        content, key = _load(spec)
        if isinstance(content, bytes):
            if key:
                raise EnsbenchError("is a table of predictions, so it takes no :KEY")
            return _read_prediction_table(read_columns(content))
        if not isinstance(content, Mapping):
            return Saved(_list_members(content), None)
        key = key or _pick(_score_names(content), content, "predictions")
        names = [name for name in _label_names(content) if _split_of(name) in (_split_of(key), None)]
        members, labels = _list_members(content[key]), content[_pick(names, content, "labels")] if names else None
        shape = np.shape(members[0])
        return Saved(members, labels, key, _find_ids(content, key, shape), _find_class_names(content, shape))


def _list_members(content: Any) -> list[Any]:
    is_stack = isinstance(content, list | tuple) or getattr(content, "ndim", 0) == 3
    if is_stack and not len(content):
        raise EnsbenchError("holds no members")
    return list(content) if is_stack else [content]


def _read_prediction_table(columns: Columns) -> Saved:
    selected = get_class_columns(columns)
    scores, class_names = _stack_columns(selected)
    others = (*columns.numeric, *columns.predicted)
    ignored = [str(column.name) for column in others if column.name and column.name not in {*class_names}]
    ids = [make_ids(column, column.name) for column in get_id_columns(columns, selected)]
    return Saved([scores], get_labels(columns), None, ids, class_names, ignored, are_classes_unverified(selected))


def _stack_columns(columns: list[pd.Series]) -> tuple[np.ndarray, list[str]]:
    """The matrix [examples, classes] in class order, and its headings."""
    columns = [columns[index] for index in get_class_order([str(column.name) for column in columns])]
    return np.array([column.to_numpy() for column in columns]).T, [str(each.name) for each in columns if each.name]


def _find_ids(content: Mapping, key: str, shape: tuple[int, ...]) -> list[pd.Index]:
    """The arrays that are named as ids, and those that may be: distinct integers or texts."""
    found = []
    for name in content:
        is_other_split = _split_of(name) not in (_split_of(key), None)
        if name == key or is_other_split or is_label_name(name) or is_prediction_name(name):
            continue
        if is_id_name(name):
            array = content[name]
            found += [make_ids(array, name)] if shape and np.shape(array) == shape[:1] else []
            continue
        with suppress(ValueError, TypeError, RuntimeError):  # any other entry need not be an array
            array = np.asarray(content[name])
            if array.shape == shape[:1] and array.dtype.kind in "iuSU" and (ids := make_ids(array, name)).is_unique:
                found.append(ids)
    return found


def _find_class_names(content: Mapping, shape: tuple[int, ...]) -> list[str]:
    arrays = (content[name] for name in content if CLASS_NAMES_KEY.fullmatch(remove_split(name)))
    return next((np.asarray(array).astype(str).tolist() for array in arrays if np.shape(array) == shape[1:2] != ()), [])


def read_split(path: Path, split: str) -> Saved | None:
    """The train, val or test part of a file with keys such as `val_logits` and `val_labels`. Train is optional."""
    with reading(path, "predictions"):
        content, _ = _load(str(path))
        if not isinstance(content, Mapping):
            raise EnsbenchError("holds one array, and not val_logits, val_labels, test_logits and test_labels")
        part = {name: content[name] for name in content if (_split_of(name) or "").startswith(split)}
        scores, labels = _score_names(part), _label_names(part)
        named = [name for name in scores if "logit" in name.lower()]
        if split == "train" and not (named or labels):
            return None
        scores = named or scores
        if len(scores) != 1 or len(labels) != 1:
            raise EnsbenchError(f"needs one {split}_logits and one {split}_labels, but has {', '.join(content)}")
        class_names = _find_class_names(content, np.shape(part[scores[0]]))
        return Saved([part[scores[0]]], encode_labels(part[labels[0]], class_names), scores[0])


def read_labels(spec: str, expected_row_count: int | None = None) -> Saved:
    """Labels and their ids, with no members."""
    with reading(spec, "labels"):
        content, key = _load(spec)
        if isinstance(content, bytes):
            columns = read_columns(content, key, expected_row_count)
            selected = get_label_file_columns(columns)
            ids = [make_ids(column, column.name) for column in get_id_columns(columns, selected)]
            labels, class_names = _stack_columns(selected) if len(selected) > 1 else (selected[0], [])
            return Saved([], labels, key, ids, class_names)
        if not isinstance(content, Mapping):
            return Saved([], content)
        others = [name for name in content if not (is_prediction_name(name) or is_id_name(name))]
        key = key or _pick(_label_names(content) or others, content, "true labels")
        return Saved([], labels := content[key], key, _find_ids(content, key, np.shape(labels)))


def parse_spec(spec: str) -> tuple[Path, str]:
    """Split FILE or FILE:KEY."""
    file, _, key = (spec, "", "") if Path(spec).expanduser().exists() or ":" not in spec else spec.rpartition(":")
    return Path(file).expanduser(), key


def _load(spec: str) -> tuple[Any, str | None]:
    path, key = parse_spec(spec)
    suffix = path.suffix.lower()
    if suffix in TABLES:
        return path.read_bytes(), key or None
    if suffix in (".npy", ".npz"):
        content = load_arrays(path)
    elif suffix in TENSORS:
        content = load_tensors(path)
    else:
        path.stat()
        raise EnsbenchError(f"is not one of {', '.join(('.npy', '.npz', *TENSORS, *TABLES))}")
    if key and not isinstance(content, Mapping):
        raise EnsbenchError("holds one array, so it takes no :KEY")
    return content, choose(key, map(str, content), "key") if key else None


def _label_names(content: Mapping) -> list[str]:
    return [name for name in content if is_label_name(name) and not CLASS_NAMES_KEY.fullmatch(remove_split(name))]


def _score_names(content: Mapping) -> list[str]:
    """The float matrices and stacks, or failing those the float vectors."""
    dimensions = {}
    for name in (name for name in content if name not in _label_names(content)):
        array = content[name]
        if isinstance(array, list) or "float" in str(getattr(array, "dtype", "")):
            dimensions[name] = getattr(array[0] if isinstance(array, list) and array else array, "ndim", 0)
    matrices = [name for name, count in dimensions.items() if count > 1]
    return matrices or [name for name, count in dimensions.items() if count]


def _split_of(name: str) -> str | None:
    return next((word for word in split_words(name).split() if word in SPLITS), None)


def _pick(names: list[str], content: Mapping, what: str) -> str:
    """The only candidate, or the only one for the test set."""
    names = [name for name in names if _split_of(name) == "test"] or names
    if len(names) != 1:
        raise EnsbenchError(f"cannot tell which of {', '.join(map(str, content))} holds the {what}: write FILE:KEY")
    return names[0]
