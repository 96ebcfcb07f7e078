"""The contour modality: each row of a silhouette is described by its edges.

The rows of consecutive frames, side by side, make one small image of rows by time. An ordinary 2D
network then sees a whole gait cycle for less than the cost of one silhouette.

An array of *edges* ends in `(rows, frames, EDGE_COUNT)`. Its last axis holds, in pixels of a
`ROW_COUNT`-pixel silhouette:

- `left` and `right`, the outer edges of the body, from the image's center;
- `gap_left` and `gap_right`, the outer ends of the background between them, or else both the
  row's center;
- `area`, the sum of the row.
"""

import cv2
import numpy as np

ROW_COUNT = 64
EDGE_COUNT = 5
CHANNEL_COUNT = 16
STEPS_PER_PIXEL = 4  # of stored edges
STORED_OFFSETS = np.array([128, 128, 128, 128, 0], np.float32)
LENGTH_UNIT = 6  # pixels, about half the width of a torso
HEAD_ROWS = slice(1, 8)
STEPS_PER_UNIT = 48  # of the channels, which are bytes around 128


def extract_edges(silhouettes: np.ndarray) -> np.ndarray:
    """Return the edges of aligned silhouettes. Gray pixels move an edge by their coverage.

    Args:
        silhouettes: Shape `(frames, size, size)`, uint8. They are resized to `ROW_COUNT`.

    Returns:
        Shape `(ROW_COUNT, frames, EDGE_COUNT)`, float32. An empty row is all zeros.
    """
    if silhouettes.shape[1] != ROW_COUNT:
        size = (ROW_COUNT, ROW_COUNT)
        resized = [cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in silhouettes]
        silhouettes = np.array(resized)
    rows = np.ascontiguousarray(silhouettes).reshape(-1, ROW_COUNT)
    padded = cv2.copyMakeBorder(rows, 0, 0, 1, 1, cv2.BORDER_CONSTANT).ravel()
    row_length = ROW_COUNT + 2

    # A crossing lies between two pixels on different sides of half coverage. In each row they
    # alternate between entering the body and leaving it.
    is_body = padded > 127
    crossings = np.flatnonzero(is_body[:-1] != is_body[1:])
    row_indices, columns = np.divmod(crossings, row_length)
    excess_coverage = (padded[crossings].astype(np.float32) + padded[crossings + 1]) / 255 - 1
    excess_coverage[::2] *= -1
    positions = columns + excess_coverage - ROW_COUNT / 2

    first = np.flatnonzero(np.diff(row_indices, prepend=-1))
    last = np.flatnonzero(np.diff(row_indices, append=len(rows)))
    has_gap = last - first > 1
    center = (positions[first] + positions[last]) / 2
    edges = np.zeros((EDGE_COUNT, len(rows)), np.float32)
    occupied = row_indices[first]
    edges[0, occupied] = positions[first]
    edges[1, occupied] = positions[last]
    edges[2, occupied] = np.where(has_gap, positions[first + 1], center)
    edges[3, occupied] = np.where(has_gap, positions[last - 1], center)
    edges[4] = cv2.reduce(rows, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[:, 0] / 255
    return edges.reshape(EDGE_COUNT, -1, ROW_COUNT).transpose(2, 1, 0)


def encode_edges(edges: np.ndarray) -> np.ndarray:
    """Return `edges` as uint8, in steps of a quarter pixel."""
    return np.rint(STEPS_PER_PIXEL * edges + STORED_OFFSETS).clip(0, 255).astype(np.uint8)


def decode_edges(stored: np.ndarray) -> np.ndarray:
    """Invert `encode_edges`."""
    return (stored - STORED_OFFSETS) / np.float32(STEPS_PER_PIXEL)


def select_clip_frames(
    frame_count: int, positions: np.ndarray, clip_length: int, cycle_length: int
) -> np.ndarray:
    """Return the frame indices of clips, as `(len(positions), clip_length)`.

    Args:
        positions: Where each clip lies in the sequence, from 0 (its start) to 1 (its end).
        cycle_length: The number of frames by which a clip steps back when the sequence ends.
    """
    starts = np.rint(positions * max(frame_count - clip_length, 0)).astype(int)
    indices = starts[:, None] + np.arange(clip_length)
    period = min(cycle_length, frame_count)
    repeated = frame_count - period + (indices - frame_count) % period
    return np.where(indices < frame_count, indices, repeated)


def apply_shape_warp(
    edges: np.ndarray, source_rows: np.ndarray, scales: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Return `edges` with another body shape.

    Args:
        source_rows: For each row, the row that it is taken from. Shape `(ROW_COUNT,)`.
        scales: The factor of each row's width. Shape `(ROW_COUNT,)`.
        shifts: The horizontal shift of each row, in pixels. Shape `(ROW_COUNT,)`.
    """
    warped = edges.take(source_rows, axis=-3) * np.float32(scales[:, None, None])
    warped += np.float32(shifts[:, None, None] * [1, 1, 1, 1, 0])
    return warped


def add_mask_noise(rng: np.random.Generator, edges: np.ndarray) -> np.ndarray:
    """Return one clip's `edges` as a poor segmenter would give them.

    The outline gets ragged and thicker or thinner, and some rows get a hole or a stray blob.

    Args:
        edges: Shape `(ROW_COUNT, frames, EDGE_COUNT)`.
    """
    strength = rng.uniform(0.2, 1)
    frame_count = edges.shape[1]
    left, right, gap_left, gap_right, area = np.moveaxis(edges, -1, 0)

    def sample_field() -> np.ndarray:
        """Unit noise that is smooth over a few rows, and partly constant over time."""
        coarse = 0.8 * rng.standard_normal((ROW_COUNT // 3, frame_count), np.float32)
        coarse += 0.6 * rng.standard_normal((ROW_COUNT // 3, 1), np.float32)
        return cv2.resize(coarse, (frame_count, ROW_COUNT), interpolation=cv2.INTER_CUBIC)

    def sample_growth() -> np.ndarray:
        """The far tail of the noise is a blob beside the body."""
        field = sample_field()
        return strength * (0.7 * field + 3 * np.maximum(field - 1.8, 0))

    thickening = rng.normal(0, 0.2)
    left_growth = thickening + sample_growth()
    right_growth = thickening + sample_growth()
    left = left - left_growth
    right = np.maximum(right + right_growth, left)
    width = right - left

    has_gap = gap_right > gap_left
    hole_width = np.clip(4 * (strength * sample_field() - 1.2), 0, 0.8 * width)
    hole_center = (left + right) / 2 + (hole_width > 0) * np.clip(sample_field(), -1, 1) * width / 4
    gap_left = np.where(has_gap, gap_left + strength * sample_field(), hole_center - hole_width / 2)
    gap_right = np.where(has_gap, gap_right, hole_center + hole_width / 2)
    gap_left = np.minimum(gap_left, gap_right)
    area = np.clip(area + left_growth + right_growth - hole_width, 0, width)
    return np.stack([left, right, gap_left, gap_right, area], axis=-1, dtype=np.float32)


def compute_channels(edges: np.ndarray) -> np.ndarray:
    """Return what a network sees of clips.

    Args:
        edges: Shape `(clips, ROW_COUNT, frames, EDGE_COUNT)`.

    Returns:
        Shape `(clips, ROW_COUNT, frames, CHANNEL_COUNT)`, uint8, in which 128 stands for zero.
    """
    lengths = np.ascontiguousarray(np.moveaxis(edges, -1, 0), np.float32) / np.float32(LENGTH_UNIT)
    left, right, gap_left, gap_right, area = lengths
    center = (left + right) / 2
    width = right - left
    # Alignment centers each frame on its mass, which sways with the legs. The head is steadier.
    offset = center - center[:, HEAD_ROWS].mean(axis=1, keepdims=True)
    left_slope = 3 * np.diff(left, axis=1, prepend=left[:, :1])
    right_slope = 3 * np.diff(right, axis=1, prepend=right[:, :1])

    channels = np.empty((CHANNEL_COUNT, *center.shape), np.float32)
    channels[0] = offset
    channels[1] = width - 2
    channels[2] = gap_right - gap_left
    channels[3] = (gap_left + gap_right) / 2 - center
    channels[4] = width - area
    channels[5] = 2 * _subtract_time_mean(offset)
    channels[6] = 2 * _subtract_time_mean(width)
    channels[7] = 2 * _subtract_time_mean(center)
    channels[8] = left_slope
    channels[9] = right_slope
    channels[10] = 2 * _compute_time_mean(left_slope)
    channels[11] = 2 * _compute_time_mean(right_slope)
    for index, values in enumerate([left, right, offset, width], start=12):
        swing = _subtract_time_mean(values)  # its timing, whatever its amplitude
        channels[index] = 0.7 * swing / (np.sqrt(_compute_time_mean(swing * swing)) + 0.05)
    # Large values are compressed, so that a hole or a stray blob cannot dominate.
    for channel in channels:  # one at a time stays in the processor's cache
        channel *= 1.3 * STEPS_PER_UNIT / np.sqrt(1 + 2 * np.abs(channel))
        channel += 128.5
        channel.clip(0, 255, out=channel)
    planes = channels.astype(np.uint8).reshape(CHANNEL_COUNT, -1)
    return cv2.transpose(planes).reshape(*center.shape, CHANNEL_COUNT)


def is_clip_shape(shape: tuple[int, ...]) -> bool:
    """Return whether samples of this shape are contour clips. A snippet has fewer channels."""
    return shape[-1] == CHANNEL_COUNT


def draw_edges(edges: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return an RGB image of rows by time, to look at and for backbones that take images.

    Red is the row's offset from the head, green its width, and blue the width of its gap.

    Args:
        edges: Shape `(ROW_COUNT, frames, EDGE_COUNT)`.
    """
    left, right, gap_left, gap_right, _ = np.moveaxis(edges, -1, 0)
    center = (left + right) / 2
    offset = center - center[HEAD_ROWS].mean(axis=0)
    image = np.stack([128 + 12 * offset, 8 * (right - left), 12 * (gap_right - gap_left)], axis=-1)
    return cv2.resize(image.clip(0, 255).astype(np.uint8), (width, height))


def _compute_time_mean(values: np.ndarray) -> np.ndarray:
    frame_count = values.shape[-1]
    return values @ np.full((frame_count, 1), 1 / frame_count, np.float32)  # faster than `mean`


def _subtract_time_mean(values: np.ndarray) -> np.ndarray:
    return values - _compute_time_mean(values)
