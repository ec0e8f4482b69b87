"""Scoring the slow, obvious way, as the paper's code goes about it: the baseline, and the tests' oracle."""

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

from ensbench.scoring.splits import split_halves


def tempered(log_probs: np.ndarray, temperature: float) -> np.ndarray:
    return torch.log_softmax(torch.from_numpy(log_probs / float(temperature)), dim=1).numpy()


def metrics(log_probs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    count = len(labels)
    probs = np.exp(log_probs)
    confidence, right = probs.max(1), probs.argmax(1) == labels
    one_hot = np.zeros_like(probs)
    one_hot[np.arange(count), labels] = 1
    ece = 0.0
    for index in range(15):
        inside = (confidence > index / 15) & (confidence <= (index + 1) / 15)
        if inside.any():
            ece += inside.mean() * abs(confidence[inside].mean() - right[inside].mean())
    order = np.argsort(-confidence)
    ranked = confidence[order]
    # Confidences are tied within 2e-6 in their log-odds, as docs/protocol.md says.
    tie = np.r_[0, (ranked[:-1] - ranked[1:] > 2e-6 * ranked[1:] * (1 - ranked[1:])).cumsum()]
    errors_by_rank = (np.bincount(tie, ~right[order]) / np.bincount(tie))[tie]
    return {
        "acc": right.mean(),
        "ll": log_probs[np.arange(count), labels].mean(),
        "brier": ((probs - one_hot) ** 2).sum(1).mean(),
        "ece": ece,
        "aurc": (np.cumsum(errors_by_rank) / np.arange(1, count + 1)).mean(),
    }


def temperature(log_probs: np.ndarray, labels: np.ndarray, tolerance: float = 1e-4) -> float:
    def loss(guess: np.ndarray) -> float:
        return -tempered(log_probs, guess[0])[np.arange(len(labels)), labels].mean()

    return minimize(loss, [1.0], method="Nelder-Mead", bounds=[(1e-3, 1e3)], options={"xatol": tolerance}).x[0]


def fit_regularized_temperature(
    log_probs: np.ndarray, labels: np.ndarray, fit_indices: np.ndarray, tolerance: float = 1e-4
) -> float:
    """With the penalty of docs/protocol.md, whose margins come from all of `log_probs`."""
    second, first = np.partition(log_probs, -2, axis=1)[:, -2:].T
    center = 15 / max(float(np.sort(first - second)[len(labels) // 2]), 15)
    sharpening_cost = 0.4 * max(float(np.minimum(first - second, 30).mean()), 1e-3)
    log_probs, labels = log_probs[fit_indices], labels[fit_indices]

    def compute_loss(guess: np.ndarray) -> float:
        beta = np.exp(-guess[0])
        penalty = sharpening_cost * (beta - center) if beta > center else 1.5 * np.log(center / beta)
        return (penalty - tempered(log_probs, 1 / beta)[np.arange(len(labels)), labels].sum()) / len(labels)

    options = {"xatol": tolerance, "initial_simplex": [[0.0], [0.05]]}
    return float(np.exp(minimize(compute_loss, [0.0], method="Nelder-Mead", options=options).x[0]).clip(1e-3, 1e3))


def curve(members: list[np.ndarray], labels: np.ndarray, splits: int = 5, tolerance: float = 1e-4) -> pd.DataFrame:
    """The table of `score_curve`, from members' normalised log-probs."""
    halves = list(zip(*split_halves(len(labels), splits, seed=0), strict=True))
    rows = []
    for size in range(1, len(members) + 1):
        ensemble = logsumexp(np.dstack(members[:size]), axis=2) - float(np.log(size))
        folds = []
        for first, second in halves:
            calibrated = np.empty_like(ensemble)
            for fit, test in ((first, second), (second, first)):
                calibrated[test] = tempered(
                    ensemble[test], fit_regularized_temperature(ensemble, labels, fit, tolerance)
                )
            aurc = sum(len(half) * metrics(calibrated[half], labels[half])["aurc"] for half in (first, second))
            folds.append(metrics(calibrated, labels) | {"aurc": aurc / len(labels)})
        for name, value in metrics(ensemble, labels).items():
            rows.append((size, name, False, value))
        for name in folds[0]:
            rows.append((size, name, True, np.mean([fold[name] for fold in folds])))
    return pd.DataFrame(rows, columns=["n_samples", "metric", "calibrated", "value"])
