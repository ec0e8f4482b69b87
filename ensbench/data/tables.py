"""The one reader of delimited text. It detects the delimiter and the header, and pandas parses the rows."""

import csv
import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest

import numpy as np
import pandas as pd

from ensbench.errors import EnsbenchError

DELIMITERS = "\t;|, "  # in order of preference
ENCODING_ERRORS = "backslashreplace"  # a stray byte in an unused column is harmless
NOT_UTF_8 = "is not UTF-8 text; save it as CSV (UTF-8)"
SAMPLE_LINE_COUNT, SAMPLE_ROW_COUNT = 120, 9
NUMBER = re.compile(r"(?i)[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)")
VALUE = re.compile(rf"{NUMBER.pattern}|true|false")
MISSING = re.compile(r"(?i)na|n/a|-?nan|null|<na>|\?|#[a-z/0]+[!?]?")  # the last is a spreadsheet error
type HeadingPredicate = Callable[[str], object]


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame  # indexed by line number; an empty cell is NaN, and a missing heading is ""
    delimiter: str


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    headings: list[str]
    skipped_line_count: int
    column_count: int
    score: tuple[int, ...]  # the highest identifies the delimiter


def read_table(content: bytes, is_expected: HeadingPredicate, is_text: HeadingPredicate) -> Table:
    """Parse a table. `is_expected` matches headings that identify the header; `is_text` those of unparsed columns."""
    if b"\0" in content:
        raise EnsbenchError(NOT_UTF_8)
    content = content.removeprefix(BOM_UTF8)
    if b"\r" in content:
        content = content.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    head = list(islice(io.BytesIO(content), SAMPLE_LINE_COUNT))
    lines, layouts = [line.decode(errors=ENCODING_ERRORS) for line in head], []
    for delimiter in DELIMITERS:
        if delimiter == "\t" or any(delimiter in line for line in lines):  # a tab also stands for a single column
            with suppress(csv.Error):  # the wrong delimiter can make a cell exceed csv's size limit
                layouts.append(_detect_layout(lines, delimiter, is_expected))
    layout = max(layouts, key=lambda layout: layout.score)
    headings, delimiter, offset = layout.headings, layout.delimiter, layout.skipped_line_count
    body = b"\n" * offset + memoryview(content)[sum(map(len, head[:offset])) :]
    if b"#" in body:  # a line with a delimiter is a row, whatever it starts with
        body = re.sub(f'(?m)^# [^"\n{delimiter.strip(" ")}]*$'.encode(), b"", body)
    if not body or body.isspace():
        raise EnsbenchError("has no rows below its header" if headings else "is empty")
    text_positions = [index for index, heading in enumerate([*headings, ""]) if is_text(heading)]
    cells = pd.read_csv(
        io.BytesIO(body),
        encoding_errors=ENCODING_ERRORS,
        sep=delimiter,
        names=range(layout.column_count),
        dtype=dict.fromkeys(text_positions, object),
        skiprows=offset,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    )
    cells.index = pd.RangeIndex(offset + 1, offset + 1 + len(cells))
    if b'"' in body and len(cells) + offset != body.count(b"\n", 0, -1) + 1:  # a quoted cell spans lines
        text = io.StringIO(body.decode(errors=ENCODING_ERRORS))
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        cells.index = pd.Index([reader.line_num for _ in reader][offset:])
    return Table(_assign_headings(cells, headings), delimiter)


def _detect_layout(lines: list[str], delimiter: str, is_expected: HeadingPredicate) -> _Layout:
    """Find the numeric columns from the last sampled rows, and then the header above the first row of numbers."""
    reader = csv.reader((line.removeprefix("# ") for line in lines), delimiter=delimiter, skipinitialspace=True)
    records = {line: row for line, row in ((reader.line_num, row) for row in reader) if "".join(row).strip()}
    rows = list(records.values())[len(records) // 2 :][-SAMPLE_ROW_COUNT:]
    columns = [list(filter(VALUE.fullmatch, map(str.strip, column))) for column in zip_longest(*rows, fillvalue="")]
    numeric = {index: column for index, column in enumerate(columns) if 2 * len(column) >= len(rows)}
    width, candidates, first_data_line, is_in_body = len(columns), [], 0, False
    for line, row in records.items():
        is_comment, row = lines[line - 1].startswith("# "), [" ".join(cell.split()) for cell in row]
        values = {index: row[index] for index in numeric if index < len(row) and row[index]}
        parsed = {index: cell for index, cell in values.items() if VALUE.fullmatch(cell) or MISSING.fullmatch(cell)}
        is_data = len(parsed) == len(values) > 0 and (is_in_body or not _is_header_of_values(row, parsed, numeric))
        if not (first_data_line or is_comment) and (is_data or not numeric or (parsed and len(row) == width)):
            first_data_line = line
        is_in_body = is_in_body or (is_data and len(parsed) == len(numeric) and not is_comment)
        name_count = sum(map(bool, row))
        is_title = width > 1 and name_count == 1 and row[0] != ""
        fits = name_count == width if is_comment else len(numeric) - 1 <= name_count <= width
        has_fraction = any(NUMBER.fullmatch(cell) and not cell.isdigit() for cell in row)
        if not (is_data or is_title) and (fits or delimiter != " ") and any(map(is_expected, row)):
            candidates.append(((True, not is_in_body, name_count, -line), line, row))
        elif values and fits and not (is_data or is_title or is_in_body or is_comment or has_fraction):
            candidates.append(((False, True, name_count, line), line, row))
        if is_in_body and (candidates or width > SAMPLE_LINE_COUNT) and len(numeric) > 1:
            break
    (has_expected, *_), header_line, headings = max(candidates, default=((False,), max(first_data_line - 1, 0), []))
    digit_count = sum(map(str.isdigit, "".join(cell for column in numeric.values() for cell in column)))
    is_split, is_aligned = width > 1 and (delimiter != " " or bool(numeric)), len(headings) == width
    score = (has_expected and is_aligned and is_split, digit_count, is_aligned, is_split)
    column_count = max([len(headings), 1, *(len(row) for line, row in records.items() if line > header_line)])
    return _Layout(delimiter, headings, header_line, column_count, score)


def _is_header_of_values(row: list[str], parsed: dict[int, str], numeric: dict[int, list[str]]) -> bool:
    """Whether a row that could be data holds headings: pandas' column numbers, class names or years."""
    if len({*parsed.values()}) < len(parsed) or not all(map(str.isalnum, parsed.values())):
        return False
    plain_share = max(np.mean([cell.isalnum() for cell in numeric[index]]) for index in parsed)
    numbers = [int(cell) for cell in row if cell.isdecimal()]
    if len(parsed) == 1 and len(numbers) < 2:
        return numbers == [0] and (plain_share == 0 or row == ["", "0"])
    is_sequence = {*np.diff(numbers)} == {1} and (len(numbers) > 2 or numbers[0] > 1900)
    return is_sequence or bool(plain_share < 0.5 and len(parsed) > 1 and [*parsed.values()] != ["1", "0"])


def _assign_headings(cells: pd.DataFrame, headings: list[str]) -> pd.DataFrame:
    """Also drops blank rows, except between the values of a single column, and unnamed empty columns."""
    if len(cells.columns) == 1:
        cells = cells.loc[: cells.last_valid_index()]
    elif cells[0].hasnans:
        cells = cells.dropna(how="all")
    if headings and len(cells.columns) == len(headings) + 1 and cells.iloc[:, -1].notna().all():
        headings = ["", *headings]  # R writes no heading for its row names
    names = headings + [""] * (len(cells.columns) - len(headings))
    unused = [index for index, name in enumerate(names) if not name and cells[index].isna().all()]
    for index in (index for index in range(1, len(names)) if headings and not names[index] and index not in unused):
        raise EnsbenchError(f"line {cells[index].dropna().index[0]} has a cell under no heading")
    cells = cells.drop(columns=unused).rename(columns=names.__getitem__)
    if cells.empty:
        raise EnsbenchError("has no rows below its header" if headings else "is empty")
    return cells


def parse_numbers(cells: pd.Series) -> pd.Series:
    """Convert cells to floats, accepting a decimal comma and a typographic minus. Other text becomes NaN."""
    if cells.dtype.kind in "biuf":
        return cells if cells.dtype == float else cells.astype(float)
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    if (unparsed := numbers.isna() & cells.notna()).any():
        respelled = [cell.replace(",", ".").replace("−", "-").strip() for cell in cells[unparsed].tolist()]
        numbers[unparsed] = pd.to_numeric(np.array(respelled, object), errors="coerce").astype(float)
    return numbers
