"""The methods of `ensbench regress` on small and noisy tables."""

import numpy as np
import pytest
import torch

from ensbench.pipeline.regression import methods
from ensbench.pipeline.regression.cross_validation import predict_cross_validated
from ensbench.scoring.regression import regression_curve


def compute_test_scores(method, compute_mean, row_count, noise_sigma, step_count):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(row_count + 1000, 5))
    targets = compute_mean(inputs) + noise_sigma * generator.normal(size=len(inputs))
    gaussians = methods.fit_and_predict(
        method, inputs[:row_count], targets[:row_count], inputs[row_count:], 50, step_count, 0
    )
    return regression_curve(*gaussians, targets[row_count:]).groupby("metric")["value"].last()


@pytest.mark.parametrize("method", ["pbp", "vi", "laplace", "anchored"])
def test_a_noisy_linear_table_of_54_rows_is_fitted_about_as_least_squares_does(method):
    scores = compute_test_scores(method, lambda inputs: inputs[:, 0] + inputs[:, 1] / 2, 54, 1.0, 100)
    assert scores["rmse"] < 1.25  # the true mean has 1, and a constant 1.5
    assert 0.9 < scores["picp"] < 0.995


@pytest.mark.parametrize("method", ["vi", "renyi"])
def test_a_variational_posterior_does_not_collapse_on_a_nonlinear_table(method):
    scores = compute_test_scores(method, lambda inputs: inputs[:, 0] * inputs[:, 1], 300, 0.7, 200)
    assert scores["rmse"] < 0.95  # the true mean has 0.7, and a constant or a linear model 1.22


def test_the_step_count_and_the_variances_are_chosen_on_rows_that_were_not_trained_on():
    row_indices, targets = torch.arange(100.0)[:, None], torch.tensor([2.0, -2.0]).repeat(50)[:, None]
    new_inputs, calls = torch.tensor([[-1.0]]), []

    def predict(rows, inputs, step_count):
        assert not torch.isin(inputs, rows[0]).any()
        calls.append((len(rows[0]), step_count))
        return torch.full((1, len(inputs), 1), step_count - 2.0), torch.tensor(0.04)

    means, variances = predict_cross_validated(predict, (row_indices, targets), new_inputs, (1, 2, 3, 4), 0)
    assert calls == [(80, 1)] * 5 + [(80, 2)] * 5 + [(80, 3)] * 5 + [(100, 2)]
    assert (means.item(), variances.item()) == (0, pytest.approx(4 * 101 / 97, rel=0.05))


@pytest.mark.parametrize(
    ("biases", "evaluated_count", "best_index"),
    [((1, 2, 3, 0, 0), 3, 0), ((2, 3, 1, 0.99, 0), 4, 3), ((4, 3, 2, 1, 0.5), 5, 4)],
)
def test_longer_candidates_are_skipped_once_the_likelihood_stops_rising(biases, evaluated_count, best_index):
    rows, calls = (torch.zeros(20, 1), torch.zeros(20, 1)), []

    def predict(rows, inputs, step_count):
        calls.append(step_count)
        return torch.full((1, len(inputs), 1), float(biases[step_count])), torch.tensor(1.0)

    predict_cross_validated(predict, rows, rows[0], range(5), 0)
    assert (len(set(calls)), calls[-1]) == (evaluated_count, best_index)


@pytest.mark.parametrize(
    ("row_count", "noise_sigma", "expected"), [(119, 0.05, True), (120, 0.05, False), (499, 1, True), (500, 1, False)]
)
def test_only_small_or_noisy_tables_are_cross_validated(row_count, noise_sigma, expected, monkeypatch):
    tasks = []

    def record_task(task):
        tasks.append(task)
        return torch.zeros(1, len(task.new), 1), torch.ones(1)

    monkeypatch.setitem(methods.METHODS, "vi", record_task)
    compute_test_scores("vi", lambda inputs: inputs[:, 0], row_count, noise_sigma, 3000)
    assert {task.is_cross_validated for task in tasks} == {expected}
