"""From a mask to an aligned silhouette (Takemura et al. 2018)."""

from typing import NamedTuple

import cv2
import numpy as np

MIN_PIXELS = 40  # foreground pixels in a usable frame
MIN_FRAMES = 5  # usable frames in a usable sequence
SPECK = 0.05  # of the largest piece of a mask
MAX_LABELS = 32  # human parsers name up to about 28 parts

BLANK, PHOTOGRAPH, INVERTED = "blank", "a photograph, not a mask", "inverted (white background)"


class Body(NamedTuple):
    """A mask cut to its bounding box, and where that box lay in the frame."""

    pixels: np.ndarray
    top: int
    left: int

    def mirrored(self, frame_width: int) -> Body:
        left = frame_width - self.left - self.pixels.shape[1]
        return Body(self.pixels[:, ::-1].copy(), self.top, left)


Sighting = tuple[int, Body]  # a frame number, and the body in that frame


def find_body(image: np.ndarray, labels: bool = False) -> Body | str:
    """The body (0 or 255) in a mask of any depth and channels, or why there is none.

    With `labels`, a mask that numbers or colours the parts of the body counts in full.
    """
    if image.ndim == 3:
        image = _one_channel(image)
    if image.dtype != np.uint8:
        image = cv2.convertScaleAbs(image, alpha=255 / max(float(image.max()), 1))
    # Cutting first means that everything below touches a tenth of the pixels.
    left, top, width, height = cv2.boundingRect(image)
    if width * height < MIN_PIXELS:
        return BLANK
    grey = image[top : top + height, left : left + width]
    peak = int(grey.max())  # 1 in a 0/1 mask
    labelled = labels and _has_part_labels(grey, peak, image)
    pixels = cv2.threshold(grey, 0 if labelled else peak / 2, 255, cv2.THRESH_BINARY)[1]
    if grey.size > image.size / 2 and not labelled:
        if cv2.countNonZero(cv2.inRange(grey, peak // 8 + 1, peak * 7 // 8)) > image.size / 3:
            return PHOTOGRAPH
        border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
        if np.mean(border > peak / 2) > 0.7:
            return INVERTED
    if cv2.countNonZero(pixels) < MIN_PIXELS:
        return BLANK
    x, y, width, height = cv2.boundingRect(pixels)  # tighter where JPEG left a faint halo
    return Body(pixels[y : y + height, x : x + width], top + y, left + x)


def _has_part_labels(grey: np.ndarray, peak: int, image: np.ndarray) -> bool:
    """Whether the fainter half of the values are parts, and not soft edges or a background."""
    faint = cv2.inRange(grey, 1, peak // 2) > 0
    if peak < 2 or not faint.any() or cv2.countNonZero(image) > 0.8 * image.size:
        return False
    if peak <= MAX_LABELS:
        return True
    values = np.flatnonzero(np.bincount(grey.ravel()))
    if len(values) > MAX_LABELS or values[-2:].tolist() == [127, 255] and len(values) <= 3:
        return False  # OpenCV's background subtractors mark a shadow 127
    flat = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) == 0
    return bool(flat[faint].mean() > 0.4)


def _one_channel(image: np.ndarray) -> np.ndarray:
    colour = np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])
    if image.shape[2] == 3 or image[..., 3].min() == image[..., 3].max():
        return colour
    return np.ascontiguousarray(image[..., 3])  # a cut-out: whatever is opaque is the body


def is_mean(image: np.ndarray, likely: bool) -> bool:
    """Whether a grey image is a GEI, and not a mask with soft edges or part labels.

    From the side a GEI has broad grey areas. From the front its grey is thin, like a soft edge,
    and counts only if a GEI is `likely` anyway.
    """
    peak = int(image.max())
    body = int(np.count_nonzero(image > peak // 8))
    grey = cv2.inRange(image, peak // 8 + 1, peak * 7 // 8)
    levels = len(np.unique(image)) if grey.any() else 2
    if peak <= MAX_LABELS or levels < 10 or why_no_gei(image):
        return False
    if likely:
        return cv2.countNonZero(grey) > 0.15 * body
    side = max(len(image) // 20, 3)
    broad = cv2.erode(grey, np.ones((side, side), np.uint8))
    flat = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) == 0
    return cv2.countNonZero(broad) > 0.12 * body and bool(
        levels > 20 or flat[grey > 0].mean() < 0.5  # the parts of a body are few, and flat
    )


def why_no_gei(image: np.ndarray) -> str:
    """Beside its head, a GEI is black."""
    dim = np.count_nonzero(image[: len(image) // 8 + 1] < 32)
    return "" if dim > image.size / 32 else "not a GEI, which is a light body on black"


def clean(pixels: np.ndarray) -> np.ndarray:
    """Without specks, which would change the scale, and with pinholes closed."""
    _, pieces, sizes, _ = cv2.connectedComponentsWithStats(pixels & 128)  # grey is cut at half
    areas = np.append(0, sizes[1:, cv2.CC_STAT_AREA])
    kept = np.where(areas > SPECK * areas.max(), 255, 0).astype(np.uint8)[np.asarray(pieces, int)]
    padded = cv2.copyMakeBorder(kept, 2, 2, 2, 2, cv2.BORDER_CONSTANT)
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    left, top, width, height = cv2.boundingRect(closed)
    return closed[top : top + height, left : left + width]


def median_column(pixels: np.ndarray) -> int:
    """The column that splits the foreground mass in half."""
    mass = cv2.reduce(pixels, 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[0].cumsum()
    return int(mass.searchsorted(mass[-1] // 2, side="right"))


def align(pixels: np.ndarray, size: int, centre: float | None = None) -> np.ndarray:
    """Scale a crop to `size` rows, centre it and pad it to a square.

    The centre is the median column, unless given as a share of the crop's width.
    """
    height, width = pixels.shape[:2]
    width = max(round(width * size / height), 1)
    scaled = cv2.resize(pixels, (width, size), interpolation=cv2.INTER_CUBIC)
    shift = size // 2 - (median_column(scaled) if centre is None else round(centre * width))
    first, last = max(-shift, 0), min(size - shift, width)
    square = np.zeros((size, size, *pixels.shape[2:]), np.uint8)
    square[:, first + shift : last + shift] = scaled[:, first:last]
    return square
