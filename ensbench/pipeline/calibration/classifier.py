"""One classifier's logits, and which of them may be fitted on, validated on and tested on."""

from functools import cached_property
from math import sqrt

from ensbench.data.logits import LogitFiles, Split
from ensbench.errors import EnsbenchError, blaming
from ensbench.estimators.bnnlr.baseline import limit_sharpening
from ensbench.estimators.bnnlr.calibrator import BNNLRCalibrator
from ensbench.estimators.bnnlr.examples import Examples
from ensbench.scoring.curves import fit_regularized_temperature
from ensbench.scoring.inputs import KIND_WORDS
from ensbench.store.files import check_name
from ensbench.terminal import counted, say

STANDARD_ERRORS = 2.5


class Classifier:
    def __init__(self, files: LogitFiles, kind: str) -> None:
        self.files, self.kind = files, kind
        self.name = " ".join(check_name(name, "the name") for name in files.names)
        self._read: dict[Split, Examples | None] = {}

    def find(self, split: Split) -> Examples | None:
        if split not in self._read:
            self._read[split] = self._checked(split)
        return self._read[split]

    def part(self, split: Split) -> Examples:
        if (examples := self.find(split)) is None:
            raise EnsbenchError(f"{self.files.describe(split)} does not exist")
        return examples

    def _checked(self, split: Split) -> Examples | None:
        if (saved := self.files.read(split)) is None:
            return None
        with blaming(self.files.describe(split)):
            examples = Examples.of(saved.only_member(), saved.labels, self.kind)
            for name, other in ((name, other) for name, other in self._read.items() if other):
                if _describe(examples) != _describe(other):
                    raise EnsbenchError(f"has {_describe(examples)}, but the {name} part has {_describe(other)}")
                # Real data sets do have a few duplicates.
                if (shared := examples.shared_with(other)) >= max(10, 0.05 * min(len(examples), len(other))):
                    raise EnsbenchError(f"shares {shared:,} examples with the {name} part, but they must be apart")
        say(f"{self.name}, {split}: {counted(len(examples), 'example')} × {_describe(examples)}")
        return examples

    @cached_property
    def temperature(self) -> float:
        """Temperature scaling gets the whole validation part, as is usual."""
        logits, labels = self.part("valid").logits, self.part("valid").labels
        return limit_sharpening(fit_regularized_temperature(logits, labels, kind="logits"), logits, labels)

    def for_training(self, form: str, fit_on: str) -> tuple[Examples, Examples]:
        """The examples to fit on, and those to choose M on."""
        valid = self.part("valid")
        if fit_on == "auto" and self.find("train") and not (form == "residual" and self._was_trained_on):
            fit_on = "train"
        if fit_on == "train":
            return self.part("train"), valid
        with blaming(self.files.describe("valid")):
            return valid.parts

    @cached_property
    def _was_trained_on(self) -> bool:
        """A temperature fitted to such examples would make the classifier more overconfident, not less."""
        parts = self.part("train"), self.part("valid")
        errors = [(part.logits.argmax(1) != part.labels).sum() for part in parts]
        train, valid = (count / len(part) for count, part in zip(errors, parts, strict=True))
        pooled = sum(errors) / sum(map(len, parts))
        seen = valid - train > STANDARD_ERRORS * sqrt(pooled * (1 - pooled) * sum(1 / len(part) for part in parts))
        if seen:
            say(
                f"the classifier errs on {train:.1%} of the train part and {valid:.1%} of valid, so it seems to have "
                "been trained on the first. The residual form avoids it, unless --fit_on train"
            )
        return bool(seen)

    def gave(self, fitted_on: str) -> bool:
        """Whether a calibrator with this digest was fitted on our examples."""
        own: tuple[Split, ...] = ("valid", "train")
        return any(part and part.include(fitted_on) for part in map(self.find, own))

    def unseen_by(self, calibrator: BNNLRCalibrator, split: Split) -> Examples:
        """The examples of a part that the calibrator was not fitted on."""
        examples = self.part(split)
        if examples.logits.shape[1] != calibrator.classes:
            raise EnsbenchError(f"{self.name} has {_describe(examples)}, but the calibrator has {calibrator.classes}")
        if split == "valid" and examples.include(calibrator.fitted_on) and examples.digest != calibrator.fitted_on:
            return examples.parts[1]
        if examples.include(calibrator.fitted_on):
            raise EnsbenchError(f"the calibrator was fitted on the {split} part, so that cannot score it")
        return examples


def _describe(examples: Examples) -> str:
    return f"{examples.logits.shape[1]} classes of {KIND_WORDS[examples.style.kind]}"
