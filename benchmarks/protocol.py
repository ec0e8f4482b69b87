"""The protocol's jobs, against the paper's way of doing them."""

from dataclasses import replace
from itertools import count

import numpy as np
import torch

from benchmarks import plain_networks, plain_scoring, synthetic
from benchmarks.sides import PREPROCESSING, Side, Work
from ensbench import Regular, score_curve
from ensbench.data.feed import Feed
from ensbench.engine.batch_size import CPU_BATCH_SIZE, select_batch_size
from ensbench.engine.precision import list_evaluation_precisions, training_precision
from ensbench.engine.prediction import Pass, predict
from ensbench.engine.runner import Runner
from ensbench.engine.training import Trainer
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.evaluate import evaluate

NETWORKS, REPEATS, SAMPLES = 3, 5, 100


def curves(side: Side, members: int, examples: int, classes: int) -> Work:
    predictions, labels = synthetic.members(members, examples, classes)
    return lambda: (plain_scoring.curve if side.plain else score_curve)(predictions, labels)


def one_pass(side: Side, model: str, size: int) -> Work:
    """Ours includes tracing, fusing and checking the network."""
    images, network = side.images(size), side.network(model)

    def ours() -> object:
        feed = Feed(images, PREPROCESSING, side.device)
        run = Runner(feed.head(2)).fixed(network)
        return predict([Pass(lambda batch: run(batch.images)[None], 1)], feed, CPU_BATCH_SIZE)

    loader = side.loader(images)
    return (lambda: plain_networks.predict(network, loader)) if side.plain else ours


def predict_resident_images(side: Side, model: str, size: int, pixels: int) -> Work:
    """A forward pass over images that are already on the GPU. Ours is fused already, and normalises the images too."""
    images = side.images(size, pixels).subset(np.arange(size))
    feed = Feed(images, replace(PREPROCESSING, size=(pixels, pixels)), side.device)
    network = side.network(model, pixels)
    if side.plain:
        torch.backends.cudnn.benchmark = True
        batches = [batch.contiguous() for batch, _ in feed.in_order(250)]
        return torch.no_grad()(lambda: torch.cat([network(batch).log_softmax(1) for batch in batches]).cpu())
    precision = list_evaluation_precisions(side.device, side.precision)[0]
    batch_size = select_batch_size(side.device, (pixels, pixels))
    run = Runner(feed.head(2), precision, batch_size).fixed(network)
    return lambda: predict([Pass(lambda batch: run(batch.images)[None], 1)], feed, batch_size)


def ens_script(side: Side, method: str, model: str, size: int, pixels: int = 32) -> Work:
    """From checkpoints on disk to scores; ours also writes its log and its cache, which starts empty."""
    images, runs = side.images(size, pixels), count()
    np.savez(side.folder / "CIFAR10.npz", x_test=images.pixels, y_test=images.labels)
    files = [side.folder / f"{number}.pt" for number in range(NETWORKS if method == "deepens" else 1)]
    for file in files:
        torch.save({"state_dict": side.network(model, pixels).state_dict()}, file)

    def plain() -> object:
        network, loader = side.network(model, pixels), side.loader(images)
        if method == "dropout":
            return plain_networks.mc_dropout(network, files[0], loader, images.labels, SAMPLES)
        orders = (np.random.default_rng(repeat).permutation(files) for repeat in range(REPEATS))
        return [plain_networks.deep_ensemble(network, order, loader, images.labels) for order in orders]

    def ours() -> object:
        places = {"logs_dir": side.folder, "cache_dir": side.folder / f".cache{next(runs)}"}
        inputs = {"image_size": (pixels, pixels), "mean": PREPROCESSING.mean, "std": PREPROCESSING.std}
        options = EvalOptions(
            method=method,
            dataset=str(side.folder / "CIFAR10.npz"),
            devices=side.device.type,
            precision=side.precision,
            model=model,
            checkpoints=tuple(files),
            **places,
            **inputs,
        )
        return list(evaluate(options))

    return plain if side.plain else ours


def training(side: Side, model: str, size: int) -> Work:
    """One epoch at batch 128, augmentation included."""
    images, network = side.images(size), side.network(model)
    if side.plain:
        optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
        loader = side.loader(images, training=True)
        return lambda: plain_networks.train_epoch(network, loader, optimizer)
    recipe, feed = Regular(epochs=100, lr=0.01, wd=5e-4), Feed(images, PREPROCESSING, side.device)
    epochs = Trainer(network, recipe, feed, 0, training_precision(side.device, "auto")).epochs()
    return lambda: next(epochs)
