"""The mean of M weight draws' probabilities, in blocks of draws × examples whose size does not depend on M."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ensbench.engine.memory import keep_some_freed_memory
from ensbench.errors import NotFinite
from ensbench.estimators.bnnlr.forms import Form
from ensbench.hashing import derive_seed
from ensbench.scoring.reliability import bin_sums

MOST_DRAWS, MOST_WEIGHTS_DRAWN, FEWEST_EXAMPLES = 32, 1 << 22, 128
VALUES_IN_LAYER = {"cpu": 1 << 19, "cuda": 1 << 25}  # on the CPU, what stays in the cache


def draw_seed(seed: int, number: int) -> int:
    """Draw m is the same whatever M is, so the ensemble that was validated is the one that predicts."""
    return derive_seed(seed, "draw", number)


def _blocks(form: Form, logits: np.ndarray, samples: int, seed: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """(which draws, which examples, their probabilities [draws, classes, examples]), in the order of the draws."""
    keep_some_freed_memory()
    budget, widest = VALUES_IN_LAYER[form.device.type], max(form.network.widths[1:])
    draws = max(min(MOST_DRAWS, MOST_WEIGHTS_DRAWN // form.size, budget // (widest * FEWEST_EXAMPLES)), 1)
    step = max(budget // (widest * draws), FEWEST_EXAMPLES)
    chunks = [slice(start, start + step) for start in range(0, len(logits), step)]
    encoded = [form.encode(form.columns(logits[rows])) for rows in chunks]
    for first in range(0, samples, draws):
        last = min(first + draws, samples)
        drawn = form.network.draw([draw_seed(seed, number) for number in range(first, last)])
        for rows, chunk in zip(chunks, encoded, strict=True):
            yield slice(first, last), rows, form.new_logits(drawn, chunk).softmax(1)


@torch.no_grad()
def mean_probabilities(form: Form, logits: np.ndarray, samples: int, seed: int) -> np.ndarray:
    totals: dict[int, Tensor] = {}
    for _, rows, probabilities in _blocks(form, logits, samples, seed):
        totals[rows.start] = probabilities.sum(0).add_(totals.get(rows.start, 0))
    total = torch.cat([part.T for part in totals.values()]).cpu().double().numpy()
    total /= _finite(total.sum(1, keepdims=True))
    return total


@torch.no_grad()
def ece_curve(form: Form, logits: np.ndarray, labels: np.ndarray, samples: int, seed: int) -> np.ndarray:
    """The ECE of the first M draws for M = 1…samples, from running sums."""
    totals: dict[int, Tensor] = {}
    curve, gaps = np.empty(samples), 0.0
    truths = torch.tensor(labels, device=form.device)
    for draws, rows, sums in _blocks(form, logits, samples, seed):
        total = totals.get(rows.start, torch.tensor(0.0))
        for probabilities in sums:  # up to 40 times as fast as cumsum, on the CPU
            total = probabilities.add_(total)
        totals[rows.start] = total.clone()
        top, correct = (values.cpu().numpy() for values in _top_and_correct(sums, truths[rows]))
        confidence = _finite(top) / np.arange(draws.start + 1, draws.stop + 1)[:, None]
        gaps = np.subtract(*bin_sums(confidence, correct)) + (gaps if rows.start else 0)
        curve[draws] = abs(gaps).sum(1) / len(labels)  # final once the last examples are in
    return curve


def _top_and_correct(sums: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """What `max` and its indices tell, several times as fast. It overwrites `sums`. A tie goes to the first class."""
    top, true = sums.amax(1), sums.gather(1, labels.expand(len(sums), 1, -1))[:, 0]
    earlier = torch.arange(sums.shape[1], device=sums.device)[:, None] < labels
    return top, (true == top) & (sums.mul_(earlier.to(sums.dtype)).amax(1) < true)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NotFinite("the calibrator's predictions are NaN: its weights or these logits are too large")
    return values
