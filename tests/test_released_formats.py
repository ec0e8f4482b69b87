"""Files written by earlier releases still open, whole. Never regenerate them.

Those in format_1/methods are 0.2.0's, and those in format_1/calibrators and format_1/estimators 0.3.0's.
"""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from ensbench import BNNLRCalibrator
from ensbench.scoring import curves
from ensbench.store.logs import read_logs
from tests.helpers import ROOT
from tests.test_estimators import KINDS

FOLDER = ROOT / "tests" / "format_1"


@pytest.fixture(autouse=True)
def disable_temperature_regularization(monkeypatch):
    """The stored logs were calibrated without it."""
    monkeypatch.setattr(curves, "fit_folds", partial(curves.fit_folds, regularized=False))


def test_a_format_1_checkpoint_still_gives_its_format_1_log(run, tmp_path):
    run("eval deepens --dataset Digits --tag old --models_dir", FOLDER, "--model", f"{FOLDER}/tiny.py:make")
    (old,), (new,) = read_logs(FOLDER / "Digits-tiny_make-deepens-unnamed.csv"), read_logs(tmp_path / "logs")
    # The release measured calibrated ECE on each half, and not on the pooled halves.
    pd.testing.assert_frame_equal(
        *(log.curves.query("not (calibrated and metric == 'ece')") for log in (new, old)), rtol=0, atol=1e-5
    )
    assert (old.name, old.details["recipe"]["epochs"]) == (new.name, 20)
    assert new.details["checkpoints"] == old.details["checkpoints"]


@pytest.mark.parametrize("method", ["fge", "swag", "vi", "batchens"])
def test_each_kind_of_format_1_checkpoint_still_gives_its_log(method, run, tmp_path):
    command = (
        f"eval {method} --dataset Digits --n_samples 2 --device cpu {'--scale 0' * (method == 'swag')} --models_dir"
    )
    run(command, FOLDER / "methods", "--model", f"{FOLDER}/tiny.py:make")
    (old,), (new,) = (
        read_logs(FOLDER / "methods" / f"Digits-tiny_make-{method}-unnamed.csv"),
        read_logs(tmp_path / "logs"),
    )
    assert new.details["checkpoints"] == old.details["checkpoints"]
    # Another torch may draw other noise, which moves vi's ll a little.
    pd.testing.assert_frame_equal(
        *(log.curves.query("metric == 'll'") for log in (new, old)), rtol=0, atol=0.02 if method == "vi" else 1e-5
    )


@pytest.mark.parametrize("form", ["residual", "plain"])
def test_a_format_1_calibrator_still_gives_its_probabilities(form):
    folder = FOLDER / "calibrators"
    calibrator, logits = BNNLRCalibrator.load(folder / f"{form}.bnn"), np.load(folder / "net.npz")["test_logits"]
    np.testing.assert_allclose(calibrator.predict(logits), np.load(folder / "expected.npz")[form], atol=1e-4)
    assert (calibrator.topology, len(calibrator.history)) == ((3, 4, 3), 25)


def test_a_format_1_calibration_run_still_resumes(run):
    shutil.copytree(FOLDER / "calibrators", "old")
    flags = "--layer_dim 4 --epochs 4 --save_model_every 2 --folder_name old --models_dir old"
    assert "resuming after epoch 2" in run(f"calibrate train --dataset old/net.npz {flags}").err


@pytest.mark.parametrize("kind", ["vi", "renyi", "laplace", "pbp", "anchored", "own anchored"])
def test_a_format_1_estimator_still_gives_its_predictions(kind):
    (make, fresh, _), expected = KINDS[kind], torch.load(FOLDER / "estimators" / "expected.saved")
    estimator = type(make(1)).load(FOLDER / "estimators" / f"{kind.replace(' ', '_')}.saved", fresh and fresh())
    torch.testing.assert_close(estimator.predict(expected["inputs"]), expected[kind], atol=1e-4, rtol=1e-4)
