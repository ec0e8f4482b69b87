"""Training on several gloo ranks against training in one process."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from ensbench.engine.processes import on_devices
from ensbench.engine.ranks import Ranks
from ensbench.engine.training import Trainer
from ensbench.errors import EnsbenchError
from ensbench.options.benchmark import TrainOptions
from ensbench.pipeline import packing, training_job
from ensbench.pipeline.train import train_on
from ensbench.pipeline.training_plan import plan
from tests.helpers import CPU, only, save_dataset, saved_runs, start

NETS = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import StochasticDepth


class Odd(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None), nn.Dropout2d(0.2), nn.Tanh(),
            StochasticDepth(0.2, "row"), nn.Flatten(), nn.Linear(288, 16), nn.BatchNorm1d(16, affine=False),
            nn.Dropout(0.3, inplace=True), nn.Linear(16, classes),
        )
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.body(x)


class Checkpointed(Odd):
    reentrant = False

    def forward(self, x):
        return checkpoint(self.body[1:], self.body[0](x), use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


class Noisy(Odd):
    def forward(self, x):
        return self.body(x + self.training * 0.1 * torch.rand(x.shape)) if self.training else self.body(x)
"""


def train_briefly(ranks, method, folder, model="ConvNet", **flags):
    flags = {"epochs": 3, "batch_size": 20, "lr": 0.01, "precision": "float32", "flip": "yes"} | flags
    yield train_on(
        ranks, TrainOptions(method=method, dataset="toy.npz", model=model, models_dir=Path(folder), **flags), {}
    )


def on_cpus(count, work, **arguments):
    return list(on_devices(partial(work, **arguments), ["cpu"] * count, together=True))


@pytest.mark.parametrize(
    ("method", "model", "count"),
    [
        *((method, "ConvNet", 3) for method in ("csgld", "swag", "vi", "batchens")),
        *((method, "ConvNet", 2) for method in ("regular", "sse", "fge")),
        ("csgld", "nets.py:Odd", 3),
        ("regular", "nets.py:Checkpointed", 2),
    ],
)
def test_ranks_end_where_one_process_does(method, model, count):
    """Batches of 20 and 5 do not divide among three, and one of them gets a single example."""
    save_dataset("toy.npz", train=45)
    Path("nets.py").write_text(NETS)
    on_cpus(1, train_briefly, method=method, folder="one", model=model)
    on_cpus(count, train_briefly, method=method, folder="many", model=model)
    torch.testing.assert_close(saved_runs("many"), saved_runs("one"), rtol=1e-3, atol=1e-4)


def test_a_last_batch_with_fewer_examples_than_ranks():
    save_dataset("toy.npz", train=22)
    for count in (1, 3):
        on_cpus(count, train_briefly, method="regular", folder=str(count))
    torch.testing.assert_close(saved_runs("3"), saved_runs("1"), rtol=1e-3, atol=1e-4)
    with pytest.raises(EnsbenchError, match="a batch of 2 cannot be shared among 3 ranks"):
        on_cpus(3, train_briefly, method="regular", folder="few", batch_size=2)


def test_reentrant_checkpointing_is_refused():
    save_dataset("toy.npz", train=20)
    Path("nets.py").write_text(NETS)
    with pytest.raises(EnsbenchError, match="needs use_reentrant=False"):
        on_cpus(2, train_briefly, method="regular", folder="models", model="nets.py:Reentrant")


def weights_of_each_rank(ranks):
    trainers, original = [], Trainer.epochs
    Trainer.epochs = lambda trainer, advance: trainers.append(trainer) or original(trainer, advance)
    list(train_briefly(ranks, "csgld", "models", "nets.py:Noisy", precision="bfloat16"))
    yield ranks.gather(torch.cat([each.detach().flatten() for each in trainers[0].run.network.parameters()]).tolist())


def test_langevin_noise_is_the_same_on_all_ranks_whatever_the_network_draws():
    save_dataset("toy.npz", train=45)
    Path("nets.py").write_text(NETS)
    ((first, second, third),) = on_cpus(3, weights_of_each_rank)
    assert first == second == third


def die_in_epoch(ranks, epoch):
    original = Trainer._train_epoch

    def train_epoch(trainer, number, advance):
        ranks.gather(None)  # the leader has saved
        if (number, ranks.rank) == (epoch, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(trainer, number, advance)

    Trainer._train_epoch = train_epoch
    training_job.SECONDS_BETWEEN_SAVES, training_job.MOST_TIME_SPENT_SAVING = 0, float("inf")
    return train_briefly(ranks, "swag", "broken", epochs=4)


def test_a_run_whose_rank_was_killed_goes_on_with_another_number_of_ranks():
    save_dataset("toy.npz", train=45)
    on_cpus(1, train_briefly, method="swag", folder="unbroken", epochs=4)
    for count, epoch in ((2, 2), (3, 4)):
        with pytest.raises(EnsbenchError, match=r"process 1 \(cpu\) was killed by SIGKILL"):
            on_cpus(count, die_in_epoch, epoch=epoch)
        assert torch.load(only("*.resume"))["trainer"]["step"] == 3 * (epoch - 1)
    on_cpus(1, train_briefly, method="swag", folder="broken", epochs=4)
    torch.testing.assert_close(saved_runs("broken"), saved_runs("unbroken"), rtol=1e-3, atol=1e-4)


def test_under_torchrun_one_rank_prints_and_writes(run):
    save_dataset("toy.npz", train=45)
    command = "train vi --dataset toy.npz --model ConvNet --epochs 2 --lr 0.01 --precision float32 --devices cpu"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launch = start(*torchrun, "-m", "ensbench", *command.split(), GLOO_SOCKET_IFNAME="lo")
    run(f"{command} --models_dir one")
    output = launch.communicate(timeout=120)[0]
    assert (launch.returncode, output.count("vi member 1: training loss")) == (0, 1), output
    assert "device: 2 ranks of cpu" in output
    torch.testing.assert_close(saved_runs("models"), saved_runs("one"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "mode", "gpus", "runs"),
    [
        ("ConvNet", "Default", 1, 3),
        ("ConvNet", "Default", 4, 2),
        ("ConvNet", "Exclusive_Process", 1, 1),
        ("VGG16", "Default", 1, 1),
    ],
)
def test_only_a_small_network_shares_a_gpu_and_only_if_that_is_allowed(model, mode, gpus, runs, monkeypatch):
    save_dataset("toy.npz", train=10, side=32)
    Path("nvidia-smi").write_text(f"#!/bin/sh\necho {mode}")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setattr(packing, "cores", lambda: range(8))
    job = plan(TrainOptions(method="regular", dataset="toy.npz", model=model), {}, Ranks(CPU))
    assert packing.runs_per_gpu(job, gpus) == runs


def test_processes_share_the_members_and_each_ends_as_it_would_alone(run):
    save_dataset("toy.npz", train=45)
    command = "train vi --dataset toy.npz --model ConvNet --epochs 2 --members 3"
    assert "2 processes share the members" in run(f"{command} --devices cpu,cpu").err
    run(f"{command} --devices cpu --models_dir alone")
    torch.testing.assert_close(saved_runs("models"), saved_runs("alone"), rtol=0, atol=0)
    assert "3 of 3 members already trained" in run(f"{command} --devices cpu,cpu").err
