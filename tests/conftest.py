import os

os.environ["OMP_NUM_THREADS"] = "1"  # the suite runs one process on each core

import shutil
from dataclasses import dataclass

import pytest

from ensbench.cli.main import main
from ensbench.engine.server import fresh_context
from tests.helpers import save_dataset


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def warm_server():
    """Every process that a test starts through it has these imported already."""
    fresh_context("ensbench.study.commands", "tests.helpers", "torch._dynamo", "sklearn.datasets")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def run(capsys):
    """Run a command in this process; it must succeed."""

    def command(line, *more, expect=0):
        status = main([*line.split(), *map(str, more)])
        result = Result(status, *capsys.readouterr())
        assert status == expect, result.err
        return result

    return command


@pytest.fixture
def refuses(run):
    """Run a command that must fail, and return its one line of complaint."""

    def command(line, *more):
        errors = run(line, *more, expect=1).err.partition("ensbench: error: ")[2]
        assert errors.count("\n") == 1
        return errors

    return command


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    save_dataset(folder / "toy.npz")
    flags = ["--dataset", str(folder / "toy.npz"), "--models_dir", str(folder / "models")]
    assert main(["train", "regular", "--model", "ConvNet", "--members", "3", "--epochs", "6", *flags]) == 0
    return folder


@pytest.fixture
def checkpoints(trained_once, tmp_path):
    """Puts toy.npz, and three ConvNets trained on it, in the working folder."""
    shutil.copytree(trained_once, tmp_path, dirs_exist_ok=True)
    return sorted((tmp_path / "models").glob("*.pt"))
