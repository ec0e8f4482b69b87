"""The one prediction loop, over blocks of members × examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ensbench.data.feed import Feed
from ensbench.engine.memory import keep_freed_memory
from ensbench.engine.precision import tuned_cudnn
from ensbench.errors import EnsbenchError
from ensbench.nets.tracing import default_generator

BLOCK = 64  # examples that share one random stream. Changing it changes every dropout result.


@dataclass(frozen=True)
class Batch:
    """Normalised images: whole blocks, of which the set's last may be short."""

    images: Tensor
    first_block: int

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        return enumerate(self.images.split(BLOCK), self.first_block)


Predictor = Callable[[Batch], Tensor]  # gives log-probs [members, batch, classes]


@dataclass(frozen=True)
class Pass:
    """Some members' trip over the images, augmented if it has a seed for that."""

    predictor: Predictor
    members: int
    augmentation: int | None = None


def piece_of(examples: int, piece: int, pieces: int) -> range:
    """One of several spans of whole blocks. It is empty where there are too few."""
    blocks = -(-examples // BLOCK)
    return range(*(min(blocks * edge // pieces * BLOCK, examples) for edge in (piece, piece + 1)))


@torch.no_grad()
def predict(
    passes: Sequence[Pass],
    feed: Feed,
    batch_size: int,
    advance: Callable[[float], None] = lambda _: None,
    span: range | None = None,
) -> list[np.ndarray]:
    """Float32 log-probs [members, examples, classes] of each pass. The images are read once for all passes."""
    keep_freed_memory(feed.device)
    seeds = list(dict.fromkeys(each.augmentation for each in passes))
    span = span or range(len(feed.images))
    examples, step = len(span), max(batch_size // len(seeds) // BLOCK, 1) * BLOCK
    starts, order = range(0, examples, step), torch.arange(span.start, span.stop)
    results: list[Tensor] = []
    generator = default_generator(feed.device)
    with tuned_cudnn(allow_tf32=False):
        batches = feed.batches(order, [min(step, examples - start) for start in starts], seeds)
        for start, views in zip(starts, batches, strict=True):
            for index, each in enumerate(passes):
                images = views[seeds.index(each.augmentation)]
                stream = generator.get_state()
                log_probs = each.predictor(Batch(images, span[start] // BLOCK))
                if not torch.equal(stream, generator.get_state()):
                    raise EnsbenchError(
                        "prediction draws unseeded random numbers. Make a network's dropout depend on self.training; "
                        "in a method, use runner.noisy or a generator seeded by source.seed"
                    )
                if log_probs.ndim != 3 or log_probs.shape[:2] != (each.members, len(images)):
                    expected = f"[{each.members}, {len(images)}, classes]"
                    raise EnsbenchError(f"the method's members gave {list(log_probs.shape)}, not {expected}")
                if start == 0:
                    results.append(images.new_empty(each.members, examples, log_probs.shape[2]))
                results[index][:, start : start + step] = log_probs
                advance(each.members * len(images))
    return [result.cpu().numpy() for result in results]
