"""Random changes to training images. None flips them, since that would change the view."""

import cv2
import numpy as np

from gaitlib.networks.backend import keras

STILL = np.eye(2, 3, dtype=np.float32)


def draw_move(
    rng: np.random.Generator, shape: tuple[int, ...], rotation: float, shift: float
) -> np.ndarray:
    """A turn up to `rotation` degrees and a `shift` (a share of the image): a 2 x 3 matrix."""
    extent = np.array([shape[1], shape[0]])
    matrix = cv2.getRotationMatrix2D(
        ((extent - 1) / 2).tolist(), rng.uniform(-rotation, rotation), 1
    )
    matrix[:, 2] = matrix[:, 2] + rng.uniform(-shift, shift, 2) * extent
    return matrix


def move(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """On the CPU, filling with the nearest pixel."""
    return cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


class Move(keras.Layer):
    """Resizes a batch and does what `move` does, on the training device. It takes inverse matrices.

    Keras's own random layers cannot be compiled under TensorFlow, and would draw other numbers.
    """

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__(dtype="float32")
        self.shape = shape

    def call(self, images: keras.KerasTensor, inverses: keras.KerasTensor) -> keras.KerasTensor:
        ops, (height, width) = keras.ops, images.shape[1:3]
        rows, columns = map(
            ops.convert_to_tensor, np.indices(self.shape, np.float32).reshape(2, -1)
        )
        # Written out, because a GPU multiplies matrices with too few digits for a pixel's place.
        x, y = (
            inverses[:, n, :1] * columns + inverses[:, n, 1:2] * rows + inverses[:, n, 2:]
            for n in (0, 1)
        )
        x = ops.clip((x + 0.5) * width / self.shape[1] - 0.5, 0, width - 1)
        y = ops.clip((y + 0.5) * height / self.shape[0] - 0.5, 0, height - 1)
        left, top = ops.minimum(ops.floor(x), width - 2), ops.minimum(ops.floor(y), height - 2)
        first = ops.arange(ops.shape(images)[0], dtype="int32")[:, None] * height * width
        corner = first + ops.cast(top * width + left, "int32")
        pixels, blend = ops.cast(ops.reshape(images, (-1, 3)), "float32"), 0.0
        for down, row_share in enumerate([1 - (y - top), y - top]):
            for right, share in enumerate([1 - (x - left), x - left]):
                blend += (row_share * share)[..., None] * ops.take(
                    pixels, corner + down * width + right, axis=0
                )
        return ops.cast(ops.reshape(blend + 0.5, (-1, *self.shape, 3)), "uint8")

    def compute_output_spec(
        self, images: keras.KerasTensor, inverses: keras.KerasTensor
    ) -> keras.KerasTensor:
        return keras.KerasTensor((images.shape[0], *self.shape, 3), "uint8")


def draw_build(
    rng: np.random.Generator, shape: tuple[int, ...], spread: float
) -> tuple[np.ndarray, np.ndarray]:
    """A random body-shape warp: at each height wider or narrower, and longer or shorter."""
    height, width = shape[:2]
    levels, middle = np.linspace(0, 1, height), (width - 1) / 2
    girth = np.exp(np.interp(levels, np.linspace(0, 1, 8), rng.normal(0, spread, 8)))
    joints = np.append(0, np.exp(rng.normal(0, 0.7 * spread, 6)).cumsum())
    rows = np.interp(levels, np.linspace(0, 1, 7), joints / joints[-1]) * (height - 1)
    columns = middle + (np.arange(width) - middle) / girth[:, None]
    return columns.astype(np.float32), np.repeat(rows[:, None], width, axis=1).astype(np.float32)


def rebuild(image: np.ndarray, build: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return cv2.remap(image, *build, cv2.INTER_LINEAR)
