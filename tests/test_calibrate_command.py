"""`ensbench calibrate train` and `predict`, and `bnnlr` as a method of the benchmark."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from ensbench import BNNLRCalibrator, compute_metrics
from ensbench.estimators.bnnlr.baseline import fit_temperature_and_offsets
from ensbench.estimators.bnnlr.settings import Settings, spell
from ensbench.estimators.bnnlr.training import Training
from ensbench.scoring.curves import fit_regularized_temperature
from ensbench.scoring.splits import split_halves
from ensbench.store.locks import claim_any
from tests.helpers import final, log_of, only, save_logit_folder, save_logits

FOLDER = "--data_dir data/ --dataset birds --model_net my-net"
RELEASE = (
    f"calibrate train {FOLDER} --MC_samples 3 --layer_dim 8 --n_layers 2 --save_after 10 --save_model_every 2 "
    "--epochs 2 3 --lr 0.01 0.001 --batch 50 --anneal Linear --n_gpu 0 --folder_name 3MC --dkl_after_epoch -1 "
    "--dkl_scale_factor 0.1"
)
QUICK = "calibrate train --dataset net.npz --epochs 4"


def scores(result):
    return {row.pop("method"): row for row in json.loads(result.out)}


@pytest.mark.parametrize(
    ("form", "prior"), [("residual", ""), ("plain", "--prior_is_learnable"), ("plain", "--prior_is_learnable True")]
)
def test_the_releases_commands_on_its_folders(form, prior, run):
    parts = save_logit_folder()
    form_flag = "--form plain" if form == "plain" else ""
    assert "fitted on 300 examples and validated on 300" in run(f"{RELEASE} {form_flag} {prior}").err
    folder = Path(f"models/bnnlr/birds/my-net/4-8-8-4{'-learnt-prior' * bool(prior)}/3MC")
    assert {path.name for path in folder.glob("*.bnn")} == {"epoch2.bnn", "epoch4.bnn", "final.bnn"}
    assert pd.read_csv(folder / "history.csv")["lr"].tolist() == pytest.approx([0.01, 0.01, 1e-3, 2e-3 / 3, 1e-3 / 3])
    settings = {"MC_samples": 3, "layer_dim": 8, "n_layers": 2, "epochs": (2, 3), "lr": (0.01, 0.001), "batch": 50}
    same = BNNLRCalibrator(form=form, dkl_scale_factor=0.1, prior_is_learnable=bool(prior), stop_at=4, **settings)
    same.fit(*parts["train"], *parts["valid"])

    predict = f"calibrate predict {FOLDER} --model_dir {folder}/epoch4.bnn --layer_dim 8 --n_layers 2 {prior} --json"
    curve, valid = same.choose_samples(*parts["valid"], 40), scores(run(f"{predict} --valid_test valid --MCsamples 40"))
    np.testing.assert_allclose(pd.read_csv(only("*-search40-*.csv"))["ece"], curve, atol=1e-4)
    assert valid["bnnlr"]["M"] == (curve.argmin() + 1 if form == "plain" else 40)
    assert valid["bnnlr"]["ece"] == pytest.approx(curve[valid["bnnlr"]["M"] - 1], abs=1e-4)
    assert scores(run(f"{predict} --valid_test test --MCsamples 7 --n_gpu 0"))["bnnlr"]["M"] == 7
    np.testing.assert_allclose(np.load(only("*-test-M7-*.npy")), same.predict(parts["test"][0], 7), atol=1e-4)


def test_with_no_flags_an_npz_gives_what_python_does_beside_both_baselines(run):
    arrays = save_logits()
    valid, test = ([arrays[f"{split}_{name}"] for name in ("logits", "labels")] for split in ("val", "test"))
    trained = run("calibrate train --data_dir net.npz --device cpu")
    assert ("--form residual" in trained.err, "60 valid examples" in trained.out) == (True, True)
    found, calibrator = scores(run("calibrate predict --dataset net.npz --json")), BNNLRCalibrator().fit(*valid)
    assert [row.pop("M") for row in found.values()] == [None, None, calibrator.n_samples]
    predictions = (test[0], test[0] / fit_regularized_temperature(*valid), calibrator.predict(test[0]))
    for row, each in zip(found.values(), predictions, strict=True):
        expected = compute_metrics(each, test[1])
        assert row == pytest.approx({name: expected[name] for name in ("acc", "ll", "brier", "ece")}, abs=1e-6)
    assert only("*-test-*.png").read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv(only("*-test-*.csv"))["method"].tolist() == ["uncalibrated", "temperature", "bnnlr"]
    assert "60 valid examples" in run("calibrate predict --dataset net.npz --valid_test valid").out

    np.savetxt("new.csv", test[0], delimiter=",")
    run("calibrate predict --logits new.csv --model_dir models --out here")
    np.testing.assert_allclose(np.load(only("here/*.npy")), predictions[2], atol=1e-5)


@pytest.mark.parametrize(
    ("memorised", "flags", "size"), [(False, "", 300), (True, "", 240), (True, "--form plain", 300)]
)
def test_the_residual_form_avoids_examples_that_the_classifier_was_trained_on(memorised, flags, size, run):
    save_logit_folder(memorised=memorised)
    assert (
        f"fitted on {size} examples" in run(f"calibrate train {FOLDER.replace('birds', 'BIRDS')} {flags} --dry_run").err
    )
    assert not Path("models").exists()


def test_a_flag_changes_only_the_setting_that_it_names(run):
    save_logits()
    command = "calibrate train --dataset net.npz --dry_run"
    expected = run(command).err
    for name, value in asdict(Settings()).items():
        if value is not None:
            assert run(f"{command} --{name} {spell(value)}").err == expected
    assert run(f"{command} --epochs 30").err == expected.replace("--epochs 25", "--epochs 30")
    sweep = "calibrate sweep --dataset net.npz --status"
    assert run(f"{sweep} --epochs 25 --layer_dim 64").out == run(sweep).out


def test_a_named_run_keeps_its_form(run, refuses):
    save_logits()
    run(f"{QUICK} --folder_name mine --form plain --max_samples 5")
    assert "already trained" in run(f"{QUICK} --folder_name mine --max_samples 5").err
    assert "holds a run with other" in refuses(f"{QUICK} --folder_name mine --max_samples 5 --form residual")


def test_only_a_significant_loss_of_accuracy_is_reported(run):
    for valid_count, is_reported in ((15, False), (300, True)):  # validated on 3 and on 60 examples
        save_logits(valid=valid_count)
        assert ("lowers accuracy" in run(f"{QUICK} --form plain --lr 1e-9 --n_samples 2").err) == is_reported


def test_corrected_labels_keep_the_earlier_scores(run):
    arrays = save_logits()
    run(QUICK)
    for labels in (arrays["test_labels"], np.roll(arrays["test_labels"], 1), arrays["test_labels"]):
        np.savez("net.npz", **arrays | {"test_labels": labels})
        run("calibrate predict --dataset net.npz --MCsamples 3 --out results")
    assert len(list(Path("results").glob("*.csv"))) == 2


def test_no_hidden_layers_and_a_preset(run):
    save_logits("cifar10_vgg-19.npz", classes=3)
    data = "--data_dir . --dataset cifar10 --model_net vgg-19"
    run(f"calibrate train {data} --n_layers 0 --layer_dim 0 --epochs 2 --anneal None")
    assert "residual form, 3-3" in run(f"calibrate predict {data} --n_layers 0 --layer_dim 99").err
    assert "--MC_samples 30 --epochs 10 100" in run(f"calibrate train {data} --preset paper --dry_run").err
    assert "BIRDS-DenseNet-169" in run("calibrate presets").out


def test_an_interrupted_run_resumes_from_its_last_save(run, refuses, monkeypatch):
    save_logits()
    run(f"{QUICK} --models_dir unbroken")
    original = Training.train_epoch

    def interrupted(training):
        if len(training.history) == 3:
            raise KeyboardInterrupt
        original(training)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "train_epoch", interrupted)
        run(f"{QUICK} --save_after 2", expect=130)
    assert "train or resume one" in refuses("calibrate predict --dataset net.npz")
    run("calibrate predict --dataset net.npz --model_dir", only("unfinished.bnn"))
    assert "resuming after epoch 2" in run(QUICK).err
    first, second = (torch.load(only(f"{folder}/**/final.bnn")) for folder in ("models", "unbroken"))
    torch.testing.assert_close(first.pop("state_dict"), second.pop("state_dict"), rtol=0, atol=0)
    assert (first, list(Path().rglob("unfinished.bnn"))) == (second, [])
    assert "already trained" in run(QUICK).err


def test_a_named_run_is_never_overwritten_or_trained_twice_at_once(run, refuses):
    save_logits()
    command, folder = f"{QUICK} --folder_name mine", Path("models/bnnlr/net/4-64-4/mine")
    with claim_any([folder / ".lock"]):
        assert "another process" in refuses(command)
    run(command)
    before = (folder / "final.bnn").read_bytes()
    assert "holds a run with other lr, seed" in refuses(f"{command} --seed 1 --lr 0.1")
    save_logits(valid=200)
    assert "holds a run with other logits" in refuses(command)
    assert (folder / "final.bnn").read_bytes() == before


def test_files_of_one_name_keep_their_own_runs_and_results(run, refuses):
    for folder, valid in (("a", 300), ("b", 200)):
        Path(folder).mkdir()
        np.savez(f"{folder}/net.npz", **save_logits(valid=valid), train_loss=np.ones(9))
        assert "train" in refuses(f"calibrate predict --dataset {folder}/net.npz")
        run(QUICK.replace("net.npz", f"{folder}/net.npz"))
        run(f"calibrate predict --dataset {folder}/net.npz --MCsamples 3 --out results")
    assert len(list(Path("results").glob("*.npy"))) == 2


def test_deleting_files_of_a_run(run, refuses):
    save_logits()
    command = f"{QUICK} --save_model_every 1"
    run(command)
    only("epoch2.bnn").unlink()
    assert "already trained" in run(command).err
    only("final.bnn").unlink()
    assert "already trained" not in run(command).err
    only("run.json").unlink()
    assert "holds calibrators but no run.json" in refuses(command)


def test_a_calibrator_is_never_scored_on_what_it_was_fitted_on(run, refuses):
    arrays = save_logits()
    for split, name in (("val", "valid"), ("test", "test")):
        BNNLRCalibrator(epochs=1, n_samples=2).fit(arrays[f"{split}_logits"], arrays[f"{split}_labels"]).save("all.bnn")
        assert "was fitted on the" in refuses(
            f"calibrate predict --dataset net.npz --model_dir all.bnn --valid_test {name}"
        )
    save_logits(valid=200, test=100)
    assert "fitted on other logits" in run("calibrate predict --dataset net.npz --model_dir all.bnn").out
    assert pd.read_csv(only("all-*.csv"))["caveat"].fillna("").tolist() == ["", "", "fitted on other logits"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "needs one of train"),
        ("trian", "Did you mean train?"),
        ("train", "give --data_dir"),
        ("train --dataset gone.npz", "gone.npz: no such file"),
        ("train --data_dir data", "--dataset and --model_net must say"),
        ("train --data_dir data --dataset birds --model_net mynet", "Did you mean my-net_birds?"),
        ("train --dataset net.npz --fit_on train", "net.npz:train_logits does not exist"),
        ("train --dataset unlabelled.npz", "needs one val_logits and one val_labels"),
        ("train --dataset net.npz --epochs 10 1000 --lr 0.01", "one value each for every stage"),
        ("train --dataset net.npz --anneal cosine", "Choose from Linear, None"),
        ("train --dataset net.npz --folder_name ../up", "no slash"),
        ("train --data_dir net.npz --dataset =1+1", "not begin with"),
        ("train --dataset net.npz --lr 1e9", "NaN in epoch 1"),
        ("predict --dataset net.npz", "Run `ensbench calibrate train`"),
        ("predict --dataset mixed.npz --model_dir one.bnn", "but the test part has"),
        ("predict --dataset net.npz --model_dir one.bnn --n_layers 2", "has n_layers 1, not 2"),
        ("predict --dataset net.npz --model_dir one.bnn --prior_is_learnable", "has prior_is_learnable False"),
        ("predict --dataset three.npz --model_dir one.bnn", "3 classes"),
        ("predict --dataset leaky.npz --model_dir one.bnn", "shares 100 examples with the test part"),
        ("predict --dataset net.npz --model_dir one.bnn --out p.npy", "--out is a folder"),
        ("predict --logits net.npz", "--logits needs --model_dir"),
    ],
)
def test_bad_input_gets_one_line(line, words, refuses):
    arrays, _, _ = save_logits(), save_logit_folder(), save_logits("three.npz", classes=3)
    np.savez("leaky.npz", **arrays | {f"val_{name}": arrays[f"test_{name}"][:100] for name in ("logits", "labels")})
    np.savez("unlabelled.npz", val_logits=arrays["val_logits"])
    np.savez("mixed.npz", **arrays | {"test_logits": softmax(arrays["test_logits"], 1)})
    BNNLRCalibrator(epochs=1).fit(arrays["val_logits"], arrays["val_labels"]).save("one.bnn")
    assert words in refuses(f"calibrate {line}")


def test_in_the_benchmark_no_prediction_depends_on_its_own_label(checkpoints, run):
    command, name = "eval bnnlr --dataset toy.npz --n_samples 4 --repeats 1", "toy-ConvNet-bnnlr-4-1"
    run(command)
    before, arrays, ((first,), (second,)) = final(name), dict(np.load("toy.npz")), split_halves(150, 1, 0)
    arrays["y_test"][first[:20]] = (arrays["y_test"][first[:20]] + 1) % 4
    np.savez("toy.npz", **arrays)
    run(f"{command} --cache_dir relabelled")
    after = final(name, "relabelled")
    np.testing.assert_array_equal(after[first], before[first])
    assert abs(after[second] - before[second]).max() > 0.1


def test_in_the_benchmark_k_is_m_whatever_the_batch_and_the_cache(checkpoints, run):
    command = "eval bnnlr --dataset toy.npz --repeats 2 --epochs 5 --device cpu"
    run(f"{command} --n_samples 2")
    assert "temperature" in run(f"{command} --n_samples 6").err
    run(f"{command} --n_samples 6 --batch_size 1 --cache_gb 0 --cache_dir fresh")
    np.testing.assert_allclose(*(final("toy-ConvNet-bnnlr-6-2", each) for each in (".megacache", "fresh")), atol=1e-4)
    rows, details = log_of("toy-ConvNet-bnnlr-unnamed")
    assert rows.query("metric == 'll' and ensemble_method == 'bnnlr'")["value"].nunique() == 12

    run("eval onenet --dataset toy.npz --n_samples 1 --device cpu")
    network, labels = final("toy-ConvNet-onenet-1-1"), np.load("toy.npz")["y_test"]
    for tuned, (other,) in zip(details["tuned"][0]["halves"], split_halves(150, 1, 0)[::-1], strict=True):
        expected, _ = fit_temperature_and_offsets(network[other], labels[other])
        assert tuned == {"temperature": pytest.approx(expected, rel=1e-3)}
