"""The training loop that the estimators share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from math import isfinite

import torch
from torch import Tensor, nn

from ensbench.engine.recipe import trapezoid
from ensbench.errors import NotFinite, checked_number
from ensbench.estimators.batches import Batch, Batches
from ensbench.terminal import say

History = dict[str, list[float]]
LINES_PRINTED, ENOUGH_HELD_OUT = 10, 45
CONSTRAIN_COUNT = 10


def adam(modules: Iterable[nn.Module], lr: float) -> torch.optim.Adam:
    """A log σ gets ten times the rate, up to 0.03: it has several units to travel, where a weight has a fraction."""
    lr = checked_number("the learning rate", lr, float, 1e-12)
    named = [pair for module in modules for pair in module.named_parameters() if pair[1].requires_grad]
    groups = [[each for name, each in named if name.endswith("log_sigma") == spread] for spread in (False, True)]
    rates = (lr, max(lr, min(10 * lr, 0.03)))
    return torch.optim.Adam(
        [{"params": group, "lr": rate} for group, rate in zip(groups, rates, strict=True)], fused=True
    )


@dataclass(frozen=True)
class Loop:
    """The rates hold for the first half of the steps, and then fall to 1%."""

    modules: nn.Module
    optimizer: torch.optim.Optimizer
    losses: Callable[[Tensor, Tensor], dict[str, Tensor]]  # of a batch; `train_loss` is minimised
    _: KW_ONLY
    validate: Callable[[], Tensor] | None = None  # gives each held-out example's loss, or their mean
    constrain: Callable[[], None] | None = None  # called after the last epoch, and about CONSTRAIN_COUNT times in all
    keep_best: bool = False  # end with the weights of the epoch that validated best
    members: int = 1
    clip: float | None = None
    verbose: bool = False

    def run(self, batches: Batches, epochs: int) -> History:
        epochs = checked_number("the number of epochs", epochs, int, 1)
        history: History = defaultdict(list)
        groups, best, best_state = self.optimizer.param_groups, None, None
        rates = [group["lr"] for group in groups]

        def scheduled(epoch: int) -> Iterator[Batch]:
            for step, batch in enumerate(batches.tiled(self.members)):
                factor = trapezoid((epoch + step / len(batches)) / epochs)
                for group, rate in zip(groups, rates, strict=True):
                    group["lr"] = rate * factor
                yield batch

        for epoch in range(epochs):
            means = self._epoch(scheduled(epoch))
            if not isfinite(means["train_loss"]):
                raise NotFinite(f"training diverged in epoch {epoch + 1}: lower the rate, or scale the data")
            self.modules.eval()
            if self.constrain and (epochs - 1 - epoch) % max(epochs // CONSTRAIN_COUNT, 1) == 0:
                self.constrain()
            if self.validate:
                with torch.no_grad():
                    losses = self.validate()
                means["val_loss"] = losses.mean().item()
                if self.keep_best and isfinite(means["val_loss"]) and (best is None or _clearly_lower(losses, best)):
                    best, best_state = losses, {k: v.clone() for k, v in self.modules.state_dict().items()}
            for name, value in means.items():
                history[name].append(value)
            if self.verbose and (epoch + 1) % max(epochs // LINES_PRINTED, 1) == 0:
                say(f"epoch {epoch + 1}/{epochs}: " + ", ".join(f"{name} {value:.4g}" for name, value in means.items()))
        if best_state:
            self.modules.load_state_dict(best_state)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        return dict(history)

    def _epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        norms = [each for each in self.modules.train().modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
        rows, sizes = [], []
        for x, y in batches:
            for norm in norms:  # a frozen one keeps its statistics, and one example has none
                norm.train(len(x) > self.members and all(each.requires_grad for each in norm.parameters()))
            losses = self.losses(x, y)
            losses["train_loss"].backward()
            if self.clip is not None:
                nn.utils.clip_grad_value_(self.modules.parameters(), self.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
            rows += [loss.detach() for loss in losses.values()]
            sizes.append(len(x))
        table = torch.stack(rows).view(len(sizes), -1)  # read once an epoch, so that a GPU never waits for Python
        return dict(zip(losses, (table.new_tensor(sizes) @ table / sum(sizes)).tolist(), strict=True))


def _clearly_lower(losses: Tensor, best: Tensor) -> bool:
    """Among hundreds of epochs, the lowest loss on a few examples is mostly luck.

    So it must fall by a standard error, and by more where there are too few to estimate that well.
    """
    deviation, gain = torch.std_mean(best - losses, correction=0)
    return bool(gain > max(ENOUGH_HELD_OUT / len(losses), 1) * deviation / len(losses) ** 0.5)


def paired_losses(batches: Batches, losses: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], Tensor]:
    """A `validate` for `keep_best`, which needs the examples in one order, whatever their loader does."""
    held = list(batches.in_bulk())
    return lambda: torch.cat([losses(x.clone(), y) for x, y in held])


def mean_over(batches: Batches, loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return torch.stack([loss(x, y) * len(x) for x, y in batches.in_bulk()]).sum() / batches.examples
