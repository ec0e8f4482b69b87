"""A log's text as rows: ours or the paper's, and also once a spreadsheet has saved it again."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from ensbench.data.headings import normalize_text
from ensbench.data.tables import parse_numbers, read_table
from ensbench.errors import EnsbenchError

COLUMNS = ["dataset", "architecture", "ensemble_method", "n_samples", "metric", "value", "info"]
TEXTS = [name for name in COLUMNS if name not in ("n_samples", "value")]
PAPER_COLUMNS = {"model": "architecture", "method": "ensemble_method"}
HEADER_BYTES, MOST_SAMPLES = 4096, 10**6


def has_log_header(content: bytes) -> bool:
    return (
        b"n_samples" in content[:HEADER_BYTES].replace(b"\0", b"").lower()
    )  # so that UTF-16 is refused, and not skipped


def map_cells(column: pd.Series, change: Callable[[str], Any]) -> pd.Series:
    """Once for each distinct cell: a million rows hold few."""
    cells = pd.Categorical(column)
    changed = list(map(change, before := cells.categories.tolist()))
    return pd.Series(cells if changed == before else pd.Categorical(changed).take(cells.codes), column.index)


def read_rows(content: bytes) -> tuple[pd.DataFrame, bool]:
    """Also after a spreadsheet has saved the log again. With whether the columns are the paper's."""
    cells = read_table(
        content,
        is_expected=lambda heading: heading.lower() == "n_samples",
        is_text=lambda heading: _get_column_name(heading) in TEXTS,
    ).cells
    rows = cells.rename(columns=_get_column_name)
    for name in COLUMNS:
        if (count := list(rows.columns).count(name)) != 1:
            raise EnsbenchError(f"is not a log: it has {count or 'no'} column{'s' * (count > 1)} {name}")
    rows = rows[COLUMNS].assign(**{name: map_cells(_fill_empty_cells(rows[name]), str.strip) for name in TEXTS})
    n_samples, values = parse_numbers(rows["n_samples"]), parse_numbers(rows["value"])
    is_invalid = ~n_samples.between(1, MOST_SAMPLES) | (n_samples % 1 > 0)
    _check_cells(rows["n_samples"], is_invalid, f"an integer from 1 to the limit of {MOST_SAMPLES:,}")
    # The paper's code, which marks no repeat, leaves a value empty where one of its other metrics is NaN.
    is_own_log = any("repeat=" in info for info in rows["info"].cat.categories)
    _check_cells(rows["value"], values.isna() & (rows["value"].notna() | is_own_log), "a number")
    for name in TEXTS if is_own_log else ():
        _check_cells(rows[name], rows[name] == "", "text")
        spellings = rows[name].cat.categories
        if (is_variant := spellings.map(lambda text: normalize_text(text).rstrip(".")).duplicated()).any():
            _check_cells(rows[name], rows[name].isin(spellings[is_variant]), "one spelling in all rows")
    return rows.assign(n_samples=n_samples.astype(int), value=values), "method" in map(str.lower, cells.columns)


def get_split_settings(details: dict[str, Any]) -> tuple[int, int] | None:
    """The count and the seed of a log's cross-validation splits, if its details record them."""
    if "splits" not in details or details.get("task") == "regression":
        return None
    # Without `split_seed`: `score`, whose logs list `files`, split with its --seed; `eval` always splits with 0.
    return details["splits"], details.get("split_seed", details.get("seed", 0) if "files" in details else 0)


def _get_column_name(heading: str) -> str:
    return PAPER_COLUMNS.get(name := heading.lower().replace(" ", "_"), name)


def _fill_empty_cells(column: pd.Series) -> pd.Series:
    cells = column.astype("category")
    return cells.cat.add_categories("").fillna("") if cells.hasnans else cells


def _check_cells(cells: pd.Series, is_invalid: pd.Series, expected: str) -> None:
    if is_invalid.any():
        row = int(is_invalid.argmax())
        found = "an empty cell" if pd.isna(cell := cells.iloc[row]) or cell == "" else repr(str(cell))
        raise EnsbenchError(f"row {row} has {found} for {cells.name} (line {cells.index[row]}): expected {expected}")
