"""Which architectures an evaluation takes, each with which checkpoints."""

from pathlib import Path

from ensbench.data.dataset import Dataset
from ensbench.engine.devices import CPU
from ensbench.engine.seeding import seeded
from ensbench.errors import EnsbenchError
from ensbench.methods.contract import Method
from ensbench.nets.catalog import Architecture, find_architecture
from ensbench.options.benchmark import EvalOptions
from ensbench.pipeline.loading import attach_expected_shapes
from ensbench.plugins import is_plugin
from ensbench.store.discovery import Checkpoint, find_checkpoints, given_checkpoints
from ensbench.store.pooling import finished, pool
from ensbench.store.published import SNAPSHOT_TRAININGS, get_paper_dataset
from ensbench.terminal import counted, say

DEFAULT_MODELS_DIRS = (Path("models"), Path("~/megares"))
TRAININGS_WITH_PLAIN_KEYS = ("regular", "vi", *SNAPSHOT_TRAININGS)  # whose checkpoints have every key of the network


def select(
    options: EvalOptions, dataset: Dataset, method: Method, asked: Architecture | None, skipped: list[str]
) -> list[tuple[str, list[list[Checkpoint]]]]:
    """Each architecture's spec with its runs; those left out are added to `skipped`, with the reason."""
    groups: dict[str, list[Checkpoint]] = {}
    for checkpoint in _checkpoints(options, dataset, method, asked):
        if not asked and not checkpoint.name.architecture:
            raise EnsbenchError(f"{checkpoint.path}: does not say which architecture it is. Give --model")
        groups.setdefault(asked.name if asked else checkpoint.name.architecture, []).append(checkpoint)
    pools = []
    for name, checkpoints in sorted(groups.items()):
        spec = next((checkpoint.meta.model for checkpoint in checkpoints if checkpoint.meta), name)
        if len(groups) > 1 and all(options.tag not in (None, checkpoint.tag) for checkpoint in checkpoints):
            skipped.append(f"{name} (no checkpoints have the tag {options.tag})")
        elif not asked and is_plugin(spec):  # a checkpoint must never choose code to run
            skipped.append(f"{name} (its code is your own: name it with --model {spec})")
        else:
            try:
                architecture = asked or find_architecture(spec)
            except EnsbenchError as problem:
                skipped.append(f"{name} ({str(problem).partition(' Choose from')[0]})")
            else:
                with_shapes = _prepare_foreign_checkpoints(checkpoints, architecture, dataset, options)
                pools.append((architecture.spec, pool(with_shapes, options.tag)))
    return pools


def _prepare_foreign_checkpoints(
    checkpoints: list[Checkpoint], architecture: Architecture, dataset: Dataset, options: EvalOptions
) -> list[Checkpoint]:
    if all(checkpoint.meta or checkpoint.name.training not in TRAININGS_WITH_PLAIN_KEYS for checkpoint in checkpoints):
        return checkpoints
    with seeded(CPU, 0):
        network = architecture.build(len(dataset.classes), max(dataset.test.channels, len(options.mean)))
    return attach_expected_shapes(checkpoints, network)


def _checkpoints(
    options: EvalOptions, dataset: Dataset, method: Method, asked: Architecture | None
) -> list[Checkpoint]:
    if options.checkpoints is not None:
        if not options.checkpoints:
            raise EnsbenchError("--checkpoints names no file")
        return given_checkpoints([path.expanduser() for path in options.checkpoints], method.recipe.name, dataset.name)
    name = asked.name if asked else None
    folders = [options.models_dir] if options.models_dir else DEFAULT_MODELS_DIRS
    for folder in folders:
        if found := finished(find_checkpoints(folder.expanduser(), dataset.name, method.recipe.name, name)):
            return found
    for directory in folders:
        if found := _find_published(directory.expanduser(), dataset, method.recipe.name, name):
            return found
    pattern = f"{dataset.name}-{method.recipe.prefix}{name or '*'}{'_run_*' * method.recipe.snapshots}-*.pt*"
    raise EnsbenchError(
        f"found no checkpoints {pattern} in {' or '.join(map(str, folders))}. "
        f"Run `ensbench train {options.method}`, or give --models_dir or --checkpoints"
    )


def _find_published(directory: Path, dataset: Dataset, training: str, architecture: str | None) -> list[Checkpoint]:
    """For a variant of one of the paper's data sets, such as `cifar10-10k`: the checkpoints named for the original."""
    original = get_paper_dataset(dataset.name)
    if original is None or original.lower() == dataset.name.lower():
        return []
    found = [each for each in find_checkpoints(directory, original, training, architecture) if each.meta is None]
    if found:
        classes = list(dataset.classes)
        if original != "ImageNet" and classes not in (sorted(classes), list(map(str, range(len(classes))))):
            raise EnsbenchError(
                f"{found[0].path}: predicts the classes of {original} in alphabetical order, "
                f"but those of {dataset.name} begin with {', '.join(classes[:5])}"
            )
        say(
            f"no checkpoint is named for {dataset.name}: using {counted(len(found), 'checkpoint')} named for {original}"
        )
    return found
