"""Which columns of a table hold class scores, labels and row ids."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from ensbench.data import headings
from ensbench.data.alignment import is_row_counter
from ensbench.data.headings import is_id_name, is_label_name, is_prediction_name, split_words
from ensbench.data.tables import MISSING, NUMBER, parse_numbers, read_table
from ensbench.errors import EnsbenchError, choose

SAMPLE_ROW_COUNT, MIN_INFERENCE_ROW_COUNT, SUM_TOLERANCE = 25, 10, 0.011
MAX_HEADING_LENGTH = 40  # of a label or id column
SCORE_WORD = re.compile(r"(log)?(p|prob|probs|proba|probability)|logits?|scores?|softmax|conf|confidence|pred")
NUMBERED_SCORE_WORD = re.compile(rf"{SCORE_WORD.pattern}|z|y|class|label|out|output|log")
METADATA = re.compile(
    r"((ce|test|val|sample|example|pred|predictive|cross|is) )?(loss|nll|ce|entropy|conf|confidence|uncertainty|"
    r"weight|correct|error|brier|variance|std|epoch|step|fold|seed|batch|time|latency|temperature|notes?|comments?|"
    r"rank|remarks?)( (ms|s))?|(.+ )?(loss|nll|entropy|uncertainty|mutual information)( .+)?"
)
_SCORE, _SELECTOR = r"(log ?)?(p|prob|proba|probability)|logit|score", r"(max|top 1|true|pred|label|gt)( class| label)?"
SIGNED_METADATA = re.compile(
    rf"ll|log ?(likelihood|lik|prob)|margin|energy|({_SELECTOR}|top) ({_SCORE})|({_SCORE}) {_SELECTOR}"
)
CLASS_0_PROBABILITY = re.compile(r"(p|prob|proba|probability) (class )?(0|false)|(class 0|false)( prob\w*)?")


@dataclass
class Columns:
    """A table's columns by role. Each is indexed by line number."""

    numeric: list[pd.Series] = field(default_factory=list)
    text: list[pd.Series] = field(default_factory=list)
    labels: list[pd.Series] = field(default_factory=list)
    predicted: list[pd.Series] = field(default_factory=list)
    ids: list[pd.Series] = field(default_factory=list)


def read_columns(content: bytes, label_heading: str | None = None, expected_row_count: int | None = None) -> Columns:
    """In a single column, blank lines are skipped unless that contradicts `expected_row_count`."""

    def is_expected(name: str) -> bool:
        is_candidate = len(name) <= MAX_HEADING_LENGTH and name.lower() != "true"
        return name == label_heading or (is_candidate and (is_label_name(name) or is_id_name(name)))

    cells = read_table(content, is_expected, is_text=is_id_name).cells  # a float cannot hold every integer id
    if len(cells.columns) == 1 and expected_row_count in (None, cells.iloc[:, 0].count()):
        cells = cells.dropna()
    label_heading = label_heading and choose(label_heading, cells.columns, "column")
    columns, has_header = Columns(), any(cells.columns)
    all_columns = [_parse_decimal_commas(column) for _, column in cells.items()]
    probability_indices = _find_probability_range(all_columns)
    for index, column in enumerate(all_columns):
        name, is_row_name = column.name, index == 0 and not column.name and len(all_columns) > 1
        if name == label_heading:
            columns.labels.append(column)
        elif index in probability_indices:
            columns.numeric.append(column)
        elif is_label_name(name) and not label_heading and not _is_score_with_label_name(column, all_columns):
            columns.labels.append(column)
        elif is_prediction_name(name) and not _has_fractions(column):
            columns.predicted.append(column)
        elif (is_id_name(name) or (is_row_name and (has_header or _is_row_id(column)))) and not _has_fractions(column):
            _check_no_summary_id(column)
            columns.ids.append(column)
        else:
            (columns.numeric if _is_numeric(column) else columns.text).append(column)
    return columns


def _parse_decimal_commas(column: pd.Series) -> pd.Series:
    """Convert once the fractions that pandas left as text. A column with invalid cells stays text, for its error."""
    if column.dtype.kind in "biuf" or not _has_fractions(column.iloc[:SAMPLE_ROW_COUNT]):
        return column
    return column if (numbers := parse_numbers(column)).hasnans else numbers


def _find_probability_range(columns: list[pd.Series]) -> range:
    """Adjacent columns that sum to 1 in every row. They are classes, even under a heading such as `true` or `file`."""
    means = np.array([parse_numbers(column).mean() if _is_numeric(column) else np.nan for column in columns])
    means[[split_words(column.name) in ("label", "labels", "true label") for column in columns]] = np.nan
    totals = np.cumsum([0, *np.where((means >= 0) & (means <= 1), means, 2)])
    found = []
    for start, stop in enumerate(np.searchsorted(totals, totals + 1 - SUM_TOLERANCE)):
        if stop <= len(columns) and totals[stop] - totals[start] < 2 and _has_unit_sums(columns[start:stop]):
            found.append(range(start, stop))
    # Beside perfect 0/1 predictions, labels named `y` or `target` also complete a sum.
    is_label = np.array([bool(headings.LABEL.fullmatch(split_words(column.name))) for column in columns])
    return min(found, key=lambda indices: is_label[indices].sum(), default=range(0))


def _is_score_with_label_name(column: pd.Series, all_columns: list[pd.Series]) -> bool:
    """A fractional `target` is a score if it is a logit or the only score, and otherwise an invalid label."""
    if not _has_fractions(column):
        return False
    is_soft_label = re.search("(?i)label|target", str(column.name)) and parse_numbers(column).min() >= 0
    return not (is_soft_label and any(_has_fractions(other) for other in all_columns if other is not column))


def _is_numeric(column: pd.Series) -> bool:
    """Whether most of the first cells are numbers."""
    if column.dtype.kind in "iuf":
        return True
    cells = [str(value).strip() for value in column.iloc[:SAMPLE_ROW_COUNT].dropna()]
    return 2 * sum(bool(NUMBER.fullmatch(cell) or MISSING.fullmatch(cell)) for cell in cells) >= len(cells)


def _has_fractions(column: pd.Series) -> bool:
    return _is_numeric(column) and bool((abs(np.modf(parse_numbers(column).to_numpy())[0]) > 0).any())


def _check_no_summary_id(column: pd.Series) -> None:
    for line, cell in (*column.iloc[:1].items(), *column.iloc[-5:].items()):
        if headings.SUMMARY.fullmatch(str(cell)) and (column == cell).sum() == 1:
            raise EnsbenchError(f"line {line} is a {cell.strip()!r} row, not an example: remove it")


def _is_unique_key(column: pd.Series) -> bool:
    """Whether a column has a distinct integer or text in every row, as an id under any heading does."""
    is_long_enough = len(column) >= MIN_INFERENCE_ROW_COUNT or not _is_numeric(column)
    return is_long_enough and not (_has_fractions(column) or column.hasnans) and column.is_unique


def get_id_columns(columns: Columns, used: list[pd.Series]) -> list[pd.Series]:
    """The columns that are named as ids, and those that may be: unique, and not among the `used` scores or labels."""
    used_names = {column.name for column in used}
    unused = [column for column in columns.numeric + columns.text if column.name and column.name not in used_names]
    return columns.ids + [column for column in unused if _is_unique_key(column) and not _is_metadata(column)]


def _is_row_id(column: pd.Series) -> bool:
    """For the first column of a table without a header."""
    if column.dtype.kind not in "iuf":
        return not _is_numeric(column)
    return column.min() >= 0 and (_is_unique_key(column) or (len(column) > 2 and is_row_counter(pd.Index(column))))


def get_labels(columns: Columns) -> pd.Series | None:
    """The true labels: numbers, or class names."""
    explicit = [each for each in columns.labels if headings.TRUE_LABEL.fullmatch(headings.remove_split(each.name))]
    candidates = sorted(map(_parse_labels, explicit or columns.labels), key=lambda column: column.dtype == object)
    for other in candidates[1:]:
        if not _are_equivalent(candidates[0], other):
            raise EnsbenchError(
                f"has several columns of labels, {candidates[0].name!r} and {other.name!r}: "
                "rename the true one to 'true_label'"
            )
    return candidates[0] if candidates else None


def get_label_file_columns(columns: Columns) -> list[pd.Series]:
    """In a file of labels: the label column, whatever its heading, or the columns of one-hot rows."""
    if (labels := get_labels(columns)) is not None:
        return [labels]
    candidates = [column for column in columns.numeric if not _is_metadata(column)]
    # Text that repeats may be class names; distinct text beside numbers is a description.
    candidates += [column for column in columns.text if not candidates or 1 < column.nunique() < len(column)]
    candidates = [column for column in candidates if not _is_unique_key(column)] or candidates
    if not candidates:
        predicted = "".join(f": {column.name!r} holds predictions" for column in columns.predicted[:1])
        raise EnsbenchError(f"has no column of true labels, such as 'label'{predicted}")
    parsed = list(map(_parse_labels, candidates))
    if len(parsed) == 1 or len(parsed[0]) == 1 or all(((column == 0) | (column == 1)).all() for column in parsed):
        return parsed
    if all(_are_equivalent(parsed[0], other) for other in parsed[1:]):
        return parsed[:1]
    names = ", ".join(repr(column.name) for column in parsed[:5])
    raise EnsbenchError(f"cannot tell which of the columns {names} holds the labels: write FILE:COLUMN")


def _are_equivalent(labels: pd.Series, other: pd.Series) -> bool:
    """Whether `other` repeats the labels, or gives their class names."""
    if other.dtype == object:
        return np.array_equal(labels.factorize()[0], other.factorize()[0])
    return np.array_equal(labels, other)


def _parse_labels(column: pd.Series) -> pd.Series:
    _check_filled(column)
    if column.dtype.kind in "biuf":
        return column
    text = column.map({cell: str(cell).strip() for cell in column.unique()}).astype(object)
    numbers = parse_numbers(text)
    return _parse_scores(column) if 2 * numbers.notna().sum() > len(numbers) else text


def _check_filled(column: pd.Series) -> None:
    if pd.isna(column.to_numpy()).any():
        location = f" in the column {column.name!r}" if column.name else ""
        raise EnsbenchError(f"line {column.isna().idxmax()} has an empty cell{location}")


def _parse_scores(column: pd.Series) -> pd.Series:
    _check_filled(column)
    if (numbers := parse_numbers(column)).hasnans:
        invalid = column[numbers.isna()]
        raise EnsbenchError(f"line {invalid.index[0]} has {invalid.iloc[0]!r} in a column of numbers")
    return numbers


def get_class_columns(columns: Columns) -> list[pd.Series]:
    """One column for each class, in the file's order, without columns such as a loss or a confidence."""
    if not (numeric := columns.numeric):
        raise EnsbenchError("has no columns of predictions: expected one column of scores for each class")
    if any(map(_has_fractions, numeric)):
        numeric = [column for column in numeric if not _is_unique_key(column)]
    family = _find_family(numeric + [column for column in columns.text if re.search(r"\d\W*$", str(column.name))])
    unexplained = [column for column in numeric if not _is_metadata(column)]
    family_ids = {*map(id, family)}
    plain_family = _remove_metadata(family)
    for candidate in (plain_family, family, unexplained, numeric):
        if _has_unit_sums(candidate):
            return list(map(_parse_scores, candidate))
    extras = [column for column in unexplained if id(column) not in family_ids]
    if len(plain_family) > 1:
        names = [split_words(column.name) for column in plain_family]
        if extras and ({"1", "class 1", "label 1"} & {*names}) and not any(name.split()[-1] == "0" for name in names):
            raise _make_column_error(extras[0])  # it may be class 0
        selected = list(map(_parse_scores, plain_family))
    else:
        selected = list(map(_parse_scores, unexplained or numeric[-1:]))
        _check_class_columns(selected)
    sample = np.array([column.to_numpy()[:SAMPLE_ROW_COUNT] for column in selected])
    count = np.round(sample[:, 0].sum())
    if sample.min() >= 0 and 1 < count < len(selected) and np.allclose(sample.sum(0), count, atol=SUM_TOLERANCE):
        raise EnsbenchError(f"has rows that sum to {count:.0f}, as if of several members: save one file for each")
    if len(selected) == 1 and selected[0].between(0.5, 1).all() and any(c.nunique() > 1 for c in columns.predicted):
        raise _make_column_error(selected[0])  # the confidence of the predicted class
    if len(selected) == 1 and CLASS_0_PROBABILITY.fullmatch(split_words(selected[0].name)):
        if not selected[0].between(0, 1).all():
            raise _make_column_error(selected[0])
        return [1 - selected[0]]  # a single column stands for class 1
    return selected


def are_classes_unverified(selected: list[pd.Series]) -> bool:
    """Whether neither a pattern in the headings nor a sum of 1 shows that each of the `selected` columns is a class."""
    stems = {re.sub(r"\d+$", "", split_words(column.name)) for column in selected}
    if len(selected) < 3 or len(stems) == 1 or _find_family(selected) or _has_unit_sums(selected):
        return False
    return not np.allclose(logsumexp(selected, axis=0), 0, atol=SUM_TOLERANCE)


def _find_family(columns: list[pd.Series]) -> list[pd.Series]:
    """The columns whose headings follow one pattern, as `p0, p1`, `0, 1` and `cat_logit, dog_logit` do."""
    families: dict[str, list[pd.Series]] = {}
    for column in columns:
        words = split_words(column.name).split()
        others = [word for word in words if not NUMBERED_SCORE_WORD.fullmatch(word)]
        if len(others) == 1 and others[0].isdigit():
            families.setdefault(" ".join(word for word in words if word != others[0]) + " #", []).append(column)
        elif len(words) > 1 and (stem := next(filter(SCORE_WORD.fullmatch, (words[0], words[-1])), None)):
            families.setdefault(stem, []).append(column)
    # Classes such as `p_none` and `p_1` belong together.
    for stem in [stem for stem in families if len(families.get(f"{stem} #", ())) == 1]:
        merged = {*map(id, families[stem] + families.pop(f"{stem} #"))}
        families[stem] = [column for column in columns if id(column) in merged]
    found = sorted((family for family in families.values() if len(family) > 1), key=_has_unit_sums)
    found = [family for family in found if not all(map(_is_metadata, family))]
    for other in found[1:]:  # logits may come with their softmax
        first, second = (np.column_stack(list(map(_parse_scores, family))) for family in (found[0], other))
        if first.shape != second.shape or not np.allclose(softmax(first, axis=1), second, atol=SUM_TOLERANCE):
            raise EnsbenchError(
                f"has two sets of class scores, from the columns {found[0][0].name!r} and {other[0].name!r}: keep one"
            )
    return found[0] if found else []


def _remove_metadata(family: list[pd.Series]) -> list[pd.Series]:
    """`logit_true` is a class, unless it repeats one of the other classes' scores in every row."""
    classes = [column for column in family if not _is_metadata(column)]

    def is_class(column: pd.Series) -> bool:
        if not SIGNED_METADATA.fullmatch(split_words(column.name)):
            return not _is_metadata(column)
        matches = [np.isclose(parse_numbers(column), parse_numbers(other), atol=SUM_TOLERANCE) for other in classes]
        return not np.any(matches, axis=0).all()

    return list(filter(is_class, family))


def _is_metadata(column: pd.Series) -> bool:
    """A negative value shows that a heading such as `loss` names a class."""
    if SIGNED_METADATA.fullmatch(words := split_words(column.name)):
        return True
    return bool(METADATA.fullmatch(words)) and not (parse_numbers(column) < 0).any()


def _has_unit_sums(columns: list[pd.Series]) -> bool:
    """Whether every row is probabilities."""
    if len(columns) < 2 or not all(parse_numbers(column).min() >= 0 for column in columns):
        return False
    return np.allclose(sum(parse_numbers(column).to_numpy() for column in columns), 1, atol=SUM_TOLERANCE)


def _make_column_error(column: pd.Series) -> EnsbenchError:
    name = f"the column {column.name!r}" if column.name else "one column"
    return EnsbenchError(f"{name} does not look like a class's score: remove it, or name the classes p0, p1, …")


def _check_class_columns(columns: list[pd.Series]) -> None:
    """Where the headings do not identify the classes, refuse a column that is unlike the others."""
    stems = pd.Series([re.sub(r"\d+$", "#", split_words(column.name)) for column in columns])
    is_numbered = (stems == stems.mode()[0]) & stems.str.endswith("#")
    is_score = stems.map(lambda stem: stem != "p" and bool(SCORE_WORD.fullmatch(stem)))
    if 2 * is_numbered.sum() > len(columns) and not is_numbered.all():
        raise _make_column_error(columns[is_numbered.argmin()])
    if is_score.any() and not is_score.all():
        raise _make_column_error(columns[is_score.argmin()])
    total = sum(columns)
    if len(columns[0]) < MIN_INFERENCE_ROW_COUNT or np.allclose(total, 1, atol=0.05):
        return
    wide_count = sum(column.min() < -1 or column.max() > 2 for column in columns)
    negative_count = sum(column.min() < 0 for column in columns)
    for column in reversed(columns):
        is_only_non_negative = 2 < negative_count == len(columns) - 1 and column.min() >= 0
        is_integer = (column % 1 == 0).all() and (len(columns) > 1 or column.max() > 1)
        is_only_fraction = 1 < wide_count == len(columns) - 1 and column.between(0, 1).all()
        is_outside_sum = len(columns) > 2 and np.allclose(total - column, 1, atol=SUM_TOLERANCE)
        if (is_integer or is_only_fraction or is_only_non_negative or is_outside_sum) and column.nunique() > 1:
            raise _make_column_error(column)
