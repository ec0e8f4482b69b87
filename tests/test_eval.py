import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logsumexp

from benchmarks import plain_scoring
from ensbench import build_network
from ensbench.pipeline import worker
from ensbench.plugins import load_plugin
from ensbench.store.logs import read_logs
from tests.helpers import final, log_of, plain_log_probs, save_dataset, save_photographs

DEEPENS = "eval deepens --dataset toy.npz"


@pytest.fixture
def passes(monkeypatch):
    """The number of members that each trip over the images has computed."""
    counts, predict = [], worker.predict

    def counting(each, *arguments):
        counts.append(sum(one.members for one in each))
        return predict(each, *arguments)

    monkeypatch.setattr(worker, "predict", counting)
    return counts


def test_deepens_equals_the_plain_evaluation_and_writes_the_protocols_files(checkpoints, run, passes):
    assert "DEE" in run(f"{DEEPENS} --fname mine").out
    assert passes == [1, 1, 1]
    text = Path("logs/toy-ConvNet-deepens-mine.csv").read_text()
    assert text.startswith(
        "rowid,dataset,architecture,ensemble_method,n_samples,metric,value,info\n0,toy,ConvNet,deepens,1,"
    )
    log, details = log_of("toy-ConvNet-deepens-mine")
    assert len(log) == 5 * 3 * 10
    assert details["recipe"]["epochs"] == 6

    data, network = np.load("toy.npz"), build_network("ConvNet", 4)
    assert np.array_equal(np.load(".megacache/toy-targets.npy"), data["y_test"])
    for repeat, used in enumerate(details["repeats"], 1):
        plain = []
        for digest in used["checkpoints"]:
            saved = torch.load(Path("models", details["checkpoints"][digest]["file"]))
            network.load_state_dict(saved["state_dict"])
            statistics = (saved["meta"]["preprocessing"][key] for key in ("mean", "std"))
            plain.append(plain_log_probs(network, data["x_test"], *statistics))
        found = final(f"toy-ConvNet-deepens-3-{repeat}")
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, logsumexp(plain, axis=0) - np.log(3), atol=1e-4)
        rows = log[log["info"] == f"repeat={repeat} seed=0"]
        expected = plain_scoring.curve([member.astype(float) for member in plain], data["y_test"], tolerance=1e-7)
        np.testing.assert_allclose(rows["value"], expected["value"], atol=2e-5)
        assert rows["ensemble_method"].tolist() == ["deepens" + " (ts)" * flag for flag in expected["calibrated"]]
    assert len({tuple(used["checkpoints"]) for used in details["repeats"]}) == 5


def test_running_again_computes_nothing_and_doubles_nothing(checkpoints, run, passes):
    run(DEEPENS)
    before = {path: path.read_bytes() for path in Path("logs").iterdir()}
    run(DEEPENS)
    assert before == {path: path.read_bytes() for path in Path("logs").iterdir()}
    assert "1.0 [" in run("eval onenet --dataset toy.npz --n_samples 4").out
    assert len(passes) == 3
    log, _ = log_of("toy-ConvNet-onenet-unnamed")
    assert len(log) == 3 * 4 * 10
    assert log.groupby(["info", "ensemble_method", "metric"])["value"].nunique().eq(1).all()


@pytest.mark.parametrize("method", ["dropout", "dropout --aug_test", "onenet --aug_test", "deepens --aug_test"])
def test_random_results_follow_the_seed_and_not_the_batch_or_the_cache(method, checkpoints, run):
    name = f"toy-ConvNet-{method.replace(' --aug_test', '_augment')}-3-2"
    command = f"eval {method} --dataset toy.npz --repeats 2"
    run(f"{command} --n_samples 2")
    run(f"{command} --n_samples 3")
    run(f"{command} --n_samples 3 --batch_size 7 --cache_dir cold --cache_gb 0")
    run(f"{command} --n_samples 3 --seed 1 --cache_dir other --fname other")
    np.testing.assert_allclose(final(name), final(name, "cold"), atol=1e-5)
    assert not Path("cold/members").exists()
    assert not np.allclose(final(name), final(name, "other"), atol=1e-3)
    details = log_of(name[:-4] + "-other")[1]
    each = [np.load(f"other/members/{key}.npz")["log_probs"] for key in details["repeats"][1]["cache_keys"]]
    assert not np.allclose(each[0], each[1], atol=1e-3)
    np.testing.assert_allclose(np.exp(final(name, "other")), np.exp(each).mean(0), atol=1e-6)


def test_dropout_draws_all_members_in_one_trip(checkpoints, run, passes):
    assert "3 repeats (5 would need more checkpoints)" in run("eval dropout --dataset toy.npz --n_samples 30").err
    assert passes == [30, 30, 30]


def test_each_photograph_is_decoded_once_for_several_networks(run, passes):
    save_photographs("pets")
    run("train regular --dataset pets --model ConvNet --epochs 1 --members 3 --image_size 24")
    for flags in ("", "--aug_test --repeats 1"):
        assert "class order: 0 cat, 1 dog" in run(f"eval deepens --dataset pets {flags}").err
    assert passes == [3, 3]


def test_the_cache_notices_every_change(checkpoints, run, passes):
    def computed(flags=""):
        passes.clear()
        run(f"{DEEPENS} {flags}")
        return len(passes)

    assert computed() == 3
    saved = torch.load(checkpoints[0])
    saved["state_dict"]["classifier.4.bias"][0] += 1
    torch.save(saved, checkpoints[0])
    assert computed() == 1
    assert computed("--precision bfloat16") == 3
    assert computed("--mean 0.4") == 3
    save_dataset("toy.npz", seed=5)
    assert computed() == 3

    flags, name = "--fname last --logits_dir last", "toy-ConvNet-deepens-3-1"
    assert computed(flags) == 0
    expected, keys = final(name, "last"), log_of("toy-ConvNet-deepens-last")[1]["repeats"][0]["cache_keys"]
    cut, flipped = (Path(f".megacache/members/{key}.npz") for key in keys[:2])
    cut.write_bytes(cut.read_bytes()[:500])
    flipped.write_bytes(flipped.read_bytes()[:900] + b"oops" + flipped.read_bytes()[904:])
    assert computed("--logits_dir recomputed") == 2
    assert np.array_equal(final(name, "recomputed"), expected)


def test_the_cache_keeps_to_its_limit(checkpoints, run):
    run("eval dropout --dataset toy.npz --n_samples 9 --cache_gb 0.00001")
    assert 0 < sum(path.stat().st_size for path in Path(".megacache/members").iterdir()) <= 10_000


def test_an_edited_model_file_is_predicted_again_and_is_never_run_unasked(run, refuses):
    save_dataset("toy.npz")
    source = "from torch import nn\ndef make(n): return nn.Sequential(nn.Flatten(), nn.Linear(192, n), nn.{}())"
    Path("mine.py").write_text(source.format("ReLU"))
    run("train regular --dataset toy.npz --model mine.py:make --epochs 1")
    assert "name it with --model mine.py:make" in refuses(DEEPENS)
    run(f"{DEEPENS} --model mine.py:make")
    before = final("toy-mine_make-deepens-1-1")
    Path("mine.py").write_text(source.format("Tanh"))
    assert "the code of mine.py:make has changed" in run(f"{DEEPENS} --model mine.py:make --logits_dir edited").err
    assert not np.allclose(final("toy-mine_make-deepens-1-1", "edited"), before)
    assert "no dropout" in refuses("eval dropout --dataset toy.npz --model mine.py:make")


def test_every_suitable_architecture_is_taken_and_the_rest_are_named(checkpoints, run):
    torch.save(build_network("PreResNet110", 4).state_dict(), "models/toy-PreResNet110-1.pt")
    shutil.copy("models/toy-PreResNet110-1.pt", "models/toy-Mystery-1.pt")
    report = run("eval dropout --dataset toy.npz --n_samples 2 --image_size 8 --mean 0.5 --std 0.2").err
    assert "skipped PreResNet110 (the network has no dropout" in report
    assert "skipped Mystery (unknown model" in report
    assert [path.name for path in Path("logs").glob("*.csv")] == ["toy-ConvNet-dropout-unnamed.csv"]


def test_recipes_are_never_pooled_nor_compared(checkpoints, run, refuses):
    run("train regular --dataset toy.npz --model ConvNet --epochs 1 --tag trial")
    message = refuses(DEEPENS)
    assert "--tag" in message
    assert "trial (1 file: epochs 1)" in message
    assert "have no tag 'trail'" in refuses(f"{DEEPENS} --tag trail")
    run(f"{DEEPENS} --tag trial")
    tag = torch.load(checkpoints[0])["meta"]["tag"]
    result = run(f"eval onenet --dataset toy.npz --tag {tag}")
    assert "no DEE: the baseline toy-ConvNet-deepens-unnamed has another recipe" in result.err
    assert "DEE" not in result.out


def test_copies_and_working_files_are_not_members(checkpoints, run):
    Path("models/backup").mkdir()
    shutil.copy(checkpoints[0], "models/backup/any name.pth")
    for stray in ("toy-ConvNet-9.pt.tmp", ".toy-ConvNet-9.pt", "toy-ConvNet-9.npz", "notes.pt", ".training/x.resume"):
        Path("models", stray).write_text("not a checkpoint")
    assert "counts once" in run(DEEPENS).err
    assert log_of("toy-ConvNet-deepens-unnamed")[0]["n_samples"].max() == 3


def test_megares_is_tried_when_models_has_no_match(checkpoints, run, refuses):
    Path("home").mkdir()
    Path("models").rename("home/megares")
    assert "from 3 checkpoints" in run(DEEPENS).err
    assert "found no checkpoints toy-*-*.pt* in models" in refuses(f"{DEEPENS} --models_dir models")


def test_a_log_reads_the_same_after_a_spreadsheet(checkpoints, run):
    run(DEEPENS)
    (before,) = read_logs(Path("logs"))
    table, _ = log_of("toy-ConvNet-deepens-unnamed")
    table.to_csv("again.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    (after,) = read_logs(Path("again.csv"))
    pd.testing.assert_frame_equal(after.curves, before.curves)
    assert (before.fname, before.curves["repeat"].max()) == ("unnamed", 5)


def test_a_models_code_includes_what_it_imports_and_not_its_comments():
    def source_digest(main, helper):
        Path("main.py").write_text(f"def make(n):{main}\n    from parts.blocks import net\n    return net(n)")
        Path("parts/blocks.py").write_text("from . import inner")
        Path("parts/inner.py").write_text(helper)
        return load_plugin("main.py:make").source_digest

    Path("parts").mkdir()
    assert source_digest("", "x = 1") == source_digest("  # a comment", "x=1") != source_digest("", "x = 2")


def test_training_images_in_the_test_set_are_noticed(checkpoints, run):
    assert "trained on test images" not in run(DEEPENS).err
    data = dict(np.load("toy.npz"))
    data["x_test"][:40] = data["x_train"][:40]
    np.savez("toy.npz", **data)
    assert "was trained on test images: the test set holds 13 of a sample of 64" in run(DEEPENS).err


def test_a_baseline_with_another_normalisation_gives_no_dee(checkpoints, run):
    run(f"{DEEPENS} --mean 0 --std 1")
    assert "has another image size or normalisation" in run("eval onenet --dataset toy.npz --n_samples 1").err


def test_a_wrong_model_or_a_last_softmax_is_refused(checkpoints, refuses):
    Path("nets.py").write_text(
        "import ensbench, torch\n"
        "def soft(n): return torch.nn.Sequential(ensbench.build_network('ConvNet', n), torch.nn.Softmax(1))"
    )
    assert "is a ConvNet, not a nets.py:soft" in refuses(
        f"{DEEPENS} --model nets.py:soft --checkpoints {checkpoints[0]}"
    )
    assert "remove its last softmax" in refuses("train regular --dataset toy.npz --model nets.py:soft")
    assert "names no file" in refuses(f"{DEEPENS} --checkpoints")
