"""A small network for quick studies, on images of any size."""

from torch import Tensor, nn


def _unit(in_channels: int, out_channels: int) -> tuple[nn.Module, ...]:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)


class ConvNet(nn.Module):
    def __init__(self, num_classes: int, in_channels: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.features = nn.Sequential(
            *_unit(in_channels, 32),
            nn.MaxPool2d(2, ceil_mode=True),
            *_unit(32, 64),
            nn.MaxPool2d(2, ceil_mode=True),
            *_unit(64, 128),
            *_unit(128, 128),
        )
        self.classifier = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(128, num_classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        images = images.expand(-1, self.in_channels, -1, -1)  # a grey image stands for every channel
        return self.classifier(self.features(images).mean((2, 3)))
