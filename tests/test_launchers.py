"""The flags of the paper's launchers, as `ensbench train` receives them."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from ensbench.cli.main import main
from tests.helpers import ROOT, save_dataset


def run_launcher(script, *arguments):
    """Returns the process, and the arguments of each call that it made to `ensbench`."""
    (recorder := Path("ensbench")).write_text("#!/bin/sh\nprintf '%s|' \"$@\"\necho\n")
    recorder.chmod(0o755)
    environment = os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "train" / f"train_{script}.sh", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result, [line.split("|")[:-1] for line in result.stdout.splitlines()]


def test_workers_train_different_networks_for_one_ensemble(run):
    save_dataset("toy.npz", train=40, test=20)
    flags = ["--dataset", "toy.npz", "--arch", "ConvNet", "--epochs", "1", "--datapath", "data", "--dir=my weights"]
    for range_flags in ("--start 2 --end 3 --worker a", "--end=2 --worker=b"):
        for arguments in run_launcher("cifar", *flags, *range_flags.split())[1]:
            assert main(arguments) == 0
    metadata = [torch.load(path)["meta"] for path in Path("my weights").glob("*.pt")]
    assert sorted(meta["member"] for meta in metadata) == [1, 2, 2, 3]
    assert "members: 4 in" in run("eval deepens --dataset toy.npz --repeats 1 --models_dir", "my weights").err


def test_the_imagenet_launcher_translates_the_same_flags():
    calls = run_launcher("imagenet", "--method", "vi", "--start", "4", "--datapath", "raw-data", "--dir", "weights")[1]
    expected = "train vi --dataset ImageNet --arch ResNet50 --data_path raw-data --models_dir weights --run 4"
    assert calls == [expected.split()]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--start 3 --end 2", "got --start 3 and --end 2"), ("--end x", "--end x"), ("--dir --end 2", "--dir needs a")],
)
def test_an_invalid_launcher_flag_gets_one_line(flags, expected):
    result, calls = run_launcher("cifar", *flags.split())
    assert (result.returncode, calls, result.stderr.count("\n")) == (2, [], 1)
    assert expected in result.stderr
