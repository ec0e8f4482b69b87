"""The batched Bayesian network, against closed forms and against one draw at a time."""

import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

from benchmarks import plain_bnnlr
from ensbench.nets import onednn
from ensbench.nets.bayes_mlp import BayesMLP, run_draws
from ensbench.nets.local_draws import draw_outputs


def stirred(widths, learn_prior=False, prior_sigma=1.0):
    torch.manual_seed(0)
    network = BayesMLP(widths, 0.0, prior_sigma, learn_prior)
    for parameter in network.parameters():
        parameter.data.uniform_(-1, 0.5)
    return network


@pytest.mark.parametrize("widths", [(5, 1), (1, 1, 2), (1, 1, 1, 1)])
def test_six_unit_weights_have_a_kl_of_three_however_they_are_split(widths):
    network = BayesMLP(widths, 0.0, 1.0, False)
    for layer in network.layers:
        layer.weight.data.fill_(1), layer.bias.data.fill_(1)
    assert network.kl().item() == 3


def test_a_learnt_prior_has_its_own_mean_and_variance_for_weights_and_for_biases():
    network = stirred((3, 2), learn_prior=True)
    (layer,) = network.layers
    weights = Normal(network.prior_mean[:6].view(2, 3), network.prior_log_sigma[:6].view(2, 3).exp())
    biases = Normal(network.prior_mean[6:], network.prior_log_sigma[6:].exp())
    expected = kl_divergence(Normal(layer.weight, layer.wlog_sigma.exp()), weights).sum()
    expected += kl_divergence(Normal(layer.bias, layer.blog_sigma.exp()), biases).sum()
    torch.testing.assert_close(network.kl(), expected)
    gradients = [torch.autograd.grad(kl, [*network.parameters()]) for kl in (network.kl(), expected)]
    torch.testing.assert_close(*gradients)


def test_a_learnt_prior_starts_as_the_fixed_one():
    kls = []
    for learn_prior in (False, True):
        torch.manual_seed(0)
        kls.append(BayesMLP((3, 4, 3), -2.0, 0.2, learn_prior).kl())
    torch.testing.assert_close(*kls)
    network = stirred((3, 4, 3))
    torch.testing.assert_close(network.kl(), plain_bnnlr.kl(network.layers))


@pytest.mark.parametrize("fewest_products", [0, 10**12])
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("shape", [(7, 5), (3, 7, 5)])
def test_the_written_out_gradient_equals_autograds(shape, exact, fewest_products, monkeypatch):
    monkeypatch.setattr(onednn, "FEWEST_PRODUCTS", fewest_products)
    (layer,), inputs, weights = stirred((5, 4)).layers, torch.randn(shape, requires_grad=True), torch.randn(3, 7, 4)
    torch.manual_seed(1)
    ours = draw_outputs(layer, inputs, 3, exact)
    torch.manual_seed(1)
    deviation = F.linear(inputs.square(), (2 * layer.wlog_sigma).exp(), (2 * layer.blog_sigma).exp()).sqrt()
    slow = F.linear(inputs, layer.weight, layer.bias) + (deviation if exact else deviation.detach()) * torch.randn(
        3, 7, 4
    )
    torch.testing.assert_close(ours, slow)
    wrt = [inputs, *layer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each, wrt, weights, allow_unused=True) for each in (ours, slow)))


@torch.no_grad()
def test_drawn_outputs_and_drawn_weights_have_one_distribution():
    network, inputs, count = stirred((3, 4, 2)), torch.randn(1, 3), 20_000
    first, second = network.layers
    samples = [
        network(inputs, count)[:, 0],
        run_draws(network.draw(range(count)), inputs.T)[..., 0],
        second(first(inputs.expand(count, 3)).relu()),
    ]
    expected = torch.std_mean(plain_bnnlr.forward(network.layers, inputs.expand(count, 3)), 0)
    for sample in samples:
        torch.testing.assert_close(torch.std_mean(sample, 0), expected, atol=0.04 * expected[0].max(), rtol=0)


@torch.no_grad()
def test_a_random_bias_is_shared_by_an_examples_positions():
    (layer,) = stirred((3, 2)).layers
    outputs = torch.stack([layer(torch.zeros(1, 2, 3))[0] for _ in range(2000)])
    assert torch.equal(outputs[:, 0], outputs[:, 1])
    torch.testing.assert_close(outputs[:, 0].std(0), layer.blog_sigma.exp(), rtol=0.08, atol=0)
