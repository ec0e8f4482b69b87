"""Jobs that share their folders, are killed as they write, or find no room."""

import multiprocessing
import os
import resource
import signal
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from ensbench import build_network
from ensbench.cli.main import main
from ensbench.hashing import stamp
from tests.helpers import ROOT, environment, into, only, same_evaluations, save_dataset, saved_runs

KFACL = "eval kfacl --dataset toy.npz --N 2 --repeats 2 --scale 0.01 --devices cpu "


def in_a_child(command, prepare=None, *arguments):
    child = multiprocessing.get_context("forkserver").Process(target=_child, args=(command, prepare, arguments))
    child.start()
    return child


def _child(command, prepare, arguments):
    with Path(f"{os.getpid()}.err").open("w") as file:
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare(*arguments)
    os._exit(main(command.split()))


def status(child):
    child.join()
    return child.exitcode


def die_in_write(number, kill):
    """Half way through a file."""
    original = Path.replace

    def replace(temporary, path):
        nonlocal number
        if (number := number - 1) < 0:
            os.truncate(temporary, temporary.stat().st_size // 2)
            os.kill(os.getpid(), kill)
        return original(temporary, path)

    Path.replace = replace


def test_an_evaluation_killed_in_each_write_ends_as_an_unbroken_one(checkpoints, run):
    run(KFACL + into("unbroken"))
    kills = [signal.SIGTERM, signal.SIGKILL] * 10
    codes = []
    while 0 not in codes:
        codes.append(status(in_a_child(KFACL + into("broken"), die_in_write, len(codes) // 2 + 1, kills[len(codes)])))
    assert codes[:-1] == [-kill for kill in kills[: len(codes) - 1]] != []
    for path in Path("broken/members").glob("[!.]*"):
        os.truncate(path, path.stat().st_size - 100)
    run(KFACL + into("broken") + " --devices cpu,cpu")
    same_evaluations("broken", "unbroken")


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    "command", [KFACL + into("{0}"), "train swag --dataset toy.npz --arch ConvNet --epochs 2 --models_dir {}"]
)
def test_a_write_that_finds_no_room_is_named_and_leaves_nothing_behind(command, checkpoints, run):
    child = in_a_child(command.format("full"), limit_files, 100_000)
    assert status(child) == 1
    last = Path(f"{child.pid}.err").read_text().splitlines()[-1]
    assert last.startswith("ensbench: error: ")
    assert "full/" in last
    assert last.endswith(".pt: File too large")
    assert not list(Path("full").rglob("*.tmp"))
    for folder in ("full", "roomy"):
        run(command.format(folder))
    if command.startswith("eval"):
        same_evaluations("full", "roomy", 0)
    else:
        torch.testing.assert_close(saved_runs("full"), saved_runs("roomy"), rtol=0, atol=0)


def test_evaluations_at_once_on_one_tiny_cache_lose_and_double_nothing(checkpoints, run):
    commands = [f"eval {method} --dataset toy.npz --N 6 --aug_test --devices cpu" for method in ("deepens", "dropout")]
    children = [in_a_child(f"{command} --cache_gb 1e-5 {into('shared')}") for command in commands * 2]
    for command in commands:
        run(f"{command} {into('alone')}")
    assert list(map(status, children)) == [0] * 4
    same_evaluations("shared", "alone", 0)


def test_evaluation_writes_nothing_among_the_checkpoints(checkpoints, run):
    def state():
        return {path: stamp(path) for path in (Path("models"), *Path("models").rglob("*"))}

    before = state()
    run(KFACL + " --devices cpu,cpu")
    assert state() == before


def test_the_cache_is_shown_and_pruned_oldest_first(checkpoints, run, refuses):
    assert "no such folder" in refuses("cache")
    run("eval deepens --dataset toy.npz")
    only("members/*.pt").unlink()  # the count of test images that were trained on
    oldest, *others = entries = sorted(Path(".megacache/members").iterdir())
    abandoned, in_progress, own = (
        Path(".megacache/members", name) for name in (f".{1:016}.tmp", f".{2:016}.tmp", "my.pt")
    )
    for path in (abandoned, in_progress, own):
        path.touch()
    for path in (oldest, abandoned, own):
        os.utime(path, (0, 0))
    assert "3 files" in run("cache").out.splitlines()[0]
    assert (
        "2 files" in run("cache --prune", (sum(path.stat().st_size for path in entries) - 1) / 1e9).out.splitlines()[0]
    )
    assert set(Path(".megacache/members").iterdir()) == {*others, in_progress, own}
    assert "0 files" in run("cache --prune 0").out.splitlines()[0]
    assert len(list(Path(".megacache").glob("*.npy"))) == 6


def test_fetching_the_published_weights_from_a_stand_in(run):
    torch.save({"state_dict": build_network("PreResNet110", 4).state_dict()}, "net.pt")
    with zipfile.ZipFile("weights.zip", "w") as archive:
        archive.write("net.pt", "deepens/CIFAR10-PreResNet110-1.pt")
    Path("my models/.deepens_cifars").mkdir(parents=True)
    Path("my models/.deepens_cifars/part.zip").write_text("an earlier download")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=".")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path("yadisk-direct").write_text(
            f"#!/bin/sh\necho $1 >>asked; echo http://127.0.0.1:{server.server_port}/weights.zip"
        )
        Path("yadisk-direct").chmod(0o755)
        variables = environment() | {"PATH": f".:{environment()['PATH']}", "no_proxy": "*"}
        for _ in range(2):
            subprocess.run(["bash", ROOT / "utils/fetch_weights.sh", "cifars", "my models"], env=variables, check=True)
        server.shutdown()
    assert Path("asked").read_text() == "https://yadi.sk/d/8C5jBz-licWMqQ?w=1\n"
    assert [path.name for path in Path("my models").iterdir()] == ["deepens_cifars"]
    save_dataset("CIFAR10.npz", test=20, side=32)
    run("eval deepens --dataset CIFAR10.npz --models_dir", "my models")
    assert np.load(".megacache/logits_CIFAR10-PreResNet110-deepens-1-1.npy").shape == (20, 4)
