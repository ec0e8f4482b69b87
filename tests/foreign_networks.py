"""Networks that no fast path was written for. Each takes 8×8 images."""

from torch import nn
from torch.nn import functional as F


class Base(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        self.bn, self.other_bn = nn.BatchNorm2d(6), nn.BatchNorm2d(6)
        self.hidden, self.head = nn.Linear(6, 6), nn.Linear(6, num_classes)

    def forward(self, images):
        x = self.body(self.stem(images)).mean((2, 3))
        return self.head(F.dropout(self.hidden(x).relu(), 0.3, self.training))


class Untraceable(Base):
    def body(self, x):
        for _ in range(len(x.shape) // 2 if x.isfinite().all() else 0):
            x = self.bn(x).relu()
        return self.other_bn(self.conv(x))


class Reused(Base):
    """One convolution, under two names, before two batch norms; and a batch norm after two convolutions."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.again = self.conv

    def body(self, x):
        x = self.bn(self.conv(self.bn(x).relu())).relu()
        return self.other_bn(self.again(x)).relu()


class Tied(Base):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.twin = nn.Conv2d(6, 6, 3, padding=1)
        self.twin.weight = self.conv.weight

    def body(self, x):
        return self.other_bn(self.twin(self.bn(self.conv(x)).relu()))


class Skips(Base):
    """Each convolution's output feeds a batch norm and also a skip connection, past dropout and a ReLU in place."""

    def body(self, x):
        y = self.conv(F.dropout2d(F.relu(self.bn(x), inplace=True), 0.2, self.training))
        z = self.other_bn(y)
        z += y
        return z.relu_() + x
