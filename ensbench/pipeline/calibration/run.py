"""One training run in its folder: claim it, resume it, and save and validate its models."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ensbench.errors import EnsbenchError, NotFinite, blaming, reading
from ensbench.estimators.bnnlr.calibrator import NAME, BNNLRCalibrator
from ensbench.estimators.bnnlr.settings import Settings
from ensbench.estimators.bnnlr.training import Training
from ensbench.hashing import digest
from ensbench.options.calibration import RunOptions
from ensbench.pipeline.calibration.classifier import Classifier
from ensbench.pipeline.calibration.results import scores_of
from ensbench.store.estimators import FORMAT_VERSION, open_estimator, save_estimator
from ensbench.store.files import check_format, check_name, write_text
from ensbench.store.locks import claim_any
from ensbench.terminal import progress, say

RECORD, FINAL, RESUME = "run.json", "final.bnn", "unfinished.bnn"
NOT_STARTED, UNFINISHED, FINISHED, NAN = "not started", "unfinished", "finished", "NaN"


def runs_folder(models_dir: Path, classifier: Classifier) -> Path:
    return models_dir.joinpath("bnnlr", *classifier.files.names)


def _format_topology(classifier: Classifier, settings: Settings) -> str:
    return "-".join(map(str, settings.topology(classifier.part("valid").logits.shape[1])))


def _format_run_name(classifier: Classifier, settings: Settings, directory_name: str) -> str:
    """Return the run's path relative to `runs_folder`."""
    parent_name = _format_topology(classifier, settings) + "-learnt-prior" * settings.prior_is_learnable
    return f"{parent_name}/{check_name(directory_name.rstrip('/'), '--folder_name')}"


def find_stored_form(classifier: Classifier, settings: Settings, options: RunOptions, directory_name: str) -> str:
    """Return the form of the run in `directory_name`, or `settings.form` if there is no such run."""
    path = runs_folder(options.models_dir, classifier) / _format_run_name(classifier, settings, directory_name) / RECORD
    if not path.exists():
        return settings.form
    with reading(path, "a run's record"):
        record = json.loads(path.read_bytes())
        check_format(record["format_version"], FORMAT_VERSION)
        return record["identity"]["form"]


class Run:
    def __init__(self, classifier: Classifier, settings: Settings, options: RunOptions, name: str | None) -> None:
        self.settings, self.options = settings, options
        self.examples, self.valid = classifier.for_training(settings.form, options.fit_on)
        chosen = asdict(settings) | {"save_model_every": options.save_model_every}
        # As it reads back from JSON.
        self.identity = json.loads(json.dumps(chosen | {"logits": digest(self.examples.digest, self.valid.digest)}))
        self.topology = _format_topology(classifier, settings)
        automatic = f"{settings.form}-{digest(self.identity)[:8]}"
        self.name = _format_run_name(classifier, settings, automatic if name is None else name)
        self.folder = runs_folder(options.models_dir, classifier) / self.name
        self.refresh()

    def refresh(self) -> None:
        """Read the record, whose `models` has each saved one's epoch, file, M and validation scores."""
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "identity": self.identity}
        self.record |= {"status": NOT_STARTED, "epoch": 0, "models": []}
        if not (self.folder / RECORD).exists():
            if any(self.folder.glob("*.bnn")) and not (self.folder / RECORD).exists():  # a launch may just have begun
                raise EnsbenchError(f"{self.folder} holds calibrators but no {RECORD}: move them, or use another name")
            return
        with reading(self.folder / RECORD, "a run's record"):
            saved = json.loads((self.folder / RECORD).read_bytes())
            check_format(saved["format_version"], FORMAT_VERSION)
            differing = [key for key, value in saved["identity"].items() if self.identity.get(key) != value]
            saved["models"] = [model for model in saved["models"] if (self.folder / model["file"]).exists()]
        if differing:
            raise EnsbenchError(f"{self.folder} holds a run with other {', '.join(differing)}: change --folder_name")
        if saved["status"] != FINISHED or (self.folder / FINAL).exists():
            self.record = saved

    @property
    def status(self) -> str:
        return self.record["status"]

    def describe(self) -> str:
        if self.status == UNFINISHED:
            return f"unfinished, saved at epoch {self.record['epoch']} of {self.settings.last_epoch}"
        return f"NaN in epoch {self.record['epoch']}" if self.status == NAN else self.status

    def train(self, device: torch.device) -> bool:
        """Take it to its end or to NaN. False if another process is doing so."""
        if self.status in (FINISHED, NAN):
            return True
        with claim_any([self.folder / ".lock"]) as claimed:
            self.refresh()
            if claimed and self.status not in (FINISHED, NAN):
                self._train(BNNLRCalibrator(device=device, **asdict(self.settings)))
            return claimed

    def _train(self, calibrator: BNNLRCalibrator) -> None:
        training, last = calibrator.start(self.examples), self.settings.last_epoch
        if self.status == UNFINISHED and (self.folder / RESUME).exists():
            self._resume(training)
        epoch, keep_every = len(training.history), self.options.save_model_every
        self._note(UNFINISHED, epoch, models=[model for model in self.record["models"] if model["epoch"] <= epoch])
        try:
            with progress(self.name, last, epoch) as advance:
                for _ in range(epoch, last):
                    epoch += 1
                    training.train_epoch()
                    advance(1)
                    names = [f"epoch{epoch}.bnn"] if keep_every and epoch % keep_every == 0 else []
                    if names := names + [FINAL] * (epoch == last):
                        self._keep(calibrator, names)
                    if epoch < last and epoch % (keep_every or self.options.save_after) == 0:
                        self._save_to_resume(calibrator, training)
            status = FINISHED
        except NotFinite:
            status = NAN
        self._note(status, epoch, training.history)
        (self.folder / RESUME).unlink(missing_ok=True)

    def _resume(self, training: Training) -> None:
        advice = f"{self.name} cannot resume, and starts again once this file is deleted"
        with blaming(advice), open_estimator(self.folder / RESUME, NAME) as state:
            training.form.load_state_dict(state["state_dict"])
            training.optimizer.load_state_dict(state["optimizer"])
            training.history += state["history"]
        say(f"{self.name}: resuming after epoch {len(training.history)}")

    def _keep(self, calibrator: BNNLRCalibrator, names: list[str]) -> None:
        valid = self.valid
        if self.settings.n_samples is None:
            calibrator.choose_samples(valid.logits, valid.labels, kind="logits")
        scores = scores_of(calibrator.predict(valid.logits, kind="logits"), valid, "probs")
        for name in names:
            calibrator.save(self.folder / name)
        model = {"epoch": len(calibrator.history), "file": names[-1], "M": calibrator.n_samples, "valid": scores}
        self.record["models"].append(model)

    def _save_to_resume(self, calibrator: BNNLRCalibrator, training: Training) -> None:
        self._note(UNFINISHED, len(training.history), training.history)  # first, so that it lists every earlier model
        save_estimator(self.folder / RESUME, NAME, calibrator.state() | {"optimizer": training.optimizer.state_dict()})

    def _note(self, status: str, epoch: int, history: list | None = None, **more: Any) -> None:
        if history:
            write_text(self.folder / "history.csv", pd.DataFrame(history).to_csv(index=False))
        self.record |= {"status": status, "epoch": epoch, **more}
        write_text(self.folder / RECORD, json.dumps(self.record, indent=1))
