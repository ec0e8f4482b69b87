import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_softmax, softmax

from benchmarks import plain_scoring, synthetic
from ensbench import EnsbenchError, compute_metrics, fit_temperature
from ensbench.errors import TemperatureBoundWarning


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("scale", [1, 10, 1 / 128])
def test_temperature_has_its_closed_form(dtype, scale):
    logits = (scale * np.array([[2.0, 0.0]] * 4)).astype(dtype)
    assert fit_temperature(logits, [0, 0, 0, 1]) == pytest.approx(scale * 2 / math.log(3), rel=1e-6)


@pytest.mark.parametrize(("label", "bound"), [(0, 1e-3), (1, 1e3)])
def test_all_right_or_all_wrong_hits_a_bound_and_says_so(label, bound):
    with pytest.warns(TemperatureBoundWarning, match="bound"):
        assert fit_temperature([[2.0, 0.0]] * 4, [label] * 4) == pytest.approx(bound)


def test_uniform_predictions_need_no_temperature():
    assert fit_temperature(np.zeros((5, 3)), [0, 1, 2, 0, 1]) == 1


@pytest.mark.parametrize("seed", range(40))
def test_no_temperature_on_a_grid_beats_the_fitted_one(seed):
    generator = np.random.default_rng(seed)
    examples, classes = generator.integers(1, 60), generator.integers(2, 12)
    labels = generator.integers(classes, size=examples)
    logits = generator.normal(size=(examples, classes)) + generator.uniform(-1, 4) * np.eye(classes)[labels]
    logits *= 10 ** generator.uniform(-4, 4)
    with warnings.catch_warnings(action="ignore"):
        fitted = fit_temperature(logits, labels)

    def ll(temperature):
        return log_softmax(logits / temperature, axis=1)[np.arange(examples), labels].mean()

    assert 1e-3 <= fitted <= 1e3
    assert ll(fitted) >= max(map(ll, np.geomspace(1e-3, 1e3, 200))) - 1e-9


def test_confidence_one_is_in_the_last_bin():
    assert compute_metrics([[0.95, 0.05], [1.0, 0.0]], [0, 1])["ece"] == pytest.approx(0.475, abs=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_confidence_on_an_edge_is_in_the_bin_below(dtype):
    probs = np.array([[0.6, 0.4], [0.55, 0.45]], dtype)
    assert compute_metrics(probs, [0, 1])["ece"] == pytest.approx((1.15 - 1) / 2, abs=1e-6)


def test_correct_one_hot_probabilities_are_perfect():
    perfect = {"acc": 1, "ll": 0, "brier": 0, "ece": 0, "aurc": 0}
    assert compute_metrics(np.eye(3), [0, 1, 2]) == pytest.approx(perfect, abs=1e-15)


def test_only_a_stored_zero_is_floored():
    assert compute_metrics([[1.0, 0.0]], [1])["ll"] == pytest.approx(math.log(1e-12))
    assert compute_metrics([[0.0, -np.inf]], [1])["ll"] == pytest.approx(math.log(1e-12))
    assert compute_metrics([[0.0, -5000.0]], [1])["ll"] == pytest.approx(-5000)


def test_hard_votes_do_not_show_their_labels_to_the_temperature():
    labels, votes = np.zeros(10, int), np.eye(2)[[0] * 9 + [1]]
    assert fit_temperature(votes, labels) == pytest.approx(math.log(1e12) / math.log(9), rel=1e-6)


def test_a_masked_class_changes_nothing():
    (logits,), labels = synthetic.members(1, 300, 10)
    masked = np.column_stack([logits, np.full(300, -np.inf)])
    assert fit_temperature(masked, labels) == pytest.approx(fit_temperature(logits, labels), rel=1e-9)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]])
def test_tied_confidences_share_their_errors(labels):
    probs = [[0.6, 0.3, 0.1], [0.6, 0.2, 0.2], [0.6, 0.05, 0.35], [0.6, 0.4, 0.0]]
    assert compute_metrics(probs, labels)["aurc"] == pytest.approx(0.5)


@pytest.mark.parametrize(("examples", "classes"), [(1, 2), (7, 3), (999, 10), (300, 1000)])
def test_metrics_equal_the_plain_ones(examples, classes):
    (logits,), labels = synthetic.members(1, examples, classes)
    expected = plain_scoring.metrics(log_softmax(logits.astype(float), axis=1), labels)
    assert compute_metrics(logits, labels) == pytest.approx(expected, abs=1e-8)


def test_tied_top_classes_go_to_the_first():
    assert [compute_metrics([[1.0, 3.0, 3.0]], [label])["acc"] for label in (0, 1, 2)] == [0, 1, 0]


def test_every_form_of_one_prediction_scores_alike_and_is_left_unchanged():
    (logits,), labels = synthetic.members(1, 200, 5)
    logits, order = logits.astype(float), np.random.default_rng(0).permutation(200)
    forms = [
        (softmax(logits, axis=1), labels.astype(float)),
        (logits + 1e6 * np.arange(200)[:, None], labels[:, None]),
        (np.asfortranarray(logits), np.eye(5)[labels]),
        (torch.tensor(logits, requires_grad=True), torch.tensor(labels)),
        (pd.DataFrame(logits), pd.Series(labels)),
        (logits[order].tolist(), labels[order].tolist()),
    ]
    expected, before = compute_metrics(logits, labels), logits.copy()
    for predictions, targets in forms:
        assert compute_metrics(predictions, targets) == pytest.approx(expected, abs=1e-7)
    assert np.array_equal(logits, before)
    assert np.array_equal(forms[2][0], before)


def test_a_single_column_is_class_one():
    probs, labels = np.array([0.9, 0.2, 0.6]), [1, 0, 0]
    expected = compute_metrics(np.column_stack([1 - probs, probs]), labels)
    assert compute_metrics(probs, labels) == pytest.approx(expected)
    assert compute_metrics(np.log(probs / (1 - probs))[:, None], labels) == pytest.approx(expected)


def test_kind_overrides_the_guess():
    assert compute_metrics([[1.0, 0.0]], [0], kind="logits")["ll"] == pytest.approx(-math.log(1 + 1 / math.e))


@pytest.mark.parametrize(
    ("predictions", "labels", "cause"),
    [
        ([[0.0, 1.0], [np.nan, 0.0]], [0, 1], "row 1 .* NaN"),
        ([[np.inf, 1.0]], [0], r"\+inf"),
        ([[-np.inf, -np.inf]], [0], "every class probability 0"),
        ([[0.0, 1.0]], [2], "label 2 .* out of range"),
        ([[0.0, 1.0]], [-1], "out of range"),
        ([[0.0, 1.0]], [0.5], "out of range"),
        ([[0.0, 1.0]], [0, 1, 1], "3 labels for 1 rows"),
        ([[0.0, 1.0]], ["cat"], "must be numbers"),
        (np.zeros((0, 3)), [], "must have shape"),
        ([[0.5, 0.5]] * 19 + [[0.0, 0.0]], [0] * 20, "row 19 sums to 0"),
        ([[70.0, 30.0]] * 20, [0] * 20, "percentages"),
    ],
)
def test_bad_input_names_its_cause(predictions, labels, cause):
    with pytest.raises(EnsbenchError, match=cause):
        compute_metrics(predictions, labels)
