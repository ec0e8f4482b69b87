"""The flags of `report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ensbench.options.base import Options


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """Make a paper's tables and figures from logs, and one page that shows them all."""

    logs: Positional[tuple[Path, ...]]
    """Logs, or folders or zips of them; ours or the paper's."""
    out: Path = Path("report")
    """The folder for the files."""
    compare: tuple[str, str] | None = None
    """Print the paired verdict on two methods, and write nothing."""
    baseline: tuple[Path, ...] | None = None
    """Logs to take the deep ensembles from, in place of LOGS."""
    augmented_baseline: bool = False
    """Measure augmented methods against the augmented deep ensemble."""
    dee_metric: Literal["ll", "acc", "brier", "aurc"] = "ll"
    """The calibrated metric that DEE is by."""
    datasets: Annotated[tuple[str, ...], arg(aliases=["--dataset"])] = ()
    """Keep only these data sets."""
    models: Annotated[tuple[str, ...], arg(aliases=["--model"])] = ()
    """Keep only these architectures."""
    methods: tuple[str, ...] = ()
    """Keep only these methods. The baseline need not be one of them."""
    metrics: tuple[str, ...] = ()
    """The metrics to plot against samples. By default acc, ll, brier, ece, aurc, acc_aac and rmse, where logged."""
    cost: Literal["auto", "seconds", "counts"] = "auto"
    """counts are epochs and passes. auto is seconds if they all come from one kind of device."""
