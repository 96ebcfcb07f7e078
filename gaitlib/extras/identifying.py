"""The bookkeeping of notebook 07: whose each clip is, what became of it, and the results' files."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from natsort import natsorted
from scipy.stats import binom

from gaitlib import GaitError, files
from gaitlib.config.keys import one_spelling
from gaitlib.data import archives, leakage
from gaitlib.data.signatures import Signature
from gaitlib.extras import clips
from gaitlib.files import from_project
from gaitlib.processes import in_parallel, in_pieces, progress
from gaitlib.report import pictures
from gaitlib.runs import outputs
from gaitlib.runs.run import Run
from gaitlib.scoring import matching
from gaitlib.synthetic import layouts

if TYPE_CHECKING:
    from gaitlib.extras.recogniser import Model

GALLERY, NEW, VALIDATION = "gallery", "new", "validation"
UNKNOWN, SKIPPED = "unknown", "skipped"
UNDECIDED = "undecided"  # the answer without a threshold
ASTRAY = 1 / 3  # of a person's clips; more lie nearer to others only if something is wrong
MOSTLY_UNKNOWN = 0.75  # of the new clips; more cast doubt on any rejection rate
SHOWN = 20  # clips in matches.png


def open_model(run: Run, path: str, combination: str, backbone: str) -> Model:
    """That of `path`, or else of this run. A run's is also copied to its `models/`, to pass on."""
    from gaitlib.extras.recogniser import load_model  # Keras, once the clips have been found

    if not path:
        run.require("evaluate")
    folder = from_project(path or run.out)
    model = load_model(folder, combination, backbone)
    if (folder / "stages").is_dir():
        try:
            model.save(folder / "models" / model.name)
        except (GaitError, OSError) as error:  # a read-only run serves all the same
            print(f"The model was not copied to {folder / 'models'}: {error}")
    return model


def find_people(root: Path) -> dict[Path, str]:
    """Each clip and whose it is: the name of its folder in `root`, or its own if it lies there.

    A folder with nothing in it stands for itself, so that it is accounted for.
    """
    if not root.is_dir():
        raise GaitError(f"{root} must be a folder, with a folder of clips for each person.")
    found = _clips_in(root)
    if root in found:
        raise GaitError(f"{root} holds frames. Put them in a folder named after the person.")
    occupied = {root / clip.relative_to(root).parts[0] for clip in found}
    folders = {path for path in root.iterdir() if path.is_dir() and not archives.is_junk(path.name)}
    names = {
        clip: clip.stem
        if clip.parent == root and clip.is_file()
        else clip.relative_to(root).parts[0]
        for clip in natsorted([*found, *(folders - occupied)])
    }
    people = one_spelling(names.values())
    return {clip: people[name] for clip, name in names.items()}


class Case:
    """`table` has a row for each clip in each of its roles."""

    def __init__(self, gallery: str, asked: Sequence[str] | str, validation: str) -> None:
        asked = [asked] if asked and isinstance(asked, str | os.PathLike) else asked
        self._example = None if gallery or asked else tempfile.TemporaryDirectory()
        if self._example:
            print("No gallery was given, so all clips are synthetic. The stranger is not enrolled.")
            gallery, new, validation = map(
                str, layouts.write_example_clips(Path(self._example.name))
            )
            asked = [new]
        elif not (gallery and asked):
            raise GaitError("Give both a gallery and clips.")
        self.root = from_project(gallery)
        enrolled = find_people(self.root)
        unnamed = dict.fromkeys(
            (clip for path in asked for clip in _clips_in(from_project(path))), ""
        )
        held_out = find_people(from_project(validation)) if validation else {}
        _check_level(self.root, enrolled, {*unnamed, *held_out}, bool(held_out))
        roles = {GALLERY: enrolled, NEW: unnamed, VALIDATION: held_out}
        rows = [(role, *row) for role, people in roles.items() for row in people.items()]
        self.table = pd.DataFrame(rows, columns=["role", "path", "person"])
        self.table["clip"] = [path.name if self._example else str(path) for path in self.table.path]
        inputs = [from_project(path) for path in [gallery, *asked, validation] if path]
        self._short_paths = _shorten_paths(inputs)

    def embed(self, model: Model) -> tuple[pd.DataFrame, ...]:
        """The usable clips of each role, each with its `vector` and a label of its `content`."""
        self.model, table = model, self.table
        self._passages, problems = _read(list(dict.fromkeys(table["path"])), model)
        table["reason"] = [problems.get(path, "") for path in table["path"]]
        vectors = {}
        with progress("Embedding", len(self._passages)) as bar:
            for path, passages in self._passages.items():
                vectors[path] = matching.unit(model.embed_passages(passages))
                bar.update()
        self._check_leakage(model.read_training_signatures())
        table["vector"] = [vectors.get(path) for path in table["path"]]
        self._leave_out_copies()
        usable = table[table["reason"] == ""]
        for role in table["role"].unique():
            if role not in set(usable["role"]):
                clip, reason = table[table["role"] == role].iloc[0][["clip", "reason"]]
                raise GaitError(f"None of the {role} clips is usable. {clip}: {reason}.")
        if usable["content"].nunique() > 2:
            matching.check_features(np.stack(list(vectors.values())), model.name)
        known, asked, held_out = (usable[usable["role"] == r] for r in (GALLERY, NEW, VALIDATION))
        if known["content"].nunique() == 1 and asked["content"].isin(known["content"]).any():
            raise GaitError("The gallery holds nothing but a clip that is to be identified.")
        if not (both := asked[asked["content"].isin(held_out["content"])]).empty:
            raise GaitError(f"{both['clip'].iloc[0]} is in the validation folder too. Remove it.")
        self._tell(known, held_out)
        return known, asked, held_out

    def silhouettes(self, some: pd.DataFrame) -> Figure:
        """Ten frames of each clip, as the model gets them."""
        walks = (self.model.images_of(self._passages[path][0]).held for path in some["path"])
        spread = [w.aligned(np.linspace(0, len(w.frames) - 1, 10).astype(int)) for w in walks]
        rows = {f"clip {n}": [np.hstack(list(row))] for n, row in enumerate(spread, start=1)}
        figure = pictures.grid(rows)
        figure.set_figheight(0.85 * len(rows))
        return figure

    def picture(self, matches: pd.DataFrame) -> Figure:
        """A row of GEIs for each clip: its own, then the nearest of each of its best people."""
        rows = []
        for asked, best in list(matches.groupby("asked", sort=False))[:SHOWN]:
            name = self._remove_directories(best["clip"].iloc[0])[-20:]
            title = f"{name}\n→ {best['answer'].iloc[0]}"
            others = [(f"{m.person}\n{m.cosine:.4f}", m.nearest) for m in best[:5].itertuples()]
            rows.append([(title, asked), *others])
        # One set of axes, since laying out one for each image takes longer than the embedding.
        columns = max(map(len, rows))
        figure, axis = plt.subplots(figsize=(1.5 * columns, 1.9 * len(rows)), layout="none")
        axis.set(position=(0, 0, 1, 1), xlim=(0, columns), ylim=(len(rows), 0))
        axis.set_axis_off()
        for y, row in enumerate(rows):
            for x, (title, clip) in enumerate(row):
                place = (x + 0.02, x + 0.98, y + 0.98, y + 0.22)
                axis.imshow(self._gei(clip), "gray", vmin=0, vmax=255, extent=place, aspect="auto")
                axis.text(x + 0.5, y + 0.2, title, ha="center", va="bottom")
        return figure

    def write(
        self, folder: Path, matches: pd.DataFrame, threshold: float, rates: pd.DataFrame | None
    ) -> None:
        """Write the results to `folder`. Earlier results that differ are kept in `earlier/`."""
        outputs.check_identify_directory(folder)
        table = self.table.assign(status=np.where(self.table["reason"] == "", "ok", SKIPPED))
        new, named = table[table["role"] == NEW], table[table["role"] != NEW]
        why = ""
        if rates is None:
            why = "no threshold, so this may be a stranger"
            matches = matches.assign(answer=UNDECIDED)
        skipped = new[new["status"] == SKIPPED].assign(answer=SKIPPED)
        rows = pd.concat([matches.assign(reason=why), skipped]).astype({"rank": "Int64"})
        rows = rows[["clip", "answer", "rank", "person", "cosine", "reason"]]
        answers = matches.drop_duplicates("asked")["answer"]
        tables = {
            "matches": rows.assign(threshold=threshold, model=self.model.name),
            "gallery": named[["role", "person", "clip", "status", "reason", "in_training"]],
            "rates": describe_rates(rates, answers, VALIDATION in set(table["role"])),
        }
        warnings = tables["rates"]["warning"].astype(str) + " " + self._warn_of_training_subjects()
        tables["rates"]["warning"] = warnings.str.strip()
        if not self._knows_training_subjects:
            tables["gallery"] = tables["gallery"].assign(in_training="")
        with outputs.replace_outputs(folder, outputs.IDENTIFIED) as staging_directory:
            for name, each in tables.items():
                columns = each.columns.intersection(["clip", "reason"])
                shortened = {
                    column: each[column].map(self._remove_directories) for column in columns
                }
                files.write_csv(staging_directory / f"{name}.csv", each.assign(**shortened))
            self.picture(matches).savefig(staging_directory / "matches.png")
        for warning in filter(None, tables["rates"]["warning"].unique()):
            print(warning)

    def _warn_of_training_subjects(self) -> str:
        if not self._knows_training_subjects:
            return (
                "The model holds no evidence of its training subjects. If these rates come from any"
                " of them, they are too low."
            )
        trained_count = self.table["person"][self.table["in_training"]].nunique()
        if not trained_count or VALIDATION in set(self.table["role"]):
            return ""
        return (
            f"The model was trained on {trained_count} of the enrolled people, so these rates are"
            " too low for anyone else. Give validation clips of other people."
        )

    def _remove_directories(self, text: str) -> str:
        """Return `text` with each path starting at the name of the input that it lies in."""
        pattern = "|".join(map(re.escape, sorted(self._short_paths, key=len, reverse=True)))
        return re.sub(pattern, lambda match: self._short_paths[match[0]], text)

    def _gei(self, row: int) -> np.ndarray:
        images = self.model.images_of(self._passages[self.table["path"][row]][0])
        return images.example("gei", images.key, 128)

    def _check_leakage(self, training: list[Signature] | None) -> None:
        """Label each clip's `content`, and find the people whom the model was trained on."""
        table = self.table
        paths = [path for path, passages in self._passages.items() for _ in passages]
        signatures = [p.compute_signature() for each in self._passages.values() for p in each]
        clip_indices, unique_paths = pd.factorize(pd.Series(paths))
        matches = [
            leakage.Match(clip_indices[match.query], clip_indices[match.reference], match.is_copy)
            for match in leakage.find_matches(signatures)
        ]
        labels = leakage.group_copies(len(unique_paths), matches)
        table["content"] = table["path"].map(dict(zip(unique_paths, labels, strict=True)))
        named = table[table["role"] != NEW]
        people = dict(zip(named["path"], named["person"], strict=True))
        subjects = [people.get(path, "") for path in paths]
        leaked = set(leakage.find_leaked_subjects(subjects, signatures, training or [])) - {""}
        table["in_training"] = table["person"].isin(leaked)
        self._knows_training_subjects = training is not None
        is_skipped = table["in_training"] & (table["role"] == VALIDATION)
        table.loc[is_skipped, "reason"] = "the model was trained on this person"

    def _leave_out_copies(self) -> None:
        """A copy would pass for a second recording that matches perfectly."""
        named = self.table[(self.table["role"] != NEW) & (self.table["reason"] == "")]
        for _, same in named.groupby("content"):
            if same["person"].nunique() > 1:
                both = " and ".join(same.drop_duplicates("person")["clip"])
                raise GaitError(f"{both} show one recording under different names. Remove one.")
            self.table.loc[same.index[1:], "reason"] = f"a copy of {same['clip'].iloc[0]}"

    def _tell(self, known: pd.DataFrame, held_out: pd.DataFrame) -> None:
        for row in self.table[self.table["reason"] != ""].itertuples():
            print(f"Skipped {row.clip}: {row.reason}.")
        counts = known["person"].value_counts(sort=False)
        listed = ", ".join(f"{person} ({count})" for person, count in counts.items())
        print(f"Enrolled {len(counts)} people, with their numbers of clips: {listed}.")
        given = self.table[self.table["role"] == GALLERY]
        meant = given[[p.parent != self.root or clips.is_clip(p) for p in given["path"]]]
        if lost := natsorted(set(meant["person"]) - set(counts.index)):
            print(f"NOT ENROLLED, since no clip of theirs is usable: {', '.join(lost)}.")
        if shared := natsorted(set(held_out["person"]) & set(counts.index)):
            print(f"Taken to be the enrolled people of those names: {', '.join(shared)}.")
        if mixed := _astray(known, self.root):
            print(
                f"WARNING: many clips of {', '.join(mixed)} are nearer to others than to the rest"
                f" of their own folder. If {self.root / mixed[0]} holds several people, the gallery"
                " was given one level too high."
            )


def verdict(threshold: float, rates: pd.DataFrame | None, trials: pd.DataFrame) -> str:
    if rates is None:
        return (
            "No threshold: that takes two or more people with two clips each, in the gallery or in"
            " a validation folder.\nSo each answer is undecided: the nearest person"
            " of a stranger is somebody too."
        )
    people, repeated = (some["person"].nunique() for some in (trials, trials.query("repeats > 0")))
    lines = [
        f"Threshold: cosine {threshold:.4f}, from {len(trials)} clips of {people} people, of whom"
        f" {repeated} have several.",
        *(
            f"It {error} {rate:.1f}% of the time (95% interval {low:.1f}% to {high:.1f}%)."
            for error, rate, low, high in rates.itertuples()
        ),
        "That is for clips filmed like those. Other clothes or angles are rejected more often.",
    ]
    return "\n".join(lines)


def describe_rates(
    rates: pd.DataFrame | None, answers: pd.Series, is_validated: bool
) -> pd.DataFrame:
    """Return the rows of `rates.csv`: each rate, its scope, and whether `answers` contradict it."""
    table = pd.DataFrame(rates, columns=["rate", "ci_low", "ci_high"]).reset_index(names="error")
    scope = "clips that differ from the gallery no more than one person's gallery clips differ"
    if is_validated:
        scope = "clips that are filmed like the validation clips"
    unknown_count = int((answers == UNKNOWN).sum())
    table = table.assign(
        holds_for=scope, new_clips=len(answers), unknown_clips=unknown_count, warning=""
    )
    for index in table.index[table["error"].str.startswith("rejects")] if len(table) else []:
        # The most clips that would be rejected 19 times in 20, at the interval's upper bound.
        expected_count = binom.ppf(0.95, len(answers), table.loc[index, "ci_high"] / 100)
        if unknown_count > min(expected_count, MOSTLY_UNKNOWN * len(answers)):
            table.loc[index, "warning"] = (
                f"{unknown_count} of {len(answers)} new clips are unknown. Unless they show"
                " strangers, they contradict the rejection rate, which does not hold for them. Go"
                " by the ranks, or give validation clips of enrolled people, filmed like these."
            )
    return table


def _shorten_paths(paths: Sequence[Path]) -> dict[str, str]:
    """Map each of `paths` to its name, with as few parent directories as make it unique."""
    unique_paths = set(paths)
    short_paths = {}
    for length in range(max(len(path.parts) for path in unique_paths), 0, -1):
        counts = Counter(path.parts[-length:] for path in unique_paths)
        for path in unique_paths:
            if counts[path.parts[-length:]] == 1:
                short_paths[str(path)] = str(Path(*path.parts[-length:]))
    return short_paths


def _clips_in(path: Path) -> list[Path]:
    if not any(map(clips.is_clip, found := clips.find(path))):
        raise GaitError(f"{path} holds no video, no array, no GEI and no folder of masks.")
    return found


def _check_level(root: Path, enrolled: dict[Path, str], others: set[Path], validated: bool) -> None:
    """Refuse a gallery whose folders cannot be people."""
    people = {clip: person for clip, person in enrolled.items() if clips.is_clip(clip)}
    places = [clip.relative_to(root).parts for clip in people]
    names, nested = set(people.values()), len({parts[:2] for parts in places if parts[2:]}) > 1
    advice = "Give the folder that holds a folder for each person."
    if len(names) == 1 and (nested or not validated):
        raise GaitError(
            f"{root} would enrol one person, {min(names)}. Is it one level too high? {advice}"
        )
    kept_apart = {person for clip, person in people.items() if clip not in others}
    if nested and kept_apart and (mixed_up := names - kept_apart):
        raise GaitError(
            f"{root} would enrol {min(mixed_up)} as a person, whose clips are all given as new or"
            f" for validation. Is it one level too high? {advice}"
        )
    if answers := [name for name in names if name.lower() in (UNKNOWN, SKIPPED, UNDECIDED)]:
        raise GaitError(f"{root} would enrol {answers[0]} as a person. Rename it, or move it out.")


def _astray(known: pd.DataFrame, root: Path) -> list[str]:
    """People whose sub-folders do not find each other, as when each of those is a person."""
    homes = pd.Series([path.relative_to(root).parts[:2] for path in known["path"]])
    folders = pd.factorize(homes)[0]
    vectors, people = np.stack(known["vector"]), known["person"].to_numpy()
    nearest = np.where(folders[:, None] == folders, -1, vectors @ vectors.T).argmax(axis=1)
    each = pd.DataFrame({"astray": people[nearest] != people, "folder": folders}).groupby(people)
    doubtful = (each["astray"].mean() > ASTRAY) & (each["folder"].nunique() > 2)
    return natsorted(doubtful.index[doubtful])


def _read(
    paths: list[Path], model: Model
) -> tuple[dict[Path, list[clips.Passage]], dict[Path, str]]:
    """The usable passes of each clip, turned the model's way, and why the others have none."""
    jobs = [(some, model.frame_heights) for some in in_pieces(paths, 20)]
    read = [clip for some in in_parallel(_read_job, jobs, "Reading clips") for clip in some]
    walks = [path for path, (first, *_) in zip(paths, read, strict=True) if first.seen[1:]]
    usable, problems = {}, {}
    for path, passages in zip(paths, read, strict=True):
        if sound := [passage for passage in passages if not passage.problem]:
            if sound[0].is_gei and model.needs_frames:
                problems[path] = "a GEI, but the model needs frames"
                continue
            if sound[0].is_gei and _is_of_a_walk(path, walks):
                problems[path] = "the walk beside this GEI is used instead"
                continue
            if model.manifest.flow_source == "video" and not sound[0].video:
                problems[path] = "masks alone, but the model needs flow from video"
                continue
            usable[path] = sound
            for passage in (passage for passage in passages if passage.problem):
                print(f"Skipped a pass in {path}: {passage.problem}.")
        else:
            problems[path] = passages[0].problem
    clips.turn_one_way(
        [p for passages in usable.values() for p in passages], model.manifest.heading
    )
    return usable, problems


def _is_of_a_walk(gei: Path, walks: list[Path]) -> bool:
    """As `a_gei.png` beside `a/` is. It would pass for a second recording."""
    name = gei.stem.lower().replace("gei", "").strip("_-. ")
    return any(walk.parent == gei.parent and name in ("", walk.stem.lower()) for walk in walks)


def _read_job(paths: list[Path], frame_heights: set[int]) -> list[list[clips.Passage]]:
    """Frames of one of the model's `frame_heights` are taken to be aligned."""
    return [
        clip.read_passages(own=True, is_aligned=clip.has_frame_height(frame_heights) or None)
        for clip in map(clips.Clip, paths)
    ]
