"""Compare members at a lower precision with the same members in float32, on a sample of the test set."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ensbench.engine.precision import storage_type
from ensbench.engine.prediction import Batch, Predictor
from ensbench.engine.seeding import trying
from ensbench.nets.dropout import DROPOUTS
lazy from ensbench.scoring.curves import fit_regularized_temperature

MAX_LL_DRIFT = 1e-3
STANDARD_ERROR_COUNT = 3
# Rounding error relative to the difference between two members. At this limit it adds 6% to their variance.
MAX_SPREAD_ERROR = 0.25
# Images outside the sample may activate a layer more, and a fused ReLU can turn the resulting NaN into 0.
OVERFLOW_MARGIN = 8


@torch.no_grad()
def find_precision_problem(
    precision: str, candidate: Predictor, reference: Predictor, sample: Iterable[tuple[Tensor, Tensor]], test_size: int
) -> str | None:
    """Why `candidate`, which runs in `precision`, cannot replace `reference`, or None if it can.

    `sample` yields (images, labels), and is read only until the drift is known to be above or below its limit.
    """
    log_prob_batches, label_batches, drift = [], [], inf
    for images, labels in sample:
        with trying(images.device), _PrecisionIndependentDropout():
            with _record_activation_maxima() as maxima:
                expected = reference(Batch(images, 0))
            actual = candidate(Batch(images, 0))
        if not (actual.isfinite().all() and expected.isfinite().all()):
            return "its log-probs overflow"
        peak = torch.stack(maxima).max().item() if maxima else 0.0
        if peak > (limit := torch.finfo(storage_type(precision)).max / OVERFLOW_MARGIN):
            return f"an activation of {peak:.3g} is close to overflow (limit {limit:.3g})"
        log_prob_batches.append(torch.stack([actual, expected]).cpu().numpy())
        label_batches.append(labels.cpu().numpy())
        actual_members, expected_members = np.concatenate(log_prob_batches, axis=2)
        if (spread_error := compute_spread_error(actual_members, expected_members)) > MAX_SPREAD_ERROR:
            return f"rounding is {spread_error:.0%} of the difference between members (limit {MAX_SPREAD_ERROR:.0%})"
        estimate_drift = partial(estimate_ll_drift, labels=np.concatenate(label_batches), test_size=test_size)
        estimates = list(map(estimate_drift, actual_members, expected_members, strict=True))
        drift = max(mean + margin for mean, margin in estimates)
        if drift < MAX_LL_DRIFT:
            return None
        if any(mean - margin > MAX_LL_DRIFT for mean, margin in estimates):
            break
    return f"calibrated ll could move by {drift:.2g} (limit {MAX_LL_DRIFT:g})"


def estimate_ll_drift(
    actual: np.ndarray, expected: np.ndarray, labels: np.ndarray, test_size: int
) -> tuple[float, float]:
    """The absolute change of calibrated ll on a sample [examples, classes], and its margin for the whole test set."""
    temperature = fit_regularized_temperature(expected, labels, kind="logits")
    tempered, reference = (torch.from_numpy(x).double().div(temperature).log_softmax(1) for x in (actual, expected))
    changes = tempered - reference
    observed = changes[np.arange(len(labels)), labels]
    # Misclassified examples drift most, and a sample may hold none: weight every class by its probability too.
    variance = max(observed.var(correction=0).item(), (reference.exp() * changes.square()).sum(1).mean().item())
    standard_error = sqrt(variance * (1 / len(labels) - 1 / test_size))
    return abs(observed.mean().item()), STANDARD_ERROR_COUNT * standard_error


def compute_spread_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative error of the differences between members' probabilities. Inputs are [members, examples, classes]."""
    actual_spread, expected_spread = (np.diff(np.exp(log_probs), axis=0) for log_probs in (actual, expected))
    error, spread = (float(np.square(each).sum()) for each in (actual_spread - expected_spread, expected_spread))
    return sqrt(error / spread) if spread else inf if error else 0.0


@contextmanager
def _record_activation_maxima() -> Iterator[list[Tensor]]:
    """A global hook, since a predictor does not expose its modules."""
    maxima: list[Tensor] = []

    def record_maximum(_module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            maxima.append(torch.linalg.vector_norm(output, inf))

    with nn.modules.module.register_module_forward_hook(record_maximum):
        yield maxima


class _PrecisionIndependentDropout(TorchFunctionMode):
    """A dropout mask depends on the dtype and memory format of its input, which differ between precisions."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func not in DROPOUTS or not kwargs["training"]:
            return func(*args, **kwargs)
        (inputs,) = args
        outputs = func(inputs.to(torch.float32, copy=True, memory_format=torch.contiguous_format), **kwargs)
        return inputs.copy_(outputs) if kwargs["inplace"] else torch.empty_like(inputs).copy_(outputs)
