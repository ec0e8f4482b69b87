"""A user's table as a regression's inputs and targets, and its new rows as inputs of the same columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from ensbench.data.headings import IDENTIFIER, SUMMARY, normalize_text, split_words
from ensbench.data.tables import MISSING, NOT_UTF_8, SAMPLE_LINE_COUNT, parse_numbers, read_table
from ensbench.errors import EnsbenchError, choose, reading

FEWEST_ROWS, MOST_CATEGORIES, MOST_VALUES = 20, 1000, 500_000_000
DECIMAL_MARK_ROW_COUNT = 2000
AMOUNT = re.compile(r"[-+(]?[$€£¥]?\s?[-+(]?\d[\d.,\s]*[$€£¥%]?[-)]?")  # a number to a person, and no category
NUMBER_WORD = re.compile(r"no|nr|num|number")  # alone, also a measurement such as nitric oxide
ROW_NUMBER = re.compile(rf"|((row|serial|s|sl|sr) )?({NUMBER_WORD.pattern})")  # "" is the heading "#"
TIME = re.compile(r"(.+ )?(t|x|time|timestamp|date|(second|minute|hour|day|week|month|year|period|step|epoch)s?|age)")


@dataclass(frozen=True)
class Features:
    target: str
    categories: dict[str, list[str] | None]  # of each input column; None for one of numbers
    x: np.ndarray
    y: np.ndarray
    identifiers: Sequence[str] = ()  # columns that were excluded from the inputs

    @classmethod
    def read(
        cls, path: Path, target: str, drop: Sequence[str], categorical: Sequence[str], numeric: Sequence[str] = ()
    ) -> Self:
        with reading(path, "a table"):
            table = _TextTable(path, [target])
            (target,), dropped, stated, stated_numeric = (
                [choose(name.strip(), table.cells.columns, "column") for name in names]
                for names in ([target], drop, categorical, numeric)
            )
            if target in (*dropped, *stated):
                raise EnsbenchError(f"the target {target!r} cannot be in --drop or --categorical")
            _check_no_summary_row(table.all_cells)
            # In the order of their names, so that the order in the file changes nothing.
            names = sorted({*table.cells.columns} - {target, *dropped}, key=str.lower)
            inferred = [name for name in names if name not in (*stated, *stated_numeric)]
            identifiers = [name for name in inferred if _is_identifier(name, table.cells[name])]
            names = [name for name in names if name not in identifiers]
            if len(table.cells) < FEWEST_ROWS or not names:
                raise EnsbenchError(
                    f"needs {FEWEST_ROWS} rows and an input, but has {len(table.cells)} and {len(names)}"
                )
            y = _finite(table, target, table.get_numbers(target))
            if y.min() == y.max():
                raise EnsbenchError(f"the target {target!r} is constant")
            _check_no_sum_row(table, target, y)
            # An id that many rows share, such as a store's, names a group and is no quantity.
            stated += [name for name in inferred if split_words(name).rpartition(" ")[2] == "id"]
            columns = {name: _column(table, name, name in stated) for name in names}
            for name in (name for name in names if name in inferred and len(names) > 1):
                _check_not_row_counter(name, columns[name])
            categories = {
                name: _levels(name, each) if isinstance(each, pd.Series) else None for name, each in columns.items()
            }
            return cls(target, categories, _encoded(columns, categories), y, identifiers)

    def read_new(self, path: Path) -> tuple[np.ndarray, list[int]]:
        """The inputs, and their lines in the file. Its other columns are not read."""
        with reading(path, "a table"):
            table = _TextTable(path, list(self.categories))
            own = {name.lower(): name for name in table.cells.columns}
            if lacking := [name for name in self.categories if name.lower() not in own]:
                raise EnsbenchError(f"has no column {', '.join(map(repr, lacking))}")
            _check_no_summary_row(table.all_cells)
            columns: dict[str, np.ndarray | pd.Series] = {}
            for name, levels in self.categories.items():
                here = own[name.lower()]
                columns[name] = _texts(table, here) if levels else _finite(table, here, table.get_numbers(here))
            return _encoded(columns, self.categories), table.cells.index.tolist()


class _TextTable:
    """A table with a header, whose cells stay text until a column is requested."""

    def __init__(self, path: Path, expected_headings: Sequence[str]) -> None:
        expected = {heading.strip().lower() for heading in expected_headings}
        try:
            (content := path.read_bytes()).decode()  # categories must compare equal across files
        except UnicodeDecodeError as error:
            raise EnsbenchError(NOT_UTF_8) from error
        table = read_table(content, lambda heading: heading.lower() in expected, lambda _: True)
        self.delimiter, self.all_cells = table.delimiter, table.cells
        if not any(table.cells.columns):
            raise EnsbenchError(
                f"has no header: expected a row of column names, with {expected_headings[0]!r}, above the data "
                f"and within the first {SAMPLE_LINE_COUNT} lines"
            )
        self.cells = table.cells.loc[:, table.cells.columns != ""]  # an unnamed first column holds row names
        if (repeated := self.cells.columns.str.lower().duplicated()).any():
            raise EnsbenchError(f"has two columns named {self.cells.columns[repeated][0]!r}")

    def get_numbers(self, name: str) -> pd.Series:
        """NaN where a cell is no number."""
        cells = self.cells[name]
        numbers = parse_numbers(cells)
        _check_no_missing_values(name, cells[numbers.isna()].fillna("na").str.strip().str.fullmatch(MISSING))
        for mark, other in (",.", ".,"):
            marked = cells[[mark in cell for cell in cells.to_numpy()]]
            if len(marked) and all(map(re.compile(_get_thousands_pattern(mark)).fullmatch, marked.to_numpy())):
                is_usual = mark == "." and self.delimiter != ";"
                if other in self._decimal_marks or not (is_usual or mark in self._decimal_marks):
                    raise EnsbenchError(
                        f"line {marked.index[0]} has {marked.iloc[0]!r} for {name!r}, which may be a fraction or "
                        "thousands: save it without a thousands separator, or with more decimals"
                    )
        return numbers

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Those that some cell can only mean as a decimal mark."""
        cells = pd.Series(self.cells.head(DECIMAL_MARK_ROW_COUNT).to_numpy().ravel(), dtype=str)
        return {
            mark
            for mark in ",."
            if (
                cells.str.fullmatch(rf"[-+−]?\d+[{mark}]\d+\s*") & ~cells.str.fullmatch(_get_thousands_pattern(mark))
            ).any()
        }


def _get_thousands_pattern(mark: str) -> str:
    return rf"\s*[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}\s*"


def _check_no_missing_values(name: str, is_missing: pd.Series) -> None:
    if is_missing.any():
        raise EnsbenchError(
            f"the column {name!r} lacks {is_missing.sum():,} of its values, first on line {is_missing.idxmax()}: "
            "fill them in, remove their rows, or --drop it"
        )


def _is_identifier(name: str, cells: pd.Series) -> bool:
    """Whether the heading names an identifier and the values agree. A refractive `index` is a measurement."""
    words = split_words(name)
    if not (IDENTIFIER.fullmatch(words) or ROW_NUMBER.fullmatch(words)):
        return False
    if ((numbers := parse_numbers(cells)) % 1 > 0).any():
        return False
    if NUMBER_WORD.fullmatch(words) and not numbers.hasnans:  # a counter, possibly filtered or reordered
        return numbers.is_unique and (numbers.is_monotonic_increasing or np.ptp(numbers) == len(numbers) - 1)
    return cells.nunique() > min(len(cells) / 2, MOST_CATEGORIES) if words.endswith("id") else cells.is_unique


def _check_not_row_counter(name: str, column: np.ndarray | pd.Series) -> None:
    """In a sorted table, a row number would leak the target."""
    if isinstance(column, np.ndarray) and (np.diff(column) == 1).all() and not TIME.fullmatch(split_words(name)):
        raise EnsbenchError(
            f"the column {name!r} counts the rows, from {column[0]:.15g}: "
            "give it to --drop if it is an identifier, or to --numeric if it is an input"
        )


def _check_no_summary_row(cells: pd.DataFrame) -> None:
    """Refuse a first or final row with a name such as Total or Mean, if its numbers summarize the other rows."""
    outer_rows = cells[~cells.index.isin(cells.index[1:-5])]
    names = {line: cell for line, row in outer_rows.iterrows() for cell in row if SUMMARY.fullmatch(str(cell))}
    names = {line: name for line, name in names.items() if (cells == name).any(axis=1).sum() == 1}
    if not names:
        return
    numbers = pd.DataFrame({index: parse_numbers(column) for index, (_, column) in enumerate(cells.items())})
    others = numbers.drop(index=list(names))
    for line, name in names.items():
        values, texts = (table[table.index == line].iloc[0] for table in (numbers, cells))
        decimal_counts = texts.fillna("").str.extract(r"[.,](\d+)", expand=False).fillna("").str.len().to_numpy(float)
        tolerances = np.maximum(0.5 * 0.1**decimal_counts, others.std() / 100)
        centers = others.median() if "median" in name.lower() else others.mean()
        is_sum = np.isclose(values, others.sum(), rtol=0.01, atol=0)
        is_summary = is_sum | (abs(values - centers) <= tolerances)
        is_beyond_range = values.abs() > np.where(is_sum, 1, 2) * others.abs().max()  # a total may be out of date
        if is_beyond_range.any() or 2 * is_summary.sum() > values.count():
            raise EnsbenchError(f"line {line} is a {name.strip()!r} row, not an example: remove it")


def _check_no_sum_row(table: _TextTable, target: str, y: np.ndarray) -> None:
    """Refuse a row whose target is the sum of those above it: the last row, or one with a name such as Subtotal."""
    for index in np.flatnonzero(np.isclose(np.cumsum(y), 2 * y, rtol=1e-4, atol=0) & (np.cumsum(y != 0) > 2)):
        if index == len(y) - 1 or any(SUMMARY.fullmatch(str(cell)) for cell in table.all_cells.iloc[index]):
            raise EnsbenchError(
                f"line {table.cells.index[int(index)]} is a total row, whose {target!r} is the sum of the rows above: "
                "remove it"
            )


def _column(table: _TextTable, name: str, categorical: bool) -> np.ndarray | pd.Series:
    """Numbers as an array, and text as a series."""
    if categorical:
        return _texts(table, name)
    numbers = table.get_numbers(name)
    if numbers.isna().all() and not all(AMOUNT.fullmatch(cell.strip()) for cell in table.cells[name]):
        return _texts(table, name)
    return _finite(table, name, numbers, ": correct it, or give the column to --categorical or --drop")


def _finite(table: _TextTable, name: str, numbers: pd.Series, advice: str = "") -> np.ndarray:
    values = numbers.to_numpy(np.float64)
    if not (finite := np.isfinite(values)).all():
        line = numbers.index[int(finite.argmin())]
        raise EnsbenchError(f"line {line} has {table.cells[name][line]!r} for {name!r}, and no plain number{advice}")
    return values


def _texts(table: _TextTable, name: str) -> pd.Series:
    cells = table.cells[name].fillna("")
    texts = cells.map({text: normalize_text(text) for text in cells.unique()})
    _check_no_missing_values(name, texts == "")
    return texts


def _levels(name: str, texts: pd.Series) -> list[str]:
    levels = sorted(texts.unique())
    if len(levels) > (limit := min(len(texts) // 2, MOST_CATEGORIES)):
        raise EnsbenchError(
            f"the column {name!r} has {len(levels):,} different texts, such as {levels[0]!r}, and the limit for "
            f"one-hot encoding {len(texts):,} rows is {limit:,}: --drop it, or make it plain numbers"
        )
    return levels


def _encoded(columns: dict[str, np.ndarray | pd.Series], categories: dict[str, list[str] | None]) -> np.ndarray:
    if (size := sum(len(column) * len(categories[name] or [0]) for name, column in columns.items())) > MOST_VALUES:
        raise EnsbenchError(f"would be {size:,} numbers once encoded, and the limit is {MOST_VALUES:,}")
    blocks = []
    for name, column in columns.items():
        if isinstance(column, np.ndarray):
            blocks.append(column[:, None])
            continue
        levels = pd.Index(categories[name] or [])
        codes = levels.get_indexer(pd.Index(column))
        if codes.min() < 0:
            line = column.index[int(codes.argmin())]
            raise EnsbenchError(f"line {line} has {column[line]!r} for {name!r}, which no training row has")
        blocks.append(codes[:, None] == np.arange(len(levels)))
    return np.hstack(blocks, dtype=np.float64)
