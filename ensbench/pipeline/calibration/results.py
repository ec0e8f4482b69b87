"""A calibrator's predictions and scores, always beside the uncalibrated and the temperature-scaled ones."""

import warnings
from dataclasses import dataclass
from math import sqrt
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ensbench.data.logits import Split
from ensbench.estimators.bnnlr.calibrator import BNNLRCalibrator
from ensbench.estimators.bnnlr.examples import Examples
from ensbench.hashing import digest, file_digest
from ensbench.pipeline.calibration.classifier import Classifier
from ensbench.report.canvas import save_figure
from ensbench.report.diagrams import reliability_figure
from ensbench.scoring.curves import compute_metrics
from ensbench.scoring.reliability import reliability
from ensbench.store.cache import save_array
from ensbench.store.files import write_text
from ensbench.terminal import counted, say

SHOWN = ("acc", "ll", "brier", "ece")
UNCALIBRATED, SCALED, BNNLR = "uncalibrated", "temperature", "bnnlr"
MAX_ACCURACY_LOSS, STANDARD_ERROR_COUNT = 0.02, 2


@dataclass(frozen=True)
class Report:
    title: str
    scores: pd.DataFrame  # `method`, `M`, the metrics and, for a calibrator of other logits, `caveat`


def scores_of(predictions: np.ndarray, examples: Examples, kind: str) -> dict[str, float]:
    metrics = compute_metrics(predictions, examples.labels, kind=kind)
    return {name: metrics[name] for name in SHOWN}


def baselines(classifier: Classifier, examples: Examples) -> dict[str, np.ndarray]:
    """The logits that a calibrator stands beside."""
    logits = examples.logits.astype(np.float64)
    return {UNCALIBRATED: logits, SCALED: logits / classifier.temperature}


def stem_of(model: Path, inputs: np.ndarray | list[str], *words: str | None) -> str:
    """It ends in a digest of the model and `inputs`, an array or digests, so that a result never replaces another."""
    return "-".join([model.stem, *filter(None, words), digest(file_digest(model), inputs)[:6]])


def report(
    calibrator: BNNLRCalibrator, model: Path, classifier: Classifier, split: Split, examples: Examples, out: Path
) -> Report:
    """Writes the scores, the reliability diagram and the probabilities to `out`."""
    samples, probabilities = calibrator.n_samples, calibrator.predict(examples.logits, kind="logits")
    rows, bins = [], []
    for method, logits in baselines(classifier, examples).items():
        rows.append({"method": method, "M": None, **scores_of(logits, examples, "logits")})
        bins.append(reliability(torch.from_numpy(logits).softmax(1).numpy(), examples.labels))
    rows.append({"method": BNNLR, "M": samples, **scores_of(probabilities, examples, "probs")})
    bins.append(reliability(probabilities, examples.labels))
    scores = pd.DataFrame(rows).astype({"M": "Int64"})
    _warn_of_accuracy_loss(calibrator, probabilities, examples)

    title = f"{classifier.name}, {counted(len(examples), f'{split} example')}"
    if not classifier.gave(calibrator.fitted_on):
        caveat = "fitted on other logits"
        title, scores["caveat"] = f"{title}; BNNLR was {caveat}", [""] * (len(scores) - 1) + [caveat]
    names = [UNCALIBRATED, f"temperature scaling, T = {classifier.temperature:.3g}", f"BNNLR, M = {samples}"]
    legend = (f"{name}: ECE {ece:.4f}" for name, ece in zip(names, scores["ece"], strict=True))
    input_digests = [examples.digest, classifier.part("valid").digest]  # the latter determines the temperature row
    stem = stem_of(model, input_digests, *classifier.files.names, split, f"M{samples}")
    save_figure(reliability_figure(dict(zip(legend, bins, strict=True)), title), out / f"{stem}.png")
    write_text(out / f"{stem}.csv", scores.to_csv(index=False))
    save_array(out, stem, probabilities)
    say(f"wrote {out / stem}.png, .csv and .npy")
    return Report(title, scores)


def _warn_of_accuracy_loss(calibrator: BNNLRCalibrator, probabilities: np.ndarray, examples: Examples) -> None:
    """Warn of a loss that is both large and significant by McNemar's test, which a few examples cannot cause."""
    is_correct, was_correct = (values.argmax(1) == examples.labels for values in (probabilities, examples.logits))
    added_error_count, changed_count = was_correct.sum() - is_correct.sum(), (was_correct != is_correct).sum()
    if added_error_count > max(MAX_ACCURACY_LOSS * len(examples), STANDARD_ERROR_COUNT * sqrt(changed_count)):
        settings = calibrator.settings
        warnings.warn(
            f"the calibrator lowers accuracy from {was_correct.mean():.4f} to {is_correct.mean():.4f} "
            f"(form={settings.form}, epochs={settings.last_epoch}, dkl_scale_factor={settings.dkl_scale_factor:g}). "
            "Compare it with the default settings",
            stacklevel=2,
        )
