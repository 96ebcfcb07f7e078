"""A cache of small images, found by sequence key: a few shard files and one index.

Images keep their own size, and masks take one bit a pixel. Readers fetch only what they ask for.
"""

import hashlib
import io
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.lib.recfunctions import require_fields, structured_to_unstructured

from gaitlib import GaitError
from gaitlib.config.keys import Key

BITS = 0  # in place of a number of channels
CONTENT = ["top", "left", "height", "width", "frame_height", "frame_width", "checksum"]
FRAME = np.dtype(
    [("number", "i8"), ("shard", "i4"), ("offset", "i8"), ("channels", "i1"), ("centre", "f4")]
    + [(name, "i4") for name in CONTENT[:-1]]
    + [("checksum", "u4"), ("aligned", "?")]  # the frame came aligned, and is kept whole
)


class Shard:
    """One process's file in a store."""

    def __init__(self, folder: Path | None, shard: int) -> None:
        """Without a `folder`, it only computes the FRAME rows."""
        self.shard, self.offset = shard, 0
        self.file = (folder / f"{shard}.bin").open("wb", 2**16) if folder else io.BytesIO()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def add(
        self,
        pixels: np.ndarray,
        channels: int,
        corner: tuple[int, int] = (0, 0),
        frame_shape: tuple[int, ...] = (0, 0),
        number: int = 0,
        centre: float = 0.5,
    ) -> tuple:
        """Append an image and return its FRAME row."""
        data = (np.packbits(pixels) if channels == BITS else pixels).tobytes()
        place = (number, self.shard, self.offset, channels, centre)
        self.offset += self.file.write(data)
        return (*place, *corner, *pixels.shape[:2], *frame_shape[:2], zlib.crc32(data), False)

    def add_aligned(self, frames: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Append a whole walk and return its FRAME rows."""
        count, height, width = frames.shape
        flat = np.ascontiguousarray(frames).reshape(count, height * width)
        grey = _has_grey(flat[:1]) or _has_grey(flat)
        data = flat if grey else np.packbits(flat, axis=1)
        row = (0, self.shard, 0, 1 if grey else BITS, 0.5, 0, 0, *(height, width) * 2, 0, True)
        rows = np.frombuffer(bytearray(np.array(row, FRAME).tobytes() * count), FRAME)
        rows["number"], rows["checksum"] = numbers, _checksums(data)
        rows["offset"] = self.offset + data.shape[1] * np.arange(count)
        self.offset += self.file.write(data.data)
        return rows


def read(folder: Path, frames: np.ndarray) -> Iterator[np.ndarray]:
    """The images of FRAME rows that share a shard, as one sequence's rows do."""
    if frames["aligned"][0]:
        yield from read_aligned(folder, frames)
        return
    with open(f"{folder}/{frames['shard'][0]}.bin", "rb") as file:
        rows = frames[["offset", "channels", "height", "width", "checksum"]].tolist()
        for offset, channels, height, width, checksum in rows:
            file.seek(offset)
            data = file.read(height * width * channels or (height * width + 7) // 8)
            if zlib.crc32(data) != checksum:
                raise _damaged(file.name)
            pixels = np.frombuffer(data, np.uint8)
            if channels == BITS:
                pixels = np.unpackbits(pixels, count=height * width) * np.uint8(255)
            yield pixels.reshape((height, width, channels) if channels > 1 else (height, width))


def read_aligned(folder: Path, frames: np.ndarray) -> np.ndarray:
    """(frames, height, width) in one read, for some rows of a walk that `add_aligned` wrote."""
    _, shard, start, channels, _, _, _, height, width, *_ = frames.item(0)
    path, offsets = f"{folder}/{shard}.bin", frames["offset"]
    size = height * width * channels or (height * width + 7) // 8
    data = np.empty(((offsets.item(-1) - start) // size + 1, size), np.uint8)
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        whole = file.readinto(data.data) == data.size
    data = data if len(data) == len(frames) else data[(offsets - start) // size]
    if not whole or _checksums(data).tolist() != frames["checksum"].tolist():
        raise _damaged(path)
    if channels == BITS:
        data = np.unpackbits(data, axis=1, count=height * width)
        np.negative(data, out=data)  # 1 becomes 255
    return data.reshape(-1, height, width)


def _has_grey(pixels: np.ndarray) -> bool:
    signed = pixels.view(np.int8)  # 255 is -1
    return bool(signed.max(initial=0) > 0 or signed.min(initial=0) < -1)


def _checksums(data: np.ndarray) -> np.ndarray:
    """A polynomial hash of each row. CRC-32 on each would take as long as averaging them."""
    if spare := -data.shape[1] % 8:
        data = np.pad(data, ((0, 0), (0, spare)))
    return np.einsum("ij,j", data.view("<u8"), _powers(data.shape[1] // 8)) >> 32


@cache
def _powers(count: int) -> np.ndarray:
    return np.full(count, 0x9E3779B97F4A7C15, np.uint64).cumprod()


def _damaged(path: str) -> GaitError:
    """Wrong pixels must never train under the right hash."""
    os.utime(path)  # the next run then checks it in full, and makes it again
    return GaitError(f"{path} was damaged, or rebuilt while in use. Run again to mend it.")


def content_digest(sequences: Iterable[np.ndarray]) -> str:
    """Depends on the pictures and their order, not on where they were read from or are kept."""
    summary = hashlib.sha256()
    for frames in sequences:
        summary.update(structured_to_unstructured(frames[CONTENT], np.int64).tobytes() + b"|")
    return summary.hexdigest()[:16]


def write_index(folder: Path, sequences: Mapping[Key, np.ndarray]) -> None:
    np.savez(
        folder / "index.npz",
        keys=np.array(list(sequences), dtype=str),
        named=[any(isinstance(key[field], str) for key in sequences) for field in (2, 3)],
        counts=np.array([len(frames) for frames in sequences.values()], int),
        frames=np.frombuffer(b"".join(map(np.ndarray.tobytes, sequences.values())), FRAME),
    )


def read_index(folder: Path) -> dict[Key, np.ndarray]:
    with np.load(folder / "index.npz") as index:
        as_take, as_view = (str if named else int for named in index.get("named", [False] * 2))
        keys = [
            Key(subject, condition, as_take(take), as_view(view), int(scene))
            for subject, condition, take, view, scene in index["keys"].tolist()
        ]
        frames, ends = index["frames"], pairwise([0, *index["counts"].cumsum().tolist()])
    if frames.dtype != FRAME:  # of an older run, whose model this one takes
        frames = require_fields(frames, FRAME)
    return {key: frames[start:end] for key, (start, end) in zip(keys, ends, strict=True)}
