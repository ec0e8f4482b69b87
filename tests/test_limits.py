"""Files that carry code are never run, and those that promise too much are refused before they are unpacked."""

import io
import multiprocessing
import os
import pickle
import resource
import struct
import sys
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from ensbench import BNNLRCalibrator, EnsbenchError, ProbabilisticBackpropagation
from ensbench.cli.main import main
from tests.helpers import logits_and_labels, save_dataset, save_photographs

OWN_WEIGHTS = "eval onenet --dataset toy.npz --model ConvNet --image_size 8 --mean 0.5 --std 0.2 --checkpoints"


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        *((name, "score") for name in ("objects.npy", "objects.npz", "bare.npy", "zip.pt", "old.pt", "bare.pt")),
        *((name, OWN_WEIGHTS) for name in ("zip.pt", "old.pt", "bare.pt", "bare.safetensors")),
        *((name, "train regular --model ConvNet --dataset") for name in ("objects.npz", "bare.npz")),
        *((name, "calibrate train --dataset") for name in ("objects.npz", "bare.npz", "zip.pt")),
        ("zip.pt", "calibrate predict --logits toy.npz --model_dir"),
    ],
)
def test_pickled_code_is_refused_and_never_run(name, command, refuses):
    save_dataset("toy.npz")
    objects, stem = np.array([Code()]), name.partition(".")[0]
    if name == "objects.npz":
        np.savez(name, **dict.fromkeys(("x_train", "y_train", "val_logits", "val_labels"), objects))
    elif stem == "objects":
        np.save(name, objects)
    elif stem == "bare":
        Path(name).write_bytes(pickle.dumps(Code()))
    else:
        torch.save({"state_dict": {"weight": Code()}}, name, _use_new_zipfile_serialization=stem == "zip")
    message = refuses(command, name)
    assert name in message
    assert "pickled code" in message or stem == "bare"  # which is of no format that we read
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", [BNNLRCalibrator, ProbabilisticBackpropagation])
def test_a_saved_estimator_runs_no_code(kind):
    torch.save({"estimator": kind.__name__, "settings": Code()}, "saved")
    with pytest.raises(EnsbenchError, match="pickled code"):
        kind.load("saved")
    assert not Path("ran").exists()


def test_a_cache_entry_runs_no_code(checkpoints, run):
    command = "eval kfacl --dataset toy.npz --scale 0.01 --n_samples 2 --repeats 1"
    before = run(command).out
    entries = list(Path(".megacache/members").iterdir())
    assert {entry.suffix for entry in entries} == {".pt", ".npz"}
    for entry in entries:
        if entry.suffix == ".pt":
            torch.save(Code(), entry)
        else:
            np.savez(entry, log_probs=np.array([Code()]), seconds=1)
    assert run(command).out == before
    assert not Path("ran").exists()


def test_a_checkpoint_that_was_compressed_afterwards_gives_the_same(checkpoints, run):
    with zipfile.ZipFile(checkpoints[0]) as stored, zipfile.ZipFile("small.pt", "w", zipfile.ZIP_DEFLATED) as small:
        for name in stored.namelist():
            small.writestr(name, stored.read(name))
    command = "eval onenet --dataset toy.npz --cache_gb 0 --checkpoints"
    assert run(command, "small.pt").out == run(command, checkpoints[0]).out


def promising_zip(path, names, size, head=b""):
    """Each entry declares `size` bytes, as a zip that really holds them would."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, head + bytes(10_000))
            archive.getinfo(name).file_size = size


def npy_header(*shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def promising_png(side):
    Image.new("1", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


def photographs_with(write):
    save_photographs("photos")
    write(Path("photos/train/cat/0.png"))


def study(lines):
    Path("big.toml").write_text(f'datasets = "CIFAR10"\nmethods = "all"\n{lines}')


LOG_HEADER = b"rowid,dataset,architecture,ensemble_method,n_samples,metric,value,info\n"
ON_PHOTOGRAPHS = "train regular --model ConvNet --epochs 1 --num_workers 0 --dataset photos"
TOO_MUCH = {
    "npz": (lambda: promising_zip("a.npz", ["logits.npy"], 10**11), "score a.npz", "limit is 64 GB"),
    "images": (
        lambda: promising_zip("a.npz", ["x_train.npy", "y_train.npy"], 4 * 10**10),
        "train regular --model ConvNet --dataset a.npz",
        "limit is 64 GB",
    ),
    "npz header": (
        lambda: zipfile.ZipFile("a.npz", "w").writestr("logits.npy", npy_header(10**8, 1000)),
        "score a.npz",
        "a.npz: cannot be read",
    ),
    "npy header": (lambda: Path("a.npy").write_bytes(npy_header(10**8, 1000)), "score a.npy", "greater than file size"),
    "pt": (lambda: promising_zip("a.pt", ["a/data.pkl"], 10**11), f"{OWN_WEIGHTS} a.pt", "limit is 64 GB"),
    "strides": (
        lambda: torch.save({"weight": torch.zeros(1).expand(10**5, 10**5)}, "a.pt"),
        f"{OWN_WEIGHTS} a.pt",
        "limit is 1 GB",
    ),
    "strides in a Counter": (
        lambda: torch.save(Counter(logits=torch.zeros(1).expand(10**9, 10)), "a.pt"),
        "score a.pt",
        "limit is 1 GB",
    ),
    "one log": (lambda: promising_zip("a.zip", ["a.csv"], 10**9, LOG_HEADER), "report a.zip", "limit is 0.25 GB"),
    "logs": (
        lambda: promising_zip("a.zip", [f"{number}.csv" for number in range(20)], 2 * 10**8, LOG_HEADER),
        "report a.zip",
        "limit is 2 GB",
    ),
    "a log's size": (
        lambda: Path("a.csv").write_bytes(LOG_HEADER + b"0,a,b,c,999999999,ll,-1,\n"),
        "report a.csv",
        "for n_samples",
    ),
    "pixels": (lambda: photographs_with(lambda png: png.write_bytes(promising_png(10**5))), ON_PHOTOGRAPHS, "limit of"),
    "sliver": (lambda: photographs_with(Image.new("1", (1, 10**6)).save), ON_PHOTOGRAPHS, "limit is 1,000 to 1"),
    "side": (lambda: save_photographs("photos"), f"{ON_PHOTOGRAPHS} --image_size 99999", "limit is 10,000"),
    "jobs": (lambda: study('models = "VGG16"\nruns = 9000'), "study big.toml --dry_run", "more than 20,000 jobs"),
    "runs": (lambda: study('models = "VGG16"\nruns = 999999999'), "study big.toml", "less than or equal to 20000"),
    "members": (list, "train regular --model ConvNet --dataset toy.npz --members 999999999", "limit is 100,000"),
    "samples": (list, "eval dropout --dataset toy.npz --n_samples 999999999", "limit is 100,000"),
    "splits": (lambda: np.save("a.npy", logits_and_labels(9)[0]), "score a.npy --splits 999999999", "limit is 1,000"),
}


def run_within_limits(folder, command):
    """Half a gigabyte more than the imports take, and ten seconds of a core."""
    os.chdir(folder)
    sys.stderr = Path("errors").open("w", buffering=1)  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    sys.exit(main(command.split()) + 10)


@pytest.mark.parametrize("case", TOO_MUCH)
def test_input_past_a_limit_is_refused_under_a_memory_cap(case, tmp_path):
    prepare, command, words = TOO_MUCH[case]
    save_dataset("toy.npz")
    prepare()
    child = multiprocessing.get_context("forkserver").Process(target=run_within_limits, args=(tmp_path, command))
    child.start()
    child.join()
    errors = Path("errors").read_text()
    assert child.exitcode == 11, errors
    assert words in errors.splitlines()[-1]
