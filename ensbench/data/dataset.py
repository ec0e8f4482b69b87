"""A data set, whose splits are read only when they are used."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from ensbench.data.decoding import Decoding
from ensbench.data.images import Images

Split = Literal["train", "test"]


@dataclass(eq=False)
class Dataset:
    name: str
    classes: tuple[str, ...]
    read: Callable[[Split, Decoding], Images]
    mirror: bool = False  # whether a horizontal flip is known to keep an image's class
    decoding: Decoding = field(default_factory=Decoding)  # of image files

    def restrict_decoding(self, allowed: Decoding) -> Dataset:
        """This data set, decoded without the steps that `allowed` lacks."""
        decoding = self.decoding.intersect(allowed)
        return self if decoding == self.decoding else replace(self, decoding=decoding)

    @cached_property
    def train(self) -> Images:
        return self.read("train", self.decoding)

    @cached_property
    def test(self) -> Images:
        return self.read("test", self.decoding)
