"""Made-up members whose accuracy, confidence and disagreement resemble those of real networks."""

import numpy as np
from scipy.special import log_softmax

ACCURACY_BOOST = {10: 3.2, 100: 3.5, 1000: 4.3}  # about 92%, 75% and 76% for one member


def members(count: int, examples: int, classes: int, seed: int = 0) -> tuple[list[np.ndarray], np.ndarray]:
    """Float32 log-probs of `count` overconfident, correlated members, and the labels."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(classes, size=examples)
    shared = generator.standard_normal((examples, classes), dtype=np.float32)
    shared[np.arange(examples), labels] += ACCURACY_BOOST.get(classes, 2.0)
    noises = (generator.standard_normal(shared.shape, dtype=np.float32) for _ in range(count))
    return [log_softmax(4 * (shared + 0.4 * noise), axis=1) for noise in noises], labels
