"""What a log keeps of single examples, and the intervals and verdicts made from it."""

from math import inf, isnan

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from benchmarks import plain_scoring
from benchmarks.dee_coverage import World, simulate
from benchmarks.synthetic import members
from ensbench.scoring.intervals import Repeats, dee_interval, margin
from ensbench.scoring.profile import BLOCKS, ProfiledCurve, blocks_of, risk_by_coverage
from ensbench.scoring.splits import split_halves

GENERATOR = np.random.default_rng(0)


def profiled(stack, labels):
    curve = ProfiledCurve(labels, splits=2, seed=0)
    for member in stack:
        curve.add(member)
    return curve.profile(), curve.table().set_index(["n_samples", "metric", "calibrated"])["value"]


@pytest.mark.parametrize(("examples", "classes"), [(201, 3), (4000, 10)])
def test_a_profile_equals_the_plain_one(examples, classes):
    stack, labels = members(6, examples, classes)
    profile, scores = profiled(stack, labels)
    assert list(profile["block_ll"]) == ["1", "2", "3", "4", "5", "6"]
    ensemble, calibrated = logsumexp(np.array(stack, float), axis=0) - np.log(6), np.zeros((2, examples, classes))
    for split, (first, second) in enumerate(zip(*split_halves(examples, 2, 0), strict=True)):
        for fit, test in ((first, second), (second, first)):
            temperature = plain_scoring.fit_regularized_temperature(ensemble, labels, fit, 1e-7)
            calibrated[split, test] = plain_scoring.tempered(ensemble[test], temperature)
    ll = calibrated[:, np.arange(examples), labels].mean(0)
    expected = [ll[blocks_of(examples) == block].mean() for block in range(BLOCKS)]
    assert profile["block_ll"]["6"] == pytest.approx(expected, abs=2e-5)

    wrong, confident_errors = ensemble.argmax(1) != labels, 0.0
    for split, halves in enumerate(zip(*split_halves(examples, 2, 0), strict=True)):
        for half in halves:
            errors = np.r_[0, wrong[half][np.argsort(-calibrated[split, half].max(1))].cumsum()]
            confident_errors += np.interp(len(half) / 2, np.arange(len(errors)), errors)
    expected_risks = confident_errors / examples, wrong.mean()
    assert (profile["risk"][24], profile["risk"][-1]) == pytest.approx(expected_risks, abs=1e-6)
    before, after = profile["reliability"], profile["calibrated_reliability"]
    gaps = np.abs(np.subtract(before["confidence"], before["correct"]))
    assert gaps.sum() / examples == pytest.approx(scores[6, "ece", False], abs=1e-6)
    counts, _ = np.histogram(np.exp(calibrated.max(2)), 15, (0, 1))
    assert after["examples"] == pytest.approx(counts / 2, abs=0.5)


def test_ties_share_their_risk():
    risk = risk_by_coverage(np.array([0.0, 1, 1, 2]), np.array([True, False, True, False]))
    assert risk[[9, 24, 49]] == pytest.approx([0, 0.25, 0.5])


def runs_of(blocks, name, origins=None):
    runs = [[f"{name}{number}"] for number in range(len(blocks))]
    return Repeats({1: blocks}, runs, origins or [own[0] for own in runs])


def t_margin(values):
    return stats.t.interval(0.95, len(values) - 1, scale=stats.sem(values))[1]


def test_alike_runs_leave_the_paired_t_interval_of_the_blocks():
    ours, theirs = GENERATOR.normal(size=(2, BLOCKS))
    first, second = runs_of(np.tile(ours, (3, 1)), "a"), runs_of(np.tile(theirs, (4, 1)), "b")
    assert margin(first, 1, second, 1, None) == pytest.approx(t_margin(ours - theirs))


def test_an_endless_test_set_leaves_the_t_interval_of_the_runs():
    skills, hardness = GENERATOR.normal(size=5), GENERATOR.normal(size=BLOCKS)
    varied, steady = runs_of(skills[:, None] + hardness, "a"), runs_of(np.tile(hardness, (3, 1)), "b")
    assert margin(varied, 1, steady, 1, None) == pytest.approx(t_margin(skills))
    lone = runs_of(hardness[None], "c")
    assert isnan(margin(lone, 1, steady, 1, None))
    assert margin(lone, 1, steady, 1, baseline=varied) == pytest.approx(t_margin(skills) * 5**0.5)
    # The same networks, each made better by the same amount.
    improved = runs_of(varied.blocks[1] + 0.1, "d", origins=varied.origins)
    assert margin(improved, 1, varied, 1, None) == pytest.approx(0, abs=1e-7)


def test_networks_that_repeats_share_count_once():
    orders = [list("abcd"), list("badc"), list("cabd")]
    ensemble = Repeats({}, orders, list("abc"))
    assert [ensemble.concentration(size) for size in (1, 2, 4)] == pytest.approx([1 / 3, (9 + 4 + 1) / 36, 1 / 4])


def test_the_interval_is_where_the_baseline_is_within_the_margin():
    differences = GENERATOR.normal(size=BLOCKS)
    differences *= 0.5 / t_margin(differences)
    baseline = Repeats(dict.fromkeys((1, 4), np.zeros((3, BLOCKS))), [list("abcd"), list("bcda"), list("cdab")], "abc")
    method, curve = runs_of(differences[None], "m"), np.arange(1.0, 5)
    found = [dee_interval(value, method, 1, curve, baseline) for value in (2.2, 1.2, 3.9, 9)]
    np.testing.assert_allclose(found, [(1.7, 2.7), (1, 1.7), (3.4, inf), (inf, inf)])


@pytest.mark.parametrize("world", [World(600, 5, 3, 0.05), World(600, 5, 1, 0.02)])
def test_simulated_intervals_cover_the_truth_and_are_not_idle(world):
    result = simulate(world, trials=80)
    assert result["coverage"] >= 0.9
    assert result["wrong verdicts"] <= 0.1
    assert result["median low"] > 1.2
