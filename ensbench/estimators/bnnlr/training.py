"""Adam on  mean cross-entropy over MC_samples draws + dkl_scale_factor · KL,  with the KL over N if residual."""

from math import isfinite

import torch
from torch import Tensor

from ensbench.engine.memory import keep_some_freed_memory
from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError, NotFinite
from ensbench.estimators.bnnlr.examples import Examples
from ensbench.estimators.bnnlr.forms import Form
from ensbench.estimators.bnnlr.settings import Settings
from ensbench.hashing import derive_seed

MOST_VALUES_IN_STEP = 200_000_000
History = list[dict[str, float]]


class Training:
    """An epoch's draws depend on (seed, epoch), so the form, the optimiser and `history` are all a resume needs."""

    def __init__(self, form: Form, settings: Settings, examples: Examples, history: History) -> None:
        values = settings.MC_samples * min(settings.batch, len(examples)) * sum(form.network.widths)
        if values > MOST_VALUES_IN_STEP:
            raise EnsbenchError(
                f"MC_samples × batch × the layers' widths is {values:,}, and the limit is {MOST_VALUES_IN_STEP:,}"
            )
        keep_some_freed_memory()
        self.form, self.settings, self.history = form, settings, history
        # By example, which makes a batch cheap to gather.
        self.rows = [part.T.contiguous() for part in form.encode(form.columns(examples.logits))]
        self.labels = torch.tensor(examples.labels, dtype=torch.long, device=form.device)
        self.optimizer = torch.optim.Adam(form.parameters(), fused=True)

    def train_epoch(self) -> None:
        number = len(self.history)
        with seeded(self.form.device, derive_seed(self.settings.seed, "epoch", number)), torch.enable_grad():
            self.history.append(self._epoch(number))

    def _epoch(self, number: int) -> dict[str, float]:
        settings, network, examples = self.settings, self.form.network, len(self.labels)
        rate = self.optimizer.param_groups[0]["lr"] = settings.rate(number)
        weight = settings.dkl_scale_factor / (examples if self.form.kl_per_example else 1)
        total = torch.zeros((), device=self.form.device)
        for batch in torch.randperm(examples).to(self.form.device).split(settings.batch):
            loss = self.cross_entropy(batch)
            total.add_(loss.detach(), alpha=len(batch) / examples)
            self.optimizer.zero_grad()
            (loss + weight * network.kl() if number > settings.dkl_after_epochs else loss).backward()
            self.optimizer.step()
        record = {"epoch": number + 1, "lr": rate, "cross_entropy": total.item(), "kl": network.kl().item()}
        if not all(map(isfinite, record.values())):
            raise NotFinite(f"training diverged in epoch {number + 1}: the loss is NaN or infinite. Lower the rate")
        return record

    def cross_entropy(self, batch: Tensor) -> Tensor:
        draws, encoded = self.settings.MC_samples, tuple(part.index_select(0, batch).T for part in self.rows)
        outputs = self.form.network(encoded[0].T, draws, self.settings.exact_gradient)
        return self.form.compute_cross_entropy(outputs.mT, encoded, self.labels[batch])
