"""The random halves of test-time cross-validation. They depend on the set's size and the seed alone."""

import numpy as np

from ensbench.errors import EnsbenchError, checked_number
from ensbench.hashing import digest


def split_halves(examples: int, splits: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Example numbers of the first halves and of the second, each [splits, half] and ascending."""
    if examples < 2:
        raise EnsbenchError("cross-validation needs at least 2 examples")
    splits = checked_number("splits", splits, int, 1)
    generator = np.random.default_rng(checked_number("the seed", seed, int, 0))
    orders = np.stack([generator.permutation(examples) for _ in range(splits)])
    return np.sort(orders[:, : examples // 2]), np.sort(orders[:, examples // 2 :])


def default_splits(dataset: str) -> int:
    return 2 if dataset.lower() == "imagenet" else 5


def labels_digest(labels: np.ndarray) -> str:
    """Of the class counts: the same for one test set in any order."""
    return digest(np.bincount(labels).tolist())
