"""The running mean of members' probabilities."""

import numpy as np

from ensbench.errors import EnsbenchError
from ensbench.scoring.kernels import add_probabilities
from ensbench.scoring.threads import over_examples


class Mixture:
    """Holds log Σ probabilities, so that memory is flat in the members and no tiny probability underflows."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.log_sums, self.size = np.full(shape, -np.inf), 0

    def add(self, logits: np.ndarray) -> None:
        """Take a member, as `as_logits` gives it."""
        if logits.shape != (shape := self.log_sums.shape):
            raise EnsbenchError(f"shape {list(logits.shape)} differs from the first member's {list(shape)}")
        over_examples(add_probabilities, logits, self.log_sums.ravel())
        self.size += 1

    def log_probs(self) -> np.ndarray:
        return np.subtract(self.log_sums, np.log(self.size), out=np.empty_like(self.log_sums, np.float32))
