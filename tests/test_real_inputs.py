"""Images, labels and paths as people really have them, through whole commands."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from ensbench import BNNLRCalibrator, EnsbenchError, compute_metrics, score_curve
from ensbench.cli.main import main
from ensbench.data.catalog import open_dataset
from tests.helpers import ROOT, logits_and_labels, save_dataset, save_logits
from tests.test_regress import frame


def test_grey_cmyk_palette_and_transparent_images_are_read_as_their_colours():
    Path("photos/test/a").mkdir(parents=True)
    orange, modes = Image.new("RGB", (9, 9), (204, 102, 0)), {"1.JPG": "CMYK", "2.png": "RGBA", "3.png": "P"}
    for name, mode in (modes | {"4.jpeg": "L", "5.png": "LA", "6.tif": "CMYK"}).items():
        orange.convert(mode).save(f"photos/test/a/{name}", quality=100 if "j" in name.lower() else None)
    for stray in ("Thumbs.db", ".DS_Store", "._1.JPG", "notes.txt", "../labels.csv"):
        Path("photos/test/a", stray).write_text("no image")
    colours = open_dataset("photos", Path()).test.pixels.mean((1, 2))
    np.testing.assert_allclose(colours, [(204, 102, 0)] * 3 + [(121,) * 3] * 2 + [(204, 102, 0)], atol=2)


@pytest.mark.parametrize("form", [lambda y: y.astype(np.float32), lambda y: y[:, None], lambda y: np.eye(4)[y]])
def test_a_data_sets_labels_may_be_floats_a_column_or_one_hot(form):
    arrays = save_dataset("toy.npz")
    np.savez("mine.npz", x_test=np.asfortranarray(arrays["x_test"]), y_test=form(arrays["y_test"]))
    assert open_dataset("mine.npz", Path()).test.digest == open_dataset("toy.npz", Path()).test.digest


@pytest.mark.parametrize("suffix", ["npy", "txt"])
def test_a_binary_classifiers_column_scores_as_two_classes(suffix, run):
    logits, labels = logits_and_labels(200, classes=2)
    save = np.save if suffix == "npy" else np.savetxt
    save(f"labels.{suffix}", labels.astype(float)[:, None])
    margin = (logits[:, 1] - logits[:, 0]).astype(float) / 4
    for column in (margin, 1 / (1 + np.exp(-margin))):
        save(f"scores.{suffix}", column)
        rows = json.loads(run(f"score scores.{suffix} --labels labels.{suffix} --json").out)
        found = {row["metric"]: row["value"] for row in rows if not row["calibrated"]}
        assert found == pytest.approx(compute_metrics(logits / 4, labels), abs=1e-6)


def test_every_command_takes_paths_with_spaces_brackets_and_a_tilde(capsys):
    home, place = Path("~/my runs [v2] (new)").expanduser(), "~/my runs [v2] (new)"
    home.mkdir(parents=True)
    save_dataset(home / "toy [1].npz")
    save_logits(home / "net [1].npz")
    frame().to_csv(home / "houses [1].csv", index=False)
    settings = f'out = "{place}/study"\ndatasets = "{home}/toy [1].npz"\nmodels = "ConvNet"\nmethods = "deepens"'
    (home / "plan [1].toml").write_text(f"{settings}\nnetworks = 2\n[train]\nepochs = 1")
    images = "--dataset=@toy_[1].npz --models_dir=@models"
    written = "--logs_dir=@logs --cache_dir=@cache"
    for line, words in (
        (f"train regular {images} --model ConvNet --epochs 2 --members 2", ""),
        (f"eval deepens {images} {written}", "DEE"),
        (f"eval dropout {images} {written} --n_samples 2", "DEE"),
        ("score @net_[1].npz --baseline @net_[1].npz:test_logits", "DEE"),
        ("score @cache/logits_toy_[1]-ConvNet-dropout-2-1.npy --labels @toy_[1].npz --baseline @logs", "DEE"),
        ("report @logs --out=@report --metrics ll", "dropout"),
        ("cache --cache_dir=@cache --prune 0", "0 files"),
        ("calibrate train --dataset=@net_[1].npz --models_dir=@models", "bnnlr"),
        ("calibrate predict --dataset=@net_[1].npz --models_dir=@models --out=@calibrated", "bnnlr"),
        ("regress @houses_[1].csv --target price --method deepens --steps 5 --splits 1 --logs_dir=@logs", "deepens"),
        ("study @plan_[1].toml --devices cpu", "deep ensemble equivalent"),
        ("status @plan_[1].toml", "4 done"),
    ):
        status = main([word.replace("@", f"{place}/").replace("_[", " [") for word in line.split()])
        out, errors = capsys.readouterr()
        assert (status, words in out) == (0, True), errors
    assert {path.name for path in Path().iterdir()} == {"home"}


def test_a_column_just_past_one_is_probabilities_and_one_of_percentages_is_refused():
    column, labels = np.linspace(0.1, 1, 20), np.arange(20) > 6
    assert compute_metrics(column * 1.0000001, labels) == pytest.approx(compute_metrics(column, labels), abs=1e-6)
    for doubtful in (100 * column, np.r_[column[:-1], -0.2]):
        with pytest.raises(EnsbenchError, match="look like probabilities or percentages"):
            compute_metrics(doubtful, labels)
    assert compute_metrics(100 * column, labels, kind="logits")["acc"] == 13 / 20
    calibrator = BNNLRCalibrator(epochs=1).fit(10 * column - 5, labels)
    np.testing.assert_array_equal(calibrator.predict(10 * column), calibrator.predict(10 * column, kind="logits"))


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.filterwarnings("ignore:the temperature hit")
def test_tied_votes_go_to_the_first_class_in_any_order_of_members(kind):
    generator = np.random.default_rng(0)
    votes, labels = generator.multinomial(5, [0.1] * 10, (5, 2000)), generator.integers(10, size=2000)
    for members in (votes, votes[::-1]):
        accuracy = score_curve((members / 5).astype(kind), labels).query("metric == 'acc'")["value"].iloc[-2]
        assert accuracy == (votes.sum(0).argmax(1) == labels).mean()


def test_nullable_frames_are_numbers_and_a_sparse_tensor_is_refused():
    logits, labels = logits_and_labels(20)
    frames = (pd.DataFrame(each.astype(float)).convert_dtypes() for each in (logits, np.eye(4)[labels]))
    assert compute_metrics(*frames) == compute_metrics(logits, labels)
    with pytest.raises(EnsbenchError, match="dense"):
        compute_metrics(torch.tensor(logits).to_sparse(), labels)


def test_a_log_in_utf_16_is_refused_and_not_skipped(refuses):
    Path("logs").mkdir()
    Path("logs/a.csv").write_text(next(ROOT.glob("tests/format_1/*.csv")).read_text(), "utf-16")
    assert "a.csv: is not UTF-8" in refuses("report logs")


@pytest.mark.parametrize("form", ["({})", "{}-"])
def test_a_column_of_accountants_negatives_is_no_category(form, refuses):
    frame().assign(debt=np.resize([form.format(2.5), form.format(4)], 200)).to_csv("houses.csv", index=False)
    assert "for 'debt', and no plain number" in refuses("regress houses.csv --target price")
