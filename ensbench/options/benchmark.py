"""The flags of `train`, `eval`, `score` and `cache`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ensbench.options.base import Options


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Options):
    method: Positional[str]
    """deepens, onenet, dropout, sse, csgld, fge, swag, vi, kfacl, batchens or bnnlr; file.py:Name for your own; or
    regular, to train. With --help after it, its own flags are listed too."""
    dataset: str
    """CIFAR10, CIFAR100, ImageNet, SVHN, FashionMNIST, Digits, a folder of class folders, or an .npz file."""
    data_path: Path = Path("~/data")
    """Where the named data sets are kept, and downloaded to."""
    image_size: tuple[int, ...] = ()
    """The size that the network sees: one side, or height and width."""
    mean: tuple[float, ...] = ()
    """The mean that is subtracted from each channel, on a scale of 0 to 1."""
    std: tuple[float, ...] = ()
    """The standard deviation that each channel is divided by."""
    flip: Literal["auto", "yes", "no"] = "auto"
    """Whether augmentation flips images horizontally. auto flips CIFAR, ImageNet and FashionMNIST, and never your own
    data; in eval it follows the checkpoint."""
    seed: int = 0
    """Every random draw derives from this and the member's number."""
    devices: Annotated[str, arg(aliases=["--device"])] = "auto"
    """auto is every visible GPU, or else the CPU. Or cpu, cuda, or one entry for each process: 0,1 or cpu,cpu."""
    num_workers: int = 10
    """The most processes that decode image files. They start once; data that fit in memory need none."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ImageOptions):
    """Train networks. Launches that share a folder share the work, and a killed one resumes."""

    model: Annotated[str, arg(aliases=["--arch"])]
    """ConvNet, FastNet, VGG16BN, PreResNet110, ResNet50 …, torchvision:NAME, timm:NAME or file.py:factory."""
    members: int = 1
    """Training runs 1 to N exist afterwards; those that already do are not trained again."""
    run: int | None = None
    """Train only the run of this number, in place of --members."""
    models_dir: Path = Path("models")
    """Where checkpoints go."""
    tag: str | None = None
    """A name for this recipe's checkpoints, in place of its digest."""
    parent_tag: str | None = None
    """Which regular networks to start from, for a method that does, where there are several kinds."""
    train_size: int | None = None
    """Train on this many images, in the classes' proportions."""
    pretrained: bool = False
    """Fine-tune the published weights of torchvision or timm."""
    epochs: int | None = None
    """Overrides the recipe's, as do the next four. The schedule shrinks to fit."""
    lr: float | None = None
    """The initial learning rate."""
    wd: float | None = None
    """Weight decay."""
    momentum: float | None = None
    """SGD's momentum."""
    batch_size: int | None = None
    """Images a step."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is mixed precision where the hardware is faster with it."""
    dry_run: bool = False
    """Print the recipe, and train nothing."""


@dataclass(frozen=True, kw_only=True)
class EvalOptions(ImageOptions):
    """Predict the test set with a method's members, score every ensemble size, and write the log."""

    model: Annotated[str | None, arg(aliases=["--arch"])] = None
    """The architecture. By default, every one that has checkpoints and suits the method."""
    models_dir: Path | None = None
    """Where checkpoints are found. By default models/, and if nothing there matches, ~/megares."""
    checkpoints: Annotated[tuple[Path, ...] | None, arg(aliases=["--file"])] = None
    """Your own files, under any names, in place of --models_dir."""
    tag: str | None = None
    """Which recipe's checkpoints, where there are several."""
    aug_test: Annotated[bool, arg(aliases=["--test_da"])] = False
    """Test-time augmentation: each member sees a new augmentation of each image."""
    n_samples: Annotated[int | None, arg(aliases=["--N"])] = None
    """The largest ensemble. By default 100, or 50 on ImageNet."""
    repeats: int = 5
    """The most repeats; fewer if there are too few checkpoints."""
    batch_size: int | None = None
    """The most images in one forward pass. By default 256 on a CPU; on a GPU it follows the image size and the free
    memory. Dropout takes 64 at a time."""
    precision: Literal["auto", "float32", "tf32", "bfloat16", "float16"] = "auto"
    """auto is float32 on a CPU. On a GPU it is float16, checked against float32 on each network, which falls back to
    tf32 or float32 on overflow or drift. Any other value is used unchecked."""
    fname: str = "unnamed"
    """The last part of the log's name."""
    logs_dir: Path = Path("logs")
    """Where logs go."""
    cache_dir: Path = Path(".megacache")
    """Where the cache and log-probs go."""
    logits_dir: Path | None = None
    """Where the ensembles' log-probs and the labels go instead."""
    cache_gb: float = 20
    """How much of members' predictions to keep on disk; 0 turns that cache off."""


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(Options):
    """Score your own saved predictions as an ensemble, at every size."""

    files: Positional[tuple[str, ...]]
    """.npy, .npz, .pt or .csv: one [examples, classes] a member, or a stack of them. FILE:KEY picks an array."""
    labels: str | None = None
    """A file of class numbers. Not needed if the predictions' files hold them."""
    baseline: tuple[str, ...] = ()
    """For DEE: a deep ensemble's predictions, or its log (a file, a folder or a zip; ours or the paper's)."""
    kind: Literal["auto", "logits", "probs"] = "auto"
    """auto reads rows that are non-negative and sum to 1 as probs. Log-probs are logits."""
    splits: int | None = None
    """Random halvings of test-time cross-validation. By default 5, or 2 with --dataset ImageNet."""
    seed: int = 0
    """Of the splits, and of any random orders."""
    repeats: int = 1
    """For a deep ensemble: score this many random orders of the members, in place of the order given."""
    json: bool = False
    """Print every row as JSON, in place of the table."""
    name: str | None = None
    """Write a log under this method name. Needs --dataset and --model."""
    dataset: str | None = None
    """The data set's name in the log, and among the baseline's logs."""
    model: str | None = None
    """The architecture's name in the log, and among the baseline's logs."""
    fname: str = "unnamed"
    """The last part of the log's name."""
    logs_dir: Path = Path("logs")
    """Where the log goes."""


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    """Show what the cache holds, or prune it. Jobs may be running meanwhile."""

    cache_dir: Path = Path(".megacache")
    """The cache."""
    prune: float | None = None
    """Delete the least recently used entries until this many GB are left. Ensembles' log-probs are never deleted."""
