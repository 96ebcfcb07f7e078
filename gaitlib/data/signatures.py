"""A signature identifies one recording in any form: aligned, resized, mirrored or trimmed."""

import zipfile
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from gaitlib import GaitError, files
from gaitlib.data import cycles, store
from gaitlib.data.aligned import at_width
from gaitlib.data.silhouettes import MIN_FRAMES, align
from gaitlib.processes import in_parallel, in_pieces

SIZE = 64  # rows and columns of an aligned frame
WIDTH = 44  # the columns that every published form keeps
BAND_COUNT = 16
TEMPLATE_LENGTH = 128
MAX_FRAMES = 300  # of one sequence, from its start
MIN_PARALLEL_SEQUENCES = 2000  # fewer take less time than starting a process pool
READ_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


class Signature(NamedTuple):
    """A summary of one sequence, from which no image can be rebuilt.

    Attributes:
        template: Random projections of the GEI's row spectra, scaled to length 1. Shape
            `(TEMPLATE_LENGTH,)`, float16.
        motion: The frame-to-frame change in each horizontal band's fraction of the body. Shape
            `(frames - 1, BAND_COUNT)`, int8. It has no rows for a ready-made GEI.
        hashes: A hash of each frame's band areas. Shape `(frames,)`, uint32.
    """

    template: np.ndarray
    motion: np.ndarray
    hashes: np.ndarray


def compute_signature(bodies: Sequence[np.ndarray] | np.ndarray, is_aligned: bool) -> Signature:
    """Return the signature of one sequence.

    Args:
        bodies: Masks from 0 to 255, each cropped to its bounding box unless `is_aligned`.
        is_aligned: Whether they are aligned frames of one size. A GEI is one such frame.
    """
    bodies = bodies[:MAX_FRAMES]
    if is_aligned and len(bodies[0]) == SIZE:
        frames = np.asarray(bodies)
    else:
        center = 0.5 if is_aligned else None
        frames = np.array([align(body, SIZE, center) for body in bodies])
    frames = np.ascontiguousarray(at_width(frames, WIDTH))
    bands = frames.reshape(len(frames) * BAND_COUNT, -1)
    areas = cv2.reduce(bands, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).reshape(-1, BAND_COUNT)
    hashes = np.array([zlib.crc32(row) for row in areas], np.uint32)
    return Signature(_compute_template(frames), _compute_motion(areas), hashes)


def _compute_template(frames: np.ndarray) -> np.ndarray:
    if len(frames) >= MIN_FRAMES:  # complete cycles only, as in a ready-made GEI
        numbers = np.arange(len(frames))
        cycle = cycles.cycle_length(cycles.leg_spreads(frames), numbers, False)
        frames = frames[cycles.complete_cycles(numbers, cycle)]
    rows = frames.reshape(len(frames), -1)
    energy = cv2.reduce(rows, 0, cv2.REDUCE_AVG, dtype=cv2.CV_32F).reshape(SIZE, WIDTH)
    # The magnitude of a row's spectrum depends neither on a mirror nor on a horizontal shift.
    half_height = cv2.resize(energy, (WIDTH, SIZE // 2), interpolation=cv2.INTER_AREA)
    spectra = np.abs(np.fft.rfft(half_height))
    template = spectra[:, :8].ravel() @ _get_projection()
    return (template / max(np.linalg.norm(template), 1e-9)).astype(np.float16)


@cache
def _get_projection() -> np.ndarray:
    # Stored signatures depend on these values. Unlike Generator, RandomState never changes them.
    return np.random.RandomState(0).standard_normal((SIZE // 2 * 8, TEMPLATE_LENGTH))


def _compute_motion(areas: np.ndarray) -> np.ndarray:
    fractions = areas / np.maximum(areas.sum(axis=1, keepdims=True), 1)
    return np.rint(4000 * np.diff(fractions, axis=0)).clip(-127, 127).astype(np.int8)


def compute_stored_signatures(directory: Path, sequences: Sequence[np.ndarray]) -> list[Signature]:
    """Return the signature of each sequence, given as FRAME rows of the store in `directory`."""
    if len(sequences) < MIN_PARALLEL_SEQUENCES:
        return _compute_batch(directory, sequences)
    jobs = [(directory, piece) for piece in in_pieces(sequences, 500)]
    batches = in_parallel(_compute_batch, jobs, "Computing signatures")
    return [signature for batch in batches for signature in batch]


def _compute_batch(directory: Path, sequences: Sequence[np.ndarray]) -> list[Signature]:
    signatures = []
    for frames in sequences:
        rows = frames[:MAX_FRAMES]
        if rows["aligned"][0]:
            signatures.append(compute_signature(store.read_aligned(directory, rows), True))
        else:
            is_gei = rows["channels"][0] != store.BITS
            signatures.append(compute_signature(list(store.read(directory, rows)), is_gei))
    return signatures


def save_signatures(path: Path, signatures: Sequence[Signature], digest: str) -> None:
    """Write `signatures` with a `digest` of the data they describe. No name is stored."""
    motions = [signature.motion for signature in signatures]
    hashes = [signature.hashes for signature in signatures]
    with files.replacing(path) as temporary_path:
        np.savez(
            temporary_path,
            templates=np.array([signature.template for signature in signatures], np.float16),
            motions=np.concatenate([np.zeros((0, BAND_COUNT), np.int8), *motions]),
            hashes=np.concatenate([np.zeros(0, np.uint32), *hashes]),
            lengths=np.array([len(motion) for motion in motions], int),
            digest=digest,
        )


def read_digest(path: Path) -> str:
    """Return the digest in a file of `save_signatures`, or "" if it is missing or corrupt."""
    try:
        with np.load(path) as saved:
            return "" if saved.zip.testzip() else saved["digest"].item()
    except READ_ERRORS:
        return ""


def load_signatures(path: Path) -> list[Signature]:
    """Read a file of `save_signatures`.

    Raises:
        GaitError: If the file is missing or corrupt.
    """
    try:
        with np.load(path) as saved:
            motions = np.split(saved["motions"], saved["lengths"].cumsum())[:-1]
            hashes = np.split(saved["hashes"], (saved["lengths"] + 1).cumsum())[:-1]
            return list(map(Signature, saved["templates"], motions, hashes, strict=True))
    except READ_ERRORS as error:
        raise GaitError(f"The training signatures in {path} cannot be read: {error}") from None
