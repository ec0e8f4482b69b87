"""The processes that decode image files."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakValueDictionary

import pytest
import torch

from ensbench.data import feed as feed_module
from ensbench.data import workers
from ensbench.data.catalog import open_dataset
from ensbench.data.feed import Feed
from ensbench.data.images import FileImages
from ensbench.data.preprocessing import Preprocessing
from tests.helpers import CPU, save_photographs

PREPROCESSING = Preprocessing((16, 16), (0.5,) * 3, (0.2,) * 3, flip=True, resize=18)
TRAIN = "train regular --dataset pets --model ConvNet --image_size 16 --num_workers 2"


@pytest.fixture(autouse=True)
def photographs():
    save_photographs("pets", each=6)


@pytest.fixture(autouse=True)
def no_inherited_pools(monkeypatch):
    """An earlier test's workers were forked without this test's patches."""
    monkeypatch.setattr(workers, "_pools", WeakValueDictionary())


@pytest.fixture
def get_worker_records(monkeypatch):
    """Gives a (process id, chunk size, whether SIGUSR2 is ignored) for each image that a worker has decoded."""
    original = FileImages.picture

    def record_and_decode(images, index):
        if multiprocessing.current_process().daemon:
            with Path("decoded.txt").open("a") as file:
                print(os.getpid(), len(images), int(signal.getsignal(signal.SIGUSR2) == signal.SIG_IGN), file=file)
        return original(images, index)

    Path("decoded.txt").touch()
    monkeypatch.setattr(FileImages, "picture", record_and_decode)
    return lambda: [tuple(map(int, line.split())) for line in Path("decoded.txt").read_text().splitlines()]


def test_a_small_set_starts_no_workers(run, get_worker_records):
    run(f"{TRAIN} --epochs 2 --batch_size 4")
    assert get_worker_records() == []


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the number of workers is capped at that of the cores")
def test_workers_start_once_for_a_job_and_keep_signal_dispositions(run, get_worker_records, monkeypatch):
    monkeypatch.setattr(feed_module, "MAX_CHUNK_SIZE", 3)
    previous_handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        for command in (
            f"{TRAIN} --epochs 2 --members 2",
            "eval kfacl --dataset pets --num_workers 2 --n_samples 2 --repeats 1 --scale 0.1",  # reads both splits
        ):
            Path("decoded.txt").write_text("")
            run(command)
            process_ids, chunk_sizes, ignores_signal = map(set, zip(*get_worker_records(), strict=True))
            assert (len(process_ids), max(chunk_sizes), ignores_signal) == (2, 3, {1})
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)


def test_nested_and_abandoned_passes_are_right_and_workers_end_with_the_feed(monkeypatch):
    monkeypatch.setattr(feed_module, "MAX_CHUNK_BYTES", 2 * 16 * 16 * 3)
    images, other_children = open_dataset("pets", Path()).train, set(multiprocessing.active_children())
    expected = list(Feed(images, PREPROCESSING, CPU).in_order(5))
    feed = Feed(images, PREPROCESSING, CPU, workers=1)
    for batch, expected_batch in zip(feed.in_order(5), expected, strict=True):
        torch.testing.assert_close((batch, next(feed.in_order(5))), (expected_batch, expected[0]), rtol=0, atol=0)
    assert len(set(multiprocessing.active_children()) - other_children) == 2
    del feed
    assert set(multiprocessing.active_children()) <= other_children


def test_no_child_process_runs_the_main_script_again(run, monkeypatch):
    """It may have no `__main__` guard."""
    Path("script.py").write_text("open('imported', 'w')")
    monkeypatch.setitem(
        sys.modules, "__main__", SimpleNamespace(__file__=str(Path("script.py").absolute()), __spec__=None)
    )
    monkeypatch.setattr(feed_module, "MAX_CHUNK_SIZE", 3)
    run(f"{TRAIN} --epochs 1")
    run("eval deepens --dataset pets --devices cpu,cpu")
    assert not Path("imported").exists()
