"""One walk in memory, served to a modality's function and to a trunk as a run's cache would be."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gaitlib import GaitError
from gaitlib.config.keys import Key
from gaitlib.config.settings import Settings
from gaitlib.data import decoding, store
from gaitlib.data.aligned import at_width
from gaitlib.data.footage import Film
from gaitlib.data.silhouettes import align, clean
from gaitlib.extras.clips import NO_KEY, Passage, Source, read, usable
from gaitlib.modalities import building
from gaitlib.modalities.images import CYCLE, Modalities, Shape, draw, fitted
from gaitlib.modalities.walks import Walk


@dataclass
class HeldWalk(Walk):
    passage: Passage

    @cached_property
    def bodies(self) -> Sequence[np.ndarray]:
        bodies = [body.pixels for _, body in self.passage.seen]
        return list(map(clean, bodies)) if self.cleaned else bodies

    def aligned(self, places: np.ndarray | None = None) -> np.ndarray:
        return self._aligned.copy() if places is None else self._aligned[places]

    @cached_property
    def _aligned(self) -> np.ndarray:  # once, for all modalities
        if self.passage.is_gei:
            return align(self.passage.seen[0][1].pixels, self.size, centre=0.5)[None]
        return super().aligned()

    def energy(self) -> np.ndarray:
        return self.aligned()[0] if self.passage.is_gei else building.gait_energy_image(self)


def hold(passage: Passage, size: int, cleaned: bool = False) -> HeldWalk:
    frames, numbers = np.zeros(len(passage.seen), store.FRAME), [n for n, _ in passage.seen]
    frames["number"], frames["frame_height"] = numbers, passage.sizes[numbers[0]][0]
    frames["aligned"] = passage.given is not None
    return HeldWalk(passage.key, frames, Path(), size, cleaned, passage.own, passage)


def energy_image(masks: Source, size: int = 64) -> np.ndarray:
    """The GEI over a walk's whole cycles, as a run makes it: (size, size), from 0 to 255.

    `masks` are (frames, height, width): boolean, 0/1 or 0/255. A folder of them will do too.
    """
    if not isinstance(size, int | np.integer) or size < 1:
        raise GaitError(f"size is a number of pixels, not {size!r}.")
    walks = [hold(passage, size) for passage in usable(read(masks, False, fewest=1), masks)]
    mean = np.mean([walk.energy() for walk in walks], axis=0)
    return fitted(np.rint(mean).astype(np.uint8), (size, size)).copy()


class HeldImages(Modalities):
    """A frame is a place among the images that a run would have stored."""

    def __init__(
        self, passage: Passage, settings: Settings, functions: Mapping[str, Callable], flow: str
    ) -> None:
        self.settings, self._parts, self.ready_made = settings, settings.parts, False
        self.key, self.held = (
            passage.key,
            hold(passage, settings.aligned_size, settings.clean_masks),
        )
        own = {} if passage.is_gei else functions
        self._functions = {**building.STOCK_FUNCTIONS, "gei": HeldWalk.energy, **own}
        self._flow_source = flow
        self._stores: dict[str, list[tuple]] = {}

    @property
    def stride(self) -> int:
        cycle = self.held.cycle / CYCLE
        return round(cycle) if cycle > 1.75 else 1

    def frames(self, modality: str, key: Key) -> np.ndarray:
        if modality != "sh":
            return np.arange(len(self._stored(modality)))
        length = len(self.held.frames)
        if key != NO_KEY:
            return draw(key, length, self.settings.frames)
        count = min(length, self.settings.frames)  # evenly, which an ONNX graph can do too
        return np.arange(count) * length // count

    def image(self, modality: str, frame: Any, size: int, width: int = 0) -> np.ndarray:
        shape = (size, width or size)
        if modality == "sh":
            return fitted(self.held.aligned(frame), shape)
        stored, row = self._stored(modality)[frame]
        return self._draw(modality, stored, row, shape)

    def read_contour(self, key: Key) -> np.ndarray:
        ((stored, _),) = self._stored("contour")
        return stored[:, :: self.stride]

    def walk(self, key: Key, shape: Shape) -> np.ndarray:
        squares = self.held.aligned()[:: self.stride]
        if squares.shape[1] == shape[0]:
            return at_width(squares, shape[1])
        return np.stack([fitted(square, shape) for square in squares])

    def _stored(self, modality: str) -> list[tuple]:
        """Each image, with its FRAME row if drawing it needs one."""
        name = self._parts.store_of(modality)
        if name not in self._stores:
            self._stores[name] = self._flow() if name == "flow" else self._made(name)
        return self._stores[name]

    def _made(self, name: str) -> list[tuple]:
        entry = self._parts.modalities[name]
        try:
            result = self._functions[name](self.held)
        except Exception as error:  # it is the user's code
            hint = " If it reads walk.key, pass key= to embed." if self.key == NO_KEY else ""
            raise GaitError(f"The function of modality {name} raised {error!r}.{hint}") from error
        images = building.as_bytes(result, f"{name} image", entry)
        places = draw(self.key, len(images), self.settings.frames) if entry.many else [0]
        return [(images[place], None) for place in places]

    def _flow(self) -> list[tuple]:
        """By way of a scratch store, which costs little beside the flow itself."""
        passage, film = self.held.passage, None
        if self._flow_source == "video":
            if not passage.video:
                raise GaitError("This model needs flow from video. Give the masks' video too.")
            film = Film(
                passage.video, decoding.count_video_frames(str(passage.video)), passage.mirrored
            )
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            with store.Shard(folder, 0) as shard:
                rows = passage.write_frames(shard)
            walks = [(self.key, rows, film)]
            sizes = self.settings.frames, self.settings.aligned_size
            ((_, made),) = building.flow_job(folder, 1, folder, walks, *sizes)
            if not len(made):
                raise GaitError(f"{passage.video} has no two frames that go with the masks.")
            return list(zip(store.read(folder, made), made, strict=True))
