"""What the residual form fits before its network: a temperature, and offsets for the classes with too few examples.

A set whose class frequencies q differ from those that the classifier assumes, π, has the logits z/T + log(q/π)
(Saerens et al. 2002). The network learns that term, except for a rare class, whose q cannot be estimated. For such a
class, training adds the term as an offset and prediction omits it.
"""

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import bdtr, bdtrc, softmax

from ensbench.scoring.inputs import ZERO_COUNTS_AS
lazy from ensbench.scoring.curves import fit_regularized_temperature

PSEUDO_ERROR_COUNT = 2
PSEUDO_EXAMPLE_COUNT = 0.5  # added to each class, so that the offset of a missing class is finite
MIN_CLASS_SIZE = 10  # examples from which a class's frequency is learnt
IMBALANCE_P_VALUE = 0.01
ALTERNATION_COUNT = 3


def compute_smoothing(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the weight of the classifier's own predictions in the training targets; the labels have the rest.

    Only misclassified examples bound the confidence from above, so the weight is 1 for a set that has none.
    """
    error_count = int(np.count_nonzero(logits.argmax(1) != labels))
    return PSEUDO_ERROR_COUNT / (PSEUDO_ERROR_COUNT + error_count)


def fit_temperature_and_offsets(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return T and each class's offset: log(q/π) for a rare class of a significantly imbalanced set, and else 0."""
    class_counts = np.bincount(labels, minlength=logits.shape[1])
    temperature, class_offsets = fit_regularized_temperature(logits, labels, kind="logits"), np.zeros(logits.shape[1])
    is_rare = class_counts < min(MIN_CLASS_SIZE, int(class_counts.max()))
    if is_rare.any() and _is_imbalanced(class_counts):
        for _ in range(ALTERNATION_COUNT):
            class_offsets = _fit_class_offsets(logits / temperature, class_counts, is_rare)
            temperature = fit_regularized_temperature(logits + temperature * class_offsets, labels, kind="logits")
    return limit_sharpening(temperature, logits, labels), class_offsets


def limit_sharpening(temperature: float, logits: np.ndarray, labels: np.ndarray) -> float:
    """Shrink the logarithm of a `temperature` below 1 by the smoothing weight."""
    return temperature if temperature >= 1 else temperature ** (1 - compute_smoothing(logits, labels))


def _is_imbalanced(class_counts: np.ndarray) -> bool:
    """Test the smallest and the largest count against uniform labels: binomial tails, with Bonferroni's correction."""
    example_count, class_count = class_counts.sum(), len(class_counts)
    lower_tail = bdtr(class_counts.min(), example_count, 1 / class_count)
    upper_tail = bdtrc(class_counts.max() - 1, example_count, 1 / class_count)
    return bool(2 * class_count * min(lower_tail, upper_tail) < IMBALANCE_P_VALUE)


def _fit_class_offsets(logits: np.ndarray, class_counts: np.ndarray, is_rare: np.ndarray) -> np.ndarray:
    """Return the maximum-likelihood offsets of the rare classes, and 0 for the others.

    An offset lies between 0, where π = q, and the value where π is that of an average other class. The class's rarity
    cannot cause a bias outside these bounds, so such a bias is left for the network to correct.
    """
    probabilities = softmax(logits.astype(np.float64), 1) + ZERO_COUNTS_AS

    def compute_loss_and_gradient(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(offsets)
        normalizers = probabilities @ weights
        loss = np.log(normalizers).sum() - class_counts @ offsets
        return loss, weights * ((1 / normalizers) @ probabilities) - class_counts

    log_ratios = np.log((class_counts + PSEUDO_EXAMPLE_COUNT) / class_counts[~is_rare].mean())
    lower_bounds = np.where(is_rare, log_ratios, 0)
    bounds = [(lower_bound, 0) for lower_bound in lower_bounds]
    return minimize(compute_loss_and_gradient, lower_bounds, jac=True, bounds=bounds).x
