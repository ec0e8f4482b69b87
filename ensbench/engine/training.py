"""The one training loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ensbench.data.feed import Feed
from ensbench.engine.data_parallel import DataParallel, share
from ensbench.engine.memory import keep_freed_memory
from ensbench.engine.precision import autocast, tuned_cudnn
from ensbench.engine.ranks import Ranks
from ensbench.engine.recipe import Recipe, Run
from ensbench.engine.replay import Replay, is_replayable
from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError, NotFinite
from ensbench.hashing import derive_seed
from ensbench.nets.shortcuts import TrainingShortcuts
from ensbench.nets.trial import adopt_fastest_layout, in_layout


@dataclass(frozen=True)
class Epoch:
    loss: float
    keep: bool  # whether the recipe asks for a snapshot
    last: bool


class Trainer:
    """Every random draw of an epoch comes from (seed, epoch), so `state_dict` between epochs is all a resume needs."""

    def __init__(
        self, network: nn.Module, recipe: Recipe, feed: Feed, seed: int, precision: str, ranks: Ranks | None = None
    ) -> None:
        self.recipe, self.feed, self.seed, self.precision = recipe, feed, seed, precision
        self.ranks = ranks = ranks or Ranks(feed.device)
        keep_freed_memory(feed.device)
        self.layout = adopt_fastest_layout(network.to(feed.device).eval(), feed.head(2))
        self.sizes = batch_sizes(len(feed.images), recipe.batch_size)
        if recipe.batch_size == 1 and any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules()
        ):
            raise EnsbenchError("a network with batch norm needs a --batch_size of at least 2")
        if recipe.batch_size < ranks.size:
            raise EnsbenchError(f"a batch of {recipe.batch_size} cannot be shared among {ranks.size} ranks")
        self.run = Run(network, len(feed.images), len(self.sizes))
        with seeded(feed.device, derive_seed(seed, "optimizers")):
            self.run.optimizers = recipe.optimizers(self.run)
        self.initial_rates = [group["lr"] for group in self._groups()]
        self.scaler = torch.amp.GradScaler(feed.device.type, enabled=precision == "float16")
        on_cpu_in_bfloat16 = (feed.device.type, precision) == ("cpu", "bfloat16")
        self.shortcuts = TrainingShortcuts(network.train()) if on_cpu_in_bfloat16 else nullcontext()
        self.parallel = DataParallel(network, partial(recipe.loss, self.run), ranks) if ranks.size > 1 else None
        replayable = not self.parallel and is_replayable(network, recipe, feed)
        self.replay = Replay(self._scaled_loss, network) if replayable else None
        self.seconds = 0.0

    def epochs(self, advance: Callable[[float], None] = lambda _: None) -> Iterator[Epoch]:
        while self.run.epoch < self.recipe.epochs:
            began, number = time.perf_counter(), self.run.epoch + 1
            with seeded(self.feed.device, derive_seed(self.seed, "noise", number)), tuned_cudnn(allow_tf32=True):
                loss = self._train_epoch(number, advance)
                with torch.no_grad():
                    keep = self.recipe.after_epoch(self.run)
            self.seconds += time.perf_counter() - began
            yield Epoch(loss, keep, last=number == self.recipe.epochs)

    def _train_epoch(self, number: int, advance: Callable[[float], None]) -> float:
        run, feed = self.run, self.feed
        shuffler = torch.Generator().manual_seed(derive_seed(self.seed, "order", number))
        whole = torch.randperm(run.examples, generator=shuffler).split(self.sizes)
        shares = [batch[share(len(batch), self.ranks)] for batch in whole]
        order, sizes = torch.cat(shares), [len(each) for each in shares]
        batches = feed.batches(order, sizes, [derive_seed(self.seed, "augment", number)])
        total = torch.zeros((), device=feed.device)  # read once an epoch, so that a GPU never waits for Python
        run.network.train()
        for (images,), labels, size in zip(batches, feed.labels[order].split(sizes), self.sizes, strict=True):
            total += self._step(in_layout(images, self.layout), labels) * size
            advance(1 / run.steps_per_epoch)
        total = self.parallel.mean(total) if self.parallel else total
        statistics = (buffer for name, buffer in run.network.named_buffers() if name.endswith("running_var"))
        sums = [tensor.detach().sum() for tensor in (total, *run.network.parameters(), *statistics)]
        if not torch.stack(sums).isfinite().all():
            raise NotFinite(f"training diverged in epoch {number}: the loss is NaN or infinite. Lower the rate")
        return total.item() / run.examples

    def _step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        run = self.run
        factor = self.recipe.rate(run)
        for group, rate in zip(self._groups(), self.initial_rates, strict=True):
            group["lr"] = rate if group.get("constant") else rate * factor
        loss = self.replay.backward(images, labels) if self.replay else None
        if loss is None:
            loss, scaled = self._scaled_loss(images, labels)
            (self.parallel.backward if self.parallel else torch.Tensor.backward)(scaled)
        for optimizer in run.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        run.step += 1
        with torch.no_grad():
            self.recipe.after_step(run)
        return loss

    def _scaled_loss(self, images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss to report, and the one to differentiate."""
        with autocast(self.feed.device, self.precision), self.shortcuts:
            if self.parallel:
                loss = self.parallel.loss(images, labels, self.sizes[self.run.step % self.run.steps_per_epoch])
            else:
                loss = self.recipe.loss(self.run, images, labels)
        return loss.detach(), self.scaler.scale(loss)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.run.optimizers for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.run.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.run.optimizers],
            "scaler": self.scaler.state_dict(),
            "step": self.run.step,
            "state": self.run.state,
            "seconds": self.seconds,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.run.network.load_state_dict(saved["network"])
        for optimizer, state in zip(self.run.optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.run.step, self.run.state, self.seconds = saved["step"], saved["state"], saved["seconds"]


def batch_sizes(examples: int, batch_size: int) -> list[int]:
    full, rest = divmod(examples, batch_size)
    if rest == 1 and full:  # batch norm cannot train on one example
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + [rest] * bool(rest)
