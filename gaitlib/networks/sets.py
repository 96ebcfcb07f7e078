"""Feed the networks that take a set of frames, for training and for embedding.

A sample is (frames, height, width, channels). The GEI and its crops are sets of one.
"""

import math
from functools import lru_cache

import cv2
import numpy as np
from natsort import natsorted

from gaitlib import processes
from gaitlib.config.keys import Key
from gaitlib.config.protocols import subjects_of
from gaitlib.config.settings import Settings
from gaitlib.core import contours
from gaitlib.modalities import gei
from gaitlib.modalities.images import CYCLE, Modalities, Shape
from gaitlib.networks import feeding
from gaitlib.networks.backend import keras
from gaitlib.networks.pooling import split_at_pooling
from gaitlib.runs import workers
from gaitlib.runs.branches import Branch

LONGEST_WINDOW = 60  # frames in a training GEI; the shortest is a cycle
RESERVED_BYTES = 2 * 2**30  # for Keras and the network, beside the cached frames
PIECE = 8  # frames a call, where a network takes the whole walk
RESHAPED = 0.85  # the share of batches that get another build
AUGMENTED = 0.3  # the share of walks that are turned, and the share that lose a rectangle


def over_a_cycle(length: int | np.ndarray, start: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """For each set, one frame from each equal part of a cycle: (sets, frames), like `chance`.

    `start` places each cycle in its walk, and `chance` each frame in its part, from 0 to 1. A few
    frames drawn freely would often miss the widest or the narrowest pose.
    """
    length, count = np.reshape(length, (-1, 1)), chance.shape[1]
    window = np.minimum(length, CYCLE)
    within = (np.arange(count) + chance) * window / count
    return (start[:, None] * (length - window) + within).astype(int)


def around(middles: np.ndarray, settings: Settings) -> np.ndarray:
    """The frames of each middle's snippet. Some may lie beyond the ends of the walk."""
    offsets = settings.snippet_gap * (np.arange(settings.snippet) - settings.snippet // 2)
    return middles[..., None] + offsets


def snippets(walk: np.ndarray, middles: np.ndarray, settings: Settings) -> np.ndarray:
    """Each frame with its neighbours as channels, which lets a plain convolution see motion."""
    return np.moveaxis(walk.take(around(middles, settings), axis=0, mode="clip"), -3, -1)


def window_gei(rng: np.random.Generator, walk: np.ndarray) -> np.ndarray:
    """The mean of a random stretch of the walk, so that no two steps see the same GEI."""
    length = min(len(walk), int(rng.integers(CYCLE, LONGEST_WINDOW + 1)))
    total = gei.total(walk[rng.integers(len(walk) - length + 1) :][:length]).astype(np.uint16)
    return ((total + length // 2) // length).astype(np.uint8)


def turn_and_erase(rng: np.random.Generator, planes: np.ndarray, rotation: float) -> None:
    """GaitBase's augmentation, in place. All of a sample's (planes, height, width) change alike."""
    height, width = planes.shape[1:]
    if rng.random() < AUGMENTED:
        middle = ((width - 1) / 2, (height - 1) / 2)
        turn = cv2.getRotationMatrix2D(middle, rng.uniform(-rotation, rotation), 1)
        for plane in planes:
            plane[:] = cv2.warpAffine(plane, turn, (width, height))
    if rng.random() < AUGMENTED:
        area, aspect = rng.uniform(0.05, 0.2) * height * width, rng.uniform(0.3, 3.33)
        rows, columns = (
            min(round((area * aspect) ** 0.5), height),
            min(round((area / aspect) ** 0.5), width),
        )
        top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
        planes[:, top : top + rows, left : left + columns] = 0


def sample_shape_warp(
    rng: np.random.Generator, height: int, spread: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's source row, width factor and horizontal shift, for a random body shape.

    `spread` is the standard deviation of the log width factor.
    """
    joints = np.linspace(0, height - 1, 5)

    def interpolate_rows(at_joints: np.ndarray) -> np.ndarray:
        return np.interp(np.arange(height), joints, at_joints)

    rows = interpolate_rows(joints + np.pad(rng.normal(0, 0.31 * height * spread, 3), 1))
    scales = np.exp(rng.normal(0, spread) + interpolate_rows(rng.normal(0, spread, 5)))
    shifts = interpolate_rows(rng.normal(0, 0.16 * height * spread, 5))
    return rows.round().clip(0, height - 1).astype(int), scales, shifts


def another_build(rng: np.random.Generator, shape: Shape, spread: float) -> np.ndarray:
    """For each pixel, the place from which it is taken: (height, width), counted row by row."""
    height, width = shape
    rows, scales, shifts = sample_shape_warp(rng, height, spread)
    middle = (width - 1) / 2
    columns = middle + (np.arange(width) - middle) * scales[:, None] + shifts[:, None]
    return rows[:, None] * width + columns.round().clip(0, width - 1).astype(int)


def cut_clips(stored: np.ndarray, positions: np.ndarray, clip_length: int) -> np.ndarray:
    """Return clips of one sequence's encoded edges: (clips, rows, clip_length, edges)."""
    indices = contours.select_clip_frames(stored.shape[1], positions, clip_length, CYCLE)
    return stored.take(indices, axis=1).swapaxes(0, 1)


def compute_test_clips(stored: np.ndarray, clip_count: int, clip_length: int) -> np.ndarray:
    """Return the channels of clips that are spread over a sequence, from its start to its end."""
    clips = cut_clips(stored, np.linspace(0, 1, clip_count), clip_length)
    return contours.compute_channels(contours.decode_edges(clips))


def rebuilt(samples: np.ndarray, build: np.ndarray) -> np.ndarray:
    """Of any array that ends in (height, width, channels)."""
    return samples.reshape(*samples.shape[:-3], build.size, -1).take(build, axis=-2)


def model_inputs(trunk: keras.Model, settings: Settings, on_device: bool) -> tuple:
    """As `feeding.model_inputs`. A GPU takes frames as they lie in memory, and rebuilds them.

    That is most of the work of making a batch.
    """
    count, height, width, channels = trunk.input_shape[1:]
    if not on_device or contours.is_clip_shape(trunk.input_shape):
        frames = keras.Input((count, height, width, channels), dtype="uint8")
        return [frames], frames
    planes = keras.Input((count, channels, height, width), dtype="uint8")
    build, ops = keras.Input((height, width), dtype="int32"), keras.ops
    taken = ops.take(ops.reshape(planes, (-1, count, channels, height * width)), build[0], axis=3)
    return [planes, build], ops.transpose(taken, (0, 1, 3, 4, 2))


class Batches(keras.utils.PyDataset):
    """A few walks each of a few people. A batch depends only on its seed, epoch and place."""

    def __init__(self, images: Modalities, branch: Branch, settings: Settings) -> None:
        super().__init__()
        self.images, self.branch, self.settings = images, branch, settings
        self.by_person: dict[str, list[Key]] = {name: [] for name in subjects_of(branch.train)}
        for key in branch.train:
            self.by_person[key.subject].append(key)
        # Any number of views is spread over the gates, so that a model suits other data too.
        views = natsorted({key.view for key in branch.train})
        places = (np.arange(len(views)) + 0.5) * settings.view_gates // len(views)
        self.gates = dict(zip(views, places.astype(int), strict=True))
        self.chances = [_chances(keys, settings.balance) for keys in self.by_person.values()]
        # Aligning a walk takes longer than training on it, so half of the memory may keep them.
        memory = max(processes.memory() // workers.in_this_job() - RESERVED_BYTES, 0)
        pixel_count = math.prod(settings.image_shape)
        mean_length = np.mean([len(images.all_frames(key)) for key in branch.train])
        self._walk = lru_cache(int(memory / 2 / mean_length / pixel_count))(images.walk)
        stored_bytes = 3 * settings.frames * pixel_count
        self._stored = lru_cache(memory // 8 // stored_bytes)(_stored_images)
        contour_bytes = mean_length * contours.ROW_COUNT * contours.EDGE_COUNT
        self._contour = lru_cache(int(memory / 4 / contour_bytes))(images.read_contour)
        # A GEI of the user's own making is trained on as it is stored.
        self._averages = not images.ready_made and not images.function("gei")
        self.for_epoch(0)

    def for_epoch(self, epoch: int, steps: int = 0) -> Batches:
        self.seed, self.steps = [self.branch.seed, epoch], steps or self.branch.steps
        return self

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> tuple:
        rng, everyone = np.random.default_rng([*self.seed, step]), list(self.by_person.values())
        size, each = self.branch.batch_size, self.settings.walks_a_person
        people = feeding.some_people(rng, len(everyone), size, each)
        keys = [
            everyone[person][index]
            for person in people
            for index in rng.choice(
                len(everyone[person]), each, len(everyone[person]) < each, self.chances[person]
            )
        ]
        inputs, spread = [], self.settings.reshape
        # One build for everyone. With one for each person, the build would give them away.
        build = another_build(rng, self.settings.image_shape, spread * (rng.random() < RESHAPED))
        for modality, shape in zip(self.branch.modalities, self.branch.samples, strict=True):
            if contours.is_clip_shape(shape):
                inputs.append(self._sample_contour_clips(rng, keys[:size])[:, None])
                continue
            planes = self._planes(rng, modality, keys[:size], shape[0])
            for sample in planes if self.branch.recipe["augment"] else ():
                turn_and_erase(rng, sample.reshape(-1, *build.shape), self.settings.rotation)
            if self.branch.tuned:
                inputs += [planes, build[None].astype(np.int32)]
            else:
                samples = np.moveaxis(planes, 2, -1)
                inputs.append(rebuilt(samples, build) if spread else samples)
        views = np.array([self.gates[key.view] for key in keys[:size]])
        return tuple(inputs), feeding.targets(people.repeat(each)[:size], self.settings, views)

    def _sample_contour_clips(self, rng: np.random.Generator, keys: list[Key]) -> np.ndarray:
        """Return one augmented clip of each sequence: (sequences, rows, frames, channels)."""
        settings = self.settings
        clips = [cut_clips(self._contour(k), rng.random(1), settings.clip_length) for k in keys]
        edges = contours.decode_edges(np.concatenate(clips))
        for index in np.flatnonzero(rng.random(len(keys)) < settings.mask_noise):
            edges[index] = contours.add_mask_noise(rng, edges[index])
        spread = settings.reshape * (rng.random() < RESHAPED)
        warp = sample_shape_warp(rng, contours.ROW_COUNT, spread)
        return contours.compute_channels(contours.apply_shape_warp(edges, *warp))

    def _planes(
        self, rng: np.random.Generator, modality: str, keys: list[Key], count: int
    ) -> np.ndarray:
        """(walks, images, channels, height, width)"""
        shape = self.settings.image_shape
        if modality == "sh":
            return self._snippets(rng, [self._walk(key, shape) for key in keys], count)
        if modality == "gei" and self._averages:
            geis = [window_gei(rng, self._walk(key, shape)) for key in keys]
            return np.stack(geis)[:, None, None]
        stored = [self._stored(self.images, modality, key, shape) for key in keys]
        chosen = [each[rng.choice(len(each), count, len(each) < count)] for each in stored]
        return np.moveaxis(np.stack(chosen), -1, 2).copy()

    def _snippets(
        self, rng: np.random.Generator, walks: list[np.ndarray], count: int
    ) -> np.ndarray:
        """Each pixel is copied once, and little is done walk by walk, or a GPU would wait."""
        lengths = np.array([len(walk) for walk in walks])
        if self.settings.test_sets:
            draws = rng.random((len(walks), 1 + count))
            middles = over_a_cycle(lengths, draws[:, 0], draws[:, 1:])
        else:  # the network will meet whole walks
            middles = np.array([rng.choice(length, count, length < count) for length in lengths])
        chosen = around(middles, self.settings)
        planes = np.empty((*chosen.shape, *self.settings.image_shape), np.uint8)
        for walk, frames, sample in zip(walks, chosen, planes, strict=True):
            walk.take(frames, axis=0, out=sample, mode="clip")
        return planes


def _stored_images(images: Modalities, modality: str, key: Key, shape: Shape) -> np.ndarray:
    """(images, height, width, channels)"""
    stored = [images.image(modality, frame, *shape) for frame in images.frames(modality, key)]
    return np.reshape(stored, (len(stored), *shape, -1))


def _chances(keys: list[Key], balance: float) -> np.ndarray:
    """At a `balance` of 1, a rare condition such as a coat comes as often as a common one."""
    _, condition, counts = np.unique(
        [key.condition for key in keys], return_inverse=True, return_counts=True
    )
    weights = counts[condition] ** -float(balance)
    return weights / weights.sum()


def embed(
    trunk: keras.Model, images: Modalities, modality: str, keys: list[Key], seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `feeding.embed`. A set has no score for one frame, so both results are the same."""
    if not images.settings.parts.has_frames([modality]):
        return feeding.embed(trunk, images, modality, keys, seed)
    shape = trunk.input_shape[2:4]
    walks = (images.walk(key, shape) for key in keys)
    if contours.is_clip_shape(trunk.input_shape):
        clip_count = images.settings.test_sets
        clips = (compute_test_clips(images.read_contour(k), clip_count, shape[1]) for k in keys)
        features = np.array([_mean_of_stored(trunk, each) for each in clips])
    elif modality != "sh":
        stored = (_stored_images(images, modality, key, shape) for key in keys)
        features = np.array([_mean_of_stored(trunk, each) for each in stored])
    elif images.settings.test_sets:
        features = np.array([_mean_of_sets(trunk, walk, images.settings) for walk in walks])
    elif parts := split_at_pooling(trunk):
        features = np.array([_all_frames(*parts, walk, images.settings) for walk in walks])
    else:  # its sets have a fixed size, so all frames are dealt into several
        frames = (snippets(walk, np.arange(len(walk)), images.settings) for walk in walks)
        features = np.array([_mean_of_stored(trunk, each) for each in frames])
    return features, features


def _mean_of_stored(trunk: keras.Model, stored: np.ndarray) -> np.ndarray:
    """Its few sampled images, dealt into sets of the size that the trunk learned on."""
    size = trunk.input_shape[1]
    count = max(math.ceil(len(stored) / size), 2)  # a batch of one is slow: see onednn.py
    dealt = np.resize(np.arange(len(stored)), (size, count)).T
    return feeding.infer(trunk, stored[dealt]).mean(axis=0)


def _mean_of_sets(trunk: keras.Model, walk: np.ndarray, settings: Settings) -> np.ndarray:
    """Sets of the size that the trunk learned on, spread over the walk.

    The maximum over many more frames than in training would shift every feature.
    """
    starts = (np.arange(settings.test_sets) + 0.5) / settings.test_sets
    chance = np.random.default_rng(0).random((settings.test_sets, trunk.input_shape[1]))
    sets = snippets(walk, over_a_cycle(len(walk), starts, chance), settings)
    return feeding.infer(trunk, sets).mean(axis=0)


def _all_frames(
    each_frame: keras.Model, rest: keras.Model, walk: np.ndarray, settings: Settings
) -> np.ndarray:
    """In pieces of one size, filled up with repeats, which change no maximum."""
    highest = []
    for middles in np.resize(np.arange(len(walk)), (math.ceil(len(walk) / PIECE), PIECE)):
        made = feeding.infer(each_frame, snippets(walk, middles, settings))
        highest.append([maps.max(axis=0) for maps in keras.tree.flatten(made)])
    # Twice, since a batch of one is slow: see onednn.py.
    pooled = [np.stack([np.max(maps, axis=0)] * 2) for maps in zip(*highest, strict=True)]
    return feeding.infer(rest, pooled)[0]
