"""Default arguments neither degrade a trained network nor understate its error."""

from functools import cache

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from ensbench import (
    EnsbenchError,
    GaussianLikelihood,
    LaplaceApproximation,
    ProbabilisticBackpropagation,
    VariationalEnsemble,
    VariationalRenyi,
    compute_metrics,
)
from ensbench.estimators.leave_one_out import compute_leave_one_out_error
from ensbench.nets.mlp import relu_network


def train_network(model, loss, inputs, targets, step_count):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(step_count):
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
    return model


@cache
def create_regression(row_count):
    """Return an overfitted network, its training data and test data. The noise has σ = 0.5."""
    torch.manual_seed(0)
    inputs = torch.randn(row_count + 1000, 8)
    targets = inputs[:, :1].sin() + inputs[:, 1:2] / 2 + torch.randn(len(inputs), 1) / 2
    training, test = (inputs[:row_count], targets[:row_count]), (inputs[row_count:], targets[row_count:])
    return train_network(relu_network([8, 50, 1]), F.mse_loss, *training, 1000), training, test


@cache
def create_classifier(noise_rate=0.0):
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    labels, order = labels.where(torch.rand(len(labels)) >= noise_rate, labels.flip(0)), torch.randperm(len(labels))
    inputs, labels = images[order].float() / 16, labels[order]
    training, test = (inputs[:400], labels[:400]), (inputs[400:1000], labels[400:1000])
    return train_network(relu_network([64, 48, 48, 10]), F.cross_entropy, *training, 150), training, test


def assert_calibrated(mean, variance, targets, max_width_ratio):
    errors = (mean - targets).abs()
    assert (errors < 1.96 * variance.sqrt()).float().mean() >= 0.9
    assert variance.mean() < max_width_ratio**2 * errors.square().mean()


def assert_not_degraded(probabilities, model, inputs, labels):
    actual, expected = compute_metrics(probabilities, labels), compute_metrics(model(inputs).detach(), labels)
    assert actual["acc"] > expected["acc"] - 0.02
    assert actual["ece"] < expected["ece"] + 0.04


@pytest.mark.parametrize("row_count", [60, 200, 1000])
def test_laplace_intervals_cover_an_overfitted_networks_errors(row_count):
    model, training, (inputs, targets) = create_regression(row_count)
    estimator = LaplaceApproximation(model, likelihood="regression", last_layer=row_count == 200)
    estimator.fit(training)
    mean, variance = estimator.predict(inputs)
    assert_calibrated(mean, variance, targets, 2.5)
    drawn_error = (estimator.members(inputs, 20, linearised=False) - targets).square().mean()
    assert drawn_error < 1.5 * (mean - targets).square().mean()


def test_leave_one_out_error_equals_that_of_refitting():
    torch.manual_seed(0)
    for column_count in (5, 30):
        features, targets = torch.randn(20, column_count).double(), torch.randn(20).double()
        targets -= targets.mean()
        ridge = features.square().sum() / min(features.shape)  # the mean eigenvalue, which lies on the grid

        def fit_ridge(rows, features=features, targets=targets, ridge=ridge):
            gram = features[rows].T @ features[rows] + ridge * torch.eye(features.shape[1])
            return targets - features @ torch.linalg.solve(gram, features[rows].T @ targets[rows])

        expected = torch.stack([fit_ridge(torch.arange(20) != index)[index] for index in range(20)]).square().mean()
        actual, _ = compute_leave_one_out_error(features, targets, 1.0001 * fit_ridge(slice(None)).square().mean())
        torch.testing.assert_close(actual, expected)


def test_leave_one_out_falls_back_to_a_loop_where_vmap_fails(capsys):
    class DataDependent(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs if inputs.isfinite().all() else inputs.nan_to_num())

    (model, training, _), sigmas = create_regression(60), []
    for network in (model, DataDependent(*model)):
        estimator = LaplaceApproximation(network, likelihood="regression")
        estimator.fit(training)
        sigmas.append(estimator.noise_sigma)
        assert ("gradients in a loop" in capsys.readouterr().err) == (network is not model)
    torch.testing.assert_close(*sigmas, rtol=1e-3, atol=0)


def test_laplace_asks_for_validation_data_where_the_noise_cannot_be_estimated():
    model, (inputs, targets), _ = create_regression(60)
    with pytest.raises(EnsbenchError, match=r"at least 3 training examples, got 2: .*val_loader"):
        LaplaceApproximation(model, likelihood="regression").fit((inputs[:2], targets[:2]))


@pytest.mark.parametrize("has_validation_data", [False, True])
def test_variational_and_pbp_intervals_cover_on_a_small_table(has_validation_data):
    model, training, (inputs, targets) = create_regression(60)
    validation = (inputs[:200], targets[:200]) if has_validation_data else None
    variational, pbp = VariationalEnsemble(model), ProbabilisticBackpropagation(model)
    variational.fit(training, validation, 30, verbose=False)
    mean, deviation = variational.predict(inputs)
    assert_calibrated(mean, deviation.square(), targets, 1.6)
    pbp.fit(training, validation)
    mean, aleatoric, epistemic = pbp.predict_moments(inputs)
    assert_calibrated(mean, aleatoric + epistemic, targets, 1.6)


def test_a_fixed_noise_is_not_corrected():
    model, training, _ = create_regression(60)
    estimator = VariationalEnsemble(model, GaussianLikelihood(0.01, learn=False))
    estimator.fit(training, epochs=1)
    assert estimator.likelihood.sigma.item() == pytest.approx(0.01)


@pytest.mark.parametrize("last_layer", [False, True])
@pytest.mark.parametrize("method", ["fit", "compute_posterior"])
def test_laplace_defaults_preserve_a_classifier(method, last_layer):
    model, training, (inputs, labels) = create_classifier()
    estimator = LaplaceApproximation(model, last_layer=last_layer)
    getattr(estimator, method)(training)
    assert_not_degraded(estimator.predict(inputs)[0], model, inputs, labels)
    members = torch.stack([sampled(inputs).softmax(1) for sampled in estimator.sample_models(20)])
    assert_not_degraded(members.mean(0), model, inputs, labels)
    assert members.std(0).mean() > 0.002
    getattr(estimator, method)(training, prior_precision=1.0)
    assert estimator.prior_precision == estimator.sampling_precision == 1


def test_validation_data_let_laplace_widen_an_overconfident_classifier():
    model, training, (inputs, labels) = create_classifier(noise_rate=0.3)
    estimator = LaplaceApproximation(model)
    estimator.fit(training, (inputs[:200], labels[:200]))
    network_ece = compute_metrics(model(inputs[200:]).detach(), labels[200:])["ece"]
    assert compute_metrics(estimator.predict(inputs[200:])[0], labels[200:])["ece"] < network_ece / 2


@pytest.mark.parametrize("estimator_type", [VariationalEnsemble, VariationalRenyi])
def test_variational_defaults_preserve_a_classifier(estimator_type):
    model, training, (inputs, labels) = create_classifier()
    estimator = estimator_type(model)
    estimator.fit(training, None, 25)
    assert_not_degraded(estimator.predict(inputs)[0], model, inputs, labels)


def test_an_explicit_prior_leaves_the_variational_width_as_trained():
    model, training, _ = create_classifier()
    estimator = VariationalRenyi(model, prior_sigma=1.0)
    estimator.fit(training, num_epochs=1, lr=1e-12)
    torch.testing.assert_close(estimator.model[0].wlog_sigma.exp().mean(), F.softplus(torch.tensor(-2.0)))
