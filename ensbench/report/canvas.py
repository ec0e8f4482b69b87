"""A figure of panels with a legend beside them, and its forms as PNG and PDF."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from ensbench.store.files import atomic_write

STYLE: Any = {
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # Times, as most papers have; it also embeds three times as fast
    "font.size": 12,
    "axes.titlesize": 12,
    "axes.titley": 1.0,  # or each drawing measures every tick to place it
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 5,
}
# In inches. A layout engine would draw each figure twice.
LEFT, RIGHT, BOTTOM, TOP, BETWEEN, LEGEND_KEY, LETTER, LEGEND_ROW = 0.85, 0.15, 0.55, 0.65, 0.35, 0.8, 0.085, 0.255


@dataclass(frozen=True, eq=False, repr=False)
class Plot:
    name: str  # of its files
    title: str
    figure: Figure
    note: str = ""

    def save(self, path: str | PathLike) -> None:
        """In the format of its suffix. Unlike `figure.savefig`, it keeps the report's fonts."""
        save_figure(self.figure, Path(path).expanduser())

    def _repr_png_(self) -> bytes:
        return render(self.figure, "png", dpi=80)

    def __repr__(self) -> str:
        return self.title


def render(figure: Figure, kind: str, dpi: int = 150) -> bytes:
    """The same figure gives the same bytes."""
    file = io.BytesIO()
    how: Any = {"metadata": {"CreationDate": None}} if kind == "pdf" else {}
    how |= {"pil_kwargs": {"compress_level": 3}} if kind == "png" else {}
    with mpl.rc_context(STYLE):
        figure.savefig(file, format=kind, dpi=dpi, **how)
    return file.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(render(figure, path.suffix[1:]))


class Canvas:
    """Panels that share their scales. Use it within `rc_context(STYLE)`."""

    def __init__(
        self,
        title: str,
        panels: Sequence[str],
        labels: Sequence[str],
        size: tuple[float, float] = (3.9, 3.2),
        columns: int = 2,
    ) -> None:
        """`labels` are those that the legend will have."""
        columns = min(columns, len(panels))
        rows = -(-len(panels) // columns)
        legend = LEGEND_KEY + LETTER * max(map(len, labels))
        self.right = LEFT + columns * (size[0] + BETWEEN) - BETWEEN + RIGHT
        width = max(self.right + legend, LEFT + LETTER * 1.2 * len(title))
        height = BOTTOM + TOP + max(rows * (size[1] + BETWEEN) - BETWEEN, LEGEND_ROW * len(labels) - BOTTOM / 2)
        self.figure = Figure(figsize=(width, height))
        across = {"left": LEFT / width, "right": (self.right - RIGHT) / width, "wspace": BETWEEN / size[0]}
        down = {"bottom": BOTTOM / height, "top": 1 - TOP / height, "hspace": BETWEEN / size[1]}
        grid = self.figure.add_gridspec(rows, columns, **across, **down)
        self.panels: list[Axes] = []
        for place, name in enumerate(panels):
            shared = self.panels[0] if place else None
            axes = self.figure.add_subplot(grid[place], sharex=shared, sharey=shared)
            axes.set_title(name)
            if place % columns:
                axes.tick_params(labelleft=False)
            if place + columns < len(panels):
                axes.tick_params(labelbottom=False)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_label_coords(0, 0)  # they have none, but placing one would measure every tick
            self.panels.append(axes)
        self.figure.text(LEFT / width, 1 - 0.12 / height, title, va="top", fontsize=14)

    def finish(self, x: str, y: str, legend: Mapping[str, Artist]) -> Figure:
        width, height = self.figure.get_size_inches()
        self.figure.text((LEFT + self.right - RIGHT) / 2 / width, 0.08 / height, x, ha="center", va="bottom")
        self.figure.text(0.1 / width, (height + BOTTOM - TOP) / 2 / height, y, rotation=90, va="center")
        corner = (self.right / width, 1 - (TOP - 0.1) / height)
        # matplotlib leaves out a label that begins with an underscore.
        labels = [" " * label.startswith("_") + label for label in legend]
        self.figure.legend(list(legend.values()), labels, loc="upper left", bbox_to_anchor=corner, borderaxespad=0)
        return self.figure


def plain_log_ticks(axis: Axis, low: float, high: float, *, whole: bool = False) -> None:
    """For a logarithmic axis: 1, 2, 5, 10 … as numbers, in finer or coarser steps where the range asks for it."""
    decades = np.arange(np.floor(np.log10(low)), np.log10(high) + 0.1)
    spread = high / low
    steps = [1] if spread > 1000 else [1, 2, 5] if spread > 12 else [1, 1.5, 2, 3, 5, 7]
    ticks = [tick for tick in np.outer(10**decades, steps).flat if low * 0.95 <= tick <= high * 1.05]
    axis.set_major_locator(FixedLocator([tick for tick in ticks if not (whole and tick % 1)] or [float(f"{low:.3g}")]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:,.6g}")
