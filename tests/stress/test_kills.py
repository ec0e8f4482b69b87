"""Training and evaluation are killed at random moments, 50 times each, and end as unbroken runs do: `make stress`."""

import multiprocessing
import os
import random
import signal
import time
from itertools import count, cycle
from pathlib import Path

import torch

from ensbench.cli.main import main
from ensbench.methods.catalog import METHODS
from ensbench.pipeline import training_job
from ensbench.store.logs import read_logs
from ensbench.terminal import console
from tests.helpers import into, same_evaluations, save_dataset, saved_runs

KILLS = 50
RECIPES = ("regular --members 3", "sse", "csgld", "fge", "swag", "vi", "batchens")
TOY = "--dataset toy.npz --model ConvNet --device cpu"


def in_child(command):
    console.quiet = True
    training_job.SECONDS_BETWEEN_SAVES, training_job.MOST_TIME_SPENT_SAVING = 0, float("inf")  # after each epoch
    os._exit(main(command.split()))


def ends(command, within=None):
    """False if it had to be killed."""
    child = multiprocessing.get_context("forkserver").Process(target=in_child, args=(command,))
    child.start()
    child.join(within)
    child.kill()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode == 0


def kill_and_compare(commands, place, compare):
    """Each command is run whole, and then in another folder, where it is killed until it gets to its end."""
    moments, kills = random.Random(0), 0
    for number, command in zip(count(), cycle(commands)):
        if kills >= KILLS and number >= len(commands):
            break
        began = time.monotonic()
        assert ends(f"{command} {place(f'whole{number}')}")
        seconds = time.monotonic() - began
        while not ends(f"{command} {place(f'broken{number}')}", moments.uniform(0, seconds)):
            kills += 1
            if Path(f"broken{number}").exists():
                read_logs(Path(f"broken{number}"))  # whatever is there is whole
        compare(f"whole{number}", f"broken{number}")
    print(f"{kills} kills in {number} commands")


def test_training():
    def compare(whole, broken):
        torch.testing.assert_close(saved_runs(broken), saved_runs(whole), rtol=0, atol=0)
        assert not [*Path(broken).rglob("*.tmp"), *Path(broken).rglob("*.resume")]

    save_dataset("toy.npz", train=400)
    kill_and_compare([f"train {recipe} {TOY} --epochs 10" for recipe in RECIPES], "--models_dir {}".format, compare)


def test_evaluation(run):
    save_dataset("toy.npz", train=400, test=1500)
    for recipe in RECIPES:
        run(f"train {recipe} {TOY} --epochs 6")
    commands = [f"eval {method} {TOY} --n_samples 8 --repeats 2 --aug_test" for method in METHODS]
    kill_and_compare(commands, into, lambda whole, broken: same_evaluations(whole, broken, error=0))
