"""No command replaces the log or the log-probs of another experiment."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from ensbench import compute_metrics
from ensbench.hashing import digest
from ensbench.store.logs import Log, read_logs, write_log
from tests.helpers import ROOT, log_of, save_dataset

DEEPENS = "eval deepens --dataset toy.npz"


def read_results():
    return {
        path: path.read_bytes() for pattern in ("logs/[!.]*", ".megacache/**/*.npy") for path in Path().glob(pattern)
    }


def assert_logs_match_their_log_probs(expected_count):
    logs = read_logs(Path("logs"))
    assert len(logs) == expected_count
    for log in logs:
        rows = log.curves.query("metric == 'll' and not calibrated and n_samples == n_samples.max()")
        for (name, expected_digest), ll in zip(log.details["log_probs"].items(), rows["value"], strict=True):
            log_probs = np.load(path := Path(".megacache", name))
            labels = np.load(path.with_name(f"{log.dataset}-targets.npy"))
            assert digest(log_probs) == expected_digest
            assert compute_metrics(log_probs, labels)["ll"] == pytest.approx(ll, abs=1e-5)


def save_other_networks(checkpoints):
    for index, path in enumerate(checkpoints):
        weights = torch.load(path)["state_dict"]
        torch.save({key: value * 0.9 for key, value in weights.items()}, f"other{index}.pt")
    return "--checkpoints other0.pt other1.pt other2.pt --model ConvNet --image_size 8 --mean 0.5 --std 0.15"


def save_other_test_set(_):
    Path("blur").mkdir()
    save_dataset("blur/toy.npz", seed=5)
    return "--dataset blur/toy.npz"


@pytest.mark.parametrize(
    "create_flags",
    [
        save_other_networks,
        save_other_test_set,
        lambda _: "--mean 0.4 --fname other",
        lambda _: "--n_samples 2 --repeats 1",
        lambda _: "--repeats 2",
        lambda _: "--seed 1",
    ],
)
def test_another_experiment_keeps_both_results(create_flags, checkpoints, run):
    flags = create_flags(checkpoints)
    run(DEEPENS)
    first = read_results()
    messages = run(f"{DEEPENS} {flags}").err
    both = read_results()
    assert first.items() < both.items()
    assert all(
        str(path if path.suffix == ".csv" else path.parent) in messages
        for path in both.keys() - first.keys()
        if len(path.parts) > 2 or path.suffix == ".csv"
    )
    assert_logs_match_their_log_probs(2)
    for repeated_flags in ("", flags):
        run(f"{DEEPENS} {repeated_flags}")
    assert read_results() == both


def test_an_extended_experiment_replaces_its_results(checkpoints, run):
    checkpoints[2].rename("later")
    run(f"{DEEPENS} --n_samples 2")
    Path("later").rename(checkpoints[2])
    run(f"{DEEPENS} --n_samples 2")  # other log-probs under the same names
    assert_logs_match_their_log_probs(1)
    run(DEEPENS)
    assert log_of("toy-ConvNet-deepens-unnamed")[0]["n_samples"].max() == 3
    assert_logs_match_their_log_probs(1)
    assert not Path(".megacache/experiments").exists()


def test_log_probs_are_kept_when_their_log_is_in_another_directory(checkpoints, run):
    run(DEEPENS)
    first = read_results()
    assert "kept another experiment's in .megacache" in run(f"{DEEPENS} --mean 0.4 --logs_dir elsewhere").err
    assert first.items() < read_results().items()


def create_log(sizes=(1, 2), **details):
    curves = pd.DataFrame({"n_samples": sizes, "metric": "ll", "calibrated": True, "value": -0.5, "repeat": 1})
    return Log(
        "data",
        "net",
        "method",
        "unnamed",
        curves,
        {"seed": 0, "precision": "float32", "members": ["a", "b"], **details},
    )


@pytest.mark.parametrize(
    ("changes", "replaces"),
    [
        ({"package_version": "9", "seconds": [1.0]}, True),
        ({"members": ["a", "b", "c"], "sizes": (1, 2, 3)}, True),
        ({"members": ["b", "a"]}, False),
        ({"members": ["a"], "sizes": (1,)}, False),
        ({"options": {"scale": 2}}, False),
        ({"precision": "auto"}, True),
        ({"precision": "bfloat16"}, False),
    ],
)
def test_only_the_same_experiment_replaces_a_log(changes, replaces):
    first = write_log(Path("logs"), create_log(options={"scale": 1}))
    assert (write_log(Path("logs"), create_log(**{"options": {"scale": 1}} | changes)) == first) == replaces


@pytest.mark.parametrize("damage", [lambda path: path.with_suffix(".json").unlink(), lambda path: path.write_text("x")])
def test_a_log_that_cannot_be_identified_is_kept(damage):
    damage(first := write_log(Path("logs"), create_log()))
    content = first.read_bytes()
    assert write_log(Path("logs"), create_log()) != first
    assert first.read_bytes() == content


def test_concurrent_experiments_get_distinct_names():
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda seed: write_log(Path("logs"), create_log(seed=seed)), range(4)))
    assert [json.loads(path.with_suffix(".json").read_text())["seed"] for path in paths] == [0, 1, 2, 3]


def test_evaluating_a_released_checkpoint_again_replaces_its_released_log(run):
    released, name = ROOT / "tests/format_1", "Digits-tiny_make-deepens-unnamed"
    shutil.copytree(released, "logs", ignore=lambda _, names: [each for each in names if not each.startswith(name)])
    shutil.copy(released / "tiny.py", ".")
    run("eval deepens --dataset Digits --model tiny.py:make --checkpoints", *released.glob("*.pt"))
    assert [path.stem for path in Path("logs").glob("*.csv")] == [name]
    assert "member_precisions" in log_of(name)[1]


def test_caveats_are_recorded_in_the_log(run):
    data = save_dataset("toy.npz", train=2000)
    data["x_test"][:6] = data["x_train"][1:7]  # between the images that the checkpoint's metadata samples
    np.savez("toy.npz", **data, class_names=list("abcd"))
    source = "from torch import nn\ndef make(n): return nn.Sequential(nn.Flatten(), nn.Linear(192, n), nn.{}())"
    Path("mine.py").write_text(source.format("Identity"))
    run("train regular --dataset toy.npz --model mine.py:make --epochs 1")
    np.savez("toy.npz", **data, class_names=list("abcx"))
    Path("mine.py").write_text(source.format("Tanh"))
    run(f"{DEEPENS} --model mine.py:make")
    assert log_of("toy-mine_make-deepens-unnamed")[1]["caveats"] == {
        "trained_on_test_images": "was trained on test images: 6 of the 150 are in its training set",
        "model_code_changed": "the code of mine.py:make has changed since it was trained",
        "classes_renamed": "calls class 3 'd', but toy calls it 'x'",
    }
