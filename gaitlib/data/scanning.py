"""Read one bundle of raw files: recognise its sequences, and store the body from each frame."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from os.path import splitext
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from gaitlib import GaitError
from gaitlib.config.datasets import Dataset
from gaitlib.config.keys import Key
from gaitlib.config.patterns import Kind, Match
from gaitlib.data import aligned, archives, decoding, segmentation, silhouettes, store
from gaitlib.data.archives import File
from gaitlib.data.placing import Matcher
from gaitlib.data.silhouettes import MIN_FRAMES

DIGITS = re.compile(r"(\.?) *(\d{1,18})")
UNREADABLE = "unreadable"
MAX_NAMED = 20  # unread files of one type in a folder; more share a row
# Of several arrays in a folder, those with the earliest of these in their names are the masks.
PREFERRED = [re.compile(word, re.I) for word in ("(?<!un)align", "(?<![a-z])(sil|mask|seg)", "")]
NOTHING, NO_FRAMES = np.zeros(0), np.zeros(0, store.FRAME)

Row = tuple | str  # a FRAME row, or why a frame has none


@dataclass(slots=True)
class Found:
    """A folder of frames, an array, a GEI, a video or a pass in one. No key: it fits no layout.

    Files that cannot be read have no kind, and a problem.
    """

    path: str
    kind: Kind | None = None
    key: Key | None = None
    subject_folder: str = ""
    rival: str = ""  # see Match
    prefix: str = ""  # the part of the path that the pattern does not describe
    checksum: str = ""  # of a usable sequence's frames, before any mirroring
    has_take: bool = True  # otherwise a person's recordings are numbered
    form: Literal["images", "array", "clip"] = "images"
    files: int = 0
    frames: np.ndarray = field(default_factory=lambda: NO_FRAMES)
    dropped: dict[str, list[str]] = field(default_factory=dict)  # why: files
    names: list[str] = field(default_factory=list)  # of the images in a folder that is not read
    in_archive: bool = False
    clip: str = ""  # the video that a pass was segmented from
    colours: np.ndarray = field(default_factory=lambda: NOTHING)  # of a pass's clothes
    shape: np.ndarray = field(default_factory=lambda: NOTHING)  # see direction.lopsidedness
    tread: int = 0  # see direction.by_the_feet
    mirrored: bool = False  # it was turned round
    problem: str = ""  # why it cannot be used
    notes: list[str] = field(default_factory=list)


def _found(path: str, kind: Kind, match: Match | None, files: int = 1) -> Found:
    if not match:
        return Found(path, files=files)
    found = Found(path, kind, match.key, match.subject_folder, match.rival, files=files)
    found.prefix = path[: match.start]
    found.has_take = "take" in match.fields
    return found


def scan(
    bundle: archives.Bundle, dataset: Dataset, folder: Path, shard_number: int, matcher: Matcher
) -> list[Found]:
    with store.Shard(folder, shard_number) as shard:
        scanner = Scanner(dataset, shard, matcher)
        for parent, files in archives.folders(bundle, decoding.IMAGES + decoding.ARRAYS):
            scanner.take(parent, files)
        everything = scanner.finish(bool(bundle.archive))
    for found in everything:
        found.in_archive = bool(bundle.archive)
    return everything


class Scanner:
    """Takes a folder at a time. An archive may hand one over in several parts."""

    def __init__(self, dataset: Dataset, shard: store.Shard, matcher: Matcher) -> None:
        self.matcher, self.shard = matcher, shard
        self.published, self.keeps_images = dataset.standard_preprocessing, dataset.aligned_images
        self.singles: list[Found] = []
        self.folders: dict[str, Found] = {}
        self.rows: dict[str, dict[str, Row]] = defaultdict(dict)  # by sequence and file name
        self.videos: dict[str, list[str]] = defaultdict(list)  # by folder
        self.unread: dict[tuple[str, str], list[str]] = defaultdict(list)  # by folder and reason

    def take(self, parent: str, files: list[File]) -> None:
        images: list[File] = []
        arrays: list[File] = []
        for file in files:
            if file.extension in decoding.VIDEOS:
                self.videos[parent].append(file.path)
            elif file.extension in decoding.ARRAYS:
                arrays.append(file)
            elif file.extension in decoding.IMAGES:
                may_move = file.extension in decoding.STACKS or len(files) < MIN_FRAMES
                (arrays if may_move and decoding.is_stack(file.read()) else images).append(file)
            else:
                self.unread[parent, archives.why_unread(file.path)].append(file.path)
        if len(arrays) >= MIN_FRAMES and are_images(arrays):
            images, arrays = images + arrays, []
        if not files:
            self._folder(parent, self.matcher.folder(parent))
        if images:
            self._take_images(parent, images)
        if arrays:
            self._take_arrays(parent, arrays)

    def finish(self, in_archive: bool) -> list[Found]:
        for (parent, why), paths in self.unread.items():
            key = (match := self.matcher.folder(parent)) and match.key
            if len(paths) > MAX_NAMED:
                self.singles.append(Found(parent, key=key, problem=f"{why}: {len(paths)} files"))
            else:
                self.singles += [Found(path, key=key, problem=why) for path in paths]
        for parent, clips in self.videos.items():
            self.singles += self._videos(parent, sorted(clips), in_archive)
        for path, rows in self.rows.items():
            _collect(self.folders[path], rows, frame_numbers(list(rows)))
        return [*self.folders.values(), *self.singles]

    def _folder(self, path: str, match: Match | None) -> Found:
        if path not in self.folders:
            self.folders[path] = _found(path, match.kind if match else "masks", match, files=0)
        return self.folders[path]

    def _take_images(self, parent: str, images: list[File]) -> None:
        home, touched = self.matcher.folder(parent), set()
        if self.keeps_images and home and home.kind == "masks":
            found = self._folder(parent, home)
            if len(found.frames):
                raise GaitError(f"The files of {parent} lie apart in their archive. Unpack it.")
            if not found.files and len(images) >= MIN_FRAMES and self._keep_aligned(found, images):
                return
        for file, kind, path, match in self.matcher.images(parent, home, images):
            if kind == "gei":
                sure = bool(match and match.kind == "gei")  # the data set's own layout says so
                found = _found(path, kind, match)
                self.singles.append(self._gei(found, decoding.picture(file), sure))
                continue
            found = self._folder(path, match)
            found.files += 1
            if found.kind == "masks":
                self.rows[path][file.name] = self._body(decoding.picture(file, grey=False))
                touched.add(path)
            else:
                found.names.append(file.name)
        for path in touched:  # now, and not after hours of reading the wrong data
            _refuse_other_pictures(self.folders[path], self.rows[path])

    def _take_arrays(self, parent: str, arrays: list[File]) -> None:
        matches = self.matcher.whole_files(parent, [file.path for file in arrays], "pickle")
        recordings: dict[Key, list[tuple[File, Match]]] = defaultdict(list)
        for file, match in zip(arrays, matches, strict=True):
            if match:
                recordings[match.key].append((file, match))
            else:
                self.singles.append(Found(file.path, form="array", files=1))
        for key, rivals in recordings.items():
            word = next(w for w in PREFERRED if any(w.search(file.name) for file, _ in rivals))
            for file, match in rivals:
                if word.search(file.name):
                    self.singles.append(self._array(_found(file.path, "pickle", match), file))
                else:
                    why = "the array of masks beside it is used instead"
                    self.singles.append(Found(file.path, key=key, problem=why))

    def _array(self, found: Found, file: File) -> Found:
        found.form = "array"
        try:
            frames = decoding.read_array(file)
        except decoding.ArrayError as error:
            found.kind = None
            found.problem = str(error)
            return found
        if frames.ndim == 2:
            found.kind = "gei"
            return self._gei(found, frames)
        if ready := aligned.recognised(frames, self.published):
            found.frames = self.shard.add_aligned(*ready)
            if len(found.frames) < len(frames):
                blank = np.setdiff1d(np.arange(1, len(frames) + 1), found.frames["number"])
                found.dropped[silhouettes.BLANK] = [f"frame {number}" for number in blank]
        else:
            self._masks(found, frames)
        return found

    def _masks(self, found: Found, frames: Iterable[np.ndarray]) -> Found:
        """Those of one file."""
        rows = {f"frame {number}": self._body(frame) for number, frame in enumerate(frames, 1)}
        found.kind, found.form = "masks", "array"
        if fault := other_pictures(rows.values()):
            found.problem = f"most frames are each {fault}"
        _collect(found, rows, {name: number for number, name in enumerate(rows, 1)})
        return found

    def _keep_aligned(self, found: Found, images: list[File]) -> bool:
        """Store a folder of frames as one array, if they are aligned and of one size."""
        numbers, by_name = (
            frame_numbers([file.name for file in images]),
            {f.name: f for f in images},
        )
        names = sorted(numbers, key=numbers.__getitem__)
        frames = [decoding.picture(by_name[name]) for name in names]
        shapes = {None if frame is None else frame.shape for frame in frames}
        if len(shapes) != 1 or None in shapes:
            return False
        if not (ready := aligned.recognised(np.array(frames), self.published)):
            return False
        shown = [names[place - 1] for place in ready[1]]
        found.frames = self.shard.add_aligned(ready[0], np.array([numbers[n] for n in shown]))
        found.files = len(images)
        if others := by_name.keys() - shown:
            found.dropped["blank, or not named like a frame"] = list(others)
        return True

    def _body(self, image: np.ndarray | None) -> Row:
        if image is None:
            return UNREADABLE
        body = silhouettes.find_body(image, labels=not self.published)
        if isinstance(body, str):
            return body
        return self.shard.add(body.pixels, store.BITS, (body.top, body.left), image.shape)

    def _gei(self, found: Found, image: np.ndarray | None, sure: bool = False) -> Found:
        if image is None or cv2.countNonZero(image) < silhouettes.MIN_PIXELS:
            why = UNREADABLE if image is None else silhouettes.BLANK
            found.dropped[why] = [found.path.rpartition("/")[2]]
        elif not sure and (fault := silhouettes.why_no_gei(image)):
            found.problem = fault
        else:
            found.frames = np.array([self.shard.add(image, channels=1)], store.FRAME)
        return found

    def _videos(self, parent: str, clips: list[str], in_archive: bool) -> Iterator[Found]:
        """Those named by their file wait, since they may be meant for flow alone."""
        home, passes = self.matcher.folder(parent), 0
        has_masks = parent in self.folders and self.folders[parent].files >= MIN_FRAMES
        for clip, match in zip(
            clips, self.matcher.whole_files(parent, clips, "video"), strict=True
        ):
            found = _found(clip, "video", match)
            found.form = "clip"
            if has_masks and match == home:
                found.problem = "the masks beside this video are used instead"
            if not match or match != home or has_masks:
                yield found
            elif in_archive:
                yield replace(found, kind="masks", problem=archives.PACKED_VIDEO)
            else:
                # The clips in the folder of one take, or of one condition, are its scenes.
                shared = bool(match.fields & {"take", "condition"})
                for each in self.clip(replace(found, has_take=shared), passes if shared else 0):
                    passes += bool(len(each.frames))
                    yield each

    def clip(self, found: Found, earlier: int = 0) -> Iterator[Found]:
        """Each pass is a sequence, numbered in `scene`. They share a take: one side of a match."""
        assert found.key
        key, path = found.key, found.path
        found.kind, first = "masks", 1000 * (key.scene - 1) + earlier
        if segmentation.shows_masks(path):
            found.key = key._replace(scene=first + 1)
            yield self._masks(found, segmentation.masks_in(path))
            return
        scene, number = segmentation.survey(path), 0
        for sightings, colours, problem in (
            () if scene.problem else segmentation.passes(path, scene)
        ):
            number += 1
            rows = [
                self.shard.add(pixels, store.BITS, (top, left), scene.background.shape, n)
                for n, (pixels, top, left) in sightings
            ]
            yield replace(
                found,
                path=f"{path} pass {number}",
                key=key._replace(scene=first + number),
                frames=np.array(rows, store.FRAME),
                clip=path,
                colours=colours,
                problem=problem,
                dropped={},
                notes=[],
            )
        if not number:
            unseen = segmentation.FAINT if scene.faint else segmentation.NOBODY
            yield replace(found, problem=scene.problem or unseen)


def scan_video(found: Found, dataset: Dataset, folder: Path, shard_number: int) -> list[Found]:
    """One that `scan` left for later."""
    if found.in_archive:
        return [replace(found, kind="masks", problem=archives.PACKED_VIDEO)]
    with store.Shard(folder, shard_number) as shard:
        return list(Scanner(dataset, shard, Matcher(dataset)).clip(found))


def frame_numbers(names: list[str]) -> dict[str, int]:
    """The number in each file name. Names unlike the rest, such as `057 copy.png`, get none.

    Names that tell the time, such as `12.040` or `10-15-20_07`, are counted from 1.
    """
    stems = {name: splitext(name)[0].lower() for name in sorted(names)}
    shapes = {name: DIGITS.sub("/", stem) for name, stem in stems.items()}
    usual = Counter(shape for shape in shapes.values() if "/" in shape).most_common(1)
    parts = {
        name: DIGITS.findall(stems[name]) for name in stems if usual and shapes[name] == usual[0][0]
    }
    values = {name: [int(digits) for _, digits in each] for name, each in parts.items()}
    counts = [len(set(column)) for column in zip(*values.values(), strict=True)]
    at = max(reversed(range(len(counts))), key=counts.__getitem__, default=0)
    numbers = {name: each[at] for name, each in values.items()}
    counter = numbers.values()
    if not counter or counts[at] == len(counter) == max(counter) - min(counter) + 1:
        return numbers
    times = {name: [float(f"0{dot}{n}") for dot, n in each] for name, each in parts.items()}
    in_time = sorted(parts, key=times.__getitem__)
    wraps = any(numbers[first] > numbers[second] for first, second in pairwise(in_time))
    ticks = sum(len(set(column)) > 1 for column in zip(*times.values(), strict=True)) > 1
    if ticks and (wraps or counts[at] < len(counter)):
        foreign = _foreign({name: values[name] for name in in_time}, at)
        if foreign:
            return {name: number for name, number in numbers.items() if name not in foreign}
    return {name: n for n, name in enumerate(in_time, 1)} if wraps and ticks else numbers


def _foreign(values: dict[str, list[int]], at: int) -> set[str]:
    """The frames of other sequences, given the numbers in each name and which is the counter.

    Most names agree in their other numbers. A clock's may too, but where it changes, the number
    before the counter ticks on, and the counter starts again.
    """
    rest = {name: (*each[:at], *each[at + 1 :]) for name, each in values.items()}
    ((usual, count),) = Counter(rest.values()).most_common(1)
    if count <= max(len(values) / 2, 1):
        return set()
    step = np.median(np.diff([values[name][at] for name in values if rest[name] == usual]))
    changes = [(values[a], values[b]) for a, b in pairwise(values) if rest[a] != rest[b]]
    if at and all(
        new[at - 1] in (0, old[at - 1] + 1) and new[at] <= 2 * step for old, new in changes
    ):
        return set()
    return {name for name in values if rest[name] != usual}


def are_images(arrays: list[File]) -> bool:
    """A frame or a GEI each, as against a walk. Only NumPy's own files say so before they load."""
    first = decoding.array(arrays[0]) if arrays[0].extension == ".npy" else None
    return first is not None and first.ndim == 2


def _collect(found: Found, rows: dict[str, Row], numbers: dict[str, int]) -> None:
    usable: dict[int, tuple] = {}
    for name, row in sorted(rows.items()):
        if name not in numbers:
            row = "not named like a frame"
        elif numbers[name] in usable and not isinstance(row, str):
            row = "a second file with one frame number"
        if isinstance(row, str):
            found.dropped.setdefault(row, []).append(name)
        else:
            usable[numbers[name]] = (numbers[name], *row[1:])
    found.frames = np.array(sorted(usable.values()), store.FRAME)


def other_pictures(rows: Collection[Row], fewest: int = MIN_FRAMES) -> str:
    """One odd frame is the segmenter's slip. A sequence of them is the wrong data."""
    faults = Counter(row for row in rows if isinstance(row, str))
    for fault in (silhouettes.PHOTOGRAPH, silhouettes.INVERTED):
        if faults[fault] >= fewest and faults[fault] > len(rows) / 2:
            return fault
    return ""


def _refuse_other_pictures(found: Found, rows: dict[str, Row]) -> None:
    if fault := other_pictures(rows.values()):
        name = next(name for name, row in rows.items() if row == fault)
        raise GaitError(
            f"{found.path}/{name} is {fault}, like most frames in its folder. "
            "Masks must show a white body on a black background."
        )
