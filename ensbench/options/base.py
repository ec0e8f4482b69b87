"""What all commands' options share, and how a method or a recipe declares a flag."""

from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from ensbench.errors import EnsbenchError

LEAST = {
    **dict.fromkeys(("members", "n_samples", "repeats", "splits", "batch_size", "train_size", "epochs"), 1),
    **dict.fromkeys(("MCsamples", "save_after", "save_model_every", "hidden", "steps"), 1),
    **dict.fromkeys(("seed", "run", "num_workers", "cache_gb", "prune", "n_gpu"), 0),
}
MOST = {**dict.fromkeys(("members", "n_samples", "repeats"), 100_000), "splits": 1000}


def flag(help: str, default: Any = MISSING, *, aliases: tuple[str, ...] = ()) -> Any:
    """A field of a method, a recipe or an estimator, with its help."""
    return field(default=default, metadata={"help": help, "aliases": aliases})


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if isinstance(value, Path):  # a shell leaves the ~ of --data_path=~/data alone
                object.__setattr__(self, name, value.expanduser())
            if name in LEAST and value is not None and not value >= LEAST[name]:
                raise EnsbenchError(f"--{name} must be at least {LEAST[name]}, not {value}")
            if name in MOST and value is not None and value > MOST[name]:
                raise EnsbenchError(f"--{name} is {value:,}, and the limit is {MOST[name]:,}")
