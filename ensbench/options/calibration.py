"""The flags of `ensbench calibrate`, beside those of the calibrator's own settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg

from ensbench.options.base import Options, flag


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(Options):
    models_dir: Path = Path("models")
    """Calibrators are kept under its bnnlr/."""
    kind: Literal["auto", "logits", "probs"] = "auto"
    """auto reads rows that are non-negative and sum to 1 as probs. Log-probs are logits."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    n_gpu: int | None = None
    """The GPU's number in nvidia-smi, in place of --device. A machine without one uses its CPU."""


@dataclass(frozen=True, kw_only=True)
class OneClassifier(CalibrateOptions):
    data_dir: Path | None = None
    """One .npz with val_logits, val_labels, test_logits and test_labels; or the folder that holds NET_DATASET/."""
    dataset: str | None = None
    """The data set's name, such as cifar10; or that .npz, in place of --data_dir."""
    model_net: str | None = None
    """The name of the network that gave the logits, such as densenet-121."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(CalibrateOptions):
    fit_on: Literal["auto", "train", "valid"] = "auto"
    """valid is 80% of the validation part. auto takes the train part if there is one, except that the residual form
    avoids examples that the classifier was trained on."""
    save_after: int = 10
    """Epochs between the saves that an interrupted run resumes from."""
    save_model_every: int | None = None
    """Keep a model after every so many epochs. These are then the saves to resume from."""


@dataclass(frozen=True, kw_only=True)
class CalibrateTrainOptions(RunOptions, OneClassifier):
    """Train a calibrator and choose its M. It has the residual form, unless --form plain or --preset is given."""

    folder_name: str | None = None
    """The run's folder. By default it is named after the settings. An existing run keeps its form."""
    dry_run: bool = False
    """Print the settings, and train nothing."""


@dataclass(frozen=True, kw_only=True)
class PredictOptions(OneClassifier):
    """Score a saved calibrator beside the uncalibrated and the temperature-scaled logits, or apply it to new ones."""

    model_dir: Path | None = None
    """A saved calibrator, or its run's folder. Not needed if these data have one run."""
    valid_test: Literal["valid", "test"] = "test"
    """valid searches for the M with the lowest ECE. test predicts with a given M."""
    MCsamples: Annotated[int | None, arg(aliases=["--MC_samples", "--n_samples"])] = None
    """M, or with valid the largest M to try. By default, the calibrator's own."""
    logits: str | None = None
    """A file of new predictions to calibrate, in place of the data set. It needs no labels."""
    out: Path | None = None
    """The folder for the scores, the diagram and the probabilities. By default, the calibrator's."""
    json: bool = False
    """Print the scores as JSON, in place of the table."""


@dataclass(frozen=True)
class Remembered:
    """Flags of `predict` that a saved calibrator makes needless."""

    n_layers: int = flag("Only checked against the calibrator's own.")
    layer_dim: int = flag("The same.")
    prior_is_learnable: bool = flag("The same.")


@dataclass(frozen=True, kw_only=True)
class SweepOptions(RunOptions):
    """Train a grid, validate every saved epoch, test the best, and write one CSV file. The data and settings take
    several values here. Repeat --epochs and --lr for more schedules. Run it again to carry on after an interruption."""

    data_dir: tuple[Path, ...] = ()
    """.npz files, or the folder that holds each NET_DATASET/."""
    dataset: tuple[str, ...] = ()
    """The data sets' names; or .npz files, in place of --data_dir."""
    model_net: tuple[str, ...] = ()
    """The networks' names. Each classifier gets a best calibrator of its own."""
    select: Literal["ll", "brier", "ece", "acc"] = "ll"
    """The validation metric that picks the best. By ece alone, a calibrator that only guesses can win."""
    out: Path | None = None
    """The CSV file. By default bnnlr-sweep-DIGEST.csv. Another sweep's file is never replaced."""
    status: bool = False
    """List each run as finished, unfinished, NaN or not started, and train nothing."""
