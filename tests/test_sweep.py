"""`ensbench calibrate sweep`."""

import multiprocessing
import os
import random
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ensbench import BNNLRCalibrator, compute_metrics
from ensbench.cli.main import main
from ensbench.estimators.bnnlr.training import Training
from ensbench.store.locks import claim_any
from tests.helpers import ROOT, environment, only, save_logits

SWEEP = "calibrate sweep --data_dir net.npz --device cpu --max_samples 5"


@pytest.mark.parametrize(("select", "pick"), [("ll", "idxmax"), ("ece", "idxmin")])
def test_every_saved_epoch_is_validated_and_only_the_best_is_tested(select, pick, run):
    arrays = save_logits()
    grid = "--n_layers 0 1 --layer_dim 4 8 --epochs 3 --epochs 2 2 --lr 0.1 --lr 0.1 0.01 --save_model_every 2"
    assert "400 test examples" in run(f"{SWEEP} {grid} --select {select}").out
    table = pd.read_csv(only("bnnlr-sweep-*.csv"))
    assert table["method"].tolist() == ["uncalibrated", "temperature"] + ["bnnlr"] * 12  # 3 networks × 2 schedules × 2
    models = table[2:]
    assert set(zip(models["epochs"], models["epoch"], strict=True)) == {("3", 2), ("3", 3), ("2 2", 2), ("2 2", 4)}
    best = getattr(models[f"valid_{select}"], pick)()
    assert (table["best"].dropna().index.tolist(), table["test_ll"].dropna().index.tolist()) == ([best], [0, 1, best])
    calibrator = BNNLRCalibrator.load(Path("models/bnnlr/net", table["run"][best], table["file"][best]))
    expected = compute_metrics(calibrator.predict(arrays["test_logits"]), arrays["test_labels"])["ll"]
    assert (table["M"][best], table["test_ll"][best]) == (calibrator.n_samples, pytest.approx(expected))


def test_each_classifier_gets_its_own_best(run):
    save_logits(), save_logits("other.npz", classes=3)
    run("calibrate sweep --dataset net.npz other.npz --epochs 1 --seed 0 1 --prior_is_learnable no yes")
    table = pd.read_csv(only("bnnlr-sweep-*.csv"))
    assert (len(table), table.dropna(subset="best")["dataset"].tolist()) == (12, ["net", "other"])


def test_nan_and_unfinished_runs_are_listed_and_nothing_is_trained_twice(run, monkeypatch):
    save_logits()
    command = f"{SWEEP} --epochs 2 --lr 0.01 --lr 1e9 --lr 0.02"
    folders = [line.split()[0] for line in run(f"{command} --status").out.splitlines() if "not started" in line]
    with claim_any([Path(folders[2], ".lock")]):
        listed = run(command).out.partition("unfinished or went NaN")[2]
    assert [folder in listed for folder in folders] == [False, True, True]
    assert pd.read_csv(only("bnnlr-sweep-*.csv"))["status"][2:].tolist() == [
        "finished",
        "NaN in epoch 1",
        "not started",
    ]
    rates, original = [], Training.train_epoch
    monkeypatch.setattr(Training, "train_epoch", lambda self: rates.append(self.settings.lr) or original(self))
    run(command)
    assert rates == [(0.02,)] * 2
    assert "no saved calibrator" in run(f"{SWEEP} --epochs 2 --lr 1e9", expect=1).err


def test_a_sweep_replaces_only_its_own_file(run):
    arrays, command = save_logits(), f"{SWEEP} --epochs 1 --out results.csv"
    run(f"{command} --seed 0")
    run(f"{command} --seed 0 1")  # the same sweep, extended
    expected = only("results*.csv").read_bytes()
    assert expected.count(b"finished") == 2
    for flags in ("--seed 0", "--seed 0", "--seed 0 1 --select ece"):
        assert "kept results.csv" in run(f"{command} {flags}").err
    np.savez("net.npz", **arrays | {"test_logits": 2 * arrays["test_logits"]})
    run(f"{command} --seed 0 1")
    assert (Path("results.csv").read_bytes(), len(list(Path().glob("results-*.csv")))) == (expected, 3)


def sweep_until(event, command):
    """Dies by SIGKILL just before or after it renames a file."""
    original, events = Path.replace, iter(range(event, -1, -1))

    def replace(*arguments):
        for step in (lambda: None, lambda: original(*arguments)):
            step()
            if not next(events):
                os.kill(os.getpid(), signal.SIGKILL)

    Path.replace = replace
    os._exit(main(command.split()))


@pytest.mark.parametrize("saving", ["--save_model_every 2", "--save_after 1"])
def test_a_sweep_that_is_killed_again_and_again_ends_as_an_unbroken_one(saving, run):
    save_logits()
    command = f"{SWEEP} --epochs 5 --seed 0 1 {saving}"
    run(f"{command} --models_dir unbroken --out unbroken.csv")
    generator, statuses, kills = random.Random(0), "", 0
    while kills < 100 and not any(Path().glob("bnnlr-sweep-*.csv")):
        process = multiprocessing.get_context("fork").Process(
            target=sweep_until, args=(generator.randrange(14), command)
        )
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kills, statuses = kills + 1, statuses + run(f"{command} --status").out
    assert (kills > 4, "unfinished, saved at epoch 2 of 5" in statuses) == (True, True)
    assert only("bnnlr-sweep-*.csv").read_text() == Path("unbroken.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--epochs 1 2 --epochs 3 --lr 0.1", "as many stages"),
        ("--layer_dim 8 -1", "layer_dim must be"),
        ("--layer_dim", "needs at least one value"),
        ("--seed 1 --seed=2", "--seed is given twice"),
        ("--out net.npz", "must name a .csv"),
        (" ".join(f"--{name} {' '.join(map(str, range(1, 30)))}" for name in ("seed", "batch", "layer_dim")), "limit"),
    ],
)
def test_a_bad_grid_is_refused_before_any_training(flags, words, refuses):
    save_logits()
    assert words in refuses(f"{SWEEP} {flags}")
    assert not Path("models").exists()


def test_the_worked_example():
    subprocess.run(["bash", ROOT / "utils" / "bnnlr_sweep.sh"], env=environment(), check=True)
    table = pd.read_csv(only("bnnlr-sweep-*.csv"))
    assert (table["run"].nunique(), table["test_ll"].count()) == (8, 3)
    assert table.dropna(subset="best")["test_acc"].item() > 0.85
