"""Augmentation. An example's draw depends on the seed and its number alone, never on its batch."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
lazy from timm.data.transforms import CenterCropOrPad, ResizeKeepRatio
lazy from torchvision import transforms

from ensbench.data.preprocessing import Preprocessing
from ensbench.hashing import derive_seed


def draw_shifts(seed: int, examples: int, preprocessing: Preprocessing) -> Tensor:
    """(top, left, mirrored) of each example's crop."""
    positions = 2 * preprocessing.padding + 1
    limits = (positions, positions, 2 if preprocessing.flip else 1)
    return torch.from_numpy(np.random.default_rng(seed).integers(limits, size=(examples, 3)))


def shift(pixels: Tensor, shifts: Tensor, padding: int) -> Tensor:
    """Zero-pad, crop and mirror a batch [examples, height, width, channels], all in one gather."""
    count, height, width, channels = pixels.shape
    padded = torch.nn.functional.pad(pixels, (0, 0, padding, padding, padding, padding))
    top, left, mirrored = shifts.T[:, :, None]
    across = torch.arange(width, device=pixels.device)
    columns = left + torch.where(mirrored == 1, width - 1 - across, across)
    rows = top + torch.arange(height, device=pixels.device)
    rows = rows + padded.shape[1] * torch.arange(count, device=pixels.device)[:, None]
    cells = rows[:, :, None] * padded.shape[2] + columns[:, None, :]
    return padded.view(-1, channels).index_select(0, cells.flatten()).view(pixels.shape)


def crop_photograph(picture: Image.Image, preprocessing: Preprocessing, seed: int | None, example: int) -> Image.Image:
    """The centre crop, or with a seed a random resized crop, exactly as torchvision and timm make them."""
    interpolation = transforms.InterpolationMode(preprocessing.interpolation)
    if seed is None:
        return _resize_and_crop(picture, preprocessing)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, example))
        cropped = transforms.RandomResizedCrop(preprocessing.size, interpolation=interpolation)(picture)
        return transforms.RandomHorizontalFlip(0.5 * preprocessing.flip)(cropped)


def _resize_and_crop(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Only a timm model has a border or a non-square `resize`, so timm is installed where they are needed."""
    shape, interpolation = preprocessing.resize_shape, preprocessing.interpolation
    if preprocessing.crop_mode == "border":
        resized = ResizeKeepRatio(shape, longest=1.0, interpolation=interpolation)(image)
        return CenterCropOrPad(preprocessing.size, fill=[round(255 * value) for value in preprocessing.mean])(resized)
    if preprocessing.crop_mode == "center" and shape[0] != shape[1]:
        resized = ResizeKeepRatio(shape, interpolation=interpolation)(image)
    else:
        target = shape if preprocessing.crop_mode == "squash" else shape[0]
        resized = transforms.functional.resize(image, target, transforms.InterpolationMode(interpolation))
    return transforms.functional.center_crop(resized, preprocessing.size)
