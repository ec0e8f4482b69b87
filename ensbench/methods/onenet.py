"""A single network. Its members differ only under test-time augmentation."""

from dataclasses import dataclass

from ensbench.methods.contract import Method


@dataclass(frozen=True)
class OneNet(Method):
    name = "onenet"
