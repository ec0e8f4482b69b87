from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ensbench import EnsbenchError, build_network
from ensbench.engine.prediction import Batch
from ensbench.engine.runner import Runner
from ensbench.engine.seeding import seeded
from ensbench.hashing import derive_seed
from ensbench.nets.dropout import switch_dropout_on
from tests.helpers import CPU, lively, only, save_dataset, stir


@pytest.mark.parametrize(
    ("name", "keys", "parameters", "last"),
    [
        ("VGG16", 32, 15_245_130, "classifier.6"),
        ("VGG16BN", 97, 15_253_578, "classifier.6"),
        ("VGG19BN", 118, 20_565_834, "classifier.6"),
        ("PreResNet110", 659, 1_146_842, "fc"),
        ("PreResNet164", 983, 1_703_258, "fc"),
        ("WideResNet28x10do", 183, 36_489_290, "linear"),
        ("ResNet50", 320, 23_528_522, "fc"),
    ],
)
def test_the_papers_architectures_have_the_published_layout(name, keys, parameters, last):
    with torch.device("meta"):
        network = build_network(name.lower(), 10)
    assert len(network.state_dict()) == keys
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    assert network.state_dict()[f"{last}.bias"].shape == (10,)


@pytest.mark.parametrize(("channels", "height", "width"), [(1, 1, 1), (1, 8, 8), (3, 33, 17), (5, 96, 96)])
def test_convnet_takes_any_image(channels, height, width):
    network = build_network("ConvNet", 7, in_channels=channels)
    assert network(torch.randn(2, channels, height, width)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("VGG16NB", "Did you mean VGG16BN?"),
        ("torchvision:resnet81", "Did you mean resnet"),
        ("timm:resnet18.nothing", "unknown timm model"),
        ("gone.py:make", "gone.py: no such file"),
        ("ConvNet.py", "as ConvNet.py:NAME"),
    ],
)
def test_unknown_names_get_a_suggestion(name, words):
    with pytest.raises(EnsbenchError) as caught:
        build_network(name, 10)
    assert words in str(caught.value)


def assert_fast_equals_plain(network, side=32, *, fused):
    images = torch.randn(9, 3, side, side, generator=torch.Generator().manual_seed(0))
    before = images.clone()
    with torch.no_grad():
        expected = deepcopy(network)(images.clone()).log_softmax(1)
        runner = Runner(images[:2], batch_size=4)
        torch.testing.assert_close(runner.fixed(network)(images), expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(images, before)
    if fused is not None:
        assert (runner.fused(network, torch.contiguous_format) is not None) == fused


@pytest.mark.parametrize(
    "name", ["ConvNet", "VGG16BN", "PreResNet110", "WideResNet28x10do", "torchvision:mobilenet_v2", "timm:resnet10t"]
)
def test_fused_networks_equal_plain_ones(name):
    assert_fast_equals_plain(lively(name, 10), 16 if "Wide" in name else 32, fused=True)


class Odd(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.stem, self.conv = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.mirrored = nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect")
        self.bn, self.other_bn, self.head = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.Linear(4 * 36, 5)

    def forward(self, images, scale=None):
        x = self.body(self, self.stem(images if scale is None else images * scale))
        return self.head(x.view(x.size(0), -1) if self.body is plain_body else x.flatten(1))


def plain_body(net, x):
    return net.bn(x).relu()


def overwritten_between(net, x):
    y = net.conv(x)
    return y + x.relu_()


def aliased(net, x):
    y = net.conv(x)
    alias = y
    y += x
    return y * alias


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (plain_body, True),
        (lambda net, x: net.bn(x) + x, True),
        (lambda net, x: net.other_bn(net.conv(net.bn(net.conv(x)).relu())), True),
        (lambda net, x: net.bn(net.mirrored(x)).relu(), True),
        (lambda net, x: net.conv(x) + x.mean((2, 3), keepdim=True), True),
        (lambda net, x: torch.add(net.conv(x), x, alpha=2), True),
        (lambda net, x: net.bn(net.conv(x)) * net.conv.weight.sum(), True),
        (lambda net, x: net.bn(x) if x.sum() > -1e9 else x, False),
        (overwritten_between, None),
        (aliased, None),
    ],
    ids=["view", "skip", "shared", "reflect", "broadcast", "alpha", "reads", "untraceable", "overwritten", "aliased"],
)
def test_unusual_networks_give_their_own_answer(body, fused):
    torch.manual_seed(0)
    assert_fast_equals_plain(stir(Odd(body)), 6, fused=fused)


def test_hooks_and_writes_to_the_input_are_respected():
    network = lively("ConvNet", 5)
    network.features[0].register_forward_hook(lambda _, __, output: output.flip(1))
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    assert_fast_equals_plain(network, fused=True)


def test_bfloat16_stays_close():
    network, images = lively("ConvNet", 10), torch.randn(8, 3, 16, 16)
    with torch.no_grad():
        full, half = (Runner(images[:2], precision).fixed(network)(images) for precision in ("float32", "bfloat16"))
    assert 0 < (full - half).abs().max() < 0.02


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: F.dropout(net.bn(x), 0.5, net.training, inplace=True),
        lambda net, x: net.conv(F.dropout2d(x.relu(), 0.5) if net.training else x).add_(x),
        lambda net, x: F.dropout(net.bn(x), 0.5, net.training) if x.sum() > -1e9 else x,
    ],
    ids=["in place", "guarded", "untraceable"],
)
def test_sharing_the_layers_before_dropout_equals_whole_passes(body):
    torch.manual_seed(0)
    network, images = stir(Odd(body)), torch.randn(70, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    buffers = deepcopy(dict(network.named_buffers()))
    assert switch_dropout_on(network, images[:2])
    with torch.no_grad():
        found = Runner(images[:2]).noisy(network, [11, 12])(Batch(images, first_block=3))
        for member, seed in zip(found, [11, 12], strict=True):
            for block, rows in ((3, slice(64)), (4, slice(64, 70))):
                with seeded(CPU, derive_seed(seed, block)):
                    torch.testing.assert_close(member[rows], network(images[rows]).log_softmax(1), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(found[0], found[1])
    torch.testing.assert_close(dict(network.named_buffers()), buffers, rtol=0, atol=0)


def test_dropout_inside_a_transformer_layer_is_switched_on():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True)
    network, images = nn.Sequential(nn.Flatten(2), layer, nn.Flatten(1)).eval(), torch.randn(2, 3, 2, 2)
    assert switch_dropout_on(network, images)
    with torch.no_grad():
        assert not torch.equal(network(images), network(images))


def test_no_dropout_or_only_zero_is_none():
    for last in (nn.Identity(), nn.Dropout(0)):
        assert not switch_dropout_on(nn.Sequential(nn.Flatten(), last).eval(), torch.randn(2, 3, 2, 2))


def test_fastnets_whitening_is_a_rotation_that_training_leaves_alone(run):
    filters = build_network("FastNet", 10).features[0][0].weight.flatten(1)
    torch.testing.assert_close(filters[:12] @ filters[:12].T, torch.eye(12))
    assert torch.equal(filters[12:], -filters[:12])
    save_dataset("toy.npz", train=64, test=40, side=12)
    run("train regular --dataset toy.npz --model FastNet --epochs 1")
    assert torch.equal(torch.load(only("*FastNet*.pt"))["state_dict"]["features.0.0.weight"].flatten(1), filters)
    assert "features.0.0" in run("eval kfacl --dataset toy.npz --scale 0.01 --n_samples 2").err
