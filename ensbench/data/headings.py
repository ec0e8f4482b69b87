"""What a column's heading, an array's key or a row's name says about its content."""

import re
from collections.abc import Hashable
from functools import lru_cache
from unicodedata import normalize

# Each pattern matches the output of `split_words`.
SPLITS = ("train", "val", "valid", "validation", "test")
_LABEL = r"(labels?|targets?|y|class)( (ids?|idx|index|names?|text|str|int|num|number))?"
_TRUE = r"(true|actual|gt|gold|(ground ?)?truth|real|correct|expected|reference|observed)"
_PREDICTED = r"(preds?|predict(ed|ions?)?|hat|argmax|top( 1)?|model|outputs?|estimated|pseudo)"
LABEL = re.compile(rf"((fine|coarse|eval|dev) )?{_LABEL}")
TRUE_LABEL = re.compile(rf"{_TRUE} ?{_LABEL}|{_LABEL} ?{_TRUE}|actual|gt|gold|true|(ground ?)?truth")
PREDICTED_LABEL = re.compile(rf"(.+ )?({_PREDICTED}( ?{_LABEL})?|{_LABEL} ?{_PREDICTED})( (ids?|idx|index|names?))?")
IDENTIFIER = re.compile(r"(.+ )?(ids?|uu?ids?|idx)|index|indices|(row|sample|example|image) ?(id|index)|row|unnamed 0")
ROW_NAME = re.compile(r"((image|img|file) ?)?(file)?(name|path)s?|(file|image|img|sample|example|key)s?")
SUMMARY = re.compile(r"(?i)\s*((\w+ ?)?totals?( .*)?|sum|summe|gesamt|mean|average|avg|median|overall)[\s:.]*")


@lru_cache(maxsize=4096)
def split_words(name: Hashable) -> str:
    """Convert `trueLabel`, `TRUE_LABEL` and `True label` to `true label`, and `p[0]` to `p 0`."""
    return " ".join(re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()))


def remove_split(name: Hashable) -> str:
    """The words of a name, without those that name a split."""
    return " ".join(word for word in split_words(name).split() if word not in SPLITS)


def is_label_name(name: Hashable) -> bool:
    return bool(LABEL.fullmatch(words := remove_split(name)) or TRUE_LABEL.fullmatch(words))


def is_prediction_name(name: Hashable) -> bool:
    return bool(PREDICTED_LABEL.fullmatch(remove_split(name)))


def is_id_name(name: Hashable) -> bool:
    matches = IDENTIFIER.fullmatch(words := remove_split(name)) or ROW_NAME.fullmatch(words)
    return bool(matches) and not (is_label_name(name) or is_prediction_name(name))


def normalize_text(text: str) -> str:
    """The form in which categories and class names are compared."""
    return re.sub(r"\s+", " ", normalize("NFKC", text.strip())).casefold()
