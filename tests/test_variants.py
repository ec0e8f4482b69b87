"""Loading weights into a network that is already fused, against building a new one."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from ensbench import EnsbenchError
from ensbench.engine.runner import Runner
from ensbench.engine.variants import Variants
from tests.helpers import lively

IMAGES = torch.randn(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Remembering(nn.Module):
    """Tracing makes a constant of what is worked out from a buffer alone."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 4)
        self.register_buffer("spread", torch.rand(3))

    def forward(self, images):
        return self.head(images.mean((2, 3)) * self.spread.exp())


@pytest.mark.parametrize(
    ("make", "reusable"),
    [
        (lambda seed: lively("ConvNet", 4, seed), True),
        (lambda seed: lively("torchvision:resnet18", 4, seed), True),
        (lambda _: Remembering().eval(), False),
    ],
)
@torch.no_grad()
def test_members_in_use_together_keep_their_own_weights(make, reusable):
    variants, networks = Variants(Runner(IMAGES[:2]), make(0)), [make(seed) for seed in (1, 2, 3, 4)]
    for pair in (networks[:2], networks[2:]):
        runs = [variants.fast(network.state_dict(), {}) for network in pair]
        expected = [network(IMAGES).log_softmax(1) for network in pair]
        torch.testing.assert_close([run(IMAGES) for run in runs], expected, rtol=1e-4, atol=1e-4)
        del runs
    assert (variants.reusable, len(variants.free)) == (reusable, 2 if reusable else 1)


@torch.no_grad()
def test_a_change_reaches_a_tied_weight_and_must_fit():
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Linear(4, 4), nn.Linear(4, 4)).eval()
    network[3].weight = network[2].weight
    variants, changed = Variants(Runner(IMAGES[:2]), network), deepcopy(network)
    run = variants.fast(network.state_dict(), {"2.weight": changed[2].weight.normal_()})
    torch.testing.assert_close(run(IMAGES), changed(IMAGES).log_softmax(1))
    for key in ("2.weight", "9.weight"):
        with pytest.raises(EnsbenchError, match=f"do not fit the network at {key}"):
            variants.fast(network.state_dict(), {key: torch.zeros(1)})
