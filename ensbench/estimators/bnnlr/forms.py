"""The two forms: what the network is shown of the logits z, and how its outputs become new logits.

Everything here has the examples last: logits are [classes, examples], and outputs [draws, outputs, examples].
"""

import warnings
from abc import ABC, abstractmethod
from math import log, sqrt
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensbench.errors import EnsbenchError, TemperatureBoundWarning
from ensbench.estimators.bnnlr.baseline import compute_smoothing, fit_temperature_and_offsets
from ensbench.estimators.bnnlr.examples import Examples
from ensbench.estimators.bnnlr.settings import Settings
from ensbench.nets.bayes_mlp import BayesMLP, Draws, run_draws
from ensbench.nets.mlp import count_weights
from ensbench.scoring.inputs import LOG_ZERO, ZERO_COUNTS_AS, Kind

INITIAL_LOG_SIGMA = -4.0
MIN_MEAN_CLASS_SIZE = 10  # in a smaller set, classes are missing by chance
Encoded = tuple[Tensor, ...]  # the network's inputs, and then whatever `decode` needs


class Form(nn.Module, ABC):
    kl_per_example: ClassVar[bool]

    def __init__(self, widths: tuple[int, ...], settings: Settings) -> None:
        super().__init__()
        self.size = count_weights(widths)
        self.network = BayesMLP(widths, INITIAL_LOG_SIGMA, settings.prior_sigma, settings.prior_is_learnable)

    @property
    def device(self) -> torch.device:
        return self.network.layers[0].weight.device

    @abstractmethod
    def adapt(self, examples: Examples) -> None:
        """Fit whatever comes before the network."""

    @abstractmethod
    def encode(self, logits: Tensor) -> Encoded: ...

    def decode(self, outputs: Tensor, encoded: Encoded) -> Tensor:
        return outputs

    def compute_cross_entropy(self, outputs: Tensor, encoded: Encoded, labels: Tensor) -> Tensor:
        """Return the mean training loss of `outputs` [draws, outputs, examples] for `labels` [examples]."""
        return F.cross_entropy(self.decode(outputs, encoded), labels.expand(len(outputs), -1))

    def check(self, logits: np.ndarray, kind: Kind) -> None:
        """Refuse logits that it would give wrong answers for."""

    def columns(self, logits: np.ndarray) -> Tensor:
        """From [examples, classes]."""
        return torch.from_numpy(np.array(logits.T, order="C")).to(self.device)

    def new_logits(self, draws: Draws, encoded: Encoded) -> Tensor:
        return self.decode(run_draws(draws, encoded[0]), encoded)


class Plain(Form):
    """BNN(z)."""

    kl_per_example = False
    takes_log_probs: Tensor

    def __init__(self, classes: int, settings: Settings) -> None:
        super().__init__(settings.topology(classes), settings)
        self.register_buffer("takes_log_probs", torch.tensor(False))

    def adapt(self, examples: Examples) -> None:
        _warn_of_missing_classes(examples.labels, examples.logits.shape[1])
        # Where a row's offset tells nothing, it is taken off, and then any kind of prediction will do.
        self.takes_log_probs.fill_(
            _are_log_probs(examples.logits, examples.style.kind) or not examples.logits[:, 0].any()
        )

    def check(self, logits: np.ndarray, kind: Kind) -> None:
        if not self.takes_log_probs and _are_log_probs(logits, kind):
            raise EnsbenchError("the plain form was fitted on raw logits, but these are probabilities or their logs")

    def encode(self, logits: Tensor) -> Encoded:
        logits = _without_zeros(logits)
        return ((logits.log_softmax(0) if self.takes_log_probs else logits).float(),)


class Residual(Form):
    """z/T + r/4 + tanh(a/2) · low + tanh(b/2) · high,  where (r, a, b) = BNN(z/T and its top three, standardised).

    low + high = log softmax(z/T), split at a knee, so a and b are an example's own temperatures for its unlikely and
    its likely classes. They keep the classes' order, and all classes share them. r corrects each class.
    """

    kl_per_example = True
    temperature: Tensor
    mean: Tensor
    scale: Tensor
    # For training only, so `adapt` sets them and the state_dict omits them.
    class_offsets: Tensor
    smoothing: float
    TOP, KNEE, BY_CLASS, WIDEST_GAP, LEAST_SCALE = 3, -4.0, 0.25, 30.0, 0.5

    def __init__(self, classes: int, settings: Settings) -> None:
        self.classes, self.top = classes, min(self.TOP, classes)
        super().__init__((classes + self.top, *settings.topology(classes)[1:-1], classes + 2), settings)
        nn.init.zeros_(self.network.layers[-1].weight)  # so that training starts from temperature scaling
        self.register_buffer("temperature", torch.ones((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(classes + self.top, 1, dtype=torch.float32))
        self.register_buffer("scale", torch.ones_like(self.mean))

    def adapt(self, examples: Examples) -> None:
        temperature, class_offsets = fit_temperature_and_offsets(examples.logits, examples.labels)
        self.temperature.fill_(temperature)
        self.class_offsets = self.columns(class_offsets[None]).float()
        self.smoothing = compute_smoothing(examples.logits, examples.labels)
        if self.smoothing == 1:
            warnings.warn(
                f"the classifier is right on all {len(examples):,} examples, so the calibrator will not raise its "
                "confidence. Calibrate on more examples, which the classifier was not trained on",
                TemperatureBoundWarning,
                stacklevel=2,
            )
        features = self.encode(self.columns(examples.logits))[0]
        deviation, self.mean = torch.std_mean(features, 1, correction=0, keepdim=True)
        self.scale = deviation.clamp(min=self.LEAST_SCALE)
        # Or the prior's noise in a hidden unit would grow with the classes, and drown what they share.
        self.scale[: self.classes] *= sqrt(max(self.classes / 10, 1))

    def encode(self, logits: Tensor) -> Encoded:
        logits = _without_zeros(logits)
        log_probs = (logits.log_softmax(0).float() / self.temperature).log_softmax(0)
        bounded = log_probs.clamp(min=-self.WIDEST_GAP)  # a masked class must not drag the mean
        centred, high = bounded - bounded.mean(0), F.softplus(bounded - self.KNEE)
        features = torch.cat([centred, centred.topk(self.top, 0).values]).sub_(self.mean).div_(self.scale)
        return features, log_probs, bounded - high, high

    def decode(self, outputs: Tensor, encoded: Encoded) -> Tensor:
        _, log_probs, low, high = encoded
        by_class, shared = outputs.split([self.classes, 2], 1)
        of_low, of_high = (shared / 2).tanh().split(1, 1)
        return log_probs.add(by_class, alpha=self.BY_CLASS).addcmul_(of_low, low).addcmul_(of_high, high)

    def compute_cross_entropy(self, outputs: Tensor, encoded: Encoded, labels: Tensor) -> Tensor:
        """Add `class_offsets` to the logits, and smooth the labels toward the temperature-scaled probabilities."""
        targets = (encoded[1] + self.class_offsets).softmax(0).mul_(self.smoothing)
        targets.scatter_add_(0, labels[None], targets.new_full((1, len(labels)), 1 - self.smoothing))
        return F.cross_entropy(self.decode(outputs, encoded) + self.class_offsets, targets.expand(len(outputs), -1, -1))


FORMS: dict[str, type[Plain | Residual]] = {"plain": Plain, "residual": Residual}


def _warn_of_missing_classes(labels: np.ndarray, class_count: int) -> None:
    missing_classes = np.setdiff1d(np.arange(class_count), labels)
    if len(missing_classes) and len(labels) >= MIN_MEAN_CLASS_SIZE * class_count:
        warnings.warn(
            f"no example has the label {missing_classes[0]} ({len(missing_classes)} of {class_count} are missing), "
            "and form='plain' predicts only the classes that it is fitted on. Use form='residual'",
            stacklevel=2,
        )


def _without_zeros(logits: Tensor) -> Tensor:
    """A probability of 0 counts as it does in scoring."""
    return torch.where(logits < LOG_ZERO / 2, logits.amax(0) + log(ZERO_COUNTS_AS), logits)


def _are_log_probs(logits: np.ndarray, kind: Kind) -> bool:
    tolerance = 0.02 if len(logits) >= 4 else 1e-6  # for half precision, once chance cannot meet it
    return kind == "probs" or bool(abs(np.logaddexp.reduce(logits[:1000], 1)).max() < tolerance)
