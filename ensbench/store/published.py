"""The protocol's file names, and the normalisation of the paper's checkpoints, which have no metadata."""

import re
from dataclasses import dataclass

from ensbench.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD

TRAINING_BY_PREFIX = {
    "": "regular",
    "Bayes": "vi",
    "BatchEns_": "batchens",
    "SSE_": "sse",
    "cSGLD_": "csgld",
    "FGE_": "fge",
    "SWAG_": "swag",
}
SNAPSHOT_TRAININGS = ("sse", "csgld", "fge", "swag")
CIFARS = ("cifar10", "cifar100")
PAPER_DATASETS = ("CIFAR10", "CIFAR100", "ImageNet")


@dataclass(frozen=True)
class Name:
    training: str
    architecture: str
    run: str  # empty unless the name has `_run_{r}`


def parse_name(file_name: str, dataset: str) -> Name | None:
    """Read `{dataset}-{prefix}{architecture}[_run_{r}]-…`."""
    prefixes = "|".join(filter(None, TRAINING_BY_PREFIX))
    match = re.match(rf"(?i:{re.escape(dataset)})-({prefixes}|)([^-]+?)(?:_run_([^-]+))?-", file_name)
    return Name(TRAINING_BY_PREFIX[match[1]], match[2], match[3] or "") if match else None


def get_paper_dataset(name: str) -> str | None:
    """The paper's data set that a file name or a data set name such as `cifar10-10k` begins with."""
    first_word = re.split(r"[\W_]", name)[0].lower()
    return next((dataset for dataset in PAPER_DATASETS if dataset.lower() == first_word), None)


def cifar_normalisation(architecture: str, training: str) -> dict[str, tuple[float, ...]]:
    """Holds for the paper's architectures only."""
    if training in ("sse", "csgld"):
        return {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)}
    if training == "fge" or architecture.startswith("VGG"):
        return {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    return {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)}
