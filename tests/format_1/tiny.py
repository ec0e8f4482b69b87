"""The network of the checkpoint beside it. These files were written by release 0.1.0: never regenerate them."""

from torch import nn


def make(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))
