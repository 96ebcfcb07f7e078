"""Find every sequence of a data set, store its silhouettes, and say why any is skipped."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path

import pandas as pd
from joblib import cpu_count
from natsort import natsorted

from gaitlib import GaitError, files
from gaitlib.config.datasets import Dataset
from gaitlib.config.keys import KEY, NAMED, Key, in_order, one_spelling, typed_keys
from gaitlib.config.settings import SYNTHETIC_MARKER
from gaitlib.data import archives, decoding, duplicates, footage, screening, store, suggesting
from gaitlib.data.placing import Matcher, fitted_too_deep
from gaitlib.data.scanning import Found, scan, scan_video
from gaitlib.data.silhouettes import MIN_FRAMES
from gaitlib.files import CACHE_KEY
from gaitlib.processes import in_parallel

COLUMNS = [*KEY, "path", "frames", "has_video", "status", "reason", "dropped_frames", "turned"]
COLUMNS += ["checksum"]
KINDS = {"masks": "masks", "pickle": "aligned arrays", "gei": "GEIs"}  # the richest first
RESPELT = "one person, spelt in several ways"
COUNTED = "the pattern has no {take}, so takes are numbered in the order of their paths"


def build(
    folder: Path,
    root: Path,
    videos: Path | None,
    dataset: Dataset,
    heading: int = 0,
    checks_duplicates: bool = True,
) -> None:
    """Fill `folder` with a store of silhouettes, `sequences.csv` and `source.json`.

    With a `heading`, own data is turned to walk that way. Without `checks_duplicates`, it gives
    the sequences that version 0.1 used.
    """
    clips = footage.find_videos(videos, dataset) if videos else {}
    everything, walkers = _everything(folder, root, dataset)

    def is_own(found: Found) -> bool:
        """The masks of benchmarks, and of the walkers that stand in for them, stay as they are."""
        published = dataset.standard_preprocessing or found.path.startswith(walkers)
        return bool(found.clip) or not published

    kind = _richest_kind(everything)
    if not kind:
        raise suggesting.nothing_fits(everything, root, dataset)
    if videos and kind != "masks":
        raise GaitError(
            f"Videos are paired with silhouettes by frame number, and {root} holds only"
            f" {KINDS[kind]}."
        )
    _settle_keys(everything, kind, respell=not dataset.standard_preprocessing)
    sequences = [found for found in everything if found.kind == kind]
    walks = [f for f in sequences if len(f.frames) >= MIN_FRAMES and not f.problem]
    screening.screen(list(filter(is_own, walks)), folder)
    screening.name_odd([found for found in walks if not is_own(found)], folder)
    usable = _usable(sequences)
    if checks_duplicates:
        usable = duplicates.skip_copies(usable, folder, dataset, any(map(is_own, usable.values())))
        duplicates.check_subject_directories([found for found in usable.values() if is_own(found)])
    views = defaultdict(list)
    for key, found in usable.items():
        if is_own(found) and kind != "gei":
            views[key.view].append(found)
    screening.turn_one_way(views.values(), folder, heading)

    films, notes = footage.pair(usable, clips, [f for f in everything if f.kind == "rgb"])
    if videos and not films:
        raise GaitError(f"No readable video in {videos} belongs to a sequence in {root}.")
    for found in usable.values() if films else ():
        found.notes.insert(0, notes[found.path])
    others = [found for found in everything if found.kind != kind]
    paired = [clips[key.compared] for key in usable if clips and key.compared in clips]
    serving = set(map(os.path.realpath, [*paired, *(film.path for film in films.values())]))
    left_over = natsorted(_left_over(others, kind, dataset, clips, serving), key=attrgetter("path"))
    place = {key: n for n, key in enumerate(in_order({f.key for f in sequences if f.key}))}
    sequences.sort(key=lambda found: place[found.key or Key("")])
    files.write_csv(folder / "sequences.csv", _table(sequences + left_over, root, films))
    store.write_index(folder, {key: usable[key].frames for key in place if key in usable})
    flow_source = "video" if films else "none" if kind == "gei" else "silhouettes"
    own_data = all(map(is_own, usable.values()))
    source = {"kind": kind, "flow_source": flow_source, "own_data": own_data}
    # None without any marker. One beside real data must not label that as synthetic.
    is_synthetic = all(f.path.startswith(walkers) for f in usable.values()) if walkers else None
    files.write_json(folder / "source.json", source | {"is_marked_synthetic": is_synthetic})
    footage.save(folder, films, videos or root)


def summary(table: pd.DataFrame) -> str:
    """A few lines for the terminal, however many sequences are odd."""
    ok = table[table.status == "ok"]
    lines = [
        f"{len(ok):,} usable sequences of {ok.subject.nunique()} subjects, with {ok.frames.sum():,}"
        " frames."
    ]
    skipped = table[table.status == "skipped"].reason.str.split("[;:]", regex=True).str[0]
    lines += [f"{count:,} skipped: {reason}." for reason, count in skipped.value_counts().items()]
    if dropped := table.dropped_frames.sum():
        lines.append(f"{dropped:,} frames dropped as blank, unreadable or stray.")
    if turned := ok.turned.sum():
        lines.append(f"{turned:,} sequences were mirrored, so that all in a view walk one way.")
    if odd := ok.reason.str.contains(screening.ODD).sum():
        lines.append(f"{odd:,} sequences have {screening.ODD}.")
    if counted := ok.reason.str.contains(COUNTED, regex=False).sum():
        lines.append(f"For {counted:,} sequences {COUNTED}.")
    if merged := ok.subject[ok.reason.str.contains(duplicates.MERGED)].unique().tolist():
        lines.append(f"{len(merged)} subjects are {duplicates.MERGED} ({_some(merged)}).")
    if respelt := ok.subject[ok.reason.str.contains(RESPELT)].unique().tolist():
        lines.append(f"{len(respelt)} subjects are spelt in several ways ({_some(respelt)}).")
    if ok.has_video.any() and not ok.has_video.all():
        lines.append(
            f"{(~ok.has_video).sum():,} usable sequences have no readable video, and so no flow."
        )
    return "\n".join([*lines, "sequences.csv gives each reason."] if lines[1:] else lines)


def _everything(folder: Path, root: Path, dataset: Dataset) -> tuple[list[Found], tuple[str, ...]]:
    """All that lies under `root`, and the folders that hold synthetic walkers."""
    bundles = archives.bundles(root, cpu_count())
    paths = [
        f"{archive}/{path}" if archive else path
        for archive, some in bundles
        for path in some or [""]
        if not path or path.lower().endswith(decoding.READ)
    ]
    roots = archives.top(root), os.path.commonprefix(paths).rpartition("/")[0]
    for by_folder in (False, True):
        matcher = Matcher(dataset, *roots, by_folder)
        jobs = [(bundle, dataset, folder, n, matcher) for n, bundle in enumerate(bundles)]
        everything = [f for batch in in_parallel(scan, jobs, "Reading frames") for f in batch]
        if not fitted_too_deep([(f.key, f.rival) for f in everything if f.key and f.rival]):
            break
        for shard in folder.glob("*.bin"):
            shard.unlink()
    named = [found for found in everything if found.kind == "video" and not found.problem]
    # A benchmark's own GEIs compare with published scores. Other images may be mere thumbnails.
    better = KINDS if dataset.standard_preprocessing else ("masks", "pickle")
    if named and not any(len(found.frames) and found.kind in better for found in everything):
        films = [(found, dataset, folder, n) for n, found in enumerate(named, len(jobs))]
        everything = [found for found in everything if found.kind != "video" or found.problem]
        everything += [f for some in in_parallel(scan_video, films, "Segmenting") for f in some]
    forms = {(found.kind, found.form) for found in everything if len(found.frames)}
    if ("pickle", "array") in forms and not forms & {("masks", "images"), ("masks", "clip")}:
        for found in everything:  # an array that still needs aligning must not displace the rest
            found.kind = "pickle" if (found.kind, found.form) == ("masks", "array") else found.kind

    markers = [found.path for found in everything if found.path.endswith(f"/{SYNTHETIC_MARKER}")]
    walkers = tuple(path.removesuffix(SYNTHETIC_MARKER) for path in markers)
    markers += [place + CACHE_KEY for place in walkers]  # where a run filmed them itself
    # A folder is empty only if nothing at all lies in it.
    holders = {found.path for found in everything if found.files or found.problem}
    holders.update(above for found in everything for above in _parents(found.path))
    kept = (f for f in everything if f.files or f.problem or f.path not in holders)
    return sorted((f for f in kept if f.path not in markers), key=attrgetter("path")), walkers


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _richest_kind(everything: list[Found]) -> str:
    """Masks if there are any, otherwise aligned arrays, otherwise ready-made GEIs."""
    for kind in KINDS:
        if any(found.kind == kind and len(found.frames) for found in everything):
            return kind
    return next((str(f.kind) for f in everything if f.kind in KINDS and f.files), "")


def _settle_keys(everything: list[Found], kind: str, respell: bool) -> None:
    """Give each person one name, and the takes and the views one type."""
    keys = [f.key for f in everything if f.key and f.kind == kind and len(f.frames)]
    for at in map(KEY.index, NAMED):
        # Among numbers, names that no two people share are strays, such as `090 copy`.
        names = {(key[at], key.subject) for key in keys if not str(key[at]).isdecimal()}
        numbers = sum(str(key[at]).isdecimal() for key in keys)
        if 2 * numbers > len(keys) and len(names) == len({name for name, _ in names}):
            for found in everything:
                if found.key and not str(found.key[at]).isdecimal():
                    found.kind = found.key = None
    keyed = [found for found in everything if found.key]
    columns = list(zip(*typed_keys(found.key for found in keyed if found.key), strict=True))
    for at, column in enumerate(columns[: 4 if respell else 2]):  # a benchmark's ids may need case
        if isinstance(column[0], str):
            columns[at] = tuple(map(one_spelling(set(column)).get, column))
    for found, key in zip(keyed, map(Key, *columns, strict=True), strict=True) if keyed else ():
        if found.key and found.key.subject != key.subject:
            found.notes.append(f"{RESPELT}: {found.key.subject} is {key.subject}")
        found.key = key


def _usable(sequences: list[Found]) -> dict[Key, Found]:
    """Each of the others is given its problem."""
    occupied = {found.subject_folder for found in sequences if found.files}
    misplaced = {home for home in occupied if not occupied.isdisjoint(_parents(home))}
    by_key = defaultdict(list)
    for found in sequences:
        if found.problem:
            continue
        if not found.files:
            found.problem = "empty folder"
        elif found.kind == "gei" and not len(found.frames):
            found.problem = "no usable image"
        elif found.kind != "gei" and len(found.frames) < MIN_FRAMES:
            found.problem = f"fewer than {MIN_FRAMES} usable frames"
        elif found.subject_folder in misplaced:
            found.problem = "misplaced inside a subject's folder that has sequences of its own"
        else:
            by_key[found.key].append(found)
    for twins in (twins for twins in by_key.values() if twins[1:]):
        _settle_twins(twins)
    _number_takes([found for found in sequences if not (found.has_take or found.problem)])
    usable = {found.key: found for found in sequences if found.key and not found.problem}
    if not usable:
        first = next((found for found in sequences if found.files), sequences[0])
        raise GaitError(
            f"None of the {len(sequences)} sequences is usable. {first.path}: {_reason(first)}."
        )
    return usable


def _settle_twins(twins: list[Found]) -> None:
    """Sequences with one key must be forms of one recording, or else takes yet to be numbered."""
    twins.sort(key=lambda found: (found.in_archive, found.form == "array"))
    first = twins[0]
    seen: dict[str, Found] = {}
    for found in twins:
        same = seen.setdefault(store.content_digest([found.frames]), found)
        if found.in_archive and same is not found:
            found.problem = "an archived copy of another sequence"
        elif found.form == "array" and first.form != "array":
            found.problem = "the same sequence is also there as images or as a video"
        elif same is not found and not found.has_take:  # as another take, it would match itself
            found.problem = f"a copy of another recording: {same.path.rpartition('/')[2]}"
        elif found is not first and found.has_take:
            raise GaitError(
                f"Two usable sequences have the key {found.key}: {first.path} and {found.path}."
                " Remove or rename one, or set a pattern that tells them apart. Case and leading"
                " zeros do not tell two people apart."
            )


def _number_takes(sequences: list[Found]) -> None:
    """The passes of one video share a take."""
    recordings: dict[tuple, dict[str, list[Found]]] = defaultdict(lambda: defaultdict(list))
    for found in sequences:
        assert found.key
        scene = (found.key.scene - 1) // 1000 + 1 if found.clip else found.key.scene
        recordings[*found.key[:4], scene][found.clip or found.path].append(found)
    for by_path in (by_path for by_path in recordings.values() if len(by_path) > 1):
        for take, path in enumerate(natsorted(by_path), 1):
            for found in by_path[path]:
                assert found.key
                found.key = found.key._replace(take=type(found.key.take)(take))
                found.notes.append(COUNTED)


def _left_over(
    others: list[Found], kind: str, dataset: Dataset, clips: Mapping[Key, Path], serving: set[str]
) -> Iterator[Found]:
    """Whatever is no sequence and serves none, each with its problem."""
    offered = set(map(os.path.realpath, clips.values()))
    for found in others:
        is_footage = found.kind in ("video", "rgb")
        if is_footage and os.path.realpath(found.path) in serving:
            continue
        if found.problem:
            pass
        elif not found.files:
            found.problem = "empty folder" if found.key else "holds no data"
        elif not found.key:
            found.problem = f"does not fit the layout {suggesting.expected(found, dataset)}"
        elif not is_footage:
            found.problem = f"the data's {KINDS[kind]} are used instead"
        elif found.kind == "rgb" and found.in_archive:
            found.problem = f"RGB frames in an archive, {archives.UNPACK}"
        elif found.kind == "rgb" or os.path.realpath(found.path) in offered:
            found.problem = "footage that pairs with no usable masks"
        else:
            found.problem = f"the data's {KINDS[kind]} are used, and flow reads only --videos"
        yield found


def _table(rows: list[Found], root: Path, films: Mapping[Key, footage.Film]) -> pd.DataFrame:
    start = (root if root.is_dir() else root.parent).as_posix()
    return pd.DataFrame(
        [
            (
                *(found.key or [None] * len(KEY)),
                _printable(found.path.removeprefix(start).lstrip("/") or "."),
                len(found.frames),
                not found.problem and found.key in films,
                "skipped" if found.problem else "ok",
                _printable(_reason(found)),
                sum(map(len, found.dropped.values())),
                found.mirrored,
                found.checksum,
            )
            for found in rows
        ],
        columns=COLUMNS,
        dtype=object,  # or gaps would make floats of the numbers
    )


def _reason(found: Found) -> str:
    dropped = [f"{len(names)} {why} ({_some(names)})" for why, names in found.dropped.items()]
    return "; ".join(filter(None, [found.problem, *found.notes, *dropped]))


def _some(names: Iterable[str]) -> str:
    names = natsorted(names)
    return ", ".join([*names[:3], "..."] if names[3:] else names)


def _printable(text: str) -> str:
    return text if text.isascii() else os.fsencode(text).decode(errors="replace")
