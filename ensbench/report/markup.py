"""A table, and its forms as Markdown, LaTeX, HTML and CSV. Names stay text in each."""

import html
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

_GREEK = "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"
_LATEX = (
    {mark: "\\" + mark for mark in "#$%&_{}"}
    | {mark: "{" + mark + "}" for mark in "[*"}  # or the \\ of the row above would take them for its own
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", '"': r"\textquotedbl{}", "`": r"\textasciigrave{}", "-": "-{}"}
    | {"±": r"$\pm$", "−": "$-$", "·": r"$\cdot$", "λ": r"$\lambda$", "Λ": r"$\Lambda$"}
    | {"†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "¶": r"\P{}"}
)
for _letter in _GREEK:
    _name = unicodedata.name(_letter).split()[-1]
    _LATEX[_letter] = f"$\\{_name.title() if _letter.isupper() else _name.lower()}$"
_LATIN = set(bytes(range(0xC0, 0xFF)).decode("cp1250")) | set(map(chr, range(0xC0, 0x100))) | set("–—…")
_SIGN = re.compile(r"(?<![^ \[])-(?=\d)")


@dataclass(frozen=True, eq=False)
class Table:
    name: str  # of its files
    title: str
    cells: pd.DataFrame  # text, as it is shown
    data: pd.DataFrame  # the numbers, unrounded
    note: str = ""
    text_columns: int = 1  # on the left, which are aligned left
    footnotes: tuple[str, ...] = ()  # those parts of `note` that explain a symbol in `cells`

    def _rows(self) -> list[list[str]]:
        return [list(self.cells.columns), *self.cells.to_numpy().tolist()]

    def _sides(self, left: str, right: str) -> list[str]:
        return [left] * self.text_columns + [right] * (self.cells.shape[1] - self.text_columns)

    def markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(_markdown_text, row))} |" for row in self._rows())
        lines = [f"**{_markdown_text(self.title)}**", "", header, f"|{'|'.join(self._sides('---', '--:'))}|", *rows]
        return "\n".join([*lines, *["", _markdown_text(self.note)] * bool(self.note)]) + "\n"

    def latex(self) -> str:
        """A `tabular`, which needs the packages booktabs and, for accents, fontenc with T1."""
        header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in self._rows())
        begin = rf"\begin{{tabular}}{{{''.join(self._sides('l', 'r'))}}}"
        comments = [f"% {latex_text(text)}" for text in (self.title, self.note) if text]
        span = rf"\multicolumn{{{self.cells.shape[1]}}}{{p{{0.7\linewidth}}}}"
        footer = [rf"{span}{{\footnotesize {latex_text(footnote)}}} \\" for footnote in self.footnotes]
        return "\n".join(
            [*comments, begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", *footer, r"\end{tabular}", ""]
        )

    def csv(self) -> str:
        return self.data.map(_inert).rename(columns=_inert).to_csv(index=False, lineterminator="\n")

    def html(self) -> str:
        def line(tag: str, row: list[str]) -> str:
            cells = zip(self._sides("left", "right"), map(html.escape, row), strict=True)
            return "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in cells)

        header, *rows = self._rows()
        body = "".join(f"<tr>{line('td', row)}</tr>\n" for row in rows)
        return f"<table><thead><tr>{line('th', header)}</tr></thead>\n<tbody>\n{body}</tbody></table>"

    def _repr_html_(self) -> str:
        parts = f"<b>{html.escape(self.title)}</b>{self.html()}<p>{html.escape(self.note)}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.title, self.cells.to_string(index=False), self.note]))


def latex_text(text: str) -> str:
    """Letters that pdfLaTeX does not have become their code points."""

    def spelt(letter: str) -> str:
        return _LATEX.get(letter) or (letter if letter.isascii() or letter in _LATIN else f"(U+{ord(letter):04X})")

    return re.sub(r"-\{\}(?!-)", "-", "".join(map(spelt, _SIGN.sub("−", unicodedata.normalize("NFC", text)))))


def latex_document(tables: Sequence[Table]) -> str:
    """All of them, each shrunk to the page's width if need be."""
    lines = [r"\documentclass{article}", r"\usepackage[T1]{fontenc}", r"\usepackage[margin=2cm]{geometry}"]
    lines += [r"\usepackage{booktabs,graphicx}", r"\setlength{\parindent}{0pt}", r"\begin{document}"]
    for table in tables:
        tabular = replace(table, footnotes=()).latex()  # the note below holds them
        lines += ["", rf"\subsection*{{{latex_text(table.title)}}}", r"\sbox0{%", tabular + "}"]
        lines += [r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi", r"\par\medskip"]
        lines.append(latex_text(table.note))
    return "\n".join([*lines, r"\end{document}", ""])


def _markdown_text(text: str) -> str:
    """An underscore within a word, and a bracket that opens a range of numbers, are no markup."""
    return re.sub(
        r"[\\`*|~$&<]|(?<![^\W_])_|_(?![^\W_])|\[(?![-+\d.>, ]+\](?![(\[:]))|(?<=\w):(?=//)", r"\\\g<0>", text
    )


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
