"""BNNLR's jobs. Both sides train or draw from the same plain-form network."""

from collections import deque

import torch

from benchmarks import plain_bnnlr, synthetic
from benchmarks.sides import Side, Work
from ensbench import BNNLRCalibrator
from ensbench.estimators.bnnlr.examples import Examples

KL_WEIGHT = 1e-4


def _started(side: Side, examples: int, topology: tuple[int, ...], **settings: object) -> tuple:
    (logits,), labels = synthetic.members(1, examples, topology[0])
    shape = {"n_layers": len(topology) - 2, "layer_dim": topology[1]}
    calibrator = BNNLRCalibrator(form="plain", dkl_scale_factor=KL_WEIGHT, device=side.device, **shape, **settings)
    training = calibrator.start(Examples.of(logits, labels, "logits"))
    return calibrator, training, *(torch.as_tensor(array, device=side.device) for array in (logits, labels))


def bnnlr_epoch(side: Side, topology: tuple[int, ...], draws: int, examples: int) -> Work:
    """At batch 100. Both sides take the exact gradient."""
    calibrator, training, logits, labels = _started(side, examples, topology, MC_samples=draws, exact_gradient=True)
    network = calibrator.form.network
    optimizer = torch.optim.Adam(network.parameters(), 0.01)

    def plain() -> None:
        for batch in torch.randperm(examples, device=side.device).split(100):
            optimizer.zero_grad()
            loss = plain_bnnlr.loss(network.layers, logits[batch], labels[batch], draws, KL_WEIGHT)
            loss.backward()
            optimizer.step()
        loss.item()

    return plain if side.plain else training.train_epoch


def bnnlr_draws(side: Side, topology: tuple[int, ...], draws: int, examples: int, search: bool) -> Work:
    """A prediction from all the draws, or with `search`, the ECE of every M up to them."""
    calibrator, training, logits, labels = _started(side, examples, topology)
    training.train_epoch()

    def plain() -> object:
        noises = (torch.randn(calibrator.form.size, device=side.device) for _ in range(draws))
        means = plain_bnnlr.running_means(calibrator.form.network.layers, logits, noises)
        return [plain_bnnlr.ece(mean, labels) for mean in means] if search else deque(means, 1)[0].cpu()

    def ours() -> object:
        return calibrator.choose_samples(logits, labels, draws) if search else calibrator.predict(logits, draws)

    return plain if side.plain else ours
