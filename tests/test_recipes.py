"""Schedules against the papers' figures, and samplers against a Gaussian whose covariance is known."""

from dataclasses import asdict

import pytest
import torch
from torch import nn

from ensbench.engine.recipe import Run, Setting
from ensbench.methods.catalog import METHODS
from ensbench.methods.csgld import LangevinCycles
from ensbench.methods.sse import CosineCycles
from ensbench.methods.swag import CollectIterates, draw_iterate

CIFAR_VGG, CIFAR_PRE = Setting("CIFAR10", "VGG16BN", 50_000), Setting("cifar100", "PreResNet110", 50_000)
CIFAR_WIDE, IMAGENET = Setting("CIFAR100", "WideResNet28x10", 50_000), Setting("ImageNet", "ResNet50", 1_281_167)
SETTINGS = (CIFAR_VGG, CIFAR_PRE, IMAGENET, Setting("Digits", "ConvNet", 600), Setting("x", "y", 9, pretrained=True))
COVARIANCE = torch.tensor([[1.0, 0.6], [0.6, 0.5]])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def resolve(method, setting, **flags):
    return METHODS[method].recipe.resolve(setting, flags)


def rates(recipe, steps, per_epoch=4):
    return [recipe.lr * recipe.rate(Run(None, 1, per_epoch, step)) for step in steps]


def kept_epochs(recipe):
    kept = [epoch for epoch in range(1, recipe.epochs + 1) if recipe.after_epoch(Run(None, 1, 1, epoch))]
    return [0] * recipe.keeps_start + kept


def vector(size):
    return nn.ParameterDict({"w": torch.zeros(size)})


@pytest.mark.parametrize(
    ("method", "setting", "expected"),
    [
        ("sse", CIFAR_PRE, {"epochs": 4000, "cycles": 100, "lr": 0.2, "wd": 3e-4, "batch_size": 64, "momentum": 0}),
        ("sse", IMAGENET, {"epochs": 2250, "cycles": 50, "lr": 0.1, "wd": 1e-4, "batch_size": 256, "momentum": 0.9}),
        ("csgld", CIFAR_VGG, {"epochs": 1700, "cycles": 34, "lr": 0.5, "sampling_epochs": 3, "temperature": 0.08176}),
        ("fge", CIFAR_VGG, {"epochs": 359, "pretraining_epochs": 160, "lr": 0.05, "high_lr": 1e-2, "low_lr": 5e-4}),
        ("fge", CIFAR_WIDE, {"epochs": 558, "cycles": 100, "lr": 0.1, "high_lr": 5e-2, "low_lr": 5e-4}),
        ("swag", CIFAR_PRE, {"epochs": 300, "swa_start": 160, "lr": 0.1, "swa_lr": 0.05, "rank": 20}),
        ("swag", CIFAR_VGG, {"epochs": 300, "lr": 0.05, "swa_lr": 0.01, "wd": 5e-4}),
        ("vi", CIFAR_PRE, {"epochs": 100, "lr": 1e-3, "sigma_lr": 1e-3, "beta": 1e-4, "log_sigma": -5, "wd": 3e-4}),
        ("vi", CIFAR_WIDE, {"beta": 1e-5}),
        ("vi", IMAGENET, {"epochs": 45, "lr": 0.01, "beta": 1e-3, "log_sigma": -6, "batch_size": 256}),
        ("batchens", CIFAR_WIDE, {"epochs": 450, "ensemble_size": 4, "spread": 0.5}),
    ],
)
def test_the_papers_recipes_are_the_defaults(method, setting, expected):
    recipe = resolve(method, setting)
    assert {key: getattr(recipe, key) for key in expected} == pytest.approx(expected, rel=1e-4)


def test_members_are_kept_where_the_papers_keep_them():
    assert kept_epochs(resolve("sse", CIFAR_VGG)) == list(range(40, 4001, 40))
    assert kept_epochs(resolve("csgld", CIFAR_VGG))[:7] == [48, 49, 50, 98, 99, 100, 148]
    assert kept_epochs(resolve("fge", CIFAR_PRE)) == list(range(162, 559, 4))
    assert kept_epochs(resolve("fge", IMAGENET)) == list(range(0, 99, 2))


def test_rates_move_at_each_step():
    cosine = CosineCycles(epochs=2, cycles=2, lr=0.2, wd=0)
    assert rates(cosine, range(5)) == pytest.approx([0.2, 0.171, 0.1, 0.029, 0.2], abs=3e-4)
    triangle = rates(resolve("fge", CIFAR_VGG), [0, 639, 640, 642, 644, 646, 648])
    assert triangle == pytest.approx([0.05, 5e-4, 1e-2, 5.25e-3, 5e-4, 5.25e-3, 1e-2])
    assert rates(resolve("fge", IMAGENET), [0, 2, 4, 8]) == pytest.approx([1e-5, 5.05e-4, 1e-3, 1e-5])
    assert rates(resolve("swag", CIFAR_WIDE), [80, 112, 144, 299], 1) == pytest.approx([0.1, 0.055, 0.01, 0.01])
    assert rates(resolve("vi", CIFAR_VGG), [25, 35, 50, 51], 1) == pytest.approx([1e-3, 5.05e-4, 1e-5, 1e-6])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("method", ["sse", "csgld", "fge", "swag", "vi", "batchens"])
def test_schedules_fit_any_number_of_epochs(method, setting):
    for epochs in (*range(1, 24), 51, 163, 777):
        recipe = resolve(method, setting, epochs=epochs)
        assert recipe.epochs == epochs
        assert resolve(method, setting, **asdict(recipe)) == recipe
        assert min(rates(recipe, range(2 * epochs), 2)) > 0
        if hasattr(recipe, "cycles"):
            kept = kept_epochs(recipe)
            assert len(kept) == recipe.cycles * getattr(recipe, "sampling_epochs", 1) + recipe.keeps_start
            assert (kept[-1], len(kept) > 1) == (epochs, epochs > 1 or recipe.keeps_start)


def test_cycles_or_epochs_alone_keep_a_cycles_length():
    assert resolve("sse", CIFAR_VGG, cycles=3).epochs == 120
    assert resolve("sse", CIFAR_VGG, epochs=400).cycles == 10
    assert kept_epochs(resolve("fge", CIFAR_PRE, cycles=3)) == [162, 166, 170]
    assert kept_epochs(resolve("fge", CIFAR_PRE, cycles=3, start="regular")) == [0, 4, 8, 12]


def test_langevin_steps_without_a_gradient_have_the_stated_variance_and_only_when_sampling():
    recipe = LangevinCycles(epochs=5, cycles=1, sampling_epochs=2, lr=0.3, wd=0, momentum=0, temperature=0.5)
    snapshot = CosineCycles(epochs=5, cycles=1, lr=0.3, wd=0)
    for kind, steps_finished, expected in ((recipe, 6, 0), (recipe, 7, 2 * 0.3 * 0.5 / 40), (snapshot, 10, 0)):
        run = Run(vector(100_000), 40, 2, steps_finished)
        run.optimizers = kind.optimizers(run)
        with torch.no_grad():
            kind.after_step(run)
        assert run.network["w"].var().item() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("temperature", [1, 0.25])
def test_csgld_recovers_a_gaussian_posterior(temperature):
    """20,000 chains at once, through two cycles. The likelihood and the prior each give half of the precision."""
    examples, precision = 50, COVARIANCE.inverse()
    prior = torch.linalg.eigvalsh(precision)[0].item() / 2
    recipe = LangevinCycles(
        epochs=4, cycles=2, sampling_epochs=2, lr=1.5, wd=prior / examples, momentum=0, temperature=temperature
    )
    run = Run(vector((20_000, 2)), examples, 150)
    run.optimizers, weights = recipe.optimizers(run), run.network["w"]
    with torch.no_grad():
        for _ in range(4 * 150):
            run.optimizers[0].param_groups[0]["lr"] = recipe.lr * recipe.rate(run)
            weights.grad = weights @ (precision - prior * torch.eye(2)) / examples
            run.optimizers[0].step()
            run.step += 1
            recipe.after_step(run)
    torch.testing.assert_close(weights.T.cov(), temperature * COVARIANCE, rtol=0.04, atol=0)


@torch.no_grad()
def posterior_of(iterates, rank):
    recipe = CollectIterates(epochs=len(iterates) + 1, lr=1, wd=0, swa_start=1, swa_lr=1, rank=rank)
    run = Run(nn.ParameterDict({name: torch.zeros(1) for name in "ab"[: iterates.shape[1]]}), 1, 1)
    for iterate in (torch.full_like(iterates[0], 99), *iterates):  # the first comes before swa_start
        nn.utils.vector_to_parameters(iterate.clone(), run.network.parameters())
        run.step += 1
        recipe.after_epoch(run)
    return recipe.kept_state(run)


def draws_of(posterior, scale, count=6000):
    return torch.stack([torch.cat([*draw_iterate(posterior, scale).values()]) for _ in range(count)])


def test_diagonal_swag_of_minus_two_and_two_has_a_standard_deviation_of_two():
    posterior = posterior_of(torch.tensor([[-2.0], [2.0]]), rank=0)
    assert (posterior["a"]["mean"].item(), posterior["a"]["variance"].item()) == (0, 4)
    assert draws_of(posterior, 1).std().item() == pytest.approx(2, rel=0.03)


def test_swag_keeps_the_last_deviations_and_the_digits_of_a_small_variance():
    iterates = 5 + 1e-3 * torch.randn(9, 1)
    moments, exact = posterior_of(iterates, rank=3)["a"], iterates.double()
    running = exact.cumsum(0) / torch.arange(1, 10)[:, None]
    expected = (exact - running)[-3:].sort(0).values.float()
    torch.testing.assert_close(moments["deviations"].sort(0).values, expected, atol=2e-6, rtol=0)
    assert moments["variance"].item() == pytest.approx(exact.var(correction=0).item(), rel=2e-3)


def test_swag_of_a_gaussian_has_half_its_diagonal_and_half_its_covariance_across_layers():
    mean = torch.tensor([3.0, -1.0])
    iterates = torch.distributions.MultivariateNormal(mean, COVARIANCE).sample((4000,))
    draws = draws_of(posterior_of(iterates, rank=3000), 0.5)
    torch.testing.assert_close(draws.mean(0), mean, atol=0.06, rtol=0)
    torch.testing.assert_close(draws.T.cov(), (COVARIANCE + COVARIANCE.diag().diag()) / 2, atol=0.05, rtol=0)


def test_the_low_rank_part_is_divided_by_k_minus_one():
    posterior = {"a": {"mean": torch.zeros(1), "variance": torch.zeros(1), "deviations": torch.tensor([[3.0], [4.0]])}}
    assert draws_of(posterior, 1).std().item() == pytest.approx(5, rel=0.03)


def test_the_other_rates_follow_lr():
    fge, swag = (resolve(method, CIFAR_VGG, lr=0.005) for method in ("fge", "swag"))
    assert (fge.high_lr, fge.low_lr, swag.swa_lr) == pytest.approx((1e-3, 5e-5, 1e-3))
    assert resolve("swag", CIFAR_VGG, lr=0.005, swa_lr=0.002).swa_lr == 0.002
