"""Seeded random streams on a device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ensbench.nets.tracing import default_generator


@contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """For comparing networks on a few images: the same draws, exact float32, and no seconds spent on timing cuDNN."""
    with seeded(device, 0), torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global streams that layers draw from, and put them back afterwards."""
    generators = {torch.default_generator, default_generator(device)}
    states = [(generator, generator.get_state()) for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
