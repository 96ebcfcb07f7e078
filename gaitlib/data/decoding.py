"""Turn the bytes of an image, an array or a video into arrays."""

import io
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageSequence

from gaitlib import GaitError
from gaitlib.data.archives import MAX_FILE_BYTES, File

STACKS = (".tif", ".tiff", ".gif", ".webp", ".apng")  # images that often hold many frames
IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".pbm", ".ppm", *STACKS)
ARRAYS = (".pkl", ".pickle", ".npy", ".npz")
VIDEOS: tuple[str, ...] = (".avi", ".mp4", ".mov", ".mkv", ".mpg", ".mpeg", ".wmv", ".m4v", ".webm")
VIDEOS += (".mts", ".m2ts", ".ts", ".flv", ".3gp", ".ogv", ".mxf")
READ = IMAGES + ARRAYS + VIDEOS
MIN_SIDE = 16  # of an array's frames; poses have 2 or 3 columns
MAX_PIXELS = 40_000_000  # an 8K frame has 33 million
NO_ARRAY = "not an array of (frames, height, width), nor a GEI"
PNG_START, PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND"


def image(data: bytes, path: str, flags: int = cv2.IMREAD_UNCHANGED) -> np.ndarray | None:
    """The image, or None if it is unreadable. Its size is checked before it is decoded."""
    try:
        if data.startswith(PNG_START):  # nearly all frames; Pillow would add a fifth to their cost
            width, height = struct.unpack_from(">II", data, 16)
        else:
            width, height = Image.open(io.BytesIO(data)).size
    except Image.DecompressionBombError:
        width = height = MAX_PIXELS
    except OSError, ValueError, struct.error:
        return None
    if width * height > MAX_PIXELS:
        raise GaitError(
            f"{path} is over the limit of {MAX_PIXELS // 10**6} million pixels an image."
        )
    if data.startswith(PNG_START) and data.rfind(PNG_END) < 0:
        return None  # libpng would print a line for each cut file
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def picture(file: File, grey: bool = True) -> np.ndarray | None:
    """One image, also if it was saved as an array."""
    if file.extension in ARRAYS:
        return pixels if (pixels := array(file)) is not None and pixels.ndim == 2 else None
    return image(file.read(), file.path, cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_UNCHANGED)


def is_stack(data: bytes) -> bool:
    """Whether an image file holds a whole film: a TIFF of many pages, or an animation."""
    if not data.startswith((b"II", b"MM", b"RIFF", b"GIF")) and data.find(b"acTL", 0, 200) < 0:
        return False
    try:
        return getattr(Image.open(io.BytesIO(data)), "n_frames", 1) > 2  # two may be a thumbnail
    except OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError:
        return False


class _Recorded:
    """Stands in for everything that a pickle names. It only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Recorded


class ArrayError(Exception):
    """The reason why a file holds no usable array, for `sequences.csv`."""


def array(file: File) -> np.ndarray | None:
    """As `read_array`, but None for a file that holds no usable array."""
    try:
        return read_array(file)
    except ArrayError:
        return None


def read_array(file: File) -> np.ndarray:
    """Return the frames in a pickle, a NumPy file or a stack of images, as bytes.

    A GEI has two axes. Nothing in a pickle is run.

    Raises:
        ArrayError: If the file is empty, truncated, too large, or holds something else.
    """
    content = file.read()
    if not content:
        raise ArrayError("an empty or unreadable file")
    try:
        frames = _as_bytes(_decode_array(io.BytesIO(content), file.extension))
    except ArrayError:
        raise
    except (EOFError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise ArrayError(f"a truncated or corrupt {file.extension} file: {error}") from None
    except Exception:  # a file of anything else can fail in any way
        frames = None
    if frames is None:
        raise ArrayError(NO_ARRAY)
    return frames


def _decode_array(data: io.BytesIO, extension: str) -> np.ndarray:
    if extension in (".pkl", ".pickle"):
        return _unpickled(_InertUnpickler(data, encoding="latin-1").load())
    if extension == ".npy":
        return np.load(data)
    if extension == ".npz":
        with np.load(data) as saved:
            _check_bytes(sum(member.file_size for member in saved.zip.infolist()))
            return _the_masks(saved)
    film = Image.open(data)
    _check_bytes(film.width * film.height * getattr(film, "n_frames", 1))
    return np.array([page.convert("L") for page in ImageSequence.Iterator(film)])


def _unpickled(value: Any) -> np.ndarray:
    """Rebuild an array, a list of frames, or the masks among a dictionary's arrays."""
    if isinstance(value, dict):
        arrays = {name: v for name, v in value.items() if isinstance(v, _Recorded)}
        return _the_masks({str(name): _rebuild_array(each) for name, each in arrays.items()})
    if not isinstance(value, list | tuple):
        return _rebuild_array(value)
    # A pickle can name one frame many times, so each is rebuilt once and all count in full.
    distinct = {id(frame): frame for frame in value}
    frames = {identity: _rebuild_array(frame) for identity, frame in distinct.items()}
    _check_bytes(sum(frames[id(frame)].nbytes for frame in value))
    return np.stack([frames[id(frame)] for frame in value])


def _rebuild_array(value: _Recorded) -> np.ndarray:
    axes = []
    if value.state:
        _, shape, dtype, fortran, raw = value.state
    else:  # protocol 5, which gives a transposed array in memory order, and then its axes
        raw, dtype, shape, order, *axes = value.arguments
        fortran = order == "F"
    if isinstance(raw, _Recorded):  # protocol 2 keeps bytes as text
        raw = raw.arguments[0]
    raw = raw.encode("latin-1") if isinstance(raw, str) else raw
    numbers = np.frombuffer(raw, dtype.state[1] + dtype.arguments[0])  # this refuses objects
    numbers = numbers.reshape(shape, order="F" if fortran else "C")
    return numbers.transpose(axes[0]) if axes else numbers


def _the_masks(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """The only one that can be pictures, or else the only one that is named like masks."""
    fit = {name: each for name, each in arrays.items() if _as_bytes(each) is not None}
    (masks,) = [fit[name] for name in fit if len(fit) == 1 or re.search("sil|mask", name, re.I)]
    return masks


def _as_bytes(values: np.ndarray) -> np.ndarray | None:
    if values.ndim == 4 and 1 in (values.shape[1], values.shape[3]):  # one channel, first or last
        values = values[:, 0] if values.shape[1] == 1 else values[..., 0]
    elif values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if values.ndim not in (2, 3) or min(values.shape[-2:]) < MIN_SIDE:
        return None
    return to_bytes(values)


def to_bytes(values: np.ndarray) -> np.ndarray | None:
    """From 0..1 or any larger range to 0..255. None unless they are finite and not below zero."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values)
    if values.dtype.kind not in "buif" or not 0 <= values.min() <= (peak := values.max()) < np.inf:
        return None
    scale = 255 if peak <= 1 else min(255 / float(peak), 1)
    return np.rint(values * np.float32(scale)).astype(np.uint8, order="C")


def _check_bytes(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ArrayError(f"it unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MB")


def open_video(path: str) -> cv2.VideoCapture:
    video = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    if video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
        raise GaitError(
            f"{path} is over the limit of {MAX_PIXELS // 10**6} million pixels a frame."
        )
    return video


def count_video_frames(path: str) -> int:
    """How many frames really decode. The header of a cut file still promises all of them."""
    video, count = open_video(path), 0
    while video.grab():
        count += 1
    return count


class VideoReader:
    """Finds frames by counting them: seeking goes by time, which misses where the rate varies.

    It keeps its place, so the passes of a long clip, asked for in order, decode it once.
    """

    def __init__(self) -> None:
        self.path, self.number = "", 0

    def frames(self, path: str, numbers: set[int]) -> dict[int, np.ndarray]:
        """The grey frames with these numbers, counted from 1."""
        if path != self.path or min(numbers, default=0) <= self.number:
            self.path, self.number, self.video = path, 0, open_video(path)
        frames = {}
        for number in range(self.number + 1, max(numbers, default=0) + 1):
            self.number = number
            if self.video.grab() and number in numbers:
                frames[number] = cv2.cvtColor(self.video.retrieve()[1], cv2.COLOR_BGR2GRAY)
        return frames
