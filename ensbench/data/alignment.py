"""Matching rows by id, and columns and labels by class name."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from ensbench.data.headings import IDENTIFIER, is_id_name, normalize_text, remove_split
from ensbench.errors import EnsbenchError

MAX_NAMES_SHOWN = 5
BINARY_CLASS_NAMES = (["false", "true"], ["no", "yes"])


class RowMatch(NamedTuple):
    rows: np.ndarray | None  # for each reference row, the index of the row with its id; None without shared ids
    uses_default_index: bool = False  # one side is pandas' unnamed row counter, which may identify nothing


def make_ids(values: Any, name: Hashable) -> pd.Index:
    """Ids in a form that compares equal across formats: 7, 7.0 and "007" are one id."""
    ids = pd.Index(np.asarray(values), name=remove_split(name))
    if ids.dtype.kind in "iuf":
        return ids
    with suppress(ValueError, TypeError):
        return pd.Index(pd.to_numeric(ids.to_numpy(object)), name=ids.name)
    texts = (text if text.isascii() else normalize("NFKC", text) for text in map(_decode, ids.tolist()))
    return pd.Index(list(map(str.strip, texts)), dtype=object, name=ids.name)


def _decode(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def is_row_counter(ids: pd.Index) -> bool:
    return ids.dtype.kind in "iuf" and ids[0] in (0, 1) and bool((np.diff(ids) == 1).all())


def is_declared_id(ids: pd.Index) -> bool:
    """Whether the heading says that these are ids, as opposed to their being unique."""
    return not ids.name or is_id_name(ids.name)


def _is_default_index(ids: pd.Index) -> bool:
    return ids.name in ("", "unnamed 0") and is_row_counter(ids)


def match_rows(ids: Sequence[pd.Index], reference_ids: Sequence[pd.Index]) -> RowMatch:
    """`ids` may cover more rows than `reference_ids`."""

    def get_priority(pair: tuple[pd.Index, pd.Index]) -> tuple[bool, ...]:
        is_explicit = all(IDENTIFIER.fullmatch(str(each.name)) for each in pair)
        return all(each.is_unique for each in pair), not any(map(is_row_counter, pair)), is_explicit

    for own, reference in sorted(product(ids, reference_ids), key=get_priority, reverse=True):
        has_counter = is_row_counter(own) or is_row_counter(reference)
        has_same_name = str(own.name).removesuffix("s") == str(reference.name).removesuffix("s")
        are_row_numbers = is_row_counter(own) and is_row_counter(reference) and len(own) == len(reference)
        if are_row_numbers or own.nunique() < 2 or reference.nunique() < 2:
            continue
        if not (own.is_unique and reference.is_unique):
            if has_same_name and not own.equals(reference):
                repeated = (own if own.has_duplicates else reference).to_series().mode()[0]
                raise EnsbenchError(f"{own.name or 'id'} {repeated} is repeated, so rows cannot be matched by id")
            continue
        indices = own.get_indexer(reference)
        is_found = indices >= 0
        if is_declared_id(own) and is_declared_id(reference):
            are_related = is_found.all() or (has_same_name and own.name) or (is_found.any() and not has_counter)
        else:  # any two permutations of the row numbers share their values
            is_coincidence = not has_same_name and (has_counter or is_row_counter(own.sort_values()))
            is_moved = is_found & (indices != np.arange(len(indices)))
            are_related = not is_coincidence and (is_found.all() or is_moved.mean() > 0.5)
        if are_related and is_found.all():
            return RowMatch(indices, _is_default_index(own) or _is_default_index(reference))
        if are_related:
            raise EnsbenchError(
                f"has no row with {reference.name or 'id'} {reference[int(indices.argmin())]}: "
                "the files must have the same ids, or no id column to match rows by position"
            )
    return RowMatch(None)


def _normalize_name(name: str) -> str:
    return normalize_text(name.replace("_", " "))


def _choose_normalizer(headings: Sequence[str]) -> Callable[[str], str]:
    """Letter case is ignored, unless it distinguishes two classes."""
    return _normalize_name if len({*map(_normalize_name, headings)}) == len({*headings}) else str.strip


def _get_prefix_length(names: list[str]) -> int:
    first, last = min(names), max(names)
    return next((index for index, character in enumerate(first) if character != last[index]), len(first))


def _list_stripped_names(headings: Sequence[str]) -> list[list[str]]:
    """The headings without more and more of their common prefix and suffix: `p_cat` … `cat`."""
    names = list(map(_choose_normalizer(headings), headings))
    prefix_length = _get_prefix_length(names)
    suffix_length = _get_prefix_length([name[prefix_length:][::-1] for name in names])
    lengths = product(range(prefix_length + 1), range(suffix_length + 1))
    return [[name[start : len(name) - end] for name in names] for start, end in lengths]


def _find_names(queries: list[str], names: list[str]) -> np.ndarray:
    """The index of each query in `names`, or -1 unless it occurs exactly once."""
    counts = Counter(names)
    indices = {name: index for index, name in enumerate(names) if counts[name] == 1}
    return np.array([indices.get(query, -1) for query in queries])


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_NAMES_SHOWN]) + ", …" * (len(names) > MAX_NAMES_SHOWN)


def get_class_order(headings: Sequence[str]) -> list[int]:
    """Column indices in class order: by consecutive numbers or False before True, else unchanged."""
    if not any(headings) or len(headings) < 2:
        return list(range(len(headings)))
    spellings = _list_stripped_names(headings)
    if any(names[::-1] in BINARY_CLASS_NAMES for names in spellings):
        return [1, 0]
    names = spellings[-1]
    if all(map(str.isdecimal, names)) and (np.diff(sorted(numbers := list(map(int, names)))) == 1).all():
        return np.argsort(numbers).tolist()
    return list(range(len(headings)))


def match_classes(class_names: Sequence[str], reference_names: Sequence[str]) -> np.ndarray | None:
    """For each reference class, the index of its column; None if the two sets of names are unrelated."""
    if len(class_names) < 2 or len(class_names) != len(reference_names):
        return None
    own, reference = (_list_stripped_names(names)[-1] for names in (class_names, reference_names))
    indices = np.arange(len(own)) if own == reference else _find_names(reference, own)
    if (indices >= 0).all():
        return indices
    if (indices >= 0).any() and not all(map(str.isdecimal, own)):
        raise EnsbenchError(
            f"has no single column for the class {reference_names[int(indices.argmin())]!r}; "
            f"its classes are {_format_names(class_names)}"
        )
    return None


def encode_labels(labels: Any, class_names: Sequence[str]) -> Any:
    """Replace class names with column indices. Numbers are indices already, unless only the headings explain them."""
    if hasattr(labels, "detach"):
        labels = labels.detach().cpu()
        labels = labels.double() if labels.is_floating_point() else labels
    values = np.asarray(labels)
    is_text = values.dtype.kind in "OSUb"
    if values.squeeze().ndim != 1 or not (is_text or class_names):
        return values
    codes, distinct = pd.factorize(values.ravel(), use_na_sentinel=False)
    if not is_text and np.isin(distinct, np.arange(max(len(class_names), 2))).all():
        return values
    texts = [_decode(value) if is_text else f"{value:.15g}" for value in distinct.tolist()]
    spellings = [*(_list_stripped_names(class_names) if len(class_names) > 1 else ()), ["false", "true"]]
    queries = list(map(_choose_normalizer(class_names), texts))
    indices = max((_find_names(queries, names) for names in spellings), key=lambda indices: (indices >= 0).sum())
    if (indices >= 0).all():
        return indices[codes]
    if not is_text:
        return values
    row = int(indices[codes].argmin())
    location = f"on line {labels.index[row]}" if isinstance(labels, pd.Series) else f"in row {row}"
    expected = f"one of the classes {_format_names(class_names)}" if len(class_names) > 1 else "a class number from 0"
    raise EnsbenchError(
        f"label {texts[codes[row]]!r} {location} is not {expected}: "
        "text labels need one column of predictions for each class, with the class name in its heading"
    )
