"""Decode one image file to RGB."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ensbench.errors import EnsbenchError, reading

MAX_ASPECT_RATIO = 1000  # resizing enlarges the shorter side, and the longer one with it
MAX_LUMINANCE_ON_WHITE = 192


@dataclass(frozen=True)
class Decoding:
    """The steps that are added to `Image.convert("RGB")`, which is all that torchvision and timm do."""

    composite_alpha: bool = True
    apply_exif: bool = True

    def intersect(self, other: Decoding) -> Decoding:
        return Decoding(self.composite_alpha and other.composite_alpha, self.apply_exif and other.apply_exif)


TORCHVISION_DECODING = Decoding(composite_alpha=False, apply_exif=False)


def decode_image(path: str, decoding: Decoding) -> Image.Image:
    with reading(path, "an image"), Image.open(path) as image:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise EnsbenchError(f"is {image.width}×{image.height}, and the limit is {MAX_ASPECT_RATIO:,} to 1")
        if image.mode.startswith(("I", "F")):
            raise EnsbenchError(f"has mode {image.mode}, and the limit is 8 bits a channel; scale it to 0…255 first")
        if decoding.apply_exif:
            image.load()
            with suppress(Exception):  # damaged EXIF data must not make valid pixels unreadable
                ImageOps.exif_transpose(image, in_place=True)
        if not _has_transparent_pixels(image):
            return image.convert("RGB")
        return (_composite_alpha if decoding.composite_alpha else _drop_alpha)(image.convert("RGBA"))


def list_effective_steps(path: str, decoding: Decoding) -> list[str]:
    """The fields of `decoding` that change this file's pixels. Only a file with an alpha channel is decoded."""
    with reading(path, "an image"), Image.open(path) as image:
        is_rotated = decoding.apply_exif and _has_exif_rotation(image)
        is_transparent = decoding.composite_alpha and _has_transparent_pixels(image)
    return ["apply_exif"] * is_rotated + ["composite_alpha"] * is_transparent


def _has_exif_rotation(image: Image.Image) -> bool:
    with suppress(Exception):  # the base class reads the header only, where PNG's override would decode the pixels
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation) in range(2, 9)
    return False


def _has_transparent_pixels(image: Image.Image) -> bool:
    return image.has_transparency_data and image.convert("RGBA").getchannel("A").getextrema() != (255, 255)


def _composite_alpha(image: Image.Image) -> Image.Image:
    """Over white, or over black if the content is too bright to be visible on white."""
    alpha = image.getchannel("A")
    weights = np.asarray(alpha, np.int64)
    is_bright = (np.asarray(image.convert("L")) * weights).sum() > MAX_LUMINANCE_ON_WHITE * weights.sum()
    result = Image.new("RGB", image.size, "black" if is_bright else "white")
    result.paste(image, mask=alpha)
    return result


def _drop_alpha(image: Image.Image) -> Image.Image:
    result = image.convert("RGB")
    if result.getcolors(1) and not image.getchannel("A").getcolors(1):
        raise EnsbenchError(
            "has its content in the alpha channel only, and this checkpoint does not record compositing, so the "
            "network would see a blank image. Flatten the images onto the background that it was trained with, "
            "or train it again"
        )
    return result
