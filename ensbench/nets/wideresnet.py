"""WideResNet-28-10 (Zagoruyko and Komodakis 2016), with the layer names of the published checkpoints."""

from torch import Tensor, nn


class WideBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, width, 3, padding=1)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Sequential()
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != width:
            self.shortcut.append(nn.Conv2d(in_channels, width, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.dropout(self.conv1(self.bn1(x).relu_()))
        return self.conv2(self.bn2(branch).relu_()).add_(self.shortcut(x))


class WideResNet(nn.Module):
    def __init__(self, num_classes: int, in_channels: int, *, dropout: float) -> None:
        super().__init__()

        def stage(previous: int, width: int, stride: int) -> nn.Sequential:
            first = WideBlock(previous, width, stride, dropout)
            return nn.Sequential(first, *(WideBlock(width, width, 1, dropout) for _ in range(3)))

        self.conv1 = nn.Conv2d(in_channels, 16, 3, padding=1)
        self.layer1 = stage(16, 160, 1)
        self.layer2 = stage(160, 320, 2)
        self.layer3 = stage(320, 640, 2)
        self.bn1 = nn.BatchNorm2d(640, momentum=0.9)
        self.linear = nn.Linear(640, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.layer3(self.layer2(self.layer1(self.conv1(images))))
        return self.linear(self.bn1(features).relu_().mean((2, 3)))
