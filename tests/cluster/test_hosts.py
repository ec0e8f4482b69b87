"""torchrun on two hosts that share a folder, and real disks that are full or read-only."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.cluster.conftest import shell
from tests.cluster.test_slurm import METHOD
from tests.helpers import environment, into, same_evaluations, save_dataset, saved_runs, until

TRAIN = "train own.py:Gated --dataset toy.npz --model ConvNet --epochs 4 --lr 0.01 --precision float32"


@pytest.fixture
def torchrun(namespaces, undo):
    """One rank on the first host, and two on the second."""
    save_dataset("toy.npz", train=100)
    Path("own.py").write_text(METHOD)

    def launch(command):
        launches = []
        for node, name in enumerate(namespaces):
            flags = f"--nnodes 2 --node-rank {node} --nproc-per-node {node + 1} --master-addr 10.77.0.1"
            line = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", *flags.split()]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            variables = environment() | {"GLOO_SOCKET_IFNAME": "link0"}
            launches.append(subprocess.Popen([*line, "-m", "ensbench", *command.split()], env=variables, **streams))
            undo.callback(launches[-1].terminate)
        return launches

    return launch


def ended(launches, seconds=120):
    outputs = [launch.communicate(timeout=seconds)[0] for launch in launches]
    return [launch.returncode for launch in launches], outputs


def test_two_hosts_train_and_evaluate_as_one_process(torchrun, run):
    codes, outputs = ended(torchrun(TRAIN))
    assert (codes, "3 ranks of cpu" in outputs[0], "training loss" in outputs[1]) == ([0, 0], True, False), outputs
    run(f"{TRAIN} --models_dir one")
    torch.testing.assert_close(saved_runs("models"), saved_runs("one"), rtol=1e-3, atol=1e-4)
    command = "eval own.py:Gated --dataset toy.npz --aug_test "
    assert ended(torchrun(command + into("hosts")))[0] == [0, 0]
    run(command + into("alone"))
    same_evaluations("hosts", "alone")


@pytest.mark.parametrize(("fault", "seconds"), [("a rank is killed", 10), ("the cable is pulled", 90)])
def test_both_hosts_fail_promptly_and_one_process_finishes_the_run(fault, seconds, torchrun, namespaces, run):
    Path("closed").touch()
    launches = torchrun(TRAIN)
    until(
        lambda: (
            Path("waiting").exists()
            and any(torch.load(path)["trainer"]["step"] == 4 for path in Path().rglob("*.resume"))
        )
    )
    if fault == "a rank is killed":
        psutil.Process(launches[1].pid).children()[-1].kill()
    else:
        shell(f"ip -n {namespaces[1]} link set link0 down")
    began = time.monotonic()
    codes, outputs = ended(launches, seconds)
    print(f"{fault}: both hosts ended in {time.monotonic() - began:.0f} s")
    assert (codes, "rank 0 lost another rank" in outputs[0]) == ([1, 1], True)
    Path("closed").unlink()
    assert "resuming after epoch 2" in run(TRAIN).err
    run(f"{TRAIN} --models_dir unbroken")
    torch.testing.assert_close(saved_runs("models"), saved_runs("unbroken"), rtol=1e-3, atol=1e-4)


def test_a_study_on_a_disk_that_fills_and_then_with_read_only_checkpoints(disk, run):
    save_dataset("toy.npz", train=100)
    text = 'datasets = "toy.npz"\nmodels = "ConvNet"\nmethods = ["deepens", "kfacl"]\nnetworks = 4\n'
    text += "train.epochs = 2\neval.n_samples = 4\n"
    Path("s.toml").write_text(text)
    run("study s.toml --out roomy --devices cpu")
    disk("small")
    assert "No space left on device" in run("study s.toml --out small --devices cpu,cpu", expect=1).err
    shell("mount -o remount,size=100m small")
    run("study s.toml --out small --devices cpu")
    same_evaluations("small/.megacache", "roomy/.megacache", 0)

    shell("mount -o remount,ro small")
    Path("s.toml").write_text(text + 'models_dir = "small/models"')
    run("study s.toml --devices cpu")
    same_evaluations("logs", "roomy/logs", 0)
    shutil.rmtree(".megacache")
    run("eval deepens --dataset toy.npz --models_dir small/models --fname s --N 4 --devices cpu,cpu")
    same_evaluations("logs", "roomy/logs")
