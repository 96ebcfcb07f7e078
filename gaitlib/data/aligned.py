"""Frames that come aligned, as in OpenGait's pickles. They are used as they are, grey edges too.

Each function takes a whole walk, (frames, height, width) from 0 to 255.
"""

import numpy as np

from gaitlib.data.silhouettes import MAX_LABELS, median_column

LARGEST_PUBLISHED = 128  # rows
SAMPLES = 16  # frames


def recognised(
    frames: np.ndarray, published: bool, assume_aligned: bool = False
) -> tuple[np.ndarray, np.ndarray] | None:
    """The frames that show a body and their numbers, or None if they are masks still to be aligned.

    A `published` benchmark's small frames always count, since other people's models get them so.
    With `assume_aligned`, frames of any size do.
    """
    count, height, width = frames.shape[:3]
    if frames.ndim > 3 or not count or width > height or frames[:, 0, 0].all():
        return None
    peaks = frames.reshape(count, -1).max(axis=1)
    if (peak := peaks.max()) <= MAX_LABELS:  # 0/1, or the numbers of a body's parts
        frames, peaks = (frames > 0) * np.uint8(255), (peaks > 0) * 255
    elif peak <= 127:
        return None
    shown = np.flatnonzero(peaks > 127)
    frames = frames if len(shown) == count else frames[shown]
    is_trusted = assume_aligned or (published and height <= LARGEST_PUBLISHED)
    if len(shown) and not is_trusted:
        edge = height // 16 + 1
        spans = frames[:, :edge].any(axis=(1, 2)) & frames[:, -edge:].any(axis=(1, 2))
        if spans.mean() < 0.8 or not centred(frames):
            return None
    return frames, shown + 1


def centred(frames: np.ndarray) -> bool:
    """Whether the body stays near the middle. Aligners differ by a few columns in where that is."""
    count, height, width = frames.shape
    sample = frames[:: count // SAMPLES + 1]
    columns = sorted(median_column(frame) for frame in sample if frame.any()) or [0]
    low, middle, high = (columns[(len(columns) - 1) * n // 4] for n in (1, 2, 3))
    return abs(middle - width / 2) <= height / 8 and high - low <= height / 16


def at_width(frames: np.ndarray, width: int) -> np.ndarray:
    """With equal margins added or cut."""
    spare = width - frames.shape[-1]
    if spare <= 0:
        return frames[..., -spare // 2 :][..., :width]
    widened = np.zeros((*frames.shape[:-1], width), np.uint8)
    widened[..., spare // 2 :][..., : frames.shape[-1]] = frames
    return widened


def mirrored(frames: np.ndarray) -> np.ndarray:
    """Alignment puts the median just right of the middle. If the mirror moves it, it goes back."""
    turned = frames[..., ::-1]
    if median_column(turned.mean(axis=0).astype(np.uint8)) == frames.shape[2] // 2 - 1:
        return np.pad(turned, ((0, 0), (0, 0), (1, 0)))[..., :-1]
    return turned
