"""How images become a network's input. A checkpoint records this, so that it is tested as it was trained."""

from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any

from ensbench.data.decoding import Decoding
from ensbench.errors import EnsbenchError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTRE_CROP_FRACTION = 224 / 256
LARGEST_SIDE = 10_000


@dataclass(frozen=True)
class Preprocessing:
    """Without `resize`, the whole image is resized to `size`, and augmented by a padded crop. With `resize`, it is
    resized as `crop_mode` says and its centre is cropped, or it is augmented by a random resized crop.

    The crop modes are timm's: "center" scales the image to cover `resize`, "border" scales it to fit inside and pads
    it with the mean, and "squash" scales each side by itself. A field's default is what checkpoints that lack it ran.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]  # one for each of the network's channels, on a scale of 0 to 1
    std: tuple[float, ...]
    flip: bool
    resize: int | tuple[int, int] | None = None  # one side for both, or height and width
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    composite_alpha: bool = False
    apply_exif: bool = False

    def __post_init__(self) -> None:
        if self.resize is None:  # whole images are always resized bilinearly, whatever a library or a file names
            object.__setattr__(self, "interpolation", "bilinear")
            object.__setattr__(self, "crop_mode", "center")
        if (side := max(*self.size, *self.resize_shape)) > LARGEST_SIDE:
            raise EnsbenchError(f"the network would see a side of {side:,} pixels, and the limit is {LARGEST_SIDE:,}")
        if len(self.mean) != len(self.std):
            raise EnsbenchError(f"the mean has {len(self.mean)} channels, but the std has {len(self.std)}")
        if not all(isfinite(value) and abs(value) <= 1 for value in (*self.mean, *self.std)) or min(self.std) <= 0:
            raise EnsbenchError(
                "--mean and --std are on a scale of 0 to 1, not 0 to 255, and --std is positive; "
                f"got mean {self.mean} and std {self.std}"
            )

    @property
    def resize_shape(self) -> tuple[int, int]:
        return (self.resize, self.resize) if isinstance(self.resize, int) else self.resize or self.size

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.composite_alpha, self.apply_exif)

    def get_identifying_fields(self) -> dict[str, Any]:
        """What a recipe_id covers. Decoding is left to the data's digest, which changes only if the pixels do."""
        omitted = {*asdict(self.decoding), *["crop_mode"] * (self.crop_mode == "center")}
        return {key: value for key, value in asdict(self).items() if key not in omitted}

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def padding(self) -> int:
        return max(min(self.size) // 8, 1)  # 4 on CIFAR

    def __str__(self) -> str:
        is_shorter_side = self.crop_mode == "center" and isinstance(self.resize, int)
        target = self.resize if is_shorter_side else "x".join(map(str, self.resize_shape))
        verb = {"center": "resized to", "squash": "squashed to", "border": "resized and padded to"}[self.crop_mode]
        crop = f"{verb} {target} ({self.interpolation}) and centre-cropped to " if self.resize else ""
        mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        mirrors = "mirrors" if self.flip else "never mirrors"
        return f"{crop}{self.size[0]}x{self.size[1]}, mean {mean}, std {std}; augmentation {mirrors}"
