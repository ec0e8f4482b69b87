"""The estimators' mathematics, against closed forms and autograd."""

from itertools import pairwise
from math import inf, log, pi

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import Normal
from torch.func import functional_call, jacrev

from benchmarks import plain_estimators
from ensbench import (
    AnchoredBatchEnsemble,
    BatchLinear,
    EnsbenchError,
    GaussianLikelihood,
    LaplaceApproximation,
    ProbabilisticBackpropagation,
    VariationalEnsemble,
    VariationalRenyi,
)
from ensbench.estimators import kronecker_posterior, pbp_kernels
from ensbench.estimators.renyi import renyi_bound
from ensbench.nets.variational import flat_gaussians
from tests.helpers import loader, table
from tests.test_estimators import Mixed, mlp

NOISE, PRECISION = 0.5, 4.0


def linear_problem(count=60):
    """Correlated inputs, their targets, the inputs with a 1, and the exact posterior's mean and precision."""
    torch.manual_seed(0)
    x = torch.randn(count, 2, dtype=torch.float64) @ torch.tensor([[1, 0.6], [0, 0.8]], dtype=torch.float64) + 0.3
    y, design = x.sum(1) - 1 + NOISE * torch.randn(count, dtype=torch.float64), nn.functional.pad(x, (0, 1), value=1)
    precision = design.T @ design / NOISE**2 + PRECISION * torch.eye(3)
    return x, y, design, torch.linalg.solve(precision, design.T @ y / NOISE**2), precision


def line(weights):
    model = nn.Linear(2, 1, dtype=torch.float64)
    nn.utils.vector_to_parameters(weights, model.parameters())
    return model


def test_laplace_is_the_exact_posterior_of_a_linear_model():
    x, y, design, mean, precision = linear_problem()
    estimator = LaplaceApproximation(nn.Linear(2, 1).double(), False, "regression", noise_sigma=NOISE)
    for _ in range(2):  # a second fit must not add the factors up twice
        estimator.fit((x, y), num_epochs=500, lr=0.03, prior_precision=PRECISION)
    epistemic = (design @ precision.inverse() * design).sum(1, keepdim=True)
    for temperature in (1, 3):
        found = estimator.predict(x, temperature=temperature)
        torch.testing.assert_close(
            found, (design @ mean[:, None], temperature * epistemic + NOISE**2), atol=1e-5, rtol=0
        )
    drawn = torch.stack([nn.utils.parameters_to_vector(each.parameters()) for each in estimator.sample_models(3000, 2)])
    torch.testing.assert_close(drawn.T.cov() @ precision, 2 * torch.eye(3).double(), atol=0.2, rtol=0)
    for linearised in (True, False):
        variance = estimator.members(x, 3000, linearised=linearised).var(0)
        torch.testing.assert_close(variance, epistemic, atol=0, rtol=0.1)


def test_curvature_from_some_examples_is_scaled_to_all_and_is_not_of_the_first():
    x, y, _, mean, _ = linear_problem(4000)
    order, variances = x[:, 0].argsort(), []
    for count in (None, 1000):
        estimator = LaplaceApproximation(line(mean), likelihood="regression", noise_sigma=NOISE)
        estimator.compute_posterior(torch.utils.data.DataLoader([*zip(x[order], y[order], strict=True)], 64), 0, count)
        variances.append(estimator.predict(x)[1] - NOISE**2)
    torch.testing.assert_close(*variances, rtol=0.2, atol=0)


def test_tuning_finds_the_best_marginal_likelihood():
    x, y, design, mean, _ = linear_problem()

    def cost(logs):
        precision, variance = np.exp(logs)
        fit = (y - design @ mean).square().sum() / variance + len(x) * log(variance) + precision * mean.square().sum()
        return float(fit + torch.logdet(design.T @ design / variance + precision * torch.eye(3)) - 3 * log(precision))

    estimator = LaplaceApproximation(line(mean), likelihood="regression", noise_sigma=2.0)
    estimator.fit((x, y), tune_prior=True, tune_noise=True)
    found = (estimator.prior_precision, estimator.noise_sigma.item() ** 2)
    assert found == pytest.approx(np.exp(optimize.minimize(cost, [0, 0], method="Nelder-Mead").x), rel=1e-3)
    exact = (design.T @ design / found[1] + found[0] * torch.eye(3)).inverse()
    torch.testing.assert_close(estimator.predict(x)[1][:, 0], (design @ exact * design).sum(1) + found[1])
    estimator.fit((x, y), tune_prior=True)
    assert estimator.noise_sigma == 2


@pytest.mark.parametrize(("classes", "error"), [(4, 1e-5), (kronecker_posterior.MOST_EXACT_CLASSES + 1, 0.08)])
def test_g_is_the_hessian_of_the_softmax_whatever_the_labels(classes, error):
    x, model = table(300)[0], mlp(classes)
    estimator = LaplaceApproximation(model, last_layer=True)
    estimator.fit((x, torch.zeros(300)))
    p = model(x).detach().softmax(1).double()
    expected = p.sum(0).diag() - p.T @ p
    torch.testing.assert_close(
        estimator.kronecker_factors["2"][1][0], expected, atol=2 * error * expected.max(), rtol=0
    )


def test_linearised_members_have_the_covariance_of_the_jacobian_times_drawn_weights():
    torch.manual_seed(0)
    model, x = Mixed().eval(), torch.randn(40, 3, 8, 8)
    estimator = LaplaceApproximation(model)
    estimator.fit((x, torch.arange(40) % 4), prior_precision=0.3)
    jacobians = jacrev(lambda weights: functional_call(model, weights, x[:2]))(dict(model.named_parameters()))
    offsets = 0
    for name, pair in estimator._stacks(range(6000)).items():
        for key, stack in zip((f"{name}.weight", f"{name}.bias"), pair, strict=True):
            if stack is not None:
                offsets += jacobians[key].flatten(2) @ (stack - model.get_parameter(key)).flatten(1).T
    for ours, slow in zip(estimator.members(x[:2], 6000).permute(1, 2, 0), offsets.detach(), strict=True):
        torch.testing.assert_close(ours.cov(), slow.cov(), atol=0.07 * slow.cov().max(), rtol=0)


def test_laplaces_default_predictions_are_as_accurate_as_the_network():
    images, labels = (torch.tensor(each) for each in load_digits(return_X_y=True))
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), images.float() / 16
    optimizer, data = torch.optim.Adam(model.parameters(), 0.01), loader(images[:1000], labels[:1000])
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[:1000]), labels[:1000]).backward()
        optimizer.step()
    own, estimator = (model(images[1000:]).argmax(1) == labels[1000:]).float().mean(), LaplaceApproximation(model)
    for fit in (estimator.fit, estimator.compute_posterior):
        fit(data)
        probabilities, entropy = estimator.predict(images[1000:])
        assert (probabilities.argmax(1) == labels[1000:]).float().mean() > own - 0.01 > 0.9
        np.testing.assert_allclose(entropy, stats.entropy(probabilities, axis=1), atol=1e-5)


@pytest.mark.parametrize("kind", ["vi", "renyi"])
def test_variational_inference_finds_the_mean_and_the_inverse_diagonal_of_the_precision(kind):
    x, y, _, mean, precision = linear_problem()
    if kind == "vi":
        estimator = VariationalEnsemble(line(0 * mean), GaussianLikelihood(NOISE, learn=False), 0.01, PRECISION**-0.5)
        estimator.fit(loader(x, y, 30), epochs=800, kl_weight=1, verbose=False)
    else:
        estimator = VariationalRenyi(line(0 * mean), 1, PRECISION**-0.5, noise_sigma=NOISE)
        estimator.fit(loader(x, y, 30), num_epochs=800, lr=0.01)
    means, log_sigmas = flat_gaussians([estimator.model])
    torch.testing.assert_close(means, mean, atol=0.015, rtol=0)
    torch.testing.assert_close(log_sigmas.exp(), precision.diag().rsqrt(), atol=0, rtol=0.08)


def test_the_renyi_bound_falls_with_alpha_from_the_evidence_and_equals_a_loop_over_draws():
    x, y, design, mean, _ = linear_problem()
    estimator = VariationalRenyi(line(mean), prior_sigma=PRECISION**-0.5, noise_sigma=NOISE)
    estimator.fit((x, y), num_epochs=1, lr=1e-12)
    torch.manual_seed(0)
    weights = estimator._log_weights(x, y, 20_000, len(x)).detach()
    evidence = stats.multivariate_normal(cov=design @ design.T / PRECISION + NOISE**2 * torch.eye(len(x))).logpdf(y)
    bounds = [renyi_bound(weights, alpha).item() for alpha in (0, 0.5, 1, 1 + 1e-9, 2)]
    assert (bounds[0], bounds[3]) == (pytest.approx(evidence, abs=0.05), pytest.approx(bounds[2], abs=1e-3))
    assert bounds[0] > bounds[1] > bounds[2] > bounds[4]

    torch.manual_seed(1)
    ours = estimator._log_weights(x[:10], y[:10], 4, 60)
    torch.manual_seed(1)
    noises = torch.empty(4, 3, dtype=torch.float64).normal_()
    slow = [plain_estimators.log_weight([estimator.model], x[:10], y[:10], each, 60, 0.5, NOISE) for each in noises]
    torch.testing.assert_close(ours, torch.stack(slow))


def slow_moments(m, v, sizes, x):
    mean, variance = x, torch.zeros_like(x)
    shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(sizes)]
    counts = [rows * columns for rows, columns in shapes]
    for number, (shape, means, variances) in enumerate(zip(shapes, m.split(counts), v.split(counts), strict=True)):
        if number:
            ratio, unit = mean / variance.sqrt(), Normal(0, 1)
            first = mean * unit.cdf(ratio) + variance.sqrt() * unit.log_prob(ratio).exp()
            second = (mean**2 + variance) * unit.cdf(ratio) + mean * variance.sqrt() * unit.log_prob(ratio).exp()
            mean, variance = first, second - first**2
        mean, variance = nn.functional.pad(mean, (0, 1), value=1), nn.functional.pad(variance, (0, 1))
        means, variances = means.view(shape), variances.view(shape)
        mean, variance = (
            means @ mean / shape[1] ** 0.5,
            (means**2 @ variance + variances @ (mean**2 + variance)) / shape[1],
        )
    return mean, variance


@pytest.mark.parametrize("sizes", [[3, 1], [3, 5, 1], [2, 4, 3, 2]])
def test_a_pbp_update_equals_the_one_that_autograd_gives(sizes):
    torch.manual_seed(len(sizes))
    count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
    m, x, y = (torch.randn(size, dtype=torch.float64) for size in (count, sizes[0], sizes[-1]))
    m, v = m.requires_grad_(), torch.rand(count, dtype=torch.float64).requires_grad_()
    mean, variance = slow_moments(m, v, sizes, x)
    to_m, to_v = torch.autograd.grad(Normal(mean, (variance + 0.4).sqrt()).log_prob(y).sum(), [m, v])
    ours, noise = [each.detach().numpy().copy() for each in (m, v)], np.tile([6.0, 2.0], (sizes[-1], 1))
    found = pbp_kernels.moments(*ours, np.array(sizes), x[None].numpy())[:, 0]
    np.testing.assert_allclose(found, torch.stack([mean, variance]).detach(), rtol=1e-6)
    pbp_kernels.filter_epoch(*ours, np.array(sizes), noise, x[None].numpy(), y[None].numpy(), np.arange(1), inf)
    np.testing.assert_allclose(ours, torch.stack([m + v * to_m, v - v**2 * (to_m**2 - 2 * to_v)]).detach(), atol=1e-6)


def test_the_matched_gamma_is_near_the_true_posterior_of_a_precision():
    def moment(power):
        def density(gamma):
            return (
                gamma**power
                * stats.gamma(200, scale=1 / 100).pdf(gamma)
                * stats.norm(0, (0.1 + 1 / gamma) ** 0.5).pdf(1.5)
            )

        return integrate.quad(density, 1, 4)[0]

    shape, rate = pbp_kernels._matched_gamma(200.0, 100.0, 1.5, 0.1)
    assert shape / rate - 2 == pytest.approx(moment(1) / moment(0) - 2, rel=0.05)


def test_pbp_scales_with_its_targets_and_ignores_a_constant_column():
    (x, y), results = table(300), []
    for inputs, factor in ((x.double(), 1), (1e3 * x.double() + 1e6, 10)):
        estimator, inputs = (
            ProbabilisticBackpropagation(layer_sizes=[4, 20, 1]),
            nn.functional.pad(inputs, (0, 1), value=7),
        )
        history = estimator.fit((inputs, factor * y.double()), num_epochs=20)
        mean, aleatoric, epistemic = estimator.predict_moments(inputs)
        results.append((history["train_nlpd"][-1] - log(factor), estimator.noise_variance().item() / factor**2))
        variance, drawn = torch.var_mean(estimator.members(inputs, 2000), 0)
        torch.testing.assert_close(drawn, mean, rtol=0, atol=0.02 * factor)
        torch.testing.assert_close(variance, epistemic, rtol=0.25, atol=0)
        torch.testing.assert_close(estimator.predict(inputs, 4000)[1].var(0), aleatoric + epistemic, rtol=0.1, atol=0)
    assert results[0] == pytest.approx(results[1], rel=1e-4)
    assert results[0][0] < log(2 * pi * 0.3**2) / 2 + 0.5


def test_each_member_of_a_batch_linear_applies_its_own_weights():
    layer, x = BatchLinear(4, 2, 3), torch.randn(15, 4)
    layer.bias.data.normal_()
    weights = layer.weight * layer.output_scale[:, :, None] * layer.input_scale[:, None]
    torch.testing.assert_close(layer.member_weights(), weights)
    torch.testing.assert_close(layer(x).view(3, 5, 2), x.view(3, 5, 4) @ weights.mT + layer.bias[:, None])
    with pytest.raises(EnsbenchError, match="each of 3 members"):
        layer(x[:5])


@pytest.mark.parametrize("anchored", [True, False])
def test_the_anchored_loss_is_each_members_likelihood_plus_its_distance_from_its_anchor(anchored):
    (x, y), estimator = table(50), AnchoredBatchEnsemble(None, [3, 8, 1], 40, 0.3, anchored)
    (loss,), expected = estimator.fit(loader(x, y), (x, y), num_epochs=1, lr=1e-12)["train_loss"], 0
    for number, model in enumerate(estimator.sample_models()):
        mean, variance = model(x).T
        expected -= Normal(mean, variance.sqrt()).log_prob(y).mean() / 40
        if anchored:
            distance = nn.utils.parameters_to_vector(model.parameters()) - estimator.model.anchors[number]
            expected += distance.square().sum() / (2 * 0.3**2 * 50) / 40
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert not anchored or estimator.model.anchors.std() == pytest.approx(0.3, rel=0.1)


def test_aleatoric_variance_follows_the_noise_and_epistemic_variance_the_distance_from_the_data():
    torch.manual_seed(0)
    x = torch.rand(1000, 1) * 2 - 1
    estimator = AnchoredBatchEnsemble(layer_sizes=[1, 30, 1])
    estimator.fit((x, 100 * (x + torch.randn(1000, 1) * (0.3 + 0.2 * x))), num_epochs=100)
    _, aleatoric, epistemic = estimator.predict(torch.tensor([[-0.75], [0.75], [6.0]]))
    assert aleatoric[:2, 0].sqrt().tolist() == pytest.approx([15, 45], rel=0.2)
    assert epistemic[2] > 30 * epistemic[:2].max()
