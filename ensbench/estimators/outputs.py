"""Detect the activation that a model ends in, and convert a classifier's outputs to logits."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ensbench.errors import EnsbenchError
from ensbench.estimators.model_copy import copy_model
from ensbench.nets.trial import logits_of

Activation = Literal["softmax", "log-softmax", "sigmoid"]
# What a classifier returns, where that is not one logit for each class.
OutputFormat = Literal["probabilities", "binary_logit", "binary_probability"]

# Models often clamp their probabilities or add an epsilon to each, so a softmax's sum is only close to 1.
TOLERANCE, TOLERANCE_PER_CLASS = 1e-2, 1e-3
PERTURBATION_SCALES = (0.1, -0.1, 1.0, -1.0, 10.0, -10.0)  # a deep network overflows at the larger ones


@torch.no_grad()
def detect_activation(model: nn.Module, inputs: Tensor) -> Activation | None:
    """Return the final activation of `model` from its outputs, whether it is a module, a function or a formula.

    An untrained model's logits may lie in [0, 1] too, but only probabilities stay there when the parameters are
    perturbed. They are a softmax's if they sum to 1, and otherwise count as a sigmoid's.
    """
    outputs = logits_of(model.eval()(inputs.clone())).double()
    if outputs.isnan().any():
        return None
    class_axes = [axis for axis in {1, outputs.ndim - 1} if 0 < axis < outputs.ndim and outputs.shape[axis] > 1]
    if any(outputs.logsumexp(axis).abs().max() < TOLERANCE for axis in class_axes):
        return "log-softmax"
    samples = []
    for sample in chain([outputs], _iterate_perturbed_outputs(model, inputs)):
        if ((sample < 0) | (sample > 1 + TOLERANCE)).any():
            return None
        samples.append(sample)
    for axis in class_axes:
        deviation = (torch.cat(samples).sum(axis) - 1).abs().nan_to_num(0).max()
        if deviation < TOLERANCE + TOLERANCE_PER_CLASS * outputs.shape[axis]:
            return "softmax"
    return "sigmoid"


def _iterate_perturbed_outputs(model: nn.Module, inputs: Tensor) -> Iterator[Tensor]:
    """Yield the outputs of a copy of `model` with Gaussian noise of each scale in its parameters. They may be NaN."""
    perturbed = copy_model(model)
    for scale in PERTURBATION_SCALES:
        generator = torch.Generator().manual_seed(0)  # the same noise, so that opposite scales move in opposite ways
        for parameter, original in zip(perturbed.parameters(), model.parameters(), strict=True):
            if parameter.is_floating_point():
                parameter.copy_(original + scale * torch.randn(original.shape, generator=generator).to(original))
        with suppress(RuntimeError, ValueError):  # a model may validate a parameter, such as a distribution's scale
            yield logits_of(perturbed(inputs.clone())).double()


def select_output_format(activation: Activation | None, output_count: int) -> OutputFormat | None:
    """Return the format of a single-label classifier that has `output_count` outputs and ends in `activation`."""
    if output_count == 1:
        return "binary_probability" if activation == "sigmoid" else "binary_logit"
    if activation == "sigmoid":
        raise EnsbenchError(
            f"the model ends in a sigmoid over {output_count} outputs, but single-label classification expects logits "
            "or a softmax: remove the sigmoid, or use VariationalEnsemble with nn.BCELoss() for multi-label targets"
        )
    return "probabilities" if activation == "softmax" else None


def convert_to_logits(outputs: Tensor, output_format: OutputFormat | None) -> Tensor:
    """Return one logit for each class. The single output z of a binary classifier becomes [0, z]."""
    if output_format is None:
        return outputs
    limits = torch.finfo(outputs.dtype)
    if output_format == "probabilities":
        return outputs.clamp(min=limits.tiny**0.5).log()  # the gradient, 1 / p, must not overflow
    logits = outputs.logit(limits.eps) if output_format == "binary_probability" else outputs
    return F.pad(logits.reshape(-1, 1), (1, 0))
