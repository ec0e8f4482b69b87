"""K-FAC Laplace against laplace-torch: the same network, layers, curvature (the empirical Fisher) and images."""

from itertools import count

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.sides import PREPROCESSING, Side, Work
from ensbench import Regular
from ensbench.data.feed import Feed
from ensbench.engine.runner import Runner
from ensbench.methods.contract import Source
from ensbench.methods.kfacl import KfacLaplace, draw_noise
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.evaluate import evaluate

SAMPLES, PRIOR_PRECISION, SCALE = 100, 25.0, 0.01


def kfac(side: Side, model: str, size: int, test_size: int = 0) -> Work:
    """Fit and draw; with a `test_size`, predict too, and ours is then the whole of `ensbench eval kfacl`."""
    images, network, runs = side.images(size), side.network(model), count()
    feed, test = Feed(images, PREPROCESSING, side.device), side.images(test_size or 2)
    if side.plain:
        return _peer(network, feed, Feed(test, PREPROCESSING, side.device) if test_size else None)

    def fit_and_draw() -> object:
        recipe, weights = Regular(epochs=1, lr=1, wd=0), network.state_dict()
        source = Source(lambda: network, int, Runner(feed.head(2)), recipe, weights, {}, None)
        source.prepared.update(KfacLaplace(wd=PRIOR_PRECISION).prepare(source, feed))
        return [next(iter(draw_noise(source).values())).sum().item() for _ in range(SAMPLES)]

    data = side.folder / "CIFAR10.npz"
    np.savez(data, x_train=images.pixels, y_train=images.labels, x_test=test.pixels, y_test=test.labels)
    torch.save(network.state_dict(), side.folder / f"CIFAR10-{model}-1.pt")

    def whole() -> object:
        places = {"models_dir": side.folder, "logs_dir": side.folder, "cache_dir": side.folder / f".cache{next(runs)}"}
        inputs = {"image_size": PREPROCESSING.size, "mean": PREPROCESSING.mean, "std": PREPROCESSING.std}
        options = EvalOptions(method="kfacl", dataset=str(data), devices=side.device.type, **places, **inputs)
        return list(evaluate(options, scale=SCALE, wd=PRIOR_PRECISION))

    return whole if test_size else fit_and_draw


def _peer(network: torch.nn.Module, training: Feed, test: Feed | None) -> Work:
    """It gets its images already normalised and on the device, and predicts in batches as large as it can use."""
    from laplace import Laplace
    from laplace.curvature import CurvlinopsEF

    torch.backends.cudnn.benchmark = True
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.requires_grad_(False)
        if isinstance(layer, torch.nn.ReLU):
            layer.inplace = False
    images, labels = next(training.in_order(len(training.images)))
    batches = [slice(start, start + 256) for start in range(0, len(labels), 256)]
    loader = DataLoader(TensorDataset(images, labels), sampler=batches, batch_size=None)
    inputs = test and next(test.in_order(len(test.images)))[0]

    def work() -> object:
        posterior = Laplace(
            network, "classification", "all", "kron", prior_precision=PRIOR_PRECISION, backend=CurvlinopsEF
        )
        posterior.fit(loader)
        if inputs is None:
            return posterior.sample(SAMPLES).sum().item()
        return posterior.predictive_samples(inputs, pred_type="nn", n_samples=SAMPLES).cpu()

    return work
