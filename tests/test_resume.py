"""Runs that are killed outright, or that diverge."""

import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch

from ensbench.cli.main import main
from ensbench.engine.training import Trainer
from ensbench.pipeline import training_job
from tests.helpers import save_dataset, saved_runs

TRAINED = ("sse", "csgld", "fge", "swag", "vi", "batchens")
TOY = "--dataset toy.npz --model ConvNet"


def train_until(event, command):
    """Dies by SIGKILL at its event'th step, or just before or after it renames a file, whichever is met first."""

    def tick():
        nonlocal event
        if (event := event - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def ticking(original):
        def function(*arguments):
            tick()
            result = original(*arguments)
            tick()
            return result

        return function

    Path.replace, Trainer._step = ticking(Path.replace), ticking(Trainer._step)
    training_job.SECONDS_BETWEEN_SAVES, training_job.MOST_TIME_SPENT_SAVING = 0, float("inf")
    os._exit(main(command.split()))


@pytest.mark.parametrize("method", TRAINED)
def test_a_run_killed_again_and_again_ends_bit_for_bit_where_an_unbroken_one_does(method, run):
    save_dataset("toy.npz", train=40)
    command = f"train {method} {TOY} --epochs 5 --batch_size 20 --device cpu"
    run(f"{command} --models_dir unbroken")
    context = multiprocessing.get_context("forkserver")
    events, codes = random.Random(method), []
    while 0 not in codes:
        child = context.Process(target=train_until, args=(events.randrange(4, 13), command))
        child.start()
        child.join()
        codes.append(child.exitcode)
        assert child.exitcode in (0, -signal.SIGKILL)
    assert len(codes) > 2
    torch.testing.assert_close(saved_runs("models"), saved_runs("unbroken"), rtol=0, atol=0)
    assert not [*Path("models").rglob("*.tmp"), *Path("models").rglob("*.resume")]


@pytest.fixture
def saves_each_epoch(monkeypatch):
    monkeypatch.setattr(training_job, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(training_job, "MOST_TIME_SPENT_SAVING", float("inf"))


def spoil(monkeypatch, epoch, action):
    original = Trainer._train_epoch

    def train_epoch(trainer, number, advance):
        if number == epoch:
            action(trainer)
        return original(trainer, number, advance)

    monkeypatch.setattr(Trainer, "_train_epoch", train_epoch)


@pytest.mark.parametrize("method", TRAINED)
def test_a_nan_in_the_last_epoch_leaves_nothing_to_evaluate(method, checkpoints, refuses, monkeypatch):
    spoil(monkeypatch, 3, lambda trainer: next(trainer.run.network.parameters()).data.fill_(torch.nan))
    assert f"{method} member 1: training diverged in epoch 3" in refuses(f"train {method} {TOY} --epochs 3")
    assert "found no checkpoints" in refuses(f"eval {method} {TOY}")


def test_a_run_whose_snapshots_were_deleted_starts_again(run, monkeypatch, saves_each_epoch):
    def interrupt(_):
        raise KeyboardInterrupt

    save_dataset("toy.npz", train=40)
    command = f"train sse {TOY} --epochs 3 --cycles 3"
    with monkeypatch.context() as patch:
        spoil(patch, 3, interrupt)
        run(command, expect=130)
    shutil.rmtree(next(Path("models").glob("toy-SSE*")))
    assert "resuming" not in run(command).err
    assert len(saved_runs("models")) == 3
