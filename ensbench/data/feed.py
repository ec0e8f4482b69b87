"""Batches of normalised images on a device, for training and for prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from math import prod

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ensbench.data.augment import crop_photograph, draw_shifts, shift
from ensbench.data.images import ArrayImages, Images
from ensbench.data.preprocessing import Preprocessing
from ensbench.data.workers import WorkerPool, get_worker_pool
from ensbench.errors import EnsbenchError
from ensbench.hashing import digest

MOST_BYTES_ON_DEVICE = 4 << 30
MOST_BYTES_REMEMBERED = 1 << 30  # on a CPU, which a larger set keeps busy for far longer than its decoding does
# Images are decoded in chunks, which bounds the workers' shared memory whatever the batch size is.
MAX_CHUNK_SIZE, MAX_CHUNK_BYTES = 64, 8 << 20


@dataclass(eq=False)
class Feed:
    images: Images
    preprocessing: Preprocessing
    device: torch.device
    workers: int = 0
    remembers: bool = False  # the images that it has decoded without augmentation, on the device, if they fit

    def __post_init__(self) -> None:
        self._memory: dict[str, Tensor] = {}  # by a digest of the examples
        have, need = self.images.channels, self.preprocessing.channels
        if have != need and (have, need) != (1, 3) and not (self.streamed and (have, need) == (3, 1)):
            advice = ". If the last one is alpha, composite it onto a background first" * (have in (2, 4))
            raise EnsbenchError(f"the network takes images of {need} channels, but these have {have}{advice}")

    @property
    def streamed(self) -> bool:
        """Whether each image is decoded or resized by itself, which is worth sharing among members."""
        return not isinstance(self.images, ArrayImages) or self.preprocessing.resize is not None

    @cached_property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.images.labels).to(self.device)

    def batches(self, order: Tensor, sizes: Sequence[int], seeds: Sequence[int | None]) -> Iterator[list[Tensor]]:
        """Cut the example numbers `order` into batches of `sizes`, and yield each batch once for each seed.

        A seed fixes an augmentation; None means no augmentation. Batches are float32 and channels-last.
        """
        whole_images = self.preprocessing.resize is None
        shifts = {
            seed: draw_shifts(seed, len(self.images), self.preprocessing)[order].to(self.device).split(sizes)
            for seed in seeds
            if whole_images and seed is not None
        }
        crops = [None] if whole_images else list(seeds)
        decoded = self._recalled(order, sizes) if crops == [None] else self._decoded(order.split(sizes), crops)
        for index, views in enumerate(decoded if self.streamed else self._gathered(order, sizes)):
            if whole_images:
                padding = self.preprocessing.padding
                views = [views[0] if seed is None else shift(views[0], shifts[seed][index], padding) for seed in seeds]
            yield [self._normalise(view) for view in views]

    def in_order(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """(images, labels) of the whole set, without augmentation."""
        labels = self.labels.split(batch_size)
        batches = self.batches(torch.arange(len(self.images)), [len(part) for part in labels], [None])
        return zip((views[0] for views in batches), labels, strict=True)

    def head(self, count: int) -> Tensor:
        """The first few images, without augmentation: something to try a network on."""
        few = self.images.subset(np.arange(min(count, len(self.images))))
        return next(Feed(few, self.preprocessing, self.device).in_order(count))[0]

    @cached_property
    def _resident(self) -> Tensor:
        assert isinstance(self.images, ArrayImages)
        pixels = torch.from_numpy(self.images.pixels)
        return pixels.to(self.device) if pixels.nbytes <= MOST_BYTES_ON_DEVICE else pixels

    def _gathered(self, order: Tensor, sizes: Sequence[int]) -> Iterator[list[Tensor]]:
        size = self.preprocessing.size
        for indices in order.to(self._resident.device).split(sizes):
            pixels = self._resident.index_select(0, indices).to(self.device)
            if pixels.shape[1:3] != size:
                planes = pixels.permute(0, 3, 1, 2).float()
                pixels = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True).permute(
                    0, 2, 3, 1
                )
            yield [pixels]

    def forget(self) -> None:
        self.remembers, self._memory = False, {}

    def _recalled(self, order: Tensor, sizes: Sequence[int]) -> Iterator[list[Tensor]]:
        if (key := digest(order.numpy())) in self._memory:
            yield from ([batch] for batch in self._memory[key].split(list(sizes)))
            return
        shape = (len(order), *self.preprocessing.size, self.preprocessing.channels)
        decoded = self._decoded(order.split(sizes), [None])
        if not (self.remembers and prod(shape) <= self._room()):
            yield from decoded
            return
        pixels = torch.empty(shape, dtype=torch.uint8, device=self.device)
        for batch, views in zip(pixels.split(list(sizes)), decoded, strict=True):
            yield [batch.copy_(views[0])]
        self._memory[key] = pixels

    def _room(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0] // 3
        return MOST_BYTES_REMEMBERED - sum(pixels.nbytes for pixels in self._memory.values())

    def _decoded(self, batches: Sequence[Tensor], seeds: Sequence[int | None]) -> Iterator[list[Tensor]]:
        example_bytes = len(seeds) * prod(self.preprocessing.size) * self.preprocessing.channels
        chunk_size = min(max(MAX_CHUNK_BYTES // example_bytes, 1), MAX_CHUNK_SIZE)
        chunks_by_batch = [indices.split(chunk_size) for indices in batches]
        # Locals, because the pool keeps `tasks`, and a reference to this feed would keep the workers alive.
        images, decode = self.images, partial(_decode_chunk, self.preprocessing, seeds)
        tasks = (
            partial(decode, images.subset(chunk.numpy()), chunk.tolist())
            for chunks in chunks_by_batch
            for chunk in chunks
        )
        uses_workers = self.workers and sum(map(len, batches)) > chunk_size
        results = self._worker_pool.run_tasks(tasks) if uses_workers else (task() for task in tasks)
        for chunks in chunks_by_batch:
            shape = (len(seeds), sum(map(len, chunks)), *self.preprocessing.size, self.preprocessing.channels)
            views = torch.empty(shape, dtype=torch.uint8, device=self.device)
            for target, result in zip(views.split(chunk_size, 1), islice(results, len(chunks)), strict=True):
                target.copy_(result, non_blocking=True)
            yield list(views)

    @cached_property
    def _worker_pool(self) -> WorkerPool:
        return get_worker_pool(self.workers, pin_memory=self.device.type == "cuda")

    @cached_property
    def _scale_and_offset(self) -> tuple[Tensor, Tensor]:
        """Repeated along a row of pixels, because the CPU vectorises only the innermost dimension."""
        mean, std = (torch.tensor(values) for values in (self.preprocessing.mean, self.preprocessing.std))
        width = self.preprocessing.size[1]
        return (1 / (255 * std)).repeat(width, 1).to(self.device), (-mean / std).repeat(width, 1).to(self.device)

    def _normalise(self, pixels: Tensor) -> Tensor:
        scale, offset = self._scale_and_offset
        return torch.addcmul(offset, pixels.float(), scale).permute(0, 3, 1, 2)


def _decode_chunk(
    preprocessing: Preprocessing, seeds: Sequence[int | None], chunk: Images, example_indices: list[int]
) -> Tensor:
    """uint8 [seeds, examples, height, width, channels]; each file is decoded once for all seeds.

    `example_indices` are the chunk's indices in the whole set, which seed its augmentation.
    """
    height, width = preprocessing.size
    views = np.empty((len(seeds), len(chunk), height, width, preprocessing.channels), np.uint8)
    for position, example_index in enumerate(example_indices):
        image = chunk.picture(position)
        if (mode := {1: "L", 3: "RGB"}.get(preprocessing.channels, image.mode)) != image.mode:
            image = image.convert(mode)
        for view, seed in zip(views, seeds, strict=True):
            if preprocessing.resize is None:
                cropped = image.resize((width, height), Image.Resampling.BILINEAR)
            else:
                cropped = crop_photograph(image, preprocessing, seed, example_index)
            view[position] = np.atleast_3d(np.asarray(cropped))
    return torch.from_numpy(views)
