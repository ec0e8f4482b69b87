"""How targets depend on a network's outputs. Each gives every example's negative log-likelihood."""

from math import log, pi, prod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensbench.errors import EnsbenchError, checked_number
from ensbench.scoring.inputs import as_labels

LOG_ROOT_TWO_PI = log(2 * pi) / 2


class GaussianLikelihood(nn.Module):
    """Gaussian noise, with a σ for each output. It is learnt unless `learn` is False.

    Without a `sigma`, it starts at the size of the untrained network's errors, whatever the targets' units.
    """

    def __init__(self, sigma: float | None = None, *, learn: bool = True) -> None:
        super().__init__()
        if sigma is None and not learn:
            raise EnsbenchError("a noise that is not learnt needs a sigma")
        self.started = sigma is not None
        start = 1.0 if sigma is None else checked_number("the noise's sigma", sigma, float, 1e-12)
        self.log_sigma = nn.Parameter(torch.tensor([log(start)], dtype=torch.float64), requires_grad=bool(learn))

    @property
    def sigma(self) -> Tensor:
        """[outputs]."""
        return self.log_sigma.detach().exp()

    def start(self, outputs: Tensor, targets: Tensor) -> None:
        """Take the outputs' width, type and device."""
        errors = (outputs - shaped_like(outputs, targets)).square().mean(0).sqrt()
        values = self.log_sigma.expand_as(errors) if self.started else errors.clamp(min=1e-3).log()
        self.log_sigma.data, self.started = values.detach().to(outputs, copy=True), True

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = (outputs - shaped_like(outputs, targets)) * (-self.log_sigma).exp()
        return errors.square().sum(1) / 2 + (self.log_sigma + LOG_ROOT_TWO_PI).sum()


class Categorical(nn.Module):
    """The softmax of logits [examples, classes, …], with class indices or class probabilities as targets."""

    def start(self, outputs: Tensor, targets: Tensor) -> None:
        if outputs.shape[1] < 2:
            raise EnsbenchError("classification needs a model with one logit for each of at least two classes")
        if targets.numel() != outputs.numel():
            labels = targets if outputs.ndim == 2 else targets.flatten()
            as_labels(labels, outputs[:, 0].numel(), outputs.shape[1])
            return
        probabilities = align_class_targets(outputs, targets)
        if probabilities.min() < 0 or (probabilities.sum(1) - 1).abs().max() > 0.01:
            raise EnsbenchError(
                "targets with one column per class must be one-hot or probabilities that sum to 1: "
                "for multi-label targets, use VariationalEnsemble with nn.BCEWithLogitsLoss()"
            )

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        try:
            losses = F.cross_entropy(outputs, align_class_targets(outputs, targets), reduction="none")
        except IndexError as problem:
            raise EnsbenchError(f"a label is out of range: the model has {outputs.shape[1]} classes") from problem
        return losses if losses.ndim == 1 else losses.flatten(1).sum(1)


CLASSIFYING = (Categorical, nn.CrossEntropyLoss, nn.NLLLoss)


def align_class_targets(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return `targets` as torch's losses take them: probabilities in the shape of `outputs`, or class indices."""
    if targets.numel() == outputs.numel() and outputs.shape[1] > 1:
        return targets.reshape(outputs.shape).to(outputs.dtype)
    shape = (len(outputs), *outputs.shape[2:])
    if targets.numel() != prod(shape):
        raise EnsbenchError(
            f"targets: expected class indices of shape {[*shape]} or probabilities of shape {[*outputs.shape]}, "
            f"got shape {[*targets.shape]}"
        )
    if targets.is_floating_point() and (fractions := targets[targets.frac() != 0]).numel():
        raise EnsbenchError(f"targets: expected integer class indices, got {fractions[0]:g}")
    return targets.reshape(shape).long()


def find_class_axis(outputs: Tensor, targets: Tensor) -> int | None:
    """Return the class axis of `outputs` that have a target at each position, or None for one target per example.

    It is 1, as in torch's losses, unless only the last axis fits the shape of `targets`.
    """
    if outputs.ndim <= 2 or targets.numel() == len(targets) or outputs[0].numel() == max(outputs.shape[1:]):
        return None
    return -1 if outputs[:, 0].shape != targets.shape == outputs.shape[:-1] else 1


def gaussian_nll(mean: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
    """[examples], summed over the outputs."""
    return (((mean - shaped_like(mean, targets)).square() / variance + variance.log()) / 2 + LOG_ROOT_TWO_PI).sum(1)


def holds_classes(outputs: Tensor, targets: Tensor) -> bool:
    """One whole number for each example or each position, where the model has several outputs for it."""
    class_axis = find_class_axis(outputs, targets)
    class_count = outputs[0].numel() if class_axis is None else outputs.shape[class_axis]
    has_label_shape = class_count > 1 and targets.numel() * class_count == outputs.numel()
    return has_label_shape and bool((targets == targets.long()).all())


def shaped_like(outputs: Tensor, targets: Tensor) -> Tensor:
    """Targets (N,) and (N, 1) are alike, and neither is ever broadcast."""
    if targets.numel() != outputs.numel():
        raise EnsbenchError(
            f"the model gives {outputs.shape[1]} outputs, but the targets have shape {[*targets.shape]}"
        )
    return targets.reshape(outputs.shape).to(outputs.dtype)
