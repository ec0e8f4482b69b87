import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import synthetic
from ensbench.methods.catalog import METHODS
from ensbench.store.logs import read_logs
from ensbench.study import commands
from tests.helpers import ROOT, environment, log_of

SEED_FLAGS = (
    "--dataset=toy.npz --data_path ~/data --models_dir models --aug_test --batch_size 32 --num_workers 2 --fname x"
)


def launch(*command):
    return subprocess.run([sys.executable, *command], env=environment(), capture_output=True, text=True)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["eval", "--help"], ["calibrate", "train", "-h"], ["score", "p.npy", "--labels", "y.npy"]]
)
def test_help_and_scoring_import_no_torch(arguments):
    members, labels = synthetic.members(2, 100, 3)
    np.save("p.npy", members)
    np.save("y.npy", labels)
    result = launch("-X", "importtime", "-m", "ensbench", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "ensbench.errors" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("method", "ipython"), [("deepens", True), ("onenet", False), ("dropout", True), ("bnnlr", True)]
)
def test_ens_scripts_take_every_flag_of_the_papers(method, ipython, checkpoints):
    interpreter = ["-m", "IPython", "--"] * ipython
    result = launch(*interpreter, ROOT / "ens" / f"ens-{method}.py", *SEED_FLAGS.split(), "--n_samples", "2")
    assert result.returncode == 0, result.stderr
    assert set(log_of(f"toy-ConvNet-{method}_augment-x")[0]["ensemble_method"]) == {
        f"{method}_augment",
        f"{method}_augment (ts)",
    }


def test_under_ipython_help_works_and_an_error_is_one_line():
    script = ["-m", "IPython", "--", ROOT / "ens" / "ens-onenet.py"]
    result = launch(*script, "-h")
    assert (result.returncode, "--aug_test" in result.stdout) == (0, True)
    result = launch(*script, "--dataset=CIFAR1")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("ensbench: error: unknown data set 'CIFAR1'. Did you mean CIFAR10?")
    assert result.stderr.count("\n") == 1


def test_every_method_has_a_script():
    assert {path.stem.removeprefix("ens-") for path in (ROOT / "ens").glob("*.py")} == set(METHODS)


def test_the_demo_covers_every_method_and_learns(run, monkeypatch):
    text = (commands.SHIPPED / "demo.toml").read_text()
    for usual, fewer in (("networks = 10", "networks = 2"), ("runs = 2", "runs = 1"), ("samples = 10", "samples = 3")):
        text = text.replace(usual, fewer)
    text = re.sub(r"(?<=epochs = )\d+|(?<=cycles = )\d+", lambda match: str(int(match[0]) // 3), text)
    Path("home").mkdir()
    Path("home/demo.toml").write_text(text)
    monkeypatch.setattr(commands, "SHIPPED", Path("home"))
    printed = {line.split()[0] for line in run("demo --out here").out.splitlines() if line}
    logs = read_logs(Path("here/logs"))
    assert printed > {log.method for log in logs} == {name + suffix for name in METHODS for suffix in ("", "_augment")}
    for log in logs:
        scores = log.curves.groupby(["metric", "calibrated", "n_samples"])["value"].mean()
        assert log.augmented or scores["acc", False].iloc[-1] > 0.96, log.method
        assert (scores["ll", True] - scores["ll", False]).min() > -0.02, log.method
    assert Path("here/dee.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in Path().iterdir() if path.name != "home"] == ["here"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("evl", "Did you mean eval?"),
        ("eval deepens --dataset gone.npz", "gone.npz: no such file or folder"),
        ("eval deepens --dataset Digits --n_samples 0", "--n_samples must be at least 1"),
        ("train regular --dataset Digits --model ConvNet --device cuda:99", "torch sees"),
        ("train regular --dataset Digits --model ConvNet --lr -1", "must be positive"),
        ("train regular --dataset Digits --model ConvNet --mean 120 --std 60", "scale of 0 to 1"),
        ("train regular --dataset Digits --model torchvision:alexnet", "see --image_size"),
    ],
)
def test_bad_flags_get_one_line(line, words, refuses):
    assert words in refuses(line)
