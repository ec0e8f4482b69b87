"""Decide the image size and normalisation, and say where they came from."""

from dataclasses import asdict
from statistics import median
from typing import Any

from ensbench.data.dataset import Dataset
from ensbench.data.decoding import Decoding
from ensbench.data.images import ArrayImages, FileImages, Images
from ensbench.data.preprocessing import CENTRE_CROP_FRACTION, IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from ensbench.errors import EnsbenchError, blaming
from ensbench.nets.catalog import PAPER_NETWORKS, Architecture
from ensbench.options.benchmark import ImageOptions, TrainOptions
from ensbench.store.checkpoints import read_checkpoint
from ensbench.store.discovery import Checkpoint
from ensbench.store.published import CIFARS, cifar_normalisation

PHOTOGRAPH_SIDE = 224
VIT_H_14_POSITION_COUNT = (518 // 14) ** 2 + 1  # patches and the class token, in its default weights
REQUIRED_FLAGS = {"size": "--image_size", "mean": "--mean", "std": "--std"}
# A network trained by other code has most likely seen the colours under transparent pixels, as torchvision's do.
FOREIGN_DECODING = Decoding(composite_alpha=False)


def adapt_to_checkpoint(
    dataset: Dataset, architecture: Architecture, checkpoint: Checkpoint
) -> tuple[Dataset, Architecture]:
    """The data set as it was decoded, and the architecture as it was constructed, when `checkpoint` was trained."""
    if meta := checkpoint.meta:
        with blaming(checkpoint.path):
            return dataset.restrict_decoding(meta.preprocessing.decoding), architecture.with_arguments(
                meta.model_arguments
            )
    return dataset.restrict_decoding(FOREIGN_DECODING), architecture.with_arguments(
        _infer_arguments(architecture, checkpoint)
    )


def _infer_arguments(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of the pretrained weights' constructor arguments that show in a checkpoint without metadata."""
    implied = architecture.pretrained_arguments
    weights = read_checkpoint(checkpoint.path)[0] if implied else {}
    position_counts = {value.shape[1] for key, value in weights.items() if key.endswith("encoder.pos_embedding")}
    is_shown = {
        "aux_logits": not any("aux1." in key for key in weights),
        "image_size": position_counts == {VIT_H_14_POSITION_COUNT},
    }
    return {key: value for key, value in implied.items() if is_shown.get(key)}


def for_training(
    options: TrainOptions, dataset: Dataset, architecture: Architecture, channels: int, training: str
) -> Preprocessing:
    images, name = dataset.train, dataset.name.lower()
    fields: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    if isinstance(images, FileImages):
        side = PHOTOGRAPH_SIDE if name == "imagenet" else int(median(map(min, images.sample_sizes())))
        fields |= _sized((min(side, PHOTOGRAPH_SIDE),), images)
        if channels == 1:
            fields |= {"mean": (0.45,), "std": (0.225,)}
    elif isinstance(images, ArrayImages):
        fields["size"], (fields["mean"], fields["std"]) = images.pixels.shape[1:3], images.statistics()
    if options.pretrained:
        # An array's small images are enlarged whole, on the device: a random crop of one could hold nothing.
        fields |= architecture.library_input() | ({"resize": None} if isinstance(images, ArrayImages) else {})
    elif name in CIFARS and _is_paper_cifar_network(architecture) and channels == 3:
        fields |= cifar_normalisation(architecture.name, training)
    flags = _from_flags(options, images)
    if fields.get("crop_mode", "center") != "center":
        flags |= _get_timm_resize(architecture, flags)
    return _finish(fields | flags, dataset, channels)


def for_checkpoint(
    options: ImageOptions, dataset: Dataset, architecture: Architecture, checkpoint: Checkpoint, channels: int
) -> tuple[Preprocessing, str]:
    if checkpoint.meta:
        fields, origin = asdict(checkpoint.meta.preprocessing), "the checkpoint's metadata"
    elif _is_paper_cifar_network(architecture) and _is_named_as_published(checkpoint):
        fields = {"size": (32, 32), "flip": True, **cifar_normalisation(architecture.name, checkpoint.name.training)}
        origin = "the paper's release"
    else:
        fields, origin = (
            architecture.library_input(),
            "timm" if architecture.spec.startswith("timm:") else "torchvision",
        )
    flags = _from_flags(options, dataset.test)
    if missing := [flag for key, flag in REQUIRED_FLAGS.items() if key not in fields | flags]:
        raise EnsbenchError(f"{checkpoint.path}: does not say how its images were prepared. Give {', '.join(missing)}")
    if (
        not checkpoint.meta
        and "transform_input" in architecture.pretrained_arguments
        and not (options.mean and options.std)
    ):
        raise EnsbenchError(
            f"{checkpoint.path}: does not say whether {architecture.spec} had transform_input=True, as it has with "
            "torchvision's weights. If so, give --mean 0.5 --std 0.5, which is equivalent; if not, the --mean and "
            "--std of its training"
        )
    if flags.get("size") == fields.get("size"):
        flags.pop("resize", None)
    elif not checkpoint.meta or fields["crop_mode"] != "center":
        flags |= _get_timm_resize(architecture, flags)
    origin = " and ".join(name for name, used in ((origin, fields), ("flags", flags)) if used)
    return _finish(fields | flags, dataset, channels), origin


def _get_timm_resize(architecture: Architecture, flags: dict[str, Any]) -> dict[str, Any]:
    """Under --image_size, a timm model keeps its own crop fraction."""
    if not (flags.get("resize") and architecture.spec.startswith("timm:")):
        return {}
    return {key: value for key, value in architecture.library_input(flags["size"]).items() if key == "resize"}


def _is_paper_cifar_network(architecture: Architecture) -> bool:
    return architecture.spec in PAPER_NETWORKS and architecture.spec != "ResNet50"


def _is_named_as_published(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.name.architecture) and checkpoint.path.name.partition("-")[0].lower() in CIFARS


def _sized(sides: tuple[int, ...], images: Images) -> dict[str, Any]:
    if len(sides) > 2 or min(sides) < 1:
        raise EnsbenchError("--image_size takes one positive side, or a height and a width")
    resize = round(max(sides) / CENTRE_CROP_FRACTION) if isinstance(images, FileImages) else None
    return {"size": (sides[0], sides[-1]), "resize": resize}


def _from_flags(options: ImageOptions, images: Images) -> dict[str, Any]:
    fields = _sized(options.image_size, images) if options.image_size else {}
    fields |= {key: values for key, values in (("mean", options.mean), ("std", options.std)) if values}
    return fields if options.flip == "auto" else fields | {"flip": options.flip == "yes"}


def _finish(fields: dict[str, Any], dataset: Dataset, channels: int) -> Preprocessing:
    """`channels` is what the network takes; one mean or std serves them all."""
    statistics = {key: tuple(fields[key]) * (channels if len(fields[key]) == 1 else 1) for key in ("mean", "std")}
    return Preprocessing(**{"flip": dataset.mirror, **fields, **statistics, **asdict(dataset.decoding)})
