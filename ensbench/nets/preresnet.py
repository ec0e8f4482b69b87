"""Pre-activation ResNet (He et al. 2016), with the layer names of the published checkpoints."""

from torch import Tensor, nn

from ensbench.nets.initialise import he_normal_convolutions

EXPANSION = 4


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, planes: int, stride: int) -> None:
        super().__init__()
        out_channels = EXPANSION * planes
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, planes, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes)
        self.conv2 = nn.Conv2d(planes, planes, 3, stride, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(planes)
        self.conv3 = nn.Conv2d(planes, out_channels, 1, bias=False)
        self.downsample = nn.Sequential()
        if stride != 1 or in_channels != out_channels:
            self.downsample.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv1(self.bn1(x).relu_())
        branch = self.conv2(self.bn2(branch).relu_())
        return self.conv3(self.bn3(branch).relu_()).add_(self.downsample(x))


class PreResNet(nn.Module):
    def __init__(self, num_classes: int, in_channels: int, *, depth: int) -> None:
        super().__init__()

        def stage(width: int, planes: int, stride: int) -> nn.Sequential:
            first = Bottleneck(width, planes, stride)
            rest = (Bottleneck(EXPANSION * planes, planes, 1) for _ in range((depth - 2) // 9 - 1))
            return nn.Sequential(first, *rest)

        self.conv1 = nn.Conv2d(in_channels, 16, 3, padding=1, bias=False)
        self.layer1 = stage(16, 16, 1)
        self.layer2 = stage(64, 32, 2)
        self.layer3 = stage(128, 64, 2)
        self.bn = nn.BatchNorm2d(256)
        self.fc = nn.Linear(256, num_classes)
        he_normal_convolutions(self)

    def forward(self, images: Tensor) -> Tensor:
        features = self.layer3(self.layer2(self.layer1(self.conv1(images))))
        return self.fc(self.bn(features).relu_().mean((2, 3)))
