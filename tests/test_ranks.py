"""Evaluation on several gloo ranks against one process, and what happens when one of them fails."""

import json
import random
import shutil
import signal
import socket
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from ensbench.cli.main import main
from ensbench.data import feed
from ensbench.data.images import FileImages
from ensbench.engine.prediction import BLOCK, piece_of
from ensbench.methods.catalog import METHODS
from ensbench.pipeline import members, worker
from ensbench.pipeline.lineup import Member
from ensbench.pipeline.trips import plan_trips
from tests.helpers import ROOT, final, into, same_evaluations, save_dataset, save_photographs, start, until

METHOD = """
import os, time
from dataclasses import dataclass
from pathlib import Path

from ensbench import Method


@dataclass(frozen=True)
class Marked(Method):
    name = "marked"
    sleep: float = 0.0

    def weights(self, source, number):
        Path(f"{os.environ.get('RANK', '')}-{os.getpid()}-{number}.mark").touch()
        time.sleep(self.sleep)
        return {}


@dataclass(frozen=True)
class Faulty(Method):
    name = "faulty"

    def weights(self, source, number):
        return {} if number < 3 else 1 / 0
"""
COUNTING = """
from multiprocessing import parent_process
from ensbench.data.images import FileImages

def picture(images, index, original=FileImages.picture):
    with open("decoded.txt", "a") as file:
        file.write(images.files[index] + " ")
    return original(images, index)

if parent_process():
    FileImages.picture = picture
"""


@pytest.fixture(scope="module")
def all_trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all")
    save_dataset(folder / "toy.npz", train=60, test=300)
    flags = ["--dataset", str(folder / "toy.npz"), "--models_dir", str(folder / "models"), "--model", "ConvNet"]
    for method in METHODS:
        assert main(["train", method, *flags, "--members", "2", "--epochs", "4", "--batch_size", "10"]) == 0
    return folder


@pytest.mark.parametrize("flags", ["--devices cpu,cpu,cpu", "--devices cpu,cpu --aug_test"])
@pytest.mark.parametrize("method", METHODS)
def test_ranks_give_the_logs_and_log_probs_of_one_process(method, flags, all_trained, run):
    shutil.copytree(all_trained, Path(), dirs_exist_ok=True)
    command = f"eval {method} --dataset toy.npz --n_samples 4 {'--gs_num 4' * (method == 'kfacl')} {flags}"
    assert run(f"{command} {into('many')}").out == run(f"{command} --devices cpu {into('one')}").out
    same_evaluations("many", "one")
    many, one = (json.loads(next(Path(folder).glob("*.json")).read_text()) for folder in ("many", "one"))
    assert (many["repeats"], len(many["tuned"])) == (one["repeats"], len(one["tuned"]))


@pytest.mark.parametrize("method", ["kfacl --gs_num 4", "swag"])
def test_ranks_need_no_cache_to_agree(method, all_trained, run):
    shutil.copytree(all_trained, Path(), dirs_exist_ok=True)
    for folder, devices in (("one", "cpu"), ("many", "cpu,cpu")):
        run(
            f"eval {method} --dataset toy.npz --n_samples 3 --repeats 1 --cache_gb 0 --devices {devices} {into(folder)}"
        )
    same_evaluations("many", "one")


def test_five_examples_on_two_ranks_give_five_predictions(checkpoints, run):
    save_dataset("toy.npz", test=5)
    for folder, devices in (("one", "cpu"), ("two", "cpu,cpu")):
        run(f"eval dropout --dataset toy.npz --n_samples 2 --devices {devices} {into(folder)}")
    assert final("toy-ConvNet-dropout-2-3", "two").shape == (5, 4)
    same_evaluations("two", "one")


def test_trips_hold_each_member_once_and_pieces_each_example():
    draw = random.Random(0)
    for _ in range(200):
        turns, size, ranks, room, per_group = (draw.randint(1, most) for most in (4, 40, 5, 60, 12))
        lineup = [Member(None, repeat, place % turns, place // turns) for repeat in (1, 2) for place in range(size)]
        trips = plan_trips(lineup, per_group, room, streamed=(streamed := draw.random() < 0.5), ranks=ranks)
        assert sorted((member for trip in trips for member in trip.members), key=lineup.index) == lineup
        assert all(len(trip.members) <= room for trip in trips)
        for group in (group for trip in trips for group in trip.groups):
            assert len(group) <= per_group
            assert len({(member.repeat, member.turn) for member in group}) == 1
        assert sum(trip.pieces for trip in trips) % ranks == 0
        assert not streamed or {trip.pieces for trip in trips} == {ranks}
        spans = [piece_of(examples := size * room, piece, ranks) for piece in range(ranks)]
        assert [example for span in spans for example in span] == list(range(examples))
        assert all(span.start % BLOCK == 0 for span in spans if span)


def test_each_rank_takes_members_and_none_is_computed_twice(checkpoints, run):
    Path("own.py").write_text(METHOD)
    run("eval own.py:Marked --dataset toy.npz --n_samples 6 --repeats 1 --sleep 0.1 --devices cpu,cpu")
    _, processes, numbers = zip(*(path.stem.split("-") for path in Path().glob("*.mark")), strict=True)
    assert (len(set(processes)), sorted(numbers)) == (2, list("012345"))


def test_predictions_that_fit_neither_memory_nor_cache_are_computed_again(checkpoints, run, monkeypatch):
    run(f"eval deepens --dataset toy.npz {into('usual')}")
    monkeypatch.setattr(members, "MOST_BYTES_HELD", 1)
    run(f"eval deepens --dataset toy.npz --cache_gb 0 {into('cramped')}")
    same_evaluations("cramped", "usual", 0)


def test_running_out_of_memory_shrinks_the_batch_and_changes_no_result(checkpoints, run, refuses, monkeypatch):
    def cramped(passes, images, batch_size, *more):
        if batch_size > most:
            raise torch.OutOfMemoryError
        return predict(passes, images, batch_size, *more)

    predict, most = worker.predict, 20
    run(f"eval dropout --dataset toy.npz --N 3 {into('roomy')}")
    monkeypatch.setattr(worker, "predict", cramped)
    assert run(f"eval dropout --dataset toy.npz --N 3 {into('tight')}").err.count("ran out of memory") == 4
    same_evaluations("tight", "roomy")
    most = 0
    assert "runs out of memory at the smallest batch" in refuses("eval deepens --dataset toy.npz")


def test_image_files_are_shared_out_and_a_corrupt_one_is_named(run, refuses):
    save_photographs("pets", each=70)
    run("train regular --dataset pets --model ConvNet --epochs 1 --members 2 --image_size 16 --num_workers 0")
    for folder, devices in (("one", "cpu"), ("two", "cpu,cpu")):
        run(f"eval deepens --dataset pets --aug_test --batch_size 64 --devices {devices} {into(folder)}")
    same_evaluations("two", "one")
    (path := Path("pets/val/dog/68.jpg")).write_bytes(path.read_bytes()[:700])
    assert f"{path}: cannot be read as an image" in refuses("eval deepens --dataset pets --devices cpu,cpu")


def test_each_image_file_is_decoded_once_for_all_members_or_else_once_for_eight(run, monkeypatch):
    save_photographs("pets", each=40)
    run("train vi --dataset pets --model ConvNet --epochs 1 --image_size 16 --num_workers 0")
    decoded, picture = [], FileImages.picture
    monkeypatch.setattr(
        FileImages, "picture", lambda own, index: decoded.append(own.files[index]) or picture(own, index)
    )
    for room, times in ((1 << 30, 1), (0, 3)):
        monkeypatch.setattr(feed, "MOST_BYTES_REMEMBERED", room)
        decoded.clear()
        run(f"eval vi --dataset pets --n_samples 20 --num_workers 0 --batch_size 64 --devices cpu {into(times)}")
        assert decoded.count("pets/val/dog/7.jpg") == times
    same_evaluations("1", "3", 0)


def test_ranks_decode_each_file_once_between_them(run):
    save_photographs("pets", each=70)
    Path("own.py").write_text(METHOD + COUNTING)
    run("train regular --dataset pets --model ConvNet --epochs 1 --image_size 16 --num_workers 0")
    run("eval own.py:Marked --dataset pets --n_samples 40 --num_workers 0 --devices cpu,cpu,cpu")
    decoded = Counter(Path("decoded.txt").read_text().split())
    assert {decoded[f"pets/val/{name}/{number}.jpg"] for name in ("cat", "dog") for number in (7, 68)} == {1}


def test_a_fault_in_a_users_method_comes_back_with_its_traceback(checkpoints, run):
    Path("own.py").write_text(METHOD)
    with pytest.raises(RuntimeError, match=r"(?s)own.py.*ZeroDivisionError"):
        run("eval own.py:Faulty --dataset toy.npz --n_samples 6 --devices cpu,cpu")


def marks(count):
    """The processes that are at work, by their rank where they know it."""
    until(lambda: len({path.stem.split("-")[1] for path in Path().glob("*.mark")}) == count)
    return [psutil.Process(int(path.stem.split("-")[1])) for path in sorted(Path().glob("*.mark"))]


def gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


SLOW = ["eval", "own.py:Marked", "--dataset", "toy.npz", "--sleep", "600"]


@pytest.mark.parametrize("victim", ["rank", "parent"])
def test_no_process_outlives_one_that_is_killed(victim, checkpoints):
    Path("own.py").write_text(METHOD)
    launch = start("-m", "ensbench", *SLOW, "--devices", "cpu,cpu")
    ranks = marks(2)
    listening = [each for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} in ({"127.0.0.1"}, {"::1"})
    (ranks[1] if victim == "rank" else launch).kill()
    output = launch.communicate(timeout=20)[0]
    until(lambda: all(map(gone, ranks)), 10)
    assert victim == "parent" or (launch.returncode, "was killed by SIGKILL" in output) == (1, True)


def hosts(*commands):
    """One rank for each, with no launcher to end the others when one dies."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    place["WORLD_SIZE"] = str(len(commands))
    return [start(*command, "--devices", "cpu", RANK=str(rank), **place) for rank, command in enumerate(commands)]


def test_a_busy_rank_ends_promptly_when_one_on_another_host_dies(checkpoints):
    Path("own.py").write_text(METHOD)
    leader, other = hosts(*[["-m", "ensbench", *SLOW]] * 2)
    marks(2)
    leader.send_signal(signal.SIGKILL)
    assert "rank 1 lost another rank" in other.communicate(timeout=20)[0]
    assert (other.returncode, leader.communicate()[1]) == (1, None)


def output_of(launch):
    return launch.communicate(timeout=60)[0]


def test_ens_scripts_on_two_hosts_and_their_refusal_of_different_data(checkpoints, run):
    script = [ROOT / "ens" / "ens-deepens.py", *into("two").split(), "--dataset"]
    launches = hosts([*script, "toy.npz"], [*script, "toy.npz"])
    run(f"eval deepens --dataset toy.npz --devices cpu {into('one')}")
    outputs = list(map(output_of, launches))
    assert ([launch.returncode for launch in launches], "DEE" in outputs[0], outputs[1]) == ([0, 0], True, "")
    same_evaluations("two", "one")
    Path("other").mkdir()
    save_dataset("other/toy.npz", seed=5)
    for launch in hosts([*script, "toy.npz"], [*script, "other/toy.npz"]):
        assert output_of(launch) == "ensbench: error: ranks 0 and 1 differ in their test images\n"


def test_an_ens_script_under_ipython_starts_ranks(checkpoints):
    launch = start("-m", "IPython", "--", ROOT / "ens" / "ens-deepens.py", "--dataset=toy.npz", "--devices=cpu,cpu")
    output = output_of(launch)
    assert (launch.returncode, output.count("wrote logs/"), "2 ranks of cpu" in output) == (0, 1, True), output
    assert np.isfinite(final("toy-ConvNet-deepens-3-1")).all()


@pytest.mark.parametrize(("devices", "words"), [("cpu,", "unknown device ''"), ("99,100", "torch sees")])
def test_bad_devices(devices, words, refuses):
    assert words in refuses(f"eval deepens --dataset Digits --devices {devices}")
