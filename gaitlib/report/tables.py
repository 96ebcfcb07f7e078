"""The shapes that tables of scores take. Notebook 05 says which rows each of them gets.

`systems` are rows of a study's `systems`, and `published` are the comparable published numbers.
"""

from collections.abc import Collection, Mapping, Sequence

import pandas as pd
from natsort import natsorted

from gaitlib.config.datasets import Groups
from gaitlib.report.study import Study
from gaitlib.scoring.trials import CELL, CONDITIONS, in_headlines

RANKS = {f"rank{k}": f"Rank-{k}" for k in (1, 5, 10, 20)} | {"map": "mAP", "minp": "mINP"}
RATES = {"eer": "EER", "tar_at_1": "TAR at 1% FAR", "tar_at_0_1": "TAR at 0.1% FAR"}


def interval(low: float, high: float) -> str | None:
    return f"[{low:.1f}, {high:.1f}]" if pd.notna(low) else None


def intervals(rows: pd.DataFrame) -> list[str | None]:
    return list(map(interval, rows["ci_low"], rows["ci_high"], strict=True))


def stacked(parts: Mapping[Study, pd.DataFrame]) -> pd.DataFrame:
    """The rows of several studies, with views that only some of them have in their places."""
    rows = pd.concat({study.name: own for study, own in parts.items()}, names=["Study", None])
    views = natsorted({view for study in parts for view in study.views}, key=str)
    labels = {view: label for study in parts for view, label in study.views.items()}
    middle = [labels[view] for view in views if labels[view] in rows]
    if middle:
        front = [column for column in ("Probe", "Method", "Gallery") if column in rows]
        rows = rows[[*front, *middle, *rows.columns.drop(front + middle)]]
    return rows.reset_index("Study")


def protocols(study: Study) -> pd.DataFrame:
    def groups(side: Groups) -> str:
        return "; ".join(
            f"{name.upper()} " + (", ".join(map(str, own)) if isinstance(own, list) else f"({own})")
            for name, own in side.items()
        )

    record, rows = study.shown_record, []
    sides = [
        names if len(names) < 60 else f"{count} subjects"
        for names, count in [
            (record.train_subjects, record.train_count),
            (record.test_subjects, record.test_count),
        ]
    ]
    for name, rules in record.protocols.items():
        probes = groups(rules.probes)
        if rules.cross_condition_takes:
            probes += " (across conditions, all takes on both sides)"
        rows.append((name, *sides, groups(rules.gallery), probes, len(record.views)))
    columns = ["Protocol", "Training subjects", "Test subjects", "Gallery", "Probes", "Views"]
    return pd.DataFrame(rows, columns=columns)


def by_condition(
    study: Study, systems: pd.DataFrame, published: pd.DataFrame | None = None, more: bool = False
) -> pd.DataFrame:
    """A column for each probe condition, and their mean. `more` adds its rank-5 and mAP.

    Where a probe condition meets several gallery conditions, a method has a row for each.
    Without `published` or `more`, each fusion has its best single branch beside it.
    """
    parts = {}
    for protocol in study.summary["protocol"].unique():
        each, means = (study.rows(t, systems, protocol) for t in (study.summary, study.overall))
        several = each.groupby("probe_condition")["gallery_condition"].nunique().max() > 1
        rows = [each, means]
        if published is not None:
            rows.append(_published_headlines(study, published, protocol))
        table: dict[tuple[str, str], dict[str, object]] = {}
        galleries: dict[str, str] = {}  # a method's mean stands in its first row
        for row in pd.concat(rows).itertuples():
            is_mean, gallery = row.probe_condition == "mean", row.gallery_condition.upper()
            first = galleries.setdefault(row.method, gallery)
            gallery = first if is_mean or not several else gallery
            labels = {"Method": row.method} | ({"Gallery": gallery} if several else {})
            cells = table.setdefault((row.method, gallery), labels)
            column = "Mean" if is_mean else row.probe_condition.upper()
            cells |= {column: row.rank1, f"{column} CI": interval(row.ci_low, row.ci_high)}
            if is_mean and more:
                cells |= {"Rank-5": row.rank5, "mAP": row.map}
            if is_mean and not more and published is None and protocol == study.protocol:
                cells |= describe_best_branch(study, row.system)
            if is_mean and row.seeds > 1:
                cells |= {"Seeds": f"{row.seeds:.0f}", "SD over seeds": row.seed_sd}
        parts[protocol] = pd.DataFrame(table.values())
    return _by_protocol(parts)


def describe_best_branch(study: Study, system: str) -> dict[str, object]:
    """Return the cells with the best single branch of the fusion `system`, and its mean rank-1."""
    branch = study.find_best_branch(system)
    if branch is None:
        return {}
    return {"Best branch": study.spelt(branch["combination"]), "Branch mean": branch["rank1"]}


def retrieval(study: Study, systems: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """For the protocols in which a probe ranks one pooled gallery."""
    parts = {}
    for protocol in study.summary["protocol"].unique():
        if study.rules(protocol).scorer == "retrieval":
            theirs = published.query("protocol == @protocol and probe_condition != 'mean'")
            theirs = theirs.assign(method=theirs["method"] + " (published)")
            scores = theirs.pivot_table("value", ["method", *CONDITIONS], "quantity", sort=False)
            rows = pd.concat([study.rows(study.summary, systems, protocol), scores.reset_index()])
            rows = rows.rename(columns={"ci_low": "rank1_low", "ci_high": "rank1_high"})
            parts[protocol] = _measured(rows, RANKS, ["rank1", "map", "minp"])
    return _by_protocol(parts)


def verification(study: Study, systems: pd.DataFrame) -> pd.DataFrame:
    """Each rate, and each bound of its interval, is the mean over seeds."""
    if (rows := study.tidy(study.verification, systems)).empty:
        return pd.DataFrame()
    means = rows.groupby(["method", "probe_condition"], sort=False).mean(numeric_only=True)
    return _measured(means.reset_index(), RATES, RATES)


def by_probe_view(
    study: Study, systems: pd.DataFrame, roles: Sequence[str], views: Sequence[int] = (),
    published: pd.DataFrame | None = None,
) -> pd.DataFrame:  # fmt: skip
    """Each probe view's mean over the other gallery views and over seeds, and the mean of those."""
    wanted = [study.views.get(view) for view in views] or list(study.views.values())
    probes = [study.condition(role).upper() for role in roles]
    cells = in_headlines(study.tidy(study.rank1, systems))
    if published is not None:
        theirs = _theirs(published, study.protocol).query("gallery_view.isna()")
        cells = pd.concat([cells, study.labelled(theirs.dropna(subset="probe_view"))])
    cells = pd.concat(cells[cells["probe"] == probe] for probe in probes)
    if cells.empty or not all(wanted):
        return pd.DataFrame()
    table = cells.pivot_table("rank1", ["probe", "method"], "probe_view", sort=False)
    table = table.reindex(pd.MultiIndex.from_frame(cells[["probe", "method"]].drop_duplicates()))
    table = table.set_axis(table.columns.astype(str), axis=1).reindex(columns=wanted)
    if views:
        table["Mean"] = table.mean(axis=1, skipna=False)
    else:
        means = study.tidy(study.summary, systems).set_index(["probe", "method"]).loc[table.index]
        table["Mean"], table["Mean CI"] = means["rank1"], intervals(means)
    return table.reset_index(names=["Probe", "Method"])


def by_view_pair(study: Study, systems: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """Normal walking: a row for each gallery view, and a column for each probe view."""
    theirs = study.labelled(_theirs(published, study.protocol).dropna(subset="gallery_view"))
    cells = pd.concat([study.tidy(study.rank1, systems), theirs])
    cells = cells[cells["probe_condition"] == study.condition("nm")]
    if cells.empty:
        return pd.DataFrame()
    grids = {
        method: own.pivot_table("rank1", "gallery_view", "probe_view").rename(
            index=str, columns=str
        )
        for method, own in cells.groupby("method", sort=False)
    }
    return pd.concat(grids).reset_index(names=["Method", "Gallery"])


def versus_paper(study: Study, published: pd.DataFrame) -> pd.DataFrame:
    """The paper's own numbers, where a user has filled them in, beside ours."""
    systems = ["protocol", "backbone", "combination"]
    theirs = published.query("quantity == 'rank1' and backbone != ''")[[*systems, *CELL, "value"]]
    if theirs.empty:
        return pd.DataFrame()
    as_tested = "training == 'separate' and test_frames != 'all'"
    by_cell = (
        study.rank1.query(as_tested).groupby([*systems, *CELL], as_index=False)["rank1"].mean()
    )
    by_view = in_headlines(by_cell).groupby([*systems, *CONDITIONS, "probe_view"], as_index=False)
    ours = pd.concat([study.summary.query(as_tested), by_view["rank1"].mean(), by_cell])
    both = theirs.merge(ours[[*systems, *CELL, "rank1", "ci_low", "ci_high"]])
    both = both.rename(columns={"value": "paper", "rank1": "ours"})
    return both.assign(difference=both["ours"] - both["paper"])


def costs(studies: Sequence[Study], cost: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """The models that were scored, the paper's with any other backbone, and published ones."""
    scored, rows = cost["recipe"] != "", {}
    for row in cost[scored | ~cost["backbone"].isin(cost["backbone"][scored])].itertuples():
        owner = next((s for s in studies if row.backbone in s.record.backbones), studies[0])
        label = owner.label(row.backbone)
        if row.recipe:
            rows[f"{label} {owner.spelt(row.combination)}, as scored in {row.recipe}"] = (
                row._asdict()
            )
        else:
            rows[f"Two-branch {label}, as in the paper"] = row._asdict()
    theirs = published[published["dataset"] == ""].pivot_table("value", "method", "quantity")
    both = pd.concat(
        [pd.DataFrame(rows.values(), list(rows)), theirs.rename("{} (published)".format)]
    )
    table = {
        "Parameters (M)": (both["parameters"] / 1e6).map("{:.2f}".format, na_action="ignore"),
        "GFLOPs": (both["flops"] / 1e9).map("{:.3g}".format, na_action="ignore"),
        "Feature dimension": both["dimension"].round().astype("Int64"),
        "Latency (ms)": both["seconds"] * 1000,
    }
    return pd.DataFrame(table).reset_index(names="Method")


def verdicts(judged: pd.DataFrame) -> pd.DataFrame:
    """Of the claims that were put to the test, if only in part."""
    rows = judged[judged["effect"].notna() | (judged["verdict"] != "not run")]
    shown = rows[["study", "claim", "verdict", "effect"]].rename(columns=str.capitalize)
    return shown.assign(**{"95% CI": intervals(rows), "Detail": rows["detail"]})


def _by_protocol(parts: dict[str, pd.DataFrame]) -> pd.DataFrame:
    if len(parts) > 1:
        return pd.concat(parts, names=["Protocol", None]).reset_index("Protocol")
    return next(iter(parts.values()), pd.DataFrame())


def _measured(rows: pd.DataFrame, titles: dict[str, str], bounded: Collection[str]) -> pd.DataFrame:
    """A row for each probe condition and method, and a column for each measure."""
    rows = rows.iloc[pd.factorize(rows["probe_condition"])[0].argsort(kind="stable")]
    table = pd.DataFrame({"Probe": rows["probe_condition"].str.upper(), "Method": rows["method"]})
    for name, title in titles.items():
        table[title] = rows[name].to_numpy()
        if name in bounded:
            table[f"{title} CI"] = list(
                map(interval, rows[f"{name}_low"], rows[f"{name}_high"], strict=True)
            )
    return table


def _published_headlines(study: Study, published: pd.DataFrame, protocol: str) -> pd.DataFrame:
    """With their mean, where the source has none but has every condition that goes into ours."""
    theirs = _theirs(published, protocol).query("gallery_view.isna() and probe_view.isna()")
    ours = study.summary.query("protocol == @protocol")[CONDITIONS].drop_duplicates()
    if overall := study.rules(protocol).overall:
        ours = ours[ours["probe_condition"] == overall]
    scores = theirs.merge(ours).groupby("method")["rank1"]
    means = scores.mean()[scores.size() == len(ours)].reset_index()
    both = pd.concat([theirs, means.assign(**dict.fromkeys(CONDITIONS, "mean"))])
    return both.drop_duplicates(["method", *CONDITIONS])


def _theirs(published: pd.DataFrame, protocol: str) -> pd.DataFrame:
    """Other methods' rank-1, in the columns of ours."""
    rows = published.query("quantity == 'rank1' and backbone == '' and protocol == @protocol")
    return rows.assign(method=rows["method"] + " (published)", rank1=rows["value"])
