"""The calibrator that users hold."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ensbench.engine.devices import find_device
from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError, NotFitted, blaming
from ensbench.estimators.bnnlr import sampling
from ensbench.estimators.bnnlr.examples import Examples, Style
from ensbench.estimators.bnnlr.forms import FORMS, Form, Residual
from ensbench.estimators.bnnlr.settings import FEWEST_SAMPLES, Settings, checked
from ensbench.estimators.bnnlr.training import History, Training
from ensbench.hashing import derive_seed
from ensbench.store.estimators import open_estimator, save_estimator

NAME = "BNNLRCalibrator"


class BNNLRCalibrator:
    """Calibrates a classifier's logits with a Bayesian network (Maroñas, Paredes and Ramos 2020).

        probabilities = BNNLRCalibrator().fit(held_out_logits, held_out_labels).predict(new_logits)

    The default form corrects the temperature-scaled logits; `form="plain"` and `preset=` give the paper's.
    The other keywords are the flags of `ensbench calibrate train`, which docs/calibration.md lists.
    """

    def __init__(self, *, device: str | torch.device = "cpu", **settings: Any) -> None:
        self.settings, self.device = Settings.resolve(**settings), find_device(str(device))
        self.n_samples = self.settings.n_samples
        self.history: History = []
        self.classes = 0
        self.fitted_on = ""  # a digest of the examples
        self._style = Style("logits", one_column=False)
        self._form: Form | None = None

    @property
    def form(self) -> Form:
        if self._form is None:
            raise NotFitted("the calibrator has not been fitted: call fit, or BNNLRCalibrator.load")
        return self._form

    @property
    def topology(self) -> tuple[int, ...]:
        return self.settings.topology(self.classes)

    @property
    def temperature(self) -> float | None:
        """The residual form's T."""
        return self.form.temperature.item() if isinstance(self.form, Residual) else None

    @torch.inference_mode(False)
    def fit(
        self, logits: Any, labels: Any, valid_logits: Any = None, valid_labels: Any = None, *, kind: str | None = None
    ) -> Self:
        """Train anew, on examples that the classifier was not trained on, and choose M.

        Without validation examples or a fixed `n_samples`, it trains on 80% of these and chooses M on the rest.
        """
        examples, valid = Examples.of(logits, labels, kind), None
        if (valid_logits is None) != (valid_labels is None):
            raise EnsbenchError("give both valid_logits and valid_labels, or neither")
        if valid_logits is not None:
            with blaming("validation examples"):
                valid = Examples.of(examples.style.read(valid_logits, kind)[0], valid_labels, "logits")
                _check_classes(valid.logits, examples.logits.shape[1])
        elif self.settings.n_samples is None:
            examples, valid = examples.parts
        fresh = type(self)(device=self.device, **asdict(self.settings))  # so that a failure leaves this one whole
        with self._float32():
            training = fresh.start(examples)
            for _ in range(self.settings.last_epoch):
                training.train_epoch()
        if valid is not None and fresh.n_samples is None:
            fresh.choose_samples(valid.logits, valid.labels, kind="logits")
        vars(self).update(vars(fresh))
        return self

    def start(self, examples: Examples) -> Training:
        """An untrained network, and its training, for a caller that acts between epochs."""
        self.classes, self.fitted_on, self.history = examples.logits.shape[1], examples.digest, []
        self._style = examples.style
        self._build().adapt(examples)
        return Training(self.form, self.settings, examples, self.history)

    def _build(self) -> Form:
        with seeded(self.device, derive_seed(self.settings.seed, "start")):
            self._form = FORMS[self.settings.form](self.classes, self.settings).to(self.device)
        return self._form

    def choose_samples(
        self, logits: Any, labels: Any, max_samples: int | None = None, *, kind: str | None = None
    ) -> np.ndarray:
        """Set `n_samples` to the M with the lowest ECE on these examples. Returns the ECE of each M from 1."""
        most = self.settings.max_samples if max_samples is None else checked("max_samples", max_samples)
        examples = Examples.of(self._logits(logits, kind), labels, "logits")
        with self._float32():
            curve = sampling.ece_curve(self.form, examples.logits, examples.labels, most, self.settings.seed)
        fewest = min(FEWEST_SAMPLES[self.settings.form], most)
        self.n_samples = fewest + int(curve[fewest - 1 :].argmin())
        return curve

    def predict(self, logits: Any, n_samples: int | None = None, *, kind: str | None = None) -> np.ndarray:
        """Probabilities [examples, classes], in float64: the mean over the first `n_samples` draws, by default M."""
        array, samples = self._logits(logits, kind), self.n_samples if n_samples is None else n_samples
        if samples is None:
            raise EnsbenchError("M has not been chosen: give n_samples, or call choose_samples")
        with self._float32():
            return sampling.mean_probabilities(self.form, array, checked("n_samples", samples), self.settings.seed)

    def _logits(self, predictions: Any, kind: str | None) -> np.ndarray:
        form = self.form
        logits, found = self._style.read(predictions, kind)
        _check_classes(logits, self.classes)
        form.check(logits, found)
        return logits

    def _float32(self) -> AbstractContextManager:
        """A caller's autocast would keep using the first step's weights."""
        return torch.autocast(self.device.type, enabled=False)

    def state(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.settings),
            "classes": self.classes,
            "state_dict": {key: value.cpu() for key, value in self.form.state_dict().items()},
            "n_samples": self.n_samples and checked("n_samples", self.n_samples),
            "history": self.history,
            "fitted_on": self.fitted_on,
            "style": asdict(self._style),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], device: str | torch.device) -> Self:
        calibrator = cls(device=device)
        calibrator.settings, calibrator.classes = Settings(**state["settings"]), state["classes"]
        calibrator.n_samples, calibrator.history = state["n_samples"], state["history"]
        calibrator.fitted_on, calibrator._style = state["fitted_on"], Style(**state["style"])
        calibrator._build().load_state_dict(state["state_dict"])
        return calibrator

    def save(self, path: Path | str) -> None:
        """One file, with the topology and M, and without the examples."""
        save_estimator(path, NAME, self.state())

    @classmethod
    def load(cls, path: Path | str, *, device: str | torch.device = "cpu") -> Self:
        chosen = find_device(str(device))
        with open_estimator(path, NAME) as state:
            return cls.from_state(state, chosen)

    def __repr__(self) -> str:
        fitted = f"{'-'.join(map(str, self.topology))}, M = {self.n_samples}" if self._form else "not fitted"
        return f"<{NAME}: {self.settings.form}, {fitted}>"


def _check_classes(logits: np.ndarray, classes: int) -> None:
    if logits.shape[1] != classes:
        raise EnsbenchError(f"the predictions have {logits.shape[1]} classes, but the calibrator has {classes}")
