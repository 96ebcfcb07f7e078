"""Collect the tables and figures of notebook 05: as files, on screen, and on one web page."""

import base64
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown, display
from PIL import Image

from gaitlib import files
from gaitlib.report import comparison, figures, published, results, tables, typeset
from gaitlib.report.study import Study, choose
from gaitlib.report.typeset import Table
from gaitlib.runs import outputs
from gaitlib.runs.run import Run


class Picture(NamedTuple):
    name: str
    caption: str
    png: Path

    @property
    def base64(self) -> str:
        return base64.b64encode(self.png.read_bytes()).decode()


class Report:
    def __init__(
        self,
        run: Run,
        runs: Sequence[str] | str,
        methods: Mapping[str, str],
        bold_best: bool = False,
        intervals: bool = True,
    ) -> None:
        """Of `runs`, or else of the run's own scores. It is written into the run's folder."""
        self.run, self.bold_best, self.intervals = run, bold_best, intervals
        self._given = [files.from_project(r) for r in ([runs] if isinstance(runs, str) else runs)]
        with_names = run.settings.with_names
        if self._given:
            self.variants = results.load_checked(self._given, with_names)
        else:
            run.require_scores()
            self.variants = results.load([each.out for each in run.variants or [run]], with_names)
        choose(self.variants, methods)
        firsts: dict[Path, Study] = {}
        for study in (study for study in self.variants if len(study.methods)):
            folder = study.folders[0]
            firsts.setdefault(folder.parent if folder.parent.name == "variants" else folder, study)
        self.studies = list(firsts.values())  # of a sweep's variants, only the first
        self.cost = results.load_cost(self._given or [run.out], with_names)
        self.published = published.load(run.settings.published)
        self._items: dict[str, Table | Picture] = {}
        self._written: dict[str, list[Path]] = {}
        run.begin("report")
        self._archive = outputs.keep_report(run.out, is_combined=bool(self._given))

    def comparable(self, study: Study, *methods: str) -> pd.DataFrame:
        """The published numbers that may stand beside a study's: all, or those of some methods."""
        rows = published.comparable(self.published, study)
        return rows[rows["method"].isin(methods)] if methods else rows

    def table(
        self,
        name: str,
        caption: str,
        rows: pd.DataFrame,
        notes: Sequence[str] = (),
        scores: bool = False,
        show: bool = True,
    ) -> None:
        """One without rows stays out. Only in one of `scores` do the style's options count."""
        if rows.empty:
            return
        style = (self.bold_best, self.intervals) if scores else (False, True)
        table = Table(name, caption, rows, list(dict.fromkeys(filter(None, notes))), *style)
        self._items[name], self._written[name] = table, table.write(self.run.out / "tables")
        if show:
            display(table)

    def joint_table(
        self, name: str, caption: str, scores: Mapping[Study, pd.DataFrame], note: str = ""
    ) -> None:
        """The scores of several studies in one table, or in one for each data set."""
        parts: dict[str, dict[Study, pd.DataFrame]] = defaultdict(dict)
        for study, rows in scores.items():
            if len(rows):
                parts[study.record.settings.dataset][study] = rows
        for number, (dataset, own) in enumerate(parts.items()):
            notes = [f"{study.name}: {self._origin(study, rows)}" for study, rows in own.items()]
            suffix = f"-{dataset}" if number else ""
            self.table(name + suffix, caption, tables.stacked(own), [note, *notes], scores=True)

    def table_of(
        self,
        study: Study,
        name: str,
        caption: str,
        rows: pd.DataFrame,
        note: str = "",
        **options: bool,
    ) -> None:
        """One that is about a single study."""
        notes = [note, self._origin(study, rows)]
        rows = tables.stacked({study: rows})
        self.table(f"{name}-{study.slug}", f"{caption}: {study.name}", rows, notes, **options)

    def _origin(self, study: Study, rows: pd.DataFrame) -> str:
        """Of its scores, and of the published ones among them."""
        theirs = self.comparable(study)
        theirs = theirs[(theirs["method"] + " (published)").isin(rows.get("Method", []))]
        sources = theirs.groupby("source", sort=False)["method"].unique()
        credits = [f"{', '.join(names)}: from {source}." for source, names in sources.items()]
        return " ".join([study.origin, *credits])

    def figure(self, study: Study, name: str, caption: str) -> None:
        """Save the one that was drawn last."""
        name, caption = f"{name}-{study.slug}", f"{caption}: {study.name}"
        saved = figures.save(plt.gcf(), self.run.out / "figures" / name, study.record.synthetic)
        self._items[name], self._written[name] = Picture(name, caption, saved[0]), saved
        display(Markdown(caption))
        # At half size and in few colours, which keeps a notebook small.
        preview = Image.open(saved[0]).convert("RGB").reduce(2)
        display(preview.quantize(128, Image.Quantize.FASTOCTREE), include=["image/png"])

    def finish(self, judged: pd.DataFrame, sweep: pd.DataFrame) -> None:
        out, items = self.run.out, self._items.values()
        typeset.write_document(out / "tables/all.tex", [i for i in items if isinstance(i, Table)])
        if not (out / "tables/published.csv").exists():  # the user may have typed into it
            shutil.copyfile(published.PACKAGED, out / "tables/published.csv")
        files.write_csv(out / "claims.csv", judged)
        if self.run.variants and not self._given:
            files.write_csv(out / "sweep.csv", sweep)
        found = {study: findings(study, judged) for study in self.studies}
        self._write_page(found)
        for study, lines in found.items():
            print(study.origin, *lines, sep="\n")
        if any(study.hides_data for study in self.studies):
            print(
                "The report shows no name or image of custom data. To include them, set"
                " with_names=true, or give `gaitlib report` the option --with-names."
            )
        outputs.finish_report(out, bool(self._given), self._archive)
        written = [out / "tables/all.tex", *(p for paths in self._written.values() for p in paths)]
        outputs.remove_outdated(out, "report", written)
        if self._given:
            self.run.release("report")  # this is not the run's own report
        else:
            self.run.finish("report", [out / "report.html", out / "claims.csv", *written])

    def _write_page(self, found: dict[Study, list[str]]) -> None:
        sections = defaultdict(list)
        for name, item in self._items.items():
            kind = "tables" if isinstance(item, Table) else "figures"
            if name.startswith(("table", "figure")):
                sections[f"The paper's {kind}"].append(item)
            elif name.startswith("systems-"):
                sections["Every system"].append(item)
            elif not name.startswith("headlines-"):
                sections[
                    "Comparisons and other measures" if kind == "tables" else "Where it fails"
                ].append(item)
        loader = jinja2.PackageLoader("gaitlib.report", ".")
        template = jinja2.Environment(loader=loader, autoescape=True).get_template(
            "report.html.jinja"
        )
        page = template.render(findings=found, items=self._items, sections=sections)
        with files.replacing(self.run.out / "report.html") as scratch:
            scratch.write_text(page, "utf-8")


def findings(study: Study, judged: pd.DataFrame) -> list[str]:
    if study.record.capped:
        return ["Training was capped at a few steps, so the networks' scores mean nothing."]
    overall, lines = study.rows(study.overall, study.as_in_the_paper), []
    for row in overall.loc[overall.groupby("baseline")["rank1"].idxmax()].itertuples():
        lines.append(
            f"Highest-scoring {'classical baseline' if row.baseline else 'network'}: {row.method},"
            f" at a mean rank-1 of {row.rank1:.1f}% {tables.interval(row.ci_low, row.ci_high)}."
        )
        if gain := comparison.describe_fusion_gain(study, row.system):
            lines.append(gain)
    own = judged[judged["study"] == study.name]
    if (own["verdict"] != "not run").any():
        counts = [f"{count} {verdict}" for verdict, count in own["verdict"].value_counts().items()]
        lines.append(f"The paper's claims, on this data and with this recipe: {', '.join(counts)}.")
    decided = own[own["verdict"].isin(["supported", "contradicted"])]
    return lines + [f"{row.verdict.capitalize()}: {row.claim}." for row in decided.itertuples()]
