import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import log_softmax

from benchmarks import plain_scoring, synthetic
from ensbench import EnsbenchError, compute_metrics, deep_ensemble_equivalent, fit_temperature, score_curve
from ensbench.errors import TemperatureBoundWarning
from ensbench.scoring.curves import fit_regularized_temperature
from ensbench.scoring.dee import dee_of_summaries, summarise
from ensbench.scoring.orders import distinct_orders
from ensbench.scoring.splits import split_halves


def value(table, size, metric, calibrated):
    return table.set_index(["n_samples", "metric", "calibrated"])["value"][size, metric, calibrated]


@pytest.mark.parametrize(
    ("examples", "classes", "scale"), [(101, 3, 1), (400, 10, 0.1), (4001, 10, 1), (1500, 100, 1), (200, 1000, 3)]
)
def test_the_curve_equals_the_plain_one(examples, classes, scale):
    """Both precisions, one block and several, and folds whose temperatures lie near and far apart."""
    members, labels = synthetic.members(3, examples, classes)
    members = [log_softmax(scale * member.astype(float), axis=1) for member in members]
    expected = plain_scoring.curve(members, labels, splits=2, tolerance=1e-7)
    pd.testing.assert_frame_equal(score_curve(members, labels, splits=2), expected, rtol=0, atol=5e-6)


def make_calibrated_logits(example_count, class_count, separation, seed):
    """The exact posterior of Gaussian classes, so that T = 1 is optimal. A separation of 4 gives 98% of 10 classes."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(class_count, size=example_count)
    noise = generator.normal(size=(example_count, class_count))
    return separation * (noise + separation * np.eye(class_count)[labels]), labels


@pytest.mark.parametrize("scale", [0.003, 0.4, 1, 2.5, 30])
@pytest.mark.parametrize(("example_count", "separation"), [(3, 2), (20, 1), (75, 4), (75, 7), (1200, 2)])
def test_regularized_temperature_equals_the_plain_one(example_count, separation, scale):
    logits, labels = make_calibrated_logits(example_count, 4, separation, seed=example_count)
    expected = plain_scoring.fit_regularized_temperature(scale * logits, labels, np.arange(example_count), 1e-8)
    assert fit_regularized_temperature(scale * logits, labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("example_count", "class_count", "separation"), [(150, 10, 4.4), (150, 2, 3.3), (360, 10, 4)])
@pytest.mark.parametrize("scale", [0.4, 1, 2.5])
def test_calibration_does_not_lower_ll_on_a_small_easy_set(example_count, class_count, separation, scale):
    for seed in range(10):
        logits, labels = make_calibrated_logits(example_count, class_count, separation, seed)
        uncalibrated, calibrated = score_curve([scale * logits], labels).query("metric == 'll'")["value"]
        assert calibrated > uncalibrated - 0.01


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("probabilities", [np.eye(3), 0.97 * np.eye(3) + 0.01, np.full((3, 3), 1 / 3)])
def test_a_set_without_errors_or_information_keeps_a_moderate_temperature(probabilities):
    assert 0.7 < fit_regularized_temperature(np.tile(probabilities, (10, 1)), [0, 1, 2] * 10) <= 1


@pytest.mark.parametrize("scale", [0.01, 0.4, 2.5, 100])
@pytest.mark.parametrize("separation", [2, 4])
def test_badly_scaled_logits_are_corrected_on_a_small_set(scale, separation):
    losses = []
    for seed in range(10):
        logits, labels = make_calibrated_logits(150, 10, separation, seed)
        calibrated = value(score_curve([scale * logits], labels), 1, "ll", True)
        losses.append(compute_metrics(logits, labels)["ll"] - calibrated)
    assert np.mean(losses) < 0.015


@pytest.mark.parametrize("scale", [0.4, 1, 2.5])
def test_the_penalty_is_negligible_on_a_large_set(scale):
    logits, labels = make_calibrated_logits(10_000, 10, 3.3, seed=0)
    logits *= scale
    folds = [
        compute_metrics(logits[test] / fit_temperature(logits[fit], labels[fit]), labels[test])
        for first, second in zip(*split_halves(10_000, 2, 0), strict=True)
        for fit, test in ((first, second), (second, first))
    ]
    table = score_curve([logits], labels, splits=2)
    for metric in ("acc", "ll", "brier", "aurc"):
        assert value(table, 1, metric, True) == pytest.approx(np.mean([fold[metric] for fold in folds]), abs=3e-5)


def test_calibrating_calibrated_logits_biases_no_metric():
    tables = pd.concat(
        score_curve([logits], labels)
        for logits, labels in (make_calibrated_logits(1000, 10, 3, seed) for seed in range(30))
    )
    means = tables.pivot_table("value", "metric", "calibrated")
    ratios = means[True] / means[False]
    assert ratios.pop("ece") == pytest.approx(1, abs=0.1)  # on halves it would be √2
    assert ratios.tolist() == pytest.approx([1] * 4, abs=0.02)


def test_probabilities_are_averaged_and_not_logits():
    table = score_curve([[[0.9, 0.1]] * 40, [[0.5, 0.5]] * 40], [0, 0, 0, 1] * 10)
    assert value(table, 2, "ll", False) == pytest.approx(0.75 * math.log(0.7) + 0.25 * math.log(0.3))


@pytest.mark.filterwarnings("ignore:the temperature hit")
@pytest.mark.parametrize("examples", [4, 20_000])
def test_tiny_and_zero_probabilities_survive_averaging(examples):
    def ll(*rows):
        members = [np.tile(np.float32(row), (examples, 1)) for row in rows]
        return value(score_curve(members, np.ones(examples)), 2, "ll", False)

    assert ll([0, -2000], [0, -3000]) == pytest.approx(-2000 - math.log(2))
    assert ll([1, 0], [0.5, 0.5]) == pytest.approx(math.log(0.25))
    assert ll([1, 0], [1, 0]) == pytest.approx(math.log(1e-12))


def test_stacks_tensors_and_generators_agree_and_the_seed_moves_only_calibrated_rows():
    members, labels = synthetic.members(3, 300, 10)
    expected = score_curve(members, labels)
    for form in (np.stack(members), torch.tensor(np.stack(members)), iter(members)):
        pd.testing.assert_frame_equal(score_curve(form, labels), expected)
    pd.testing.assert_frame_equal(score_curve(members[0], labels), expected[:10])
    moved = score_curve(members, labels, seed=1)["value"] != expected["value"]
    assert not moved[~expected["calibrated"]].any()
    assert moved[expected["calibrated"] & (expected["metric"] == "ll")].all()


def test_memory_is_flat_in_the_members():
    (member,), labels = synthetic.members(1, 2000, 200)

    def peak(count):
        tracemalloc.start()
        score_curve((member + number for number in range(count)), labels)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(30) < peak(3) + member.nbytes / 4


def test_a_bound_is_reported_once():
    with pytest.warns(TemperatureBoundWarning, match="20 of 20 folds") as caught:
        table = score_curve([np.eye(2)[[0, 1] * 20] * 1e6] * 2, [1, 0] * 20)
    assert len(caught) == 1
    assert np.isfinite(table["value"]).all()


def test_bad_members_are_named():
    with pytest.raises(EnsbenchError, match=r"member 2: shape \[4, 3\] differs"):
        score_curve([np.zeros((4, 2)), np.zeros((4, 3))], [0, 1, 0, 1])
    with pytest.raises(EnsbenchError, match="at least one member"):
        score_curve([], [0, 1])


def test_halves_cover_the_set_and_never_overlap():
    for first, second in zip(*split_halves(11, 5, 0), strict=True):
        assert sorted([*first, *second]) == list(range(11))


@pytest.mark.parametrize(
    ("score", "dee"), [(-2, 1), (-1, 1), (-0.75, 1.5), (-0.55, 1.9), (-0.45, 3.75), (-0.4 + 5e-7, 4), (-0.39, math.inf)]
)
def test_dee_takes_the_first_crossing(score, dee):
    assert deep_ensemble_equivalent(score, [-1, -0.5, -0.6, -0.4]) == pytest.approx(dee)


@pytest.mark.parametrize(("score", "curve"), [(math.nan, [1]), (0, []), (0, [1, math.nan]), (0, [[1, 2]])])
def test_dee_refuses_what_is_not_a_curve(score, curve):
    with pytest.raises(EnsbenchError):
        deep_ensemble_equivalent(score, curve)


def repeats(metric, *curves):
    rows = [(size, metric, True, score) for curve in curves for size, score in enumerate(curve, 1)]
    return pd.DataFrame(rows, columns=["n_samples", "metric", "calibrated", "value"])


def compute_dee_curve(curves, baseline, metric="ll"):
    return dee_of_summaries(summarise(curves)[metric, True], summarise(baseline)[metric, True], metric, noise=0)


def test_the_band_shifts_the_baseline_by_its_deviation():
    band = compute_dee_curve(repeats("ll", [25]), repeats("ll", [9, 19, 29], [10, 20, 30], [11, 21, 31])).iloc[0]
    assert [band["dee_low"], band["dee"], band["dee_high"]] == pytest.approx([2.4, 2.5, 2.6])


def test_one_repeat_has_no_band_and_brier_is_negated():
    band = compute_dee_curve(repeats("brier", [0.25]), repeats("brier", [0.3, 0.2]), "brier").iloc[0]
    assert band["dee"] == pytest.approx(1.5)
    assert band[["dee_low", "dee_high"]].isna().all()


@pytest.mark.parametrize(("networks", "length", "count"), [(1, 5, 1), (2, 2, 2), (3, 3, 5), (3, 1, 3), (9, 4, 5)])
def test_an_order_is_never_repeated(networks, length, count):
    orders = distinct_orders(networks, length, 5, seed=0)
    assert len(orders) == len(set(orders)) == count
    assert all(len(set(order)) == min(networks, length) for order in orders)
