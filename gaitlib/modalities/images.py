"""Serve the modalities from a run's cache, at any size."""

import math
import zlib
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from gaitlib import files
from gaitlib.config.keys import Key
from gaitlib.config.settings import Settings
from gaitlib.core import contours
from gaitlib.data import store
from gaitlib.data.aligned import at_width
from gaitlib.data.silhouettes import align, clean
from gaitlib.modalities import flow, gei
from gaitlib.modalities.walks import are_ready_made

CYCLE = 26  # frames in a gait cycle, at the usual 25 a second
Shape = tuple[int, int]
FUNCTION = "function.ipynb"  # in the store of a modality that the user's own code made


def draw(key: Key, available: int, wanted: int, seed: int = 0) -> np.ndarray:
    """Random frame indices, in order. No other sequence's presence can shift them."""
    rng = np.random.default_rng([seed, zlib.crc32("/".join(map(str, key)).lower().encode())])
    return np.sort(rng.permutation(available)[:wanted])


def fitted(square: np.ndarray, shape: Shape) -> np.ndarray:
    height, width = shape
    return gei.resize(square, height, height)[:, (height - width) // 2 :][:, :width]


def whole(stored: np.ndarray, frame: np.void, settings: Settings, shape: Shape) -> np.ndarray:
    return fitted(stored, shape)


def _head(stored: np.ndarray, frame: np.void, settings: Settings, shape: Shape) -> np.ndarray:
    return gei.resize(gei.crop(stored, settings.head_box), *shape)


def _leg(stored: np.ndarray, frame: np.void, settings: Settings, shape: Shape) -> np.ndarray:
    return gei.resize(gei.crop(stored, settings.leg_box), *shape)


def _hconl(stored: np.ndarray, frame: np.void, settings: Settings, shape: Shape) -> np.ndarray:
    return gei.hconl(stored, settings.head_box, settings.leg_box, *shape)


def silhouette(stored: np.ndarray, frame: np.void, settings: Settings, shape: Shape) -> np.ndarray:
    if frame["aligned"] and not settings.clean_masks:
        return fitted(at_width(stored, len(stored)), shape)
    body = clean(stored) if settings.clean_masks else stored
    return fitted(align(body, len(stored) if frame["aligned"] else settings.aligned_size), shape)


def _flow(stored: np.ndarray, frame: np.void, settings: Settings, shape: Shape) -> np.ndarray:
    return fitted(align(flow.to_rgb(stored), settings.aligned_size, float(frame["centre"])), shape)


# A function each, so that an edit to one trains only its own branches again.
# The GEI and a user's own modalities are shown `whole`.
PICTURES = {"head": _head, "leg": _leg, "hconl": _hconl, "sh": silhouette, "of": _flow}


class Modalities:
    """The images of a run's cache. Each is read and resized when it is asked for."""

    def __init__(self, cache_folder: Path, settings: Settings) -> None:
        self.cache_folder, self.settings = cache_folder, settings
        self._index = cache(store.read_index)
        self.ready_made = are_ready_made(cache_folder / "silhouettes")
        self._parts = settings.parts

    def _folder(self, modality: str) -> Path:
        return self.cache_folder / self._parts.store_of(modality)

    def keys(self, modality: str) -> set[Key]:
        """The sequences that have this modality."""
        if self.ready_made and modality in ("sh", "of"):
            return set()
        return set(self._index(self._folder(modality)))

    def function(self, modality: str) -> Path | None:
        """The user's own code that made it, if any did."""
        path = self._folder(modality) / FUNCTION
        return path if path.exists() else None

    def frames(self, modality: str, key: Key) -> np.ndarray:
        """FRAME rows: the sampled frames for SH and OF, and one row for the rest."""
        frames = self._index(self._folder(modality))[key]
        return frames[draw(key, len(frames), self.settings.frames)] if modality == "sh" else frames

    def image(self, modality: str, frame: np.void, size: int, width: int = 0) -> np.ndarray:
        """Grey, or RGB for flow, 0..255. It is square unless a `width` is given.

        A narrower image of the whole body loses its margins, and a crop is squeezed.
        """
        (stored,) = store.read(self._folder(modality), np.array([frame]))
        return self._draw(modality, stored, frame, (size, width or size))

    def _draw(self, modality: str, stored: np.ndarray, frame: np.void, shape: Shape) -> np.ndarray:
        if self._parts.modalities[modality].is_contour:
            return contours.draw_edges(contours.decode_edges(stored), *shape)
        return PICTURES.get(modality, whole)(stored, frame, self.settings, shape)

    def read_contour(self, key: Key) -> np.ndarray:
        """Return the encoded edges of the frames that `walk` has: (rows, frames, edges)."""
        (stored,) = store.read(self._folder("contour"), self.frames("contour", key))
        return stored[:, :: self._strides.get(key, 1)]

    def walk(self, key: Key, shape: Shape) -> np.ndarray:
        """All silhouettes, aligned. Of a fast camera's, every n-th, for a cycle of about 26."""
        frames = self.all_frames(key)[:: self._strides.get(key, 1)]
        if (
            frames["aligned"][0]
            and frames["height"][0] == shape[0]
            and not self.settings.clean_masks
        ):
            return at_width(store.read_aligned(self._folder("sh"), frames), shape[1]).copy()
        bodies = store.read(self._folder("sh"), frames)
        pairs = zip(bodies, frames, strict=True)
        return np.stack([silhouette(body, frame, self.settings, shape) for body, frame in pairs])

    def all_frames(self, key: Key) -> np.ndarray:
        return self._index(self._folder("sh"))[key]

    @cached_property
    def _strides(self) -> dict[Key, int]:
        folder = self._folder("gei")  # its table and its index are written in one order
        cycles = files.read_csv(folder / "cycles.csv")["cycle_frames"] / CYCLE
        paired = zip(self._index(folder), cycles, strict=True)
        return {key: round(cycle) for key, cycle in paired if cycle > 1.75}

    def spread_over(self, keys: list[Key], most: int) -> list[np.ndarray]:
        """The GEIs of a few of these sequences, as a network sees them."""
        chosen, shape = keys[:: math.ceil(len(keys) / most)], self.settings.image_shape
        return [self.image("gei", self.frames("gei", key)[0], *shape) for key in chosen]

    def example(self, modality: str, key: Key, size: int, position: float = 0.5) -> np.ndarray:
        """One image of a sequence, to look at."""
        if self._parts.modalities[modality].is_contour:
            edges = contours.decode_edges(self.read_contour(key))
            (indices,) = contours.select_clip_frames(
                edges.shape[1], np.array([position]), self.settings.clip_length, CYCLE
            )
            return contours.draw_edges(edges[:, indices], size, size)
        frames = self.frames(modality, key)
        return self.image(modality, frames[int(position * len(frames))], size)
