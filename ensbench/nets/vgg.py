"""VGG for small images, with the layer names of the published checkpoints."""

from torch import Tensor, nn

from ensbench.nets.initialise import he_normal_convolutions

STAGE_WIDTHS = (64, 128, 256, 512, 512)
STAGE_DEPTHS = {16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


class VGG(nn.Module):
    def __init__(self, num_classes: int, in_channels: int, *, depth: int, batch_norm: bool) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for width, count in zip(STAGE_WIDTHS, STAGE_DEPTHS[depth], strict=True):
            for _ in range(count):
                self.features.append(nn.Conv2d(in_channels, width, 3, padding=1))
                if batch_norm:
                    self.features.append(nn.BatchNorm2d(width))
                self.features.append(nn.ReLU(inplace=True))
                in_channels = width
            # ceil_mode and the mean in forward change nothing at 32 pixels, and admit other sizes.
            self.features.append(nn.MaxPool2d(2, ceil_mode=True))
        self.classifier = nn.Sequential(
            nn.Dropout(0.5),
            nn.Linear(512, 512),
            nn.ReLU(inplace=True),
            nn.Dropout(0.5),
            nn.Linear(512, 512),
            nn.ReLU(inplace=True),
            nn.Linear(512, num_classes),
        )
        he_normal_convolutions(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images).mean((2, 3)))
