"""Labelled images: an array in memory, or files that are decoded when they are needed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image

from ensbench.data.decoding import Decoding, decode_image, list_effective_steps
from ensbench.errors import EnsbenchError
from ensbench.hashing import digest, file_digest

# Every test set is below this. ImageNet's 140 GB of training images are known by name and length instead.
MOST_FILES_HASHED_BY_CONTENT = 100_000
DECODING_SAMPLE_SIZE = 200


class Images(ABC):
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @cached_property
    def digest(self) -> str:
        """Changes with any pixel or label, and not with where the data are kept."""
        return digest(self._content(), self.labels)

    @cached_property
    def fingerprints(self) -> tuple[str, ...]:
        """A short digest of each image."""
        return tuple(self._fingerprints())

    def spread(self, count: int) -> np.ndarray:
        """The numbers of up to `count` examples, evenly spaced."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int))

    @abstractmethod
    def _content(self) -> object: ...

    @abstractmethod
    def _fingerprints(self) -> Iterable[str]: ...

    @abstractmethod
    def picture(self, index: int) -> Image.Image: ...

    @abstractmethod
    def subset(self, indices: np.ndarray) -> Images: ...


@dataclass(eq=False)
class ArrayImages(Images):
    pixels: np.ndarray  # uint8 [examples, height, width, channels]
    labels: np.ndarray

    @property
    def channels(self) -> int:
        return self.pixels.shape[3]

    def _content(self) -> object:
        return self.pixels

    def _fingerprints(self) -> Iterable[str]:
        return (sha256(image.tobytes()).hexdigest()[:32] for image in self.pixels)

    def picture(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index, :, :, 0] if self.channels == 1 else self.pixels[index])

    def subset(self, indices: np.ndarray) -> ArrayImages:
        return ArrayImages(self.pixels[indices], self.labels[indices])

    def statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation, on a scale of 0 to 1."""
        sample = self.pixels[:: max(self.pixels.size // 20_000_000, 1)]
        counts = np.stack(
            [np.bincount(sample[..., channel].ravel(), minlength=256) for channel in range(self.channels)]
        )
        shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
        mean = shares @ levels
        std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).round(4)
        return tuple(mean.round(4).tolist()), tuple(np.where(std > 0, std, 1).tolist())


@dataclass(eq=False)
class FileImages(Images):
    files: np.ndarray  # of strings; unlike a list, it is not copied page by page into forked workers
    labels: np.ndarray
    decoding: Decoding

    @property
    def channels(self) -> int:
        return 3

    def _content(self) -> object:
        """Decoding steps count only if they change sampled pixels, so files that need none keep their digest."""
        paths = self.files[self.spread(DECODING_SAMPLE_SIZE)]
        steps = sorted({step for path in paths for step in list_effective_steps(path, self.decoding)})
        if len(self) > MOST_FILES_HASHED_BY_CONTENT:
            return [*((Path(file).name, Path(file).stat().st_size) for file in self.files), *steps]
        return [*self.fingerprints, *steps]

    def _fingerprints(self) -> Iterable[str]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(file_digest, self.files))

    def picture(self, index: int) -> Image.Image:
        return decode_image(self.files[index], self.decoding)

    def subset(self, indices: np.ndarray) -> FileImages:
        return FileImages(self.files[indices], self.labels[indices], self.decoding)

    def sample_sizes(self) -> list[tuple[int, int]]:
        """(width, height) of a few images, spread over the set."""
        return [self.picture(index).size for index in self.spread(16)]


def balanced_subset(images: Images, count: int) -> Images:
    """`count` examples in the classes' proportions. A larger count holds every example of a smaller one."""
    if count > len(images):
        raise EnsbenchError(f"--train_size is {count}, but there are only {len(images)} training images")
    order = np.random.RandomState(0).permutation(len(images))  # the one stream that NumPy promises to keep
    order = order[np.argsort(images.labels[order], kind="stable")]
    sizes = np.bincount(images.labels)
    rank_in_class = np.arange(len(images)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return images.subset(np.sort(order[np.argsort(rank_in_class / np.repeat(sizes, sizes), kind="stable")[:count]]))
