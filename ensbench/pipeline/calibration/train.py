"""`ensbench calibrate train`."""

from dataclasses import asdict
from typing import Any

from ensbench.data.logits import LogitFiles
from ensbench.engine.devices import device_name
from ensbench.errors import EnsbenchError
from ensbench.estimators.bnnlr.calibrator import BNNLRCalibrator
from ensbench.estimators.bnnlr.settings import spell
from ensbench.options.calibration import CalibrateTrainOptions
from ensbench.pipeline.calibration.choices import device_for, settle
from ensbench.pipeline.calibration.classifier import Classifier
from ensbench.pipeline.calibration.results import Report, report
from ensbench.pipeline.calibration.run import FINAL, FINISHED, NAN, Run, find_stored_form
from ensbench.terminal import counted, say


def train(options: CalibrateTrainOptions, **given: Any) -> Report | None:
    """The last model's validation scores; nothing in a dry run. `given` are fields of the calibrator's settings."""
    files, device = LogitFiles.find(options.data_dir, options.dataset, options.model_net), device_for(options)
    classifier = Classifier(files, options.kind)
    settings = settle(given, files)
    # A named run is resumed, or reopened, in the form that it was started in.
    if options.folder_name and not given.keys() & {"form", "preset"}:
        settings = settle(given | {"form": find_stored_form(classifier, settings, options, options.folder_name)}, files)
    run = Run(classifier, settings, options, options.folder_name)
    say(f"{run.topology}, fitted on {counted(len(run.examples), 'example')} and validated on {len(run.valid):,} others")
    say("  " + " ".join(f"--{name} {spell(value)}" for name, value in asdict(settings).items() if value is not None))
    say(f"  device: {device_name(device)}")
    if options.dry_run:
        return None
    if run.status == FINISHED:
        say("  already trained")
    if not run.train(device):
        raise EnsbenchError(f"{run.folder}: another process is training this run")
    if run.status == NAN:
        raise EnsbenchError(f"{run.folder}: training went to {run.describe()}. Lower --lr")
    say(f"  the calibrator is {run.folder / FINAL}")
    calibrator = BNNLRCalibrator.load(run.folder / FINAL, device=device)
    return report(calibrator, run.folder / FINAL, classifier, "valid", run.valid, run.folder)
