"""Write a table as CSV, Markdown, booktabs LaTeX and HTML. Text stays text in each."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from gaitlib import files

GAP = "–"
INTERVALS = "Brackets hold 95% intervals over test subjects."
ROWS_A_PAGE = 36
CONTESTS = ["Study", "Protocol", "Probe", "Gallery"]  # rows that agree in these are rivals
# How the names of such columns start
NO_SCORES = ("SD over", "Over the", "Training minutes", "Branch mean")
ERRORS = ("EER",)
LATEX = str.maketrans({c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}",
    "[": "{[}", "*": "{*}", "°": r"$^\circ$", "–": "--", "\n": " ",
})  # fmt: skip
DOCUMENT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage[T1]{fontenc}
\usepackage{booktabs,graphicx}
%% pdfLaTeX stops at a character that it has no font for. Such a one is shown by its number here.
\newcommand\fallback[2]{\ifdefined\DeclareUnicodeCharacter\ifcsname u8:\detokenize{#1}\endcsname
  \else\DeclareUnicodeCharacter{#2}{{[}U+#2]}\fi\fi}
%s
\begin{document}
%s
\end{document}
"""


@dataclass
class Table:
    name: str  # of its files
    caption: str
    rows: pd.DataFrame  # the CSV file has all of this, and is not rounded
    notes: Sequence[str] = ()
    bold_best: bool = False
    intervals: bool = True  # whether to show the columns that end in " CI"

    @cached_property
    def shown(self) -> pd.DataFrame:
        """A Study column that never varies is left to the notes."""
        rows = self.rows.reset_index(drop=True).dropna(axis=1, how="all")
        if "Study" in rows and rows["Study"].nunique() < 2:
            rows = rows.drop(columns="Study")
        return rows if self.intervals else rows.loc[:, ~rows.columns.str.endswith(" CI")]

    @property
    def footnotes(self) -> list[str]:
        has_intervals = self.shown.columns.str.endswith(" CI").any()
        return [INTERVALS, *self.notes] if has_intervals else list(self.notes)

    def cells(self, escape: Callable[[str], str] = str, bold: str = "%s") -> pd.DataFrame:
        """As text, rounded only now."""
        cells = self.shown.astype(object).map(lambda cell: escape(_text(cell)))
        for column in self.shown.select_dtypes(float) if self.bold_best else []:
            if not column.startswith(NO_SCORES):
                cells[column] = cells[column].mask(
                    self._best(column), cells[column].map(bold.__mod__)
                )
        return cells.rename(columns=escape)

    def _best(self, column: str) -> pd.Series:
        """Scores that look equal are equal."""
        scores = self.shown[column].map(lambda score: round(score, 1))
        contests = [self.shown[name] for name in CONTESTS if name in self.shown]
        rivals = scores.groupby(contests or [0] * len(scores), dropna=False)
        return scores == rivals.transform("min" if column.startswith(ERRORS) else "max")

    def to_html(self) -> str:
        cells = self.cells(html.escape, "<b>%s</b>")
        return tabulate(
            cells.to_numpy(), list(cells), "unsafehtml", disable_numparse=True, stralign=None
        )

    def to_markdown(self) -> str:
        cells = self.cells(_markdown, "**%s**")
        body = tabulate(cells.to_numpy(), list(cells), "pipe", disable_numparse=True)
        blocks = [f"**{_markdown(self.caption)}**", body, *map(_markdown, self.footnotes)]
        return "\n\n".join(blocks) + "\n"

    def to_latex(self) -> str:
        """Needs booktabs and graphicx. A wide table shrinks, and a long one continues."""
        cells, lines = self.cells(_latex, r"\textbf{%s}"), []
        header, *rows = (" & ".join(row) + r" \\" for row in [cells.columns, *cells.to_numpy()])
        numeric = self.shown.dtypes.map(pd.api.types.is_numeric_dtype)
        columns = "".join("r" if right else "l" for right in numeric)
        caption = _latex(re.sub(r"^Table \d+\. ", "", self.caption))
        for start in range(0, len(rows), ROWS_A_PAGE):
            lines += [
                r"\begin{table}[htbp]\centering\small",
                rf"\caption{{{caption}{' (continued)' if start else ''}}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{columns}}}\toprule",
                rf"{header}\midrule",
                *rows[start : start + ROWS_A_PAGE],
                r"\bottomrule\end{tabular}}",
                r"\end{table}",
            ]
        notes = [
            rf"\par\smallskip{{\scriptsize\raggedright {_latex(n)}\par}}" for n in self.footnotes
        ]
        return "\n".join([*lines[:-1], *notes, *lines[-1:], ""])

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def write(self, folder: Path) -> list[Path]:
        csv, markdown, latex = (folder / f"{self.name}.{kind}" for kind in ("csv", "md", "tex"))
        files.write_csv(csv, self.rows)
        markdown.write_text(self.to_markdown(), "utf-8")
        latex.write_text(self.to_latex(), "utf-8")
        return [csv, markdown, latex]


def write_document(path: Path, tables: Sequence[Table]) -> None:
    """One that holds all of these, once they are written beside it."""
    text = "".join(path.with_name(f"{table.name}.tex").read_text("utf-8") for table in tables)
    fallbacks = [rf"\fallback{{{c}}}{{{ord(c):04X}}}" for c in sorted(set(text)) if not c.isascii()]
    inputs = [rf"\input{{{table.name}.tex}}\clearpage" for table in tables]
    path.write_text(DOCUMENT % ("\n".join(fallbacks), "\n".join(inputs)), "utf-8")


def _text(cell: object) -> str:
    if pd.isna(cell):
        return GAP
    return f"{cell:.1f}" if isinstance(cell, float) else str(cell)


def _latex(text: str) -> str:
    return text.translate(LATEX)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*|<$&]|\b_|_\b|(?<=\])\()", r"\\\1", text.replace("\n", " "))
