"""The CPU's training shortcuts against torch's own operations."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from ensbench import build_network
from ensbench.nets import shortcuts
from ensbench.nets.fusion import norms_feeding_only_relu
from ensbench.nets.shortcuts import TrainingShortcuts
from tests.helpers import stir


@pytest.mark.parametrize("shape", [(2, 2), (4, 3), (1, 1)])
def test_products_on_small_maps_are_the_convolution(shape):
    layer, x = nn.Conv2d(256, 5, 3, padding=1).double(), torch.randn(3, 256, *shape).double().requires_grad_()
    with TrainingShortcuts(layer):
        fast = layer(x)
    plain = layer(x)
    assert fast.grad_fn.name() != plain.grad_fn.name()
    torch.testing.assert_close(fast, plain)
    gradients = (torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (fast, plain))
    torch.testing.assert_close(*gradients)


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(shortcuts, "FEWEST_VALUES_TO_FUSE", 1)


@pytest.mark.parametrize("shape", [(32, 16, 8, 8), (5, 7, 3, 5), (2, 640, 1, 1), (16, 160, 4, 4), (9, 1, 4, 4)])
@pytest.mark.parametrize("offset", [0, 50])
def test_fused_norm_and_relu_equal_float64s_to_bfloat16s_last_digit(shape, offset, at_any_size):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    fast = stir(nn.Sequential(nn.BatchNorm2d(shape[1], momentum=0.3), nn.ReLU(inplace=True))).train()
    plain = deepcopy(fast).double()
    x = (offset + 2 * torch.randn(shape)).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()
    exact_x, incoming = x.detach().double().requires_grad_(), torch.randn(shape).bfloat16()
    with TrainingShortcuts(fast):
        y = fast(x)
    assert y.grad_fn.name() == "NormReLUBackward"
    exact = plain(exact_x)
    y.backward(incoming)
    exact.backward(incoming.double())
    # Two examples of one value each have a vast gradient where they nearly agree.
    torch.testing.assert_close(y.double(), exact, rtol=2**-8, atol=2e-3 if shape[0] == 2 else 1e-5)
    torch.testing.assert_close(x.grad.double(), exact_x.grad, rtol=2**-8, atol=2e-2 if shape[0] == 2 else 1e-5)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-5)
    for found, expected in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad.double(), expected.grad, rtol=1e-4, atol=2e-3)
    assert torch.get_num_threads() == threads


def test_a_nan_is_not_rectified_away(at_any_size):
    network = nn.Sequential(nn.BatchNorm2d(2), nn.ReLU())
    with TrainingShortcuts(network):
        assert network(torch.full((4, 2, 1, 1), torch.nan, dtype=torch.bfloat16)).isnan().all()


def test_only_norms_that_feed_nothing_but_a_relu_are_fused():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.alone, self.skipped, self.reused, self.last = (nn.BatchNorm2d(2) for _ in range(4))

        def forward(self, x):
            x = self.skipped(self.alone(x).relu())
            return self.last(self.reused(self.reused(x + x.relu())).relu())

    network = Mixed()
    assert norms_feeding_only_relu(network) == [network.alone]
    assert len(norms_feeding_only_relu(build_network("PreResNet110", 10))) == 109
