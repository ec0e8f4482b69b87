"""`ensbench train`: make members 1…N exist, sharing the work with any other launch on the same folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ensbench.engine.devices import CPU, choose_device, device_name, list_devices
from ensbench.engine.processes import on_devices
from ensbench.engine.ranks import Ranks, from_torchrun, under_torchrun
from ensbench.errors import EnsbenchError
from ensbench.nets.layers import describe_layers, fixed_layers, treatable_layers
from ensbench.options.benchmark import TrainOptions
from ensbench.pipeline.packing import runs_per_gpu
from ensbench.pipeline.training_job import Job
from ensbench.pipeline.training_plan import plan
from ensbench.terminal import counted, say, silenced


def train(options: TrainOptions, **hyperparameters: Any) -> list[Path]:
    """Returns each member's last checkpoint. `hyperparameters` override a recipe's own fields.

    torchrun's ranks share each batch. Otherwise, the processes on `options.devices` share the members.
    """
    if options.run is not None and options.members > 1:
        raise EnsbenchError("give --run or --members, not both")
    if under_torchrun():
        with from_torchrun(options.devices) as ranks:
            return train_on(ranks, options, hyperparameters)
    devices, members = list_devices(options.devices), _members(options)
    packs = options.devices.lower() == "auto" and devices != ["cpu"]
    if len(members) > 1 and (packs or len(devices) > 1) and not options.dry_run:
        with silenced():  # on the CPU, so that this process takes up no GPU
            job = plan(options, hyperparameters, Ranks(CPU))
        devices = (devices * (runs_per_gpu(job, len(devices)) if packs else 1))[: len(members - job.finished().keys())]
        if len(devices) > 1:
            _announce(job, members, f"{len(devices)} processes share the members, on {', '.join(devices)}")
            work = partial(_take_a_share, options=options, hyperparameters=hyperparameters)
            return list(on_devices(work, devices, together=False))
    return train_on(Ranks(choose_device(list_devices(options.devices)[0])), options, hyperparameters)


def train_on(ranks: Ranks, options: TrainOptions, hyperparameters: dict[str, Any]) -> list[Path]:
    """Every rank calls it."""
    job = plan(options, hyperparameters, ranks)
    _announce(job, _members(options), f"device: {device_name(ranks.device, ranks.size)}, {job.precision}")
    return [] if options.dry_run else job.ensure(_members(options))


def _take_a_share(ranks: Ranks, options: TrainOptions, hyperparameters: dict[str, Any]) -> list[Path]:
    return plan(options, hyperparameters, ranks).ensure(_members(options), alone=False)


def _members(options: TrainOptions) -> Sequence[int]:
    return range(1, options.members + 1) if options.run is None else [options.run]


def _announce(job: Job, members: Sequence[int], where: str) -> None:
    meta = job.meta
    say(f"{meta.training} {meta.architecture} on {meta.dataset} ({counted(meta.train_size, 'image')}), tag {meta.tag}")
    say(f"  recipe: {_in_words(meta.recipe)}")
    if schedule := job.recipe.describe():
        say(f"  schedule: {schedule}")
    if isinstance(job.parent, Job):
        say(f"  starts from: regular networks of tag {job.parent.meta.tag} ({_in_words(job.parent.meta.recipe)})")
    elif job.parent:
        say(f"  starts from: {counted(len(job.parent), 'checkpoint')} without metadata, such as {job.parent[0].path}")
    if job.recipe.layerwise:
        network = job.plain_network(pretrained=False)
        if fixed := fixed_layers(network, treatable_layers(network, job.feed.head(2))):
            say(f"  fixed across members: {describe_layers(fixed)}")
    say(f"  images: {meta.preprocessing}")
    say(f"  {where}")
    if trained := len(job.finished().keys() & members):
        say(f"{meta.training}: {trained} of {counted(len(members), 'member')} already trained")


def _in_words(recipe: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.6g}" if type(value) is float else f"{key} {value}" for key, value in recipe.items()
    )
