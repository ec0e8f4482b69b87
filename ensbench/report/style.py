"""How methods are drawn. Each has a colour and a marker of its own, so that neither alone must tell it apart."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

# Black, grey and Paul Tol's muted palette.
BUILT_IN = {
    "deepens": ("#000000", "o"),
    "onenet": ("#666666", "x"),
    "dropout": ("#DDCC77", "v"),
    "sse": ("#332288", "s"),
    "csgld": ("#88CCEE", "D"),
    "fge": ("#117733", "P"),
    "swag": ("#CC6677", "*"),
    "vi": ("#44AA99", "<"),
    "kfacl": ("#882255", ">"),
    "batchens": ("#999933", "p"),
    "bnnlr": ("#AA4499", "+"),
}
# From his vibrant palette. Five colours and six markers make thirty pairs.
OTHER_COLOURS, OTHER_MARKERS = ("#EE7733", "#0077BB", "#CC3311", "#33BBEE", "#EE3377"), "Xdh123"
DASHES = ("-", "--", ":", "-.")  # for several logs of one method


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str


def rank(family: str) -> tuple[int, str]:
    return list(BUILT_IN).index(family) if family in BUILT_IN else len(BUILT_IN), family


def looks(families: Iterable[str]) -> dict[str, Look]:
    others = zip(sorted(set(families) - set(BUILT_IN)), cycle(OTHER_COLOURS), cycle(OTHER_MARKERS))
    return {name: Look(*look) for name, look in BUILT_IN.items()} | {name: Look(*look) for name, *look in others}
