"""Make a modality of every sequence, and store it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from gaitlib import GaitError, files
from gaitlib.config.catalog import Modality
from gaitlib.config.keys import KEY, Key
from gaitlib.config.settings import Settings
from gaitlib.core import contours
from gaitlib.data import store
from gaitlib.data.decoding import VideoReader
from gaitlib.data.footage import Film
from gaitlib.data.silhouettes import align, median_column
from gaitlib.modalities import flow, gei
from gaitlib.modalities.images import draw
from gaitlib.modalities.walks import Walk, are_ready_made, walks_in
from gaitlib.processes import in_parallel, in_pieces


def gait_energy_image(walk: Walk) -> np.ndarray:
    """Equation 1, for a model whose notebook 02 had it unchanged. A test keeps the two alike."""
    silhouettes = walk.aligned(walk.whole_cycles)
    return gei.total(silhouettes) * (1 / len(silhouettes))


def contour_edges(walk: Walk) -> np.ndarray:
    """For a model whose notebook 02 had it unchanged. A test keeps the two alike."""
    return contours.encode_edges(contours.extract_edges(walk.aligned()))


STOCK_FUNCTIONS = {"gei": gait_energy_image, "contour": contour_edges}  # by their store


def build(
    folder: Path,
    silhouettes: Path,
    settings: Settings,
    name: str = "gei",
    function: Callable[[Walk], np.ndarray] = gait_energy_image,
) -> None:
    """Fill `folder` with a store of what `function` makes of each walk, and with `cycles.csv`."""
    walks = list(walks_in(silhouettes, settings.aligned_size, settings.clean_masks).values())
    if ready_made := are_ready_made(silhouettes):  # they are the GEI, and give nothing else
        walks, function = walks if name == "gei" else [], _ready_made
    how = function, name, settings.parts.modalities[name], settings.frames, not ready_made
    jobs = [(folder, number, chunk, *how) for number, chunk in enumerate(in_pieces(walks, 100))]
    made = [row for rows in in_parallel(_job, jobs, f"Making {name}") for row in rows]
    if made and not any(bright for _, _, bright, *_ in made):
        raise GaitError(f"No image of {name} has a value over 1. Scale them to run from 0 to 255.")
    store.write_index(folder, {key: frames for key, frames, *_ in made})
    cycles = [(*key, cycle, used) for key, _, _, cycle, used in made]
    columns = [*KEY, "cycle_frames", "gei_frames"]
    files.write_csv(folder / "cycles.csv", pd.DataFrame(cycles, columns=columns))


def build_flow(
    folder: Path, silhouettes: Path, films: dict[Key, Film], wanted: int, size: int
) -> None:
    """Fill `folder` with the sampled frames' flow: from `films`, or without any, from masks."""
    index = store.read_index(silhouettes)
    walks = [(key, index[key], films.get(key)) for key in index if key in films or not films]
    pieces = enumerate(in_pieces(walks, 100))
    jobs = [(folder, number, silhouettes, piece, wanted, size) for number, piece in pieces]
    made = [row for rows in in_parallel(flow_job, jobs, "Computing flow") for row in rows]
    store.write_index(folder, {key: frames for key, frames in made if len(frames)})


def sequence_flow(
    key: Key,
    silhouettes: Path,
    frames: np.ndarray,
    film: Film | None,
    wanted: int,
    reader: VideoReader | None = None,
) -> Iterator[tuple[np.void, np.ndarray, np.ndarray]]:
    """(FRAME row, body, flow) for up to `wanted` random frames, each paired with the one before."""
    numbers = frames["number"]
    seconds = np.arange(1, len(frames))
    if film:
        filmed = np.isin(numbers, list(film.numbers))
        seconds = seconds[filmed[1:] & filmed[:-1]]
    gaps = numbers[seconds] - numbers[seconds - 1]
    seconds = seconds[gaps < 1.5 * gaps.min()]  # never across a dropped frame
    seconds = seconds[draw(key, len(seconds), wanted)]
    needed = {*numbers[seconds].tolist(), *numbers[seconds - 1].tolist()}
    images = film.frames(needed, reader) if film else None
    follow = len(np.unique(frames[["frame_height", "frame_width"]])) > 1
    for second in seconds:
        pair = frames[second - 1 : second + 1]
        if images is None or set(pair["number"]) <= images.keys():
            bodies = list(store.read(silhouettes, pair))
            yield pair[1], bodies[1], flow.body_flow(pair, bodies, images, follow)


def _ready_made(walk: Walk) -> np.ndarray:
    return align(next(store.read(walk.folder, walk.frames)), walk.size, centre=0.5)


def _job(
    folder: Path,
    number: int,
    walks: list[Walk],
    function: Callable[[Walk], np.ndarray],
    name: str,
    modality: Modality,
    wanted: int,
    has_frames: bool,
) -> list[tuple]:
    made, bright = [], False
    with store.Shard(folder, number) as shard:
        for walk in map(replace, walks):  # a copy, so that its frames do not stay in memory
            images = as_bytes(function(walk), f"{name} of {walk.key.label}", modality)
            places = draw(walk.key, len(images), wanted) if modality.many else [0]
            channel_count = images.shape[3] if images.ndim == 4 else 1
            rows = [shard.add(images[at], channel_count, number=at) for at in places]
            cycle, used = (walk.cycle, len(walk.whole_cycles)) if has_frames else (np.nan, 0)
            bright = bright or images.max() > 1
            made.append((walk.key, np.array(rows, store.FRAME), bright, cycle, used))
    return made


def as_bytes(made: np.ndarray, label: str, modality: Modality) -> np.ndarray:
    """(images, height, width), with three channels if it is in colour.

    A sequence's contour is one image of (rows, frames, edges).
    """
    if modality.is_contour:
        shape = np.shape(made)
        expected = (contours.ROW_COUNT, contours.EDGE_COUNT)
        if len(shape) != 3 or shape[::2] != expected or np.asarray(made).dtype != np.uint8:
            raise GaitError(
                f"The {label} has the shape {shape}. It must be uint8, of the shape"
                f" ({expected[0]}, frames, {expected[1]})."
            )
        return made[None]
    axes = ["images"] if modality.many else []
    axes += ["height", "width", "3"] if modality.colour else ["height", "width"]
    made = np.asarray(made)
    if made.ndim != len(axes) or not made.size or (modality.colour and made.shape[-1] != 3):
        raise GaitError(
            f"The {label} has the shape {made.shape}, not ({', '.join(axes)}). Its entry in the"
            " catalog says whether it is `many` and in `colour`."
        )
    if not (made.min() >= -0.5 and made.max() < 255.5):  # NaN fails too
        raise GaitError(f"The {label} runs from {made.min()} to {made.max()}, outside 0 to 255.")
    pixels = made if made.dtype == np.uint8 else np.rint(made).astype(np.uint8)
    return pixels if modality.many else pixels[None]


def flow_job(
    folder: Path, number: int, silhouettes: Path, chunk: list, wanted: int, size: int
) -> list[tuple]:
    made, reader = [], VideoReader()
    with store.Shard(folder, number) as shard:
        for key, frames, film in chunk:
            rows = []
            for frame, body, motion in sequence_flow(
                key, silhouettes, frames, film, wanted, reader
            ):
                centre = (flow.MARGIN + median_column(body)) / motion.shape[1]
                rows.append(
                    shard.add(
                        flow.hue_and_value(motion, size), 2, number=frame["number"], centre=centre
                    )
                )
            made.append((key, np.array(rows, store.FRAME)))
    return made
