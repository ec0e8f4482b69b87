"""The flags of `ensbench regress`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from ensbench.options.base import Options


@dataclass(frozen=True, kw_only=True)
class RegressOptions(Options):
    """Score uncertainty methods on random 90/10 splits of a table, or fit them on all of it and predict new rows."""

    table: Positional[Path]
    """A CSV file with a header."""
    target: str
    """The column to predict."""
    method: tuple[str, ...] = ("pbp",)
    """Any of pbp, vi, renyi, laplace, batchens, anchored and deepens, which is the baseline of DEE."""
    drop: tuple[str, ...] = ()
    """Columns that are no inputs."""
    categorical: tuple[str, ...] = ()
    """Columns to one-hot encode although they hold numbers. Text columns always are."""
    numeric: tuple[str, ...] = ()
    """Columns to use as numbers although they look like identifiers."""
    splits: int = 20
    """How many of the standard splits."""
    hidden: int = 50
    """Units in the one hidden layer."""
    steps: int = 3000
    """Of gradient descent, at batch 100. pbp takes up to 40 epochs."""
    seed: int = 0
    """Of the methods. The splits are always the same."""
    json: bool = False
    """Print one record for each method, in place of the table."""
    fname: str | None = None
    """The last part of the logs' names. By default, the target's."""
    logs_dir: Path = Path("logs")
    """Where logs go."""
    predict: Path | None = None
    """A table of new rows, whose columns are matched by name."""
    out: Path | None = None
    """The CSV file for their means and intervals. By default NEW-predictions.csv, in the working folder."""
