"""A report's files: each table and figure in all its forms, and one page that holds them all."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment

from ensbench import __version__
from ensbench.report.canvas import Plot, render
from ensbench.report.markup import Table, latex_document
from ensbench.store.files import atomic_write

PAGE, PIXELS_AN_INCH = "index.html", 96


@dataclass(frozen=True)
class Picture:
    """What the page needs of a plot."""

    title: str
    note: str
    png: bytes
    width: int


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Table | Picture]
    paths: list[Path]


def write_section(title: str, parts: Iterable[Table | Plot], folder: Path) -> Section:
    section = Section(title, [], [])
    for part in parts:
        if isinstance(part, Table):
            forms = {"md": part.markdown().encode(), "tex": part.latex().encode(), "csv": part.csv().encode()}
            section.parts.append(part)
        else:
            forms = {kind: render(part.figure, kind) for kind in ("png", "pdf")}
            width = round(PIXELS_AN_INCH * part.figure.get_figwidth())
            section.parts.append(Picture(part.title, part.note, forms["png"], width))
        section.paths.extend(_write(folder / f"{part.name}.{suffix}", content) for suffix, content in forms.items())
    return section


def write_whole(sections: Sequence[Section], folder: Path) -> list[Path]:
    """The page, and all tables as one LaTeX document."""
    environment = Environment(autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    tables = [part for section in sections for part in section.parts if isinstance(part, Table)]
    return [
        _write(folder / PAGE, template.render(sections=sections, version=__version__).encode()),
        _write(folder / "tables.tex", latex_document(tables).encode()),
    ]


def _write(path: Path, content: bytes) -> Path:
    with atomic_write(path, durable=False) as file:
        file.write(content)
    return path
