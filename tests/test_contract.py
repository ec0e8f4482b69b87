"""The method contract, tried through the commands on the methods of toy_methods.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax

from ensbench.pipeline import training_job
from ensbench.scoring.splits import split_halves
from tests.helpers import ROOT, final, log_of, same_weights, save_dataset

DATA = "--dataset toy.npz"


@pytest.fixture(autouse=True)
def toys(checkpoints):
    shutil.copy(ROOT / "tests" / "toy_methods.py", "toys.py")


def events():
    return Path("events.txt").read_text().splitlines()


def test_weight_draws_are_seeded_and_options_are_flags(run):
    def draw(flags=""):
        run(f"eval toys.py:Jitter {DATA} --n_samples 3 --repeats 1 {flags}")
        return final("toy-ConvNet-jitter-3-1")

    first = draw()
    assert np.array_equal(draw("--cache_gb 0"), first)
    assert not np.allclose(draw("--seed 1"), first, atol=1e-3)
    run(f"eval onenet {DATA} --n_samples 1")
    np.testing.assert_allclose(draw("--scale 0"), final("toy-ConvNet-onenet-1-1"), atol=1e-6)
    assert log_of("toy-ConvNet-jitter-unnamed")[1]["method_options"] == {"scale": 0}


def test_several_members_come_from_one_pass_unless_each_is_augmented(run):
    run(f"eval onenet {DATA} --n_samples 1")
    run(f"eval toys.py:Sharpen {DATA} --repeats 1")
    expected = np.mean([softmax(factor * final("toy-ConvNet-onenet-1-1"), axis=1) for factor in (1, 2, 3)], axis=0)
    np.testing.assert_allclose(np.exp(final("toy-ConvNet-sharpen-3-1")), expected, atol=1e-6)
    run(f"eval toys.py:Sharpen {DATA} --repeats 1 --aug_test")
    assert events() == ["members [0, 1, 2]", "members [0]", "members [1]", "members [2]"]


def test_prepare_is_cached_and_no_example_is_tuned_on_its_own_label(run):
    run(f"eval toys.py:Prior {DATA} --repeats 1 --n_samples 2")
    data, found = np.load("toy.npz"), np.exp(final("toy-ConvNet-prior-2-1"))
    (first,), (second,) = split_halves(150, 1, 0)
    for predicted, tuned_on in ((first, second), (second, first)):
        counts = np.bincount(data["y_train"]) + np.bincount(data["y_test"][tuned_on])
        np.testing.assert_allclose(found[predicted], np.tile(counts / counts.sum(), (75, 1)), atol=1e-6)
    assert not np.allclose(found[first], found[second])
    run(f"eval toys.py:Prior {DATA} --repeats 1 --n_samples 4")
    assert events() == ["prepare", "tune", "tune"]


def test_prepare_sees_only_the_images_that_the_network_trained_on(run, refuses):
    run(f"train regular {DATA} --model ConvNet --epochs 1 --train_size 40 --models_dir few")
    run(f"eval toys.py:Prior {DATA} --n_samples 1 --models_dir few")
    (_,), (second,) = split_halves(150, 1, 0)
    counts = 10 + np.bincount(np.load("toy.npz")["y_test"][second])
    assert np.isclose(np.exp(final("toy-ConvNet-prior-1-1")), counts / counts.sum()).all(1).sum() == 75
    save_dataset("toy.npz", train=120)
    assert "not the ones it was trained on" in refuses(f"eval toys.py:Prior {DATA}")


def test_a_recipe_with_snapshots_and_state_resumes_bit_for_bit(run, monkeypatch):
    monkeypatch.setattr(training_job, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(training_job, "MOST_TIME_SPENT_SAVING", float("inf"))
    command = f"train toys.py:Snapshots {DATA} --model ConvNet --epochs 11 --batch_size 100 --penalty 0.1"
    run(f"{command} --models_dir unbroken")
    Path("stop").write_text("9")
    run(command, expect=130)
    Path("stop").unlink()
    assert "training has not finished" in run(f"eval toys.py:Snapshots {DATA}", expect=1).err
    assert "resuming after epoch 4" in run(command).err
    pairs = list(
        zip(
            *(sorted(Path(folder).rglob("toy-Every_ConvNet_run_1-*.pt")) for folder in ("models", "unbroken")),
            strict=True,
        )
    )
    assert len(pairs) == 11
    assert all(same_weights(*pair) for pair in pairs)
    last = torch.load(next(Path("models").rglob("*_run_1-11.pt")))
    assert (last["state_dict"]["classifier.4.bias"][0].item(), last["meta"]["recipe"]["penalty"]) == pytest.approx(
        (0.22, 0.1)
    )

    assert "DEE" in run(f"eval deepens {DATA}").out
    assert "DEE" in run(f"eval toys.py:Snapshots {DATA}").out
    details = log_of("toy-ConvNet-snapshots-unnamed")[1]
    (repeat,) = details["repeats"]
    assert [details["checkpoints"][each]["training_cost"]["epochs"] for each in repeat["checkpoints"]] == [
        *range(1, 12)
    ]
    assert len(log_of("toy-ConvNet-deepens-unnamed")[1]["checkpoints"]) == 3


def test_an_own_prefix_is_found_on_the_papers_data_sets(run):
    Path("toy.npz").rename("CIFAR10.npz")
    run("train toys.py:Snapshots --dataset CIFAR10.npz --model ConvNet --epochs 2")
    assert "from 2 checkpoints" in run("eval toys.py:Snapshots --dataset CIFAR10.npz").err


def test_a_converted_network_is_trained_and_loaded(run):
    run(f"train toys.py:Widened {DATA} --model ConvNet --epochs 1 --width 7")
    assert torch.load(next(Path("models").glob("toy-Wide_*")))["state_dict"]["1.weight"].shape == (7, 4)
    assert "from 1 checkpoint" in run(f"eval toys.py:Widened {DATA} --n_samples 1").err


def test_what_is_not_a_method_is_refused(refuses):
    assert "needs a name of its own" in refuses(f"eval toys.py:Nameless {DATA}")
    assert "the field batch_size needs" in refuses(f"eval toys.py:Clashing {DATA}")
    assert "unseeded random numbers" in refuses(f"eval toys.py:Unseeded {DATA}")
    assert "must be a subclass" in refuses(f"eval toys.py:note {DATA}")
    assert "Did you mean deepens?" in refuses(f"eval deepns {DATA}")
    assert "unknown method 'sgld'" in refuses(f"train sgld {DATA} --model ConvNet")
