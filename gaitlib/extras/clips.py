"""One clip, read into memory as notebook 01 would store it: a video, masks, an array or a GEI."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted

from gaitlib import GaitError, files
from gaitlib.config.keys import Key
from gaitlib.data import aligned, archives, decoding, direction, segmentation, soundness, store
from gaitlib.data.placing import samples
from gaitlib.data.scanning import are_images, frame_numbers, other_pictures
from gaitlib.data.signatures import MAX_FRAMES, Signature, compute_signature
from gaitlib.data.silhouettes import MIN_FRAMES, Body, Sighting, find_body, is_mean

Source = str | os.PathLike | np.ndarray | Sequence[np.ndarray]
NO_KEY = Key("")
NOT_A_CLIP = "not a video, an array, a GEI or a folder of masks"
NOT_ALIGNED = (
    "aligned frames are white on black, of one size and no wider than high. If these are raw"
    " masks, pass aligned=False"
)


@dataclass
class Passage:
    """One walk past the camera. A video may hold several."""

    seen: list[Sighting]
    sizes: Mapping[int, tuple[int, ...]]  # of each frame, by its number
    problem: str = ""  # why it cannot be used
    video: Path | None = None
    colours: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the clothes
    given: np.ndarray | None = None  # frames that came aligned; `seen` then has each one whole
    own: bool = False  # it got the safe defaults, and may have any frame rate
    mirrored: bool = False
    key: Key = NO_KEY
    is_gei: bool = False  # a ready-made one, which `seen` has as its only frame

    def write_frames(self, shard: store.Shard) -> np.ndarray:
        """Append the frames to `shard`, and return their FRAME rows."""
        if self.given is not None:
            return shard.add_aligned(self.given, np.array([number for number, _ in self.seen]))
        rows = [
            shard.add(pixels, store.BITS, (top, left), self.sizes[number], number)
            for number, (pixels, top, left) in self.seen
        ]
        return np.array(rows, store.FRAME)

    def compute_checksum(self) -> str:
        """Return the `checksum` that a run lists for these frames in `sequences.csv`."""
        with store.Shard(None, 0) as shard:
            return store.content_digest([self.write_frames(shard)])

    def compute_signature(self) -> Signature:
        bodies = [body.pixels for _, body in self.seen[:MAX_FRAMES]]
        return compute_signature(bodies, self.given is not None or self.is_gei)

    def heading(self) -> int:
        """By its travel, or else by its feet."""
        if way := direction.heading(direction.middles(self.seen), direction.heights(self.seen)):
            return way
        if not soundness.shape_of(self.sample()).any():
            return 0
        squares = soundness.squares(self.seen) if self.given is None else self.given
        return direction.by_the_feet(squares)

    def sample(self) -> list[Sighting]:
        """The bodies to judge it by."""
        return self.seen if self.given is None else soundness.bodies_in(self.given)

    def turn(self) -> None:
        self.mirrored = True
        if self.given is not None:
            self.given = np.ascontiguousarray(aligned.mirrored(self.given))
            self.seen = _whole(self.given, [number for number, _ in self.seen])
        else:
            self.seen = [(n, body.mirrored(self.sizes[n][1])) for n, body in self.seen]


def find(root: Path) -> list[Path]:
    """Every folder of frames under `root`, and every other file, readable or not."""
    clips = []
    for folder, names in archives.walk(root):
        images = _pictures(Path(folder), names)
        videos = [name for name in names if name.lower().endswith(decoding.VIDEOS)]
        many = len(images) >= MIN_FRAMES and len(images) > 2 * len(videos)  # not their thumbnails
        if many and _are_frames(images):
            clips.append(Path(folder))
        else:
            clips += [Path(folder, name) for name in names]
    return natsorted(clips)


def is_clip(path: Path) -> bool:
    return _is_walk(path) or _gei_in(path) is not None


def _is_walk(path: Path) -> bool:
    """As far as its type tells."""
    if path.suffix.lower() in decoding.STACKS and path.is_file():
        return decoding.is_stack(_file(path).read())
    return path.is_dir() or path.suffix.lower() in decoding.VIDEOS + decoding.ARRAYS


def _gei_in(path: Path) -> np.ndarray | None:
    if path.suffix.lower() not in decoding.IMAGES or not path.is_file():
        return None
    image = decoding.picture(_file(path))
    return image if image is not None and is_mean(image, likely=True) else None


def _pictures(folder: Path, names: list[str]) -> list[archives.File]:
    """The images of a folder, also those saved as an array each."""
    entries = [_file(folder / name) for name in names]
    arrays = [file for file in entries if file.extension in decoding.ARRAYS]
    images = [file for file in entries if file.extension in decoding.IMAGES]
    return images + arrays if len(arrays) >= MIN_FRAMES and are_images(arrays) else images


def _are_frames(images: list[archives.File]) -> bool:
    """Of one walk, and not a film or a GEI each. A walk's own GEI may lie among its frames."""
    if images[0].extension in decoding.STACKS and decoding.is_stack(images[0].read()):
        return False
    grey = [image for image in samples(images) if is_mean(image, likely=True)]
    return len(grey) < 3 or not any(is_mean(image, likely=False) for image in grey)


def locate(source: str | os.PathLike) -> Path:
    """The one clip that a path names, or that lies in it."""
    path = files.resolve_input_path(source)
    found = find(path)
    clips = list(filter(_is_walk, found)) or list(filter(is_clip, found))
    if len(clips) > 1:
        raise GaitError(f"{path} holds {len(clips)} clips, such as {clips[0]}. Give one at a time.")
    return clips[0] if clips else path


class Clip:
    """A source whose frames are decoded once, and can then be read in several ways."""

    def __init__(self, source: Source) -> None:
        """Raises `GaitError` if `source` is neither a path that exists nor an array of masks."""
        self.path = locate(source) if isinstance(source, str | os.PathLike) else None
        self.is_directory = bool(self.path and self.path.is_dir())
        self.is_array = False
        self._masks: dict[int, np.ndarray] = {}  # by frame number
        self._passages: list[Passage] = []  # where there is only one way to read it
        if self.path is None:
            self._decode_array(source)
        elif self.is_directory:
            self._masks = dict(_images_in(self.path))
        elif not _is_walk(self.path):
            gei = _gei_in(self.path)
            self._passages = [Passage([], {}, NOT_A_CLIP) if gei is None else _of_gei(gei)]
        elif self.path.suffix.lower() not in decoding.VIDEOS:
            try:
                self._decode_array(decoding.read_array(_file(self.path)))
            except (decoding.ArrayError, GaitError) as error:
                self._passages = [Passage([], {}, str(error).rstrip("."))]
        elif segmentation.shows_masks(str(self.path)):
            self._masks = dict(enumerate(segmentation.masks_in(str(self.path)), start=1))
        else:
            self._passages = _of_video(self.path)

    def _decode_array(self, source: Any) -> None:
        if isinstance(source, np.ndarray) and source.ndim == 2:
            self._passages = [_of_gei(_checked([source])[0])]
        else:
            self._masks = dict(enumerate(_checked(source), start=1))
            self.is_array = True

    def has_frame_height(self, heights: Collection[int]) -> bool:
        """Return whether the frames have one of these `heights`, and could be aligned frames.

        Those are no wider than high, and their body does not travel.
        """
        shapes = {mask.shape for mask in self._masks.values()}
        if len(shapes) != 1:
            return False
        height, width = shapes.pop()[:2]
        if width > height or height not in heights:
            return False
        frames = np.array([np.atleast_3d(mask)[..., 0] for mask in self._masks.values()])
        return aligned.centred((frames > 0).view(np.uint8))

    def read_passages(
        self,
        own: bool,
        keeps_images: bool = False,
        fewest: int = MIN_FRAMES,
        is_aligned: bool | None = None,
    ) -> list[Passage]:
        """Return at least one passage.

        Args:
            own: Whether masks get the quality checks. Filmed passages always do.
            keeps_images: Whether a directory's frames may count as aligned, as an array's may.
            fewest: The number of usable frames that a passage needs.
            is_aligned: Whether the frames are aligned already. None decides by their pixels.
        """
        passages = [replace(passage) for passage in self._passages]
        if passages and passages[0].is_gei:
            return passages
        if not passages:
            passages = [self._read_masks(own, keeps_images, is_aligned)]
        if own or passages[0].video:
            _screen([each for each in passages if not each.problem and len(each.seen) >= fewest])
        for passage in (each for each in passages if not each.problem and len(each.seen) < fewest):
            few = f"fewer than {fewest} usable frames"
            passage.problem = few if passage.seen else "no frame shows a body"
        return passages

    def _read_masks(self, own: bool, keeps_images: bool, is_aligned: bool | None) -> Passage:
        passage = None
        if is_aligned:
            passage = _of_aligned(self._masks, published=True, assume_aligned=True)
        elif is_aligned is None and self.is_array:
            passage = _of_aligned(self._masks, published=False if own else None)
        elif is_aligned is None and self.is_directory and keeps_images:
            passage = _of_aligned(self._masks, published=not own)
        if is_aligned and not passage:
            return Passage([], {}, NOT_ALIGNED)
        return passage or _of_masks(self._masks.items(), own)


def read(
    source: Source, own: bool, keeps_images: bool = False, fewest: int = MIN_FRAMES
) -> list[Passage]:
    """As `Clip.read_passages`, for a source that is read in one way."""
    return Clip(source).read_passages(own, keeps_images, fewest)


def usable(passages: list[Passage], source: Source) -> list[Passage]:
    if all(passage.problem for passage in passages):
        name = source if isinstance(source, str | os.PathLike) else "The masks"
        raise GaitError(f"{name} cannot be used: {passages[0].problem}.")
    return [passage for passage in passages if not passage.problem]


def turn_one_way(passages: list[Passage], heading: int) -> None:
    """Walks whose heading cannot be told are turned to look like the others."""
    passages = [passage for passage in passages if not passage.is_gei]
    ways, wanted = np.array([passage.heading() for passage in passages]), heading or direction.LEFT
    if not ways.all():
        shapes = np.array([soundness.shape_of(passage.sample()) for passage in passages])
        ways = direction.by_likeness(ways, shapes, wanted)
    for passage, way in zip(passages, ways, strict=True):
        if way == -wanted:
            passage.turn()


def _screen(passages: list[Passage]) -> None:
    for passage in passages:
        kept, _, passage.problem = soundness.judge(passage.sample())
        passage.seen, passage.own = kept if passage.given is None else passage.seen, True
        if not kept:
            passage.problem = passage.problem or soundness.SPECKS
        elif passage.video:
            passage.problem = segmentation.as_its_fault(passage.problem)
    sound = [each for each in passages if not each.problem and len(each.seen) >= MIN_FRAMES]
    if len(sound) > 1:
        heights, colours = [direction.heights(p.seen) for p in sound], [p.colours for p in sound]
        for passage, usual in zip(sound, soundness.same_person(heights, colours), strict=True):
            passage.problem = "" if usual else soundness.STRANGER


def _checked(masks: np.ndarray | Sequence[np.ndarray]) -> list[np.ndarray]:
    """As bytes."""
    try:
        frames = [np.squeeze(mask) for mask in masks]
    except TypeError, ValueError:
        raise GaitError(f"Masks are a path or an array of frames, not {masks!r:.80}.") from None
    if not frames:
        raise GaitError("The masks have no frame.")
    for place, mask in enumerate(frames):
        if mask.ndim < 2 or mask.shape[2:] not in [(), (3,), (4,)] or not mask.size:
            raise GaitError(f"Masks are (frames, height, width), but a frame here is {mask.shape}.")
        if mask.dtype in (bool, np.uint8):
            frames[place] = np.ascontiguousarray(mask).view(np.uint8)
        elif (scaled := decoding.to_bytes(mask)) is not None:
            frames[place] = scaled
        else:
            raise GaitError("Masks hold finite numbers, with 0 for the background and none below.")
    if isinstance(masks, np.ndarray) and masks.ndim == 3 and _has_time_as_last_axis(masks):
        raise GaitError(
            f"Masks are (frames, height, width), but this array of shape {masks.shape} is (height,"
            " width, frames). Pass np.moveaxis(masks, -1, 0)."
        )
    return frames


def _has_time_as_last_axis(masks: np.ndarray) -> bool:
    """A body's area is steady over time, and each of its rows is present in every frame."""
    occupied = masks.any(axis=1)
    occupied = occupied[occupied.any(axis=1)][:, occupied.any(axis=0)]
    if not occupied.size or occupied.all(axis=1).mean() < 0.4:
        return False
    first_areas = np.count_nonzero(masks, axis=(1, 2))
    last_areas = np.count_nonzero(masks, axis=(0, 1))
    first_variation, last_variation = (
        areas[areas > 0].std() / areas[areas > 0].mean() for areas in (first_areas, last_areas)
    )
    return bool(first_variation > max(last_variation, 0.2))


def _file(path: Path) -> archives.File:
    read = partial(archives.read_file, str(path))
    return archives.File(str(path), path.name, path.suffix.lower(), read)


def _images_in(folder: Path) -> Iterable[tuple[int, np.ndarray]]:
    """In order. Of two files with one number, the first."""
    _, names = next(archives.walk(folder), ("", []))
    numbers = frame_numbers([file.name for file in _pictures(folder, names)])
    firsts = {number: name for name, number in sorted(numbers.items(), reverse=True)}
    for number, name in sorted(firsts.items()):
        if (image := decoding.picture(_file(folder / name), grey=False)) is not None:
            yield number, image


def _whole(frames: np.ndarray, numbers: Iterable[int]) -> list[Sighting]:
    return [(number, Body(frame, 0, 0)) for number, frame in zip(numbers, frames, strict=True)]


def _of_gei(image: np.ndarray) -> Passage:
    if not is_mean(image, likely=True):
        return Passage([], {}, decoding.NO_ARRAY)
    return Passage(_whole(image[None], [1]), {1: image.shape}, is_gei=True)


def _of_aligned(
    masks: dict[int, np.ndarray], published: bool | None, assume_aligned: bool = False
) -> Passage | None:
    """`published` is None where they may or may not be a benchmark's frames."""
    shapes = {mask.shape for mask in masks.values()}
    if len(shapes) != 1 or (shape := shapes.pop()[:2])[0] < shape[1]:
        return None
    stacked = np.array(list(masks.values()))
    if stacked.ndim == 4:
        if (stacked[..., 1:3] != stacked[..., :1]).any():
            return None
        stacked = np.ascontiguousarray(stacked[..., 0])  # grey that was loaded as colour
    if stacked.dtype != np.uint8:  # 16-bit images
        stacked = (stacked * (255 / max(stacked.max(), 1))).astype(np.uint8)
    if published is None:  # a benchmark's count even if many are odd. Raw masks have margins
        published = bool(stacked[:, 0].any() and stacked[:, -1].any()) and aligned.centred(stacked)
    if not (ready := aligned.recognised(stacked, published, assume_aligned)):
        return None
    frames, numbers = ready[0], np.array(list(masks))[ready[1] - 1].tolist()
    return Passage(_whole(frames, numbers), dict.fromkeys(numbers, shape), given=frames)


def _of_masks(masks: Iterable[tuple[int, np.ndarray]], labels: bool) -> Passage:
    found = [(number, find_body(mask, labels), mask.shape) for number, mask in masks]
    if fault := other_pictures([body for _, body, _ in found], fewest=1):
        return Passage([], {}, f"most frames are each {fault}")
    seen = [(number, body) for number, body, _ in found if isinstance(body, Body)]
    return Passage(seen, {number: shape for number, _, shape in found})


def _of_video(path: Path) -> list[Passage]:
    scene = segmentation.survey(str(path))
    if scene.problem:
        return [Passage([], {}, scene.problem)]
    passages = [
        Passage(seen, {n: scene.background.shape for n, _ in seen}, problem, path, colours)
        for seen, colours, problem in segmentation.passes(str(path), scene)
    ]
    return passages or [Passage([], {}, segmentation.FAINT if scene.faint else segmentation.NOBODY)]
