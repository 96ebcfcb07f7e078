"""Stream images from the cache into Keras, for training and for embedding."""

import math
import os
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from gaitlib.config.keys import Key
from gaitlib.config.protocols import subjects_of
from gaitlib.config.settings import Settings
from gaitlib.modalities.images import Modalities, draw
from gaitlib.networks import augmentation, devices
from gaitlib.networks.backend import keras
from gaitlib.runs.branches import Branch

EMBEDDING_BATCH = 32
KEPT_BYTES = 2**29  # of resized images, which later epochs then need not read again


def as_rgb(image: np.ndarray) -> np.ndarray:
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


def fed_shape(settings: Settings, on_device: bool) -> tuple[int, int]:
    """The device enlarges images itself. Shrinking them first leaves less to send."""
    height, width = settings.image_shape
    sent = min(height, settings.aligned_size) if on_device else height
    return sent, round(width * sent / height)


def to_show(batch: np.ndarray) -> np.ndarray:
    """One image for each sample: of a set the first, and of a snippet one frame."""
    images = batch[:, 0] if batch.ndim == 5 else batch
    return images if images.shape[-1] == 3 else images[..., 0]


def model_inputs(
    trunk: keras.Model, settings: Settings, on_device: bool
) -> tuple[list, keras.KerasTensor]:
    """What `Batches` feeds for one modality, and the augmented image that a trunk then sees."""
    image = keras.Input((*fed_shape(settings, on_device), 3), dtype="uint8")
    if not on_device:
        return [image], image
    move = keras.Input((2, 3), dtype="float32")
    return [image, move], augmentation.Move(settings.image_shape)(image, move)


class Batches(keras.utils.PyDataset):
    """A branch's training batches. Each depends only on the seed, the epoch and its place in it.

    On the GPU's path, each modality's images are followed by what `augmentation.Move` takes.
    """

    def __init__(self, images: Modalities, branch: Branch, settings: Settings) -> None:
        super().__init__()
        self.images, self.branch, self.settings = images, branch, settings
        self.on_device = branch.tuned
        self.shape = fed_shape(settings, self.on_device)
        label = {subject: index for index, subject in enumerate(subjects_of(branch.train))}
        self.frames = [[images.frames(m, key) for m in branch.modalities] for key in branch.train]
        # Jointly trained, a sequence's one GEI is paired with each of its sampled frames.
        self.samples = np.array(
            [
                (label[key.subject], row, index)
                for row, key in enumerate(branch.train)
                for index in range(max(map(len, self.frames[row])))
            ]
        )
        self.by_person = [self.samples[self.samples[:, 0] == person] for person in label.values()]
        self._image = lru_cache(KEPT_BYTES // (3 * self.shape[0] * self.shape[1]))(self._read)
        self.for_epoch(0)

    def for_epoch(self, epoch: int, steps: int = 0) -> Batches:
        self.seed, self.steps = [self.branch.seed, epoch], steps or self.branch.steps
        self.order = np.random.default_rng(self.seed).permutation(self.samples)
        return self

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple:
        settings, size = self.settings, self.branch.batch_size
        rng = np.random.default_rng([*self.seed, 1 + step])
        if settings.loss == "softmax":  # with min_steps, an epoch may go round more than once
            chosen = self.order.take(range(step * size, (step + 1) * size), axis=0, mode="wrap")
        else:
            chosen = self._balanced(rng)
        inputs = []
        for column in range(len(self.branch.modalities)):
            batch = [
                self._image(row, column, index % len(self.frames[row][column]))
                for _, row, index in chosen.tolist()
            ]
            if settings.reshape:
                # One warp for the whole batch. One for each subject would identify the subjects.
                build = augmentation.draw_build(rng, self.shape, settings.reshape)
                batch = [augmentation.rebuild(image, build) for image in batch]
            moves = [augmentation.STILL] * size
            if self.branch.recipe["augment"]:
                moves = [
                    augmentation.draw_move(
                        rng, settings.image_shape, settings.rotation, settings.shift
                    )
                    for _ in batch
                ]
                if not self.on_device:
                    batch = list(map(augmentation.move, batch, moves, strict=True))
            inputs.append(np.stack([as_rgb(image) for image in batch]))
            if self.on_device:
                inputs.append(np.array([cv2.invertAffineTransform(m) for m in moves], np.float32))
        return tuple(inputs), targets(chosen[:, 0], settings)

    def _balanced(self, rng: np.random.Generator) -> np.ndarray:
        """A few walks each of a few people, so that every walk has others to be compared with."""
        size, each = self.branch.batch_size, self.settings.walks_a_person
        people = [self.by_person[n] for n in some_people(rng, len(self.by_person), size, each)]
        return np.concatenate([rng.choice(own, each, len(own) < each) for own in people])[:size]

    def _read(self, row: int, column: int, index: int) -> np.ndarray:
        return self.images.image(
            self.branch.modalities[column], self.frames[row][column][index], *self.shape
        )


def some_people(rng: np.random.Generator, everyone: int, size: int, each: int) -> np.ndarray:
    """Enough to fill a batch with `each` walks apiece. Nobody comes twice unless all must."""
    return np.resize(rng.permutation(everyone), math.ceil(size / each))


def targets(people: np.ndarray, settings: Settings, views: np.ndarray | None = None) -> tuple:
    """One for each output of the model."""
    wanted = [people, people] if settings.classifier_weight else [people]
    return (*wanted, views) if settings.view_gates else tuple(wanted)


def infer(model: keras.Model, batch: Any) -> Any:
    model.jit_compile = devices.uses_xla(tuned=False)
    return model.predict_on_batch(batch)


def predict(trunk: keras.Model, images: list[np.ndarray]) -> np.ndarray:
    """Features in batches of one size, so that the trunk is seldom traced again."""
    features, shape = [], trunk.input_shape[1:]
    least = 2 if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" else 1  # see onednn.py
    size = max(min(len(images), EMBEDDING_BATCH), least)
    for start in range(0, len(images), size):
        batch = images[start : start + size]
        shaped = list(map(as_rgb, batch)) if shape[-1] == 3 else batch
        features.append(infer(trunk, np.resize(shaped, (size, *shape)))[: len(batch)])
    return np.concatenate(features)


def embed(
    trunk: keras.Model, images: Modalities, modality: str, keys: list[Key], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each sequence: the features of one random frame, and the mean over its sampled frames."""
    shape, one, mean = trunk.input_shape[-3:-1], [], []
    for start in range(0, len(keys), EMBEDDING_BATCH):
        frames = {
            key: images.frames(modality, key) for key in keys[start : start + EMBEDDING_BATCH]
        }
        features = predict(
            trunk,
            [images.image(modality, frame, *shape) for own in frames.values() for frame in own],
        )
        ends = np.cumsum([len(own) for own in frames.values()])
        for key, own in zip(frames, np.split(features, ends[:-1]), strict=True):
            one.append(own[draw(key, len(own), 1, seed + 1)[0]].copy())
            mean.append(own.mean(axis=0))
    return np.array(one), np.array(mean)
