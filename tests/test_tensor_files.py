"""The reader of `torch.save` files, against the values that were saved and on damaged input."""

import argparse
import collections
import datetime
import enum
import multiprocessing
import os
import random
import resource
import sys
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.serialization import config

from ensbench import EnsbenchError, ProbabilisticBackpropagation
from ensbench.data.tensors import load_tensors
from ensbench.store.checkpoints import checkpoint_digest, read_checkpoint
from tests.helpers import loader, logits_and_labels, table
from tests.torch_files import WRITERS, save_sequential, save_tar

for_each_format = pytest.mark.parametrize("file_format", WRITERS)


class Schedule(enum.Enum):
    COSINE = 1


class Hyperparameters(dict):
    """Like Lightning's AttributeDict."""

    class Nested:
        pass


class SideEffect:
    """Unpickling it would create the file `ran`."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


class SystemCall:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def build_numeric_content():
    torch.manual_seed(0)
    network, base = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(4, 6)
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    (with_attribute := torch.ones(2)).note = "an attribute"
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int16, torch.uint8, torch.bool)
    return {
        "state_dict": network.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "views": [base, base[1:, 2:].T, nn.Parameter(base[2]), base[0, 0].expand(3), torch.zeros(0, 2), with_attribute],
        "dtypes": [base.abs().to(dtype) for dtype in dtypes],
        "sparse": torch.eye(3).to_sparse(),
        "numpy": [np.float32(0.5), np.int64(3), np.bool_(True), np.asfortranarray(np.arange(6.0).reshape(2, 3))],
    }


def build_auxiliary_objects():
    cycle = {}
    cycle["self"] = cycle
    return {
        "args": argparse.Namespace(data=Path("/data"), name="café", schedule=Schedule.COSINE),
        "hyper_parameters": Hyperparameters(lr=0.1, activation=nn.ReLU, device=torch.device("cpu")),
        "rng": [np.random.get_state(), np.random.default_rng(0), random.Random(0).gauss],  # noqa: NPY002
        "other": [datetime.date(2019, 8, 4), collections.defaultdict(list, loss=[1.0]), range(3), {1}, cycle],
        "nested": Hyperparameters.Nested(),
        "criterion": nn.CrossEntropyLoss(torch.ones(2)),
        "objects": np.array([None, {}]),
        "callback": SideEffect(),
    }


@for_each_format
def test_tensors_and_arrays_equal_the_saved_ones_and_other_objects_are_not_built(file_format):
    expected = build_numeric_content()
    WRITERS[file_format](expected | build_auxiliary_objects(), "file.pt")
    loaded = load_tensors(Path("file.pt"))
    torch.testing.assert_close({key: loaded[key] for key in expected}, expected, rtol=0, atol=0)
    assert loaded["state_dict"]._metadata == expected["state_dict"]._metadata
    base, view, parameter, *_ = loaded["views"]
    assert (view.data_ptr() - base.data_ptr(), base.data_ptr() % 16, type(parameter)) == (32, 0, nn.Parameter)
    assert (loaded["args"].data.name, loaded["hyper_parameters"]["lr"]) == ("pathlib.PosixPath", 0.1)
    assert not Path("ran").exists()


def test_the_tar_format_gives_what_torch_gives():
    save_tar(collections.OrderedDict(weight=torch.randn(3, 4).T[1:], bias=torch.randn(3)), "file.pth")
    expected = torch.load("file.pth", weights_only=False)
    torch.testing.assert_close(load_tensors(Path("file.pth")), expected, rtol=0, atol=0)


def test_a_big_endian_zip_and_one_without_checksums_load():
    expected = torch.randn(5)
    with config.patch({"save.compute_crc32": False}):
        torch.save(expected, "unchecked.pt")
    torch.save(torch.from_numpy(expected.numpy().byteswap()), "little.pt")
    with zipfile.ZipFile("little.pt") as source, zipfile.ZipFile("big.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, b"big" if name.endswith("byteorder") else source.read(name))
    assert torch.equal(load_tensors(Path("big.pt")), expected)
    assert torch.equal(load_tensors(Path("unchecked.pt")), expected)


@for_each_format
def test_a_system_call_beside_the_weights_is_reported(file_format):
    WRITERS[file_format]({"state_dict": {"weight": torch.ones(1)}, "hook": SystemCall()}, "file.pt")
    with pytest.raises(EnsbenchError, match=r"pickled code \('posix.mkdir'\)"):
        read_checkpoint(Path("file.pt"))
    assert not Path("ran").exists()


def test_predictions_and_estimators_load_from_the_sequential_format(run):
    logits, labels = logits_and_labels(50)
    np.savez("clean.npz", logits=logits, labels=labels)
    save_sequential({"logits": torch.tensor(logits), "labels": labels, **build_auxiliary_objects()}, "old.pt")
    assert run("score old.pt --json").out == run("score clean.npz --json").out
    inputs, targets = table(20)
    (estimator := ProbabilisticBackpropagation(layer_sizes=[3, 4, 1])).fit(loader(inputs, targets), num_epochs=1)
    estimator.save("zip.saved")
    save_sequential(torch.load("zip.saved"), "sequential.saved")
    loaded = ProbabilisticBackpropagation.load("sequential.saved")
    torch.testing.assert_close(loaded.predict(inputs), estimator.predict(inputs), rtol=0, atol=0)


def mutate_bytes(data, generator):
    """A truncation, or up to three overwrites, insertions, deletions or oversized integers."""
    if generator.random() < 0.2:
        return data[: generator.randrange(len(data))]
    for _ in range(generator.randint(1, 3)):
        offset, source = generator.randrange(len(data)), generator.randrange(len(data))
        replacement = generator.choice(
            [generator.randbytes(1), data[source : source + 12], b"", b"\xff\xff\xff\x7f", b"\xff" * 8]
        )
        data = data[:offset] + replacement + data[offset + generator.choice([len(replacement)] * 3 + [0, 5]) :]
    return data


def load_mutations(directory, seed, trial_count):
    """Runs in a child process, with 256 MB more address space than its imports take."""
    os.chdir(directory)
    original, generator, outcomes = Path("original.pt").read_bytes(), random.Random(seed), collections.Counter()
    expected_digest = checkpoint_digest(Path("original.pt"))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10 + trial_count // 20,) * 2)
    imports = []
    sys.addaudithook(lambda event, arguments: imports.append(arguments) if event == "pickle.find_class" else None)
    for trial in range(trial_count):
        (path := Path(f"{trial}.pt")).write_bytes(data := mutate_bytes(original, generator))
        try:
            digest = checkpoint_digest(path)
            outcomes["loaded"] += 1
            assert digest == expected_digest or not original.startswith(data), f"truncated {path} has other weights"
        except EnsbenchError as error:
            message = str(error)
            assert message.startswith(f"{path}: "), message
            assert len(message.splitlines()) == 1, message
            assert len(message) < 500, message
            assert "MemoryError" not in message, message
            assert "allocate" not in message, message
            outcomes["refused"] += 1
        path.unlink()
    assert not imports
    assert min(outcomes["loaded"], outcomes["refused"]) > trial_count / 50, outcomes


@pytest.mark.parametrize(("seed", "file_format"), list(enumerate([*WRITERS, "tar"])))
def test_a_mutated_file_loads_or_gets_one_line_within_a_memory_cap_and_runs_no_code(seed, file_format, tmp_path):
    content = build_numeric_content() | {"args": argparse.Namespace(data=Path("/data")), "callback": SideEffect()}
    if file_format == "tar":
        save_tar(dict(content["optimizer"][0]), "original.pt")
        Path("original.pt").write_bytes(Path("original.pt").read_bytes().rstrip(b"\0") + bytes(1024))
    else:
        WRITERS[file_format](content, "original.pt")
    trial_count = int(os.environ.get("ENSBENCH_MUTATION_COUNT", 100))
    child = multiprocessing.get_context("forkserver").Process(target=load_mutations, args=(tmp_path, seed, trial_count))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert not Path("ran").exists()
