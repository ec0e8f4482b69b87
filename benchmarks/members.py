"""What a drawn member costs beside a plain tuned pass, and what SWAG's training holds beside regular training's."""

import resource
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.sides import Side
from ensbench.data.catalog import open_dataset
from ensbench.engine.devices import choose_device
from ensbench.engine.prediction import Pass, predict
from ensbench.engine.ranks import Ranks
from ensbench.engine.team import Team
from ensbench.methods.catalog import METHODS
from ensbench.nets.catalog import find_architecture
from ensbench.options.benchmark import EvalOptions, TrainOptions
from ensbench.pipeline.lineup import line_up
from ensbench.pipeline.members import Predictions
from ensbench.pipeline.sources import Sources
from ensbench.pipeline.train import train
from ensbench.pipeline.worker import Worker
from ensbench.store.discovery import given_checkpoints
from ensbench.terminal import console

PAIRS, RANK, TRAINING_IMAGES = 3, 20, 16
# SWAG collects all of its K deviations.
RECIPES = {"swag": {"epochs": RANK, "swa_start": 0}, "vi": {"epochs": 1}, "kfacl": {"epochs": 1}}
OPTIONS = {"kfacl": {"scale": 1e-6, "wd": 25.0}}


@dataclass(frozen=True)
class Case:
    method: str
    model: str
    images_on_cpu: int


MEMBER_CASES = {
    f"a drawn member, {method}, {model}, {images:,} images": Case(method, model, images)
    for model, images in (("VGG16BN", 3000), ("PreResNet110", 2000))
    for method in RECIPES
}


def _train(side: Side, method: str, model: str, test_size: int, **recipe: int) -> tuple[str, list[Path]]:
    console.quiet = True
    test, data = side.images(test_size), side.folder / "noise.npz"
    few = side.images(TRAINING_IMAGES).subset(np.arange(TRAINING_IMAGES))
    np.savez(data, x_train=~few.pixels, y_train=few.labels, x_test=test.pixels, y_test=test.labels)
    options = TrainOptions(method=method, dataset=str(data), model=model, devices=side.device.type, lr=1e-4)
    own = {"swa_lr": 1e-4} if method == "swag" else {}
    return str(data), train(replace(options, models_dir=side.folder), **recipe, **own)


def member_seconds(case: Case, device: str) -> tuple[float, float]:
    """(a pass of a network that is already fused, a member from its draw to its cache entry), taken in turns."""
    with TemporaryDirectory() as folder:
        side = Side(False, choose_device(device), Path(folder))
        data, files = _train(side, case.method, case.model, case.images_on_cpu, **RECIPES[case.method])
        method = METHODS[case.method](**OPTIONS.get(case.method, {}))
        options = EvalOptions(method=case.method, dataset=data, cache_dir=side.folder / ".cache")
        run = given_checkpoints(files, method.recipe.name)
        dataset, architecture = open_dataset(data, side.folder), find_architecture(case.model)
        sources = Sources(method, "", options, dataset, architecture, run[0], side.device)
        (members,) = line_up(method, [run], None, PAIRS + 1, 1, 0)
        # The precision guard, K-FAC's fit and SWAG's batch norm are not members' costs.
        precision = sources.select_precision(members[0], 0).precision
        runner = sources.ready(members[0], 0, range(PAIRS + 1), precision).runner
        stream = Predictions(Team(Ranks(side.device), Worker(sources)), [members]).stream(lambda _: None)
        fused = runner.fixed(side.network(case.model))
        plain_pass = [Pass(lambda batch: fused(batch.images)[None], 1)]
        times = []
        for _ in members:
            began = time.perf_counter()
            predict(plain_pass, sources.feed, runner.batch_size)
            between = time.perf_counter()
            next(stream)
            times.append((between - began, time.perf_counter() - between))
    plain, drawn = zip(*times[1:], strict=True)  # the first pair warms up
    return median(plain), median(drawn)


def peak_weight_vectors(method: str, model: str, device: str) -> float:
    """The peak memory of a process that trains and saves, in units of the network's weights."""
    with TemporaryDirectory() as folder:
        side = Side(False, choose_device(device), Path(folder))
        _train(side, method, model, 2, **{"epochs": RANK + 2} | ({"swa_start": 0} if method == "swag" else {}))
    on_cpu = side.device.type == "cpu"
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if on_cpu else torch.cuda.max_memory_allocated()
    return peak / sum(weights.nbytes for weights in side.network(model).parameters())
