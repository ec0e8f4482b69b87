"""Variational and rank-one layers, and batch norm's second estimate, against closed forms."""

from copy import deepcopy
from math import log

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from ensbench import build_network
from ensbench.engine.recipe import Run
from ensbench.methods.batchens import RankOne
from ensbench.methods.vi import Variational
from ensbench.nets.layers import describe_layers, fixed_layers, treatable_layers
from ensbench.nets.noise import noise_like
from ensbench.nets.norms import estimate_norms
from ensbench.nets.rank_one import make_rank_one, member_weights
from ensbench.nets.variational import draw_weights, gaussian_kl, log_sigmas, make_variational


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Awkward(nn.Module):
    """Only `plain`, `tokens` and `head` can be treated."""

    def __init__(self):
        super().__init__()
        self.plain, self.norm, self.frozen = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
        self.tokens, self.sequence_first, self.read, self.tied, self.twin, self.table = (
            nn.Linear(4, 4) for _ in range(6)
        )
        self.attention, self.head = nn.MultiheadAttention(4, 1), nn.Linear(4, 2)
        self.frozen.requires_grad_(False)
        self.twin.weight = self.tied.weight

    def forward(self, x):
        x = self.tokens(self.frozen(self.norm(self.plain(x.to(self.plain.weight.dtype)))).flatten(2).mT) + self.table(
            x.new_ones(1, 4)
        )
        x = self.sequence_first(x.transpose(0, 1))
        x = self.attention(x, x, x)[0].mean(0)
        return self.head(self.twin(self.tied(self.read(x) @ self.read.weight.T)))


def test_only_layers_that_are_plain_and_called_by_example_are_treated_and_the_rest_are_named():
    network = Awkward().eval()
    treated = treatable_layers(network, torch.randn(2, 3, 2, 1))  # two tokens, which a shape alone takes for the batch
    assert list(treated) == ["plain", "tokens", "head"]
    assert describe_layers(fixed_layers(network, treated)).startswith(
        "1 BatchNorm2d layer (norm); 1 Conv2d layer (frozen); 5 Linear layers (sequence_first, read, tied, …, table)"
    )


def test_noise_is_standard_normal_in_any_layout():
    noise = noise_like(torch.empty(64, 32, 3, 3).contiguous(memory_format=torch.channels_last))
    assert noise.is_contiguous(memory_format=torch.channels_last)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_kl_equals_that_of_torch_distributions():
    mean, log_sigma = torch.randn(2, 5, 7, dtype=torch.float64)
    for variance in (1.0, 0.04):
        expected = kl_divergence(Normal(mean, log_sigma.exp()), Normal(0, variance**0.5)).sum()
        torch.testing.assert_close(gaussian_kl(mean, log_sigma, log(variance) / 2), expected)


@pytest.mark.parametrize("sizes", [[6], [2, 4], [1, 2, 3]])
def test_six_unit_weights_have_a_kl_of_three_however_they_are_split(sizes):
    assert sum(gaussian_kl(torch.ones(size), torch.zeros(size), 0.0) for size in sizes) == 3


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(3, 2), (1, 3)), (nn.Linear(3, 2), (1, 1, 3)), (nn.Conv2d(3, 2, 1), (1, 3, 1, 1))]
)
@torch.no_grad()
def test_variational_outputs_and_weight_draws_have_the_right_moments(layer, shape):
    plain, x = deepcopy(layer), torch.randn(shape)
    make_variational(layer, 0)
    layer.wlog_sigma.uniform_(-1, 0)
    std = (layer.wlog_sigma.flatten(1).mul(2).exp() @ x.flatten().square()).sqrt()
    drawn = (torch.func.functional_call(plain, draw_weights(layer.state_dict()), x) for _ in range(3000))
    for outputs in (drawn, (layer(x) for _ in range(3000))):
        standard = (torch.stack(list(outputs)).flatten(1) - plain(x).flatten()) / std
        torch.testing.assert_close(torch.std_mean(standard, 0), (torch.ones(2), torch.zeros(2)), atol=0.06, rtol=0)


def test_at_beta_one_the_gradient_is_that_of_the_evidence_lower_bound():
    recipe, examples = Variational(epochs=1, lr=1, wd=0.01, momentum=0, beta=1, log_sigma=-1), 50
    images, labels = torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    network = recipe.trained_form(nn.Sequential(nn.Linear(3, 2, bias=False)), images)
    layer, run = network[0], Run(network, examples, 1)
    run.optimizers = recipe.optimizers(run)
    torch.manual_seed(1)
    ours = torch.autograd.grad(recipe.loss(run, images, labels), [layer.weight, layer.wlog_sigma])
    torch.manual_seed(1)
    kl = kl_divergence(Normal(layer.weight, layer.wlog_sigma.exp()), Normal(0, (examples * 0.01) ** -0.5)).sum()
    exact = torch.autograd.grad(F.cross_entropy(network(images), labels) + kl / examples, [*layer.parameters()])
    decays = [optimizer.param_groups[0]["weight_decay"] for optimizer in run.optimizers]
    torch.testing.assert_close((ours[0] + decays[0] * layer.weight, ours[1] + decays[1] * layer.wlog_sigma), exact)


@pytest.mark.parametrize(("name", "layers"), [("VGG16BN", 16), ("PreResNet110", 113), ("ConvNet", 6)])
def test_a_bayes_network_is_the_plain_one_with_a_sigma_for_each_weight_and_no_dropout(name, layers):
    plain, bayes, images = build_network(name, 3).eval(), build_network(f"bayes{name}", 3), torch.randn(2, 3, 8, 8)
    assert len(log_sigmas(bayes)) == len(bayes.load_state_dict(plain.state_dict(), strict=False).missing_keys) == layers
    assert len(treatable_layers(plain, images)) == layers
    assert not any(layer.p for layer in bayes.modules() if isinstance(layer, nn.Dropout))
    assert not torch.equal(bayes.eval()(images), bayes(images))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(4, 6), (4,)),
        (lambda: nn.Linear(4, 6, bias=False), (7, 4)),
        (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, padding_mode="reflect"), (4, 5, 6)),
        (lambda: nn.Conv2d(4, 6, 2, groups=2), (4, 5, 5)),
    ],
)
@torch.no_grad()
def test_each_batch_ensemble_output_is_its_members_explicit_weights_on_that_input(make, shape, training):
    plain, inputs = make(), torch.randn(5, *shape)
    layer = deepcopy(plain).train(training)
    make_rank_one(layer, 3, 0.5)
    if layer.bias is not None:
        layer.bias.normal_()
    outputs = layer(torch.cat([inputs] * 3)).unflatten(0, (3, 5))
    for member in range(3):
        weight, per_group = layer.weight.clone(), layer.weight.shape[1]
        for row in range(6):
            for column in range(per_group):
                channel = column + (per_group * (row // 3) if per_group == 2 else 0)
                weight[row, column] *= layer.output_scale[member, row] * layer.input_scale[member, channel]
        explicit = {"weight": weight} | ({} if layer.bias is None else {"bias": layer.bias[member]})
        torch.testing.assert_close(member_weights(layer.state_dict(), member), explicit)
        torch.testing.assert_close(outputs[member], torch.func.functional_call(plain, explicit, inputs))


def test_rank_one_factors_start_near_one_and_take_no_weight_decay():
    recipe = RankOne(epochs=1, lr=0.1, wd=0.5)
    network = recipe.trained_form(nn.Sequential(nn.Linear(500, 500)), torch.randn(2, 500))
    layer, (shared, factors) = network.network[0], recipe.optimizers(Run(network, 1, 1))
    assert [(group["weight_decay"], group["params"]) for group in shared.param_groups + factors.param_groups] == [
        (0.5, [layer.weight, layer.bias]),
        (0, [layer.output_scale, layer.input_scale]),
    ]
    assert [value.item() for value in torch.std_mean(layer.input_scale)] == pytest.approx([0.5, 1], abs=0.04)


@pytest.mark.parametrize(("sizes", "expected"), [((4, 4), 2), ((6, 2), 1.5)])
def test_batch_norm_is_estimated_as_a_mean_over_batches_and_keeps_its_momentum(sizes, expected):
    network = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(1, momentum=0.3)).eval()
    network[1].running_mean.fill_(50)
    found = estimate_norms(network, [torch.full((size, 1), mean) for size, mean in zip(sizes, (1.0, 3.0), strict=True)])
    assert (found["1.running_mean"].item(), found["1.running_var"].item()) == (expected, 0)
    assert (network[1].momentum, network[1].training) == (0.3, False)


def test_batch_norm_that_training_keeps_frozen_is_not_estimated():
    class HalfFrozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()

    network = HalfFrozen(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    assert list(estimate_norms(network, [torch.full((4, 1), 3.0)])) == ["1.running_mean", "1.running_var"]
    assert [norm.running_mean.item() for norm in network] == pytest.approx([0, 3], abs=1e-4)
