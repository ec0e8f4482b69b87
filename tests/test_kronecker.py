"""Kronecker factors and draws, against explicit matrices."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ensbench.methods.kfacl import damped_roots, descend
from ensbench.nets.kronecker import Factors, as_parameters, cholesky, kronecker_factors, matrix_normal


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def cross_entropy(output, labels):
    return F.cross_entropy(output, labels, reduction="sum")


def factors_of(network, name, images, targets, loss=cross_entropy, batch=3):
    batches = zip(images.split(batch), targets.split(batch), strict=True)
    return kronecker_factors(network, {name: network.get_submodule(name)}, batches, loss)[name]


def in_parameter_order(layer, matrix):
    """A matrix over a one-group layer's [outputs × inputs], rearranged to run over its weight and then its bias."""
    places = torch.arange(len(matrix)).view(1, len(layer.weight), -1)
    order = torch.cat([part.flatten() for part in as_parameters(places, layer.weight).values()])
    return matrix[order][:, order]


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": 1, "stride": 2, "bias": False},
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": (1, 3), "padding": (2, 0)},
        {"kernel_size": (5, 2), "stride": (1, 3)},
        {"kernel_size": 3, "dilation": 2, "padding": 2},
        {"kernel_size": 3, "dilation": 2, "stride": 2, "padding": 3},
        {"kernel_size": 3, "padding": "same", "padding_mode": "circular", "groups": 2},
        {"kernel_size": 3, "padding": 1, "groups": 4},
        {"kernel_size": (8, 7)},
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutions_factors_are_sums_over_its_patches_under_an_in_place_relu(options, layout):
    layer = nn.Conv2d(4, 8, **options).double()
    images, labels = torch.randn(5, 4, 8, 7).double().contiguous(memory_format=layout), torch.randint(8, (5,))
    network = nn.Sequential(layer, nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    found = factors_of(network, "0", images, labels)

    output = layer(images)
    (gradients,) = torch.autograd.grad(cross_entropy(output.relu().mean((2, 3)), labels), output)
    gradients = gradients.unflatten(1, (layer.groups, -1))
    torch.testing.assert_close(found.gradients, torch.einsum("ngihw,ngjhw->gij", gradients, gradients))
    assert found.rows == output[:, 0].numel()

    # The layer is linear in its weights, so its outputs under unit weights are the patches, whatever its geometry.
    def patch(unit):
        weights = as_parameters(unit.expand(layer.groups, 8 // layer.groups, -1), layer.weight)
        return torch.func.functional_call(layer, weights, images)[:, :: 8 // layer.groups]

    patches = torch.stack([patch(unit) for unit in torch.eye(found.inputs.shape[1]).double()])
    torch.testing.assert_close(found.inputs, torch.einsum("inghw,jnghw->gij", patches, patches))


@pytest.mark.parametrize("layer", [nn.Linear(12, 3), nn.Conv2d(3, 3, 2)], ids=["linear", "convolution"])
def test_on_one_example_and_position_the_product_is_the_exact_empirical_fisher(layer):
    first = nn.Flatten() if isinstance(layer, nn.Linear) else nn.Identity()
    network = nn.Sequential(first, layer, nn.Flatten(), nn.Tanh(), nn.Linear(3, 4)).double()
    image, label = torch.randn(1, 3, 2, 2).double(), torch.tensor([2])
    found = factors_of(network, "1", image, label)
    gradients = torch.autograd.grad(cross_entropy(network(image), label), [layer.weight, layer.bias])
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    torch.testing.assert_close(in_parameter_order(layer, found.gradients[0].kron(found.inputs[0])), flat.outer(flat))


def test_for_least_squares_with_unit_residuals_the_product_is_n_times_the_exact_hessian():
    network, inputs = nn.Sequential(nn.Linear(3, 1)).double(), torch.randn(8, 3).double()
    targets = network(inputs).detach() + torch.randn(8, 1).sign()
    found = factors_of(network, "0", inputs, targets, lambda output, wanted: (output - wanted).square().sum() / 2)
    hessian = torch.autograd.functional.hessian(
        lambda w: (inputs @ w[:3] + w[3] - targets[:, 0]).square().sum() / 2, torch.zeros(4).double()
    )
    torch.testing.assert_close(found.gradients[0].kron(found.inputs[0]), 8 * hessian)


def test_fitting_again_or_in_other_batches_gives_the_same_and_leaves_the_network_alone():
    shared = nn.Linear(4, 4)
    network = nn.Sequential(shared, nn.ReLU(inplace=True), shared, nn.Flatten())
    tokens, labels = torch.randn(7, 2, 4), torch.randint(8, (7,))
    first, second = (factors_of(network, "0", tokens, labels, batch=batch) for batch in (7, 2))
    torch.testing.assert_close(vars(first), vars(second), rtol=1e-5, atol=1e-6)
    assert first.rows == 7 * 2 * 2
    assert (shared.weight.requires_grad, shared.weight.grad, len(shared._forward_hooks)) == (True, None, 0)


def test_draws_have_the_covariance_of_the_damped_factors():
    inputs = torch.tensor([[40.0, 35, 5], [35, 40, 0], [5, 0, 10]]).double()
    gradients, precision, positions = torch.tensor([[9.0, 8], [8, 11]]).double(), 0.25, 4
    roots = damped_roots(Factors(inputs[None].clone(), gradients[None].clone(), 10 * positions), 10, precision)
    ratio = (90 / 3) / (20 / 2)
    columns = (inputs + (precision * positions * ratio) ** 0.5 * torch.eye(3)).inverse()
    rows = (gradients + (precision * positions / ratio) ** 0.5 * torch.eye(2)).inverse()
    expected = positions * rows.contiguous().kron(columns.contiguous()).float()
    draws = matrix_normal(roots["rows"].expand(100_000, 2, 2), roots["columns"].expand(100_000, 3, 3)).flatten(1)
    torch.testing.assert_close(draws.T @ draws / len(draws), expected, atol=0.015 * expected.max(), rtol=0)


def test_a_dead_layer_is_damped_by_the_prior_alone():
    roots = damped_roots(Factors(torch.eye(2)[None].double(), torch.zeros(1, 1, 1).double(), 5), 5, 16)
    assert (roots["rows"].item(), roots["columns"][0, 0, 0].item()) == pytest.approx((2, 5**0.5))


def test_a_factor_that_rounding_left_indefinite_moves_by_no_more_than_rounding():
    inputs = 1e4 * torch.randn(3, 50)
    factor = (inputs.T @ inputs).double()[None]
    assert torch.linalg.eigvalsh(factor).min() < 0
    root = cholesky(factor.clone())
    torch.testing.assert_close(root @ root.mT, factor, rtol=0, atol=2e-7 * factor[0].trace())
    with pytest.raises(ValueError, match="NaN"):
        cholesky(factor * torch.nan)


@pytest.mark.parametrize("peak", [0, *range(3, 30)])
def test_the_short_search_finds_the_best_scale_of_the_grid(peak):
    def score(index):
        tried.add(index)
        size = 10 ** ((index - (peak or 12)) / 3) if index else 0  # the scale's square, against that of the peak's
        return max(0.01 * (2 * size * bool(peak) - size**2), -2.3 + 0.01 * (index % 2))

    tried = set()
    assert descend(score, 31) == peak
    assert len(tried) <= 15


@pytest.mark.parametrize("width", [256, 258, 259])
def test_a_wide_linear_layers_blocks_make_up_its_whole_factor(width):
    layer, x = nn.Linear(width, 2), torch.randn(5, 3, width)
    factors = kronecker_factors(layer, {"": layer}, [(x, x)], lambda output, _: output.sum())[""]
    rows = nn.functional.pad(x.flatten(0, 1), (0, 1), value=1.0).double()
    torch.testing.assert_close(factors.inputs[0], rows.T @ rows, rtol=1e-5, atol=1e-4)
