"""`ensbench calibrate predict`."""

from pathlib import Path
from typing import Any

import pandas as pd

from ensbench.data.logits import LogitFiles
from ensbench.data.predictions import read_predictions
from ensbench.errors import EnsbenchError, blaming
from ensbench.estimators.bnnlr.calibrator import NAME, BNNLRCalibrator
from ensbench.options.calibration import PredictOptions
from ensbench.pipeline.calibration.choices import device_for
from ensbench.pipeline.calibration.classifier import Classifier
from ensbench.pipeline.calibration.results import Report, report, stem_of
from ensbench.pipeline.calibration.run import FINAL, runs_folder
from ensbench.store.cache import save_array
from ensbench.store.estimators import open_estimator
from ensbench.store.files import write_text
from ensbench.terminal import say

MOST_RUNS_NAMED = 5


def predict(options: PredictOptions, **remembered: Any) -> Report:
    files = LogitFiles.find(options.data_dir, options.dataset, options.model_net)
    classifier = Classifier(files, options.kind)
    if options.model_dir:
        path = _model_file(options.model_dir)
    else:
        path = _model_file(runs_folder(options.models_dir, classifier), classifier)
    calibrator, out = _load(path, options, remembered), options.out or path.parent
    examples = classifier.unseen_by(calibrator, options.valid_test)
    if options.valid_test == "valid":
        curve = calibrator.choose_samples(examples.logits, examples.labels, options.MCsamples, kind="logits")
        table = pd.DataFrame({"M": range(1, len(curve) + 1), "ece": curve})
        stem = stem_of(path, [examples.digest], *files.names, f"search{len(curve)}")
        file = write_text(out / f"{stem}.csv", table.to_csv(index=False))
        say(f"the best M of up to {len(curve):,} is {calibrator.n_samples}; the ECE of each is in {file}")
    elif options.MCsamples:
        calibrator.n_samples = options.MCsamples
    elif calibrator.n_samples is None:
        valid = classifier.unseen_by(calibrator, "valid")
        calibrator.choose_samples(valid.logits, valid.labels, kind="logits")
    return report(calibrator, path, classifier, options.valid_test, examples, out)


def apply(options: PredictOptions, **remembered: Any) -> Path:
    """Write the probabilities for `--logits`."""
    if not (options.logits and options.model_dir) or options.data_dir or options.dataset or options.json:
        raise EnsbenchError("--logits needs --model_dir, and takes no --data_dir, --dataset or --json")
    path = _model_file(options.model_dir)
    calibrator, saved = _load(path, options, remembered), read_predictions(options.logits)
    with blaming(options.logits):
        probabilities = calibrator.predict(saved.only_member(), options.MCsamples, kind=options.kind)
    words = (Path(options.logits).stem, saved.key, f"M{options.MCsamples or calibrator.n_samples}")
    return save_array(options.out or path.parent, stem_of(path, probabilities, *words), probabilities)


def _model_file(path: Path, classifier: Classifier | None = None) -> Path:
    """The file itself, or the last model of a folder's only run; with a classifier, of its only run on those logits."""
    if not path.exists():
        raise EnsbenchError(f"{path}: no such file or folder. Run `ensbench calibrate train`, or see --model_dir")
    if not path.is_dir():
        return path
    found = [file for file in sorted(path.rglob(FINAL)) if classifier is None or classifier.gave(_fitted_on(file))]
    if len(found) > 1:
        names = ", ".join(str(file.parent) for file in found[:MOST_RUNS_NAMED]) + " …" * (len(found) > MOST_RUNS_NAMED)
        raise EnsbenchError(f"{path} holds {len(found)} runs; give one of them as --model_dir: {names}")
    if not found:
        which = " of these logits" if classifier else ""
        raise EnsbenchError(f"{path} holds no finished run{which}: train or resume one, or give a .bnn as --model_dir")
    return found[0]


def _fitted_on(path: Path) -> str:
    with open_estimator(path, NAME) as state:
        return state["fitted_on"]


def _load(path: Path, options: PredictOptions, remembered: dict[str, Any]) -> BNNLRCalibrator:
    if options.out and options.out.suffix.lower() in (".npy", ".csv", ".png"):
        raise EnsbenchError(f"--out is a folder, and not a file such as {options.out}")
    calibrator = BNNLRCalibrator.load(path, device=device_for(options))
    for name, value in remembered.items():
        own = getattr(calibrator.settings, name)
        if value != own and (name != "layer_dim" or own):
            raise EnsbenchError(f"{path}: has {name} {own}, not {value}. It remembers that, so leave --{name} out")
    say(f"{path}: {calibrator.settings.form} form, {'-'.join(map(str, calibrator.topology))}")
    return calibrator
