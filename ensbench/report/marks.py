"""Marks: what a reader must know of a log's figures, as a symbol on each figure and a footnote under each table."""

from collections.abc import Iterable

from ensbench.report.entries import Entry, printable
from ensbench.scoring.metrics import HIGHEST, LOWEST

SYMBOLS = "†‡§¶"
OLD_SCORING = (
    "Not scored as ensbench 0.7 or later does: the temperature is unregularized, and calibrated ece is measured on "
    "halves, which biases it upward. Evaluate it again."
)
OVERFITTED_TEMPERATURE = (
    "Its unregularized temperature hit its bound or overfitted at some size, which spoils calibrated figures and any "
    "DEE from them. Evaluate it again."
)
TEMPERATURE_AT_BOUND = f"Its temperature hit a bound ({LOWEST:g} or {HIGHEST:g}), so its calibration is incomplete."
WEAK_BASELINE = (
    "The baseline's single network is clearly worse than this method's, so its DEE also counts a better network, and "
    "not only ensembling. Check that the baseline was trained as long and as well."
)
MAX_CALIBRATION_LOSS = 0.05  # in ll; a greater loss reveals an overfitted temperature in a log without details


def has_mixed_scoring(entries: Iterable[Entry]) -> bool:
    return len({entry.has_old_scoring for entry in entries if not entry.regression}) > 1


def get_log_marks(entry: Entry, *, mixed_scoring: bool) -> list[str]:
    """The footnotes on all of the entry's figures. `mixed_scoring` is `has_mixed_scoring` of the whole table."""
    caveats = entry.log.details.get("caveats") or {}
    marks = [printable(str(sentence)) for sentence in caveats.values()]
    at_bound = any(record.get("folds_at_bound") for record in entry.records)
    if not entry.has_old_scoring:
        return marks + [TEMPERATURE_AT_BOUND] * at_bound
    losses = entry.scores("ll", calibrated=False)["mean"] - entry.scores("ll")["mean"]
    overfitted = at_bound or bool((losses > MAX_CALIBRATION_LOSS).any())
    return marks + [OVERFITTED_TEMPERATURE] * overfitted + [OLD_SCORING] * mixed_scoring


def get_dee_marks(entry: Entry, baseline: Entry, *, mixed_scoring: bool, plain: Entry | None = None) -> list[str]:
    """The footnotes on the entry's DEE: its own, and those due to its baseline.

    `plain` is the same experiment without augmentation, which shows how good its single network is.
    """
    marks = get_log_marks(entry, mixed_scoring=mixed_scoring)
    baseline_marks = get_log_marks(baseline, mixed_scoring=mixed_scoring)
    marks += [f"Baseline: {mark}" for mark in baseline_marks if entry.log.name != baseline.log.name]
    return marks + [WEAK_BASELINE] * (plain or entry).has_better_network(baseline)


class Footnotes:
    """Assigns each distinct mark of one table or figure a symbol, in order of appearance."""

    def __init__(self) -> None:
        self._symbols: dict[str, str] = {}

    def add_marks(self, text: str, marks: Iterable[str]) -> str:
        """`text` followed by the symbols of `marks`. Empty text stays empty."""
        return " ".join([text, *map(self._get_symbol, marks)]) if text else ""

    def _get_symbol(self, mark: str) -> str:
        cycle, index = divmod(len(self._symbols), len(SYMBOLS))
        return self._symbols.setdefault(mark, SYMBOLS[index] * (cycle + 1))

    def get_lines(self) -> list[str]:
        return [f"{symbol} {mark}" for mark, symbol in self._symbols.items()]
