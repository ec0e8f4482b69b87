"""A shallow, wide network for 32×32 images, which learns in few epochs.

Whitened patches, convolutions that start as the identity, and scaled-down logits are ideas of Page's "How to Train
Your ResNet" and Jordan's cifar10-airbench.
"""

import torch
from torch import Tensor, nn

WIDTHS = (64, 256, 256)
LOGIT_SCALE = 1 / 8  # lets the last layer share the others' high rate, with no warm-up


def _cosine_basis(size: int) -> Tensor:
    steps = torch.arange(size)
    return nn.functional.normalize(torch.cos(torch.pi / size * torch.outer(steps, steps + 0.5)))


def _whitening(channels: int) -> nn.Sequential:
    """Cosines over colour, height and width are close to photographs' principal components, so no data are needed.

    Batch norm evens out their variances. Each comes with both signs, so that the ReLU loses nothing.
    """
    basis = torch.kron(_cosine_basis(channels), torch.kron(_cosine_basis(2), _cosine_basis(2)))
    patches = nn.Conv2d(channels, 2 * len(basis), 2, bias=False).requires_grad_(False)
    patches.weight.copy_(torch.cat([basis, -basis]).view_as(patches.weight))
    # A large eps keeps the finest colour differences, which are mostly noise, from being blown up.
    return nn.Sequential(patches, nn.BatchNorm2d(patches.out_channels, eps=1e-3), nn.ReLU(inplace=True))


def _convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    with torch.no_grad():
        same = torch.arange(min(in_channels, out_channels))
        layer.weight[same, same, 1, 1] += 1
    return layer


def _stage(in_channels: int, width: int) -> nn.Sequential:
    """Pooling before batch norm leaves it a quarter of the work."""
    first = _convolution(in_channels, width), nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
    return nn.Sequential(*first, _convolution(width, width), nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class FastNet(nn.Module):
    def __init__(self, num_classes: int, in_channels: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.features = nn.Sequential(
            _whitening(in_channels), *map(_stage, (8 * in_channels, *WIDTHS[:-1]), WIDTHS, strict=True)
        )
        self.classifier = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTHS[-1], num_classes))

    def forward(self, images: Tensor) -> Tensor:
        images = images.expand(-1, self.in_channels, -1, -1)  # a grey image stands for every channel
        return self.classifier(self.features(images).amax((2, 3))) * LOGIT_SCALE
