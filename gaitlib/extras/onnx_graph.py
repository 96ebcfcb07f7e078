"""A model as one ONNX graph, from aligned silhouettes to the fused vector.

What gaitlib does with NumPy and OpenCV before a trunk is written here again, in operations that
ONNX has. So no file is kept unless onnxruntime gives the same vectors as `embed`.
"""

import logging
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gaitlib import GaitError, files
from gaitlib.config.settings import Settings
from gaitlib.core import contours
from gaitlib.data import cycles
from gaitlib.extras import clips
from gaitlib.extras.held import HeldImages
from gaitlib.extras.recogniser import Model
from gaitlib.modalities import gei
from gaitlib.modalities.images import CYCLE, Shape
from gaitlib.networks.backend import keras
from gaitlib.networks.pooling import split_at_pooling
from gaitlib.networks.sets import compute_test_clips
from gaitlib.runs import installation, outputs
from gaitlib.scoring.matching import unit
from gaitlib.synthetic import cameras, walkers

OPSET = 17
MIN_COSINE = 0.9999
MEASURE = np.full(3, -1, np.int32)  # the `timing` that the graph takes where it is given none
Tensor = Any

tf = import_module("tensorflow")


def export(model: Model, path: Path, size: int) -> None:
    if keras.backend.backend() != "tensorflow":
        raise GaitError("Export to ONNX needs KERAS_BACKEND=tensorflow, which opens any model.")
    try:
        _, runtime, tf2onnx = map(import_module, ("onnx", "onnxruntime", "tf2onnx"))
    except ImportError as error:
        command = installation.format_install_command(*installation.ONNX)
        raise GaitError(f"Export to ONNX needs {error.name}. Run: {command}") from None
    if path.exists() and b"gaitlib" not in path.read_bytes()[:16]:  # the producer comes first
        raise GaitError(f"{path} was not made by gaitlib, and would be overwritten.")
    examples = [_example(model, frames, size) for frames in (17, 70)]
    given = inputs(model, examples[0])
    shapes = {name: [None, *array.shape[1:]] for name, array in given.items()}
    shapes |= {"silhouettes": [None, size, None], "timing": [3]}
    signature = [tf.TensorSpec(shapes[name], given[name].dtype, name) for name in given]

    @tf.function(autograph=False)
    def fused(*tensors: Tensor) -> dict[str, Tensor]:
        return {"embedding": _fused(model, dict(zip(given, tensors, strict=True)))}

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    try:
        graph, _ = tf2onnx.convert.from_function(fused, signature, OPSET)
        _complete(graph.graph, fused.get_concrete_function(*signature).graph.captures)
        graph.producer_name, graph.doc_string = "gaitlib", repr(model)
        content = graph.SerializeToString()
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        made = [session.run(None, inputs(model, example))[0] for example in examples]
    except Exception as error:  # each library has its own, for a layer that it does not know
        raise GaitError(f"{model.name} cannot be put into ONNX: {str(error):.400}") from error
    wanted = [model.fused(example) for example in examples]
    cosine = np.min(np.sum(unit(np.array(made)) * unit(np.array(wanted)), axis=1))
    if not cosine > MIN_COSINE:
        raise GaitError(
            f"In ONNX, {model.name} gives other vectors (cosine {cosine:.5f}). Nothing was written."
        )
    if path.exists() and _identify_export(path.read_bytes()) != _identify_export(content):
        outputs.archive_files(path.parent, [path.name])
    with files.replacing(path) as scratch:
        scratch.write_bytes(content)


def _identify_export(content: bytes) -> tuple[str, list[list[int]]] | None:
    """Return the model's description and input shapes, or None if `content` is corrupt.

    Node names differ between two exports of one model, so their bytes cannot be compared.
    """
    import onnx
    from google.protobuf.message import DecodeError

    try:
        exported = onnx.load_from_string(content)
    except DecodeError:
        return None
    shapes = [tensor.type.tensor_type.shape for tensor in exported.graph.input]
    return exported.doc_string, [[axis.dim_value for axis in shape.dim] for shape in shapes]


def inputs(model: Model, images: HeldImages) -> dict[str, np.ndarray]:
    given = {}
    if any(not _is_input(model, modality) for modality in model.trunks):
        places = images.held.whole_cycles
        given["silhouettes"] = images.held.aligned()
        given["timing"] = np.array([places[0], len(places), images.stride], np.int32)
    for modality, trunk in model.trunks.items():
        if _is_input(model, modality):
            shape = trunk.input_shape[-3:-1]
            if contours.is_clip_shape(trunk.input_shape):
                stored = images.read_contour(images.key)
                given[modality] = compute_test_clips(stored, model.settings.test_sets, shape[1])
                continue
            made = [images.image(modality, f, *shape) for f in images.frames(modality, images.key)]
            given[modality] = np.reshape(made, (len(made), *shape, -1))
    return given


def _complete(graph: Any, captures: Iterable[tuple]) -> None:
    """Mend what tf2onnx leaves: constants that it took for inputs, and ConvNeXt's Erfc."""
    from onnx import helper, numpy_helper

    def constant(name: str, value: Any) -> None:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))

    captured = {inner.name: outer for outer, inner in captures}
    for each in list(graph.input):
        if each.name == "timing":  # an input that has a value may be left out
            constant(each.name, MEASURE)
        elif each.name in captured:
            constant(each.name, captured[each.name])
            graph.input.remove(each)
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Erfc":
            (result,) = node.output
            one, like, erf = (f"{result}/{part}" for part in ("one", "like", "erf"))
            node.op_type, node.output[0] = "Erf", erf
            constant(one, np.float32(1))
            graph.node.insert(place + 1, helper.make_node("CastLike", [one, erf], [like]))
            graph.node.insert(place + 2, helper.make_node("Sub", [like, erf], [result]))


def _is_input(model: Model, modality: str) -> bool:
    """Flow, contours and a user's own function are computed outside the graph."""
    return model.settings.parts.store_of(modality) in ("flow", "contour", *model.functions)


def _example(model: Model, frames: int, size: int) -> HeldImages:
    rng, settings = np.random.default_rng(0), model.settings.changed(aligned_size=size)
    walk = walkers.walk(walkers.person(rng), "nm", frames, rng, rng.random(4))
    (passage,) = clips.read(cameras.true_masks(cameras.shoot(walk, 90)), own=False)
    return HeldImages(passage, settings, model.functions, flow="silhouettes")


def _fused(model: Model, given: dict[str, Tensor]) -> Tensor:
    settings, vectors = model.settings, []
    if "silhouettes" in given:
        walk = _squared(tf.cast(given["silhouettes"], tf.float32))
        measured = _timing(walk, any_rate=model.manifest.own_data)
        first, count, stride = tf.unstack(tf.where(given["timing"] < 0, measured, given["timing"]))
        energy = tf.round(tf.reduce_mean(walk[first : first + count], axis=0, keepdims=True))
    for modality, trunk in model.trunks.items():
        shape, takes_sets = trunk.input_shape[-3:-1], len(trunk.input_shape) == 5
        if modality in given:
            vector = _mean_of_images(trunk, tf.cast(given[modality], tf.float32))
        elif modality != "sh":
            vector = _mean_of_images(trunk, _of_gei(energy, modality, settings, shape)[..., None])
        elif takes_sets:
            thinned = tf.gather(walk, tf.range(0, _length(walk), stride))
            vector = _of_sets(trunk, _fitted(thinned, shape), settings)
        else:
            few = tf.minimum(_length(walk), settings.frames)
            spread = tf.gather(walk, tf.range(few) * _length(walk) // few)
            vector = _mean_of_images(trunk, _fitted(spread, shape)[..., None])
        if settings.fusion_weights:
            vector *= settings.fusion_weights.get(modality, 1) / tf.norm(vector)
        vectors.append(vector)
    return tf.concat(vectors, axis=0)


def _squared(frames: Tensor) -> Tensor:
    """With their margins, if those were cut off."""
    spare, size = frames.shape[1] - tf.shape(frames)[2], frames.shape[1]
    padded = tf.pad(frames, [[0, 0], [0, 0], [spare // 2, spare - spare // 2]])
    return tf.reshape(padded, (-1, size, size))


def _length(tensor: Tensor) -> Tensor:
    return tf.shape(tensor)[0]


def _mean(trunk: keras.Model, batch: Tensor) -> Tensor:
    features = trunk(tf.cast(batch, tf.uint8), training=False)
    return tf.reduce_mean(tf.cast(features, tf.float32), axis=0)


def _mean_of_images(trunk: keras.Model, images: Tensor) -> Tensor:
    """(images, height, width, channels), as `feeding.embed` and `sets.embed` take stored ones."""
    if len(trunk.input_shape) == 4:
        return _mean(trunk, tf.tile(images, [1, 1, 1, 3 // images.shape[-1]]))
    if (size := trunk.input_shape[1]) == 1 and images.shape[0] == 1:
        return _mean(trunk, images[None])
    count = tf.maximum((_length(images) + size - 1) // size, 2)
    dealt = tf.range(count)[:, None] + count * tf.range(size)
    return _mean(trunk, tf.gather(images, dealt % _length(images)))


def _of_sets(trunk: keras.Model, walk: Tensor, settings: Settings) -> Tensor:
    def snippets(middles: Tensor) -> Tensor:  # (middles, height, width, snippet)
        offsets = settings.snippet_gap * (tf.range(settings.snippet) - settings.snippet // 2)
        around = tf.minimum(tf.maximum(middles[:, None] + offsets, 0), _length(walk) - 1)
        return tf.transpose(tf.gather(walk, around), [0, 2, 3, 1])

    count = settings.test_sets
    if not count:
        frames = snippets(tf.range(_length(walk)))
        parts = split_at_pooling(trunk)
        if parts is None:
            return _mean_of_images(trunk, frames)
        each_frame, head = parts
        maps = keras.tree.flatten(each_frame(tf.cast(frames, tf.uint8), training=False))
        highest = [tf.reduce_max(each, axis=0, keepdims=True) for each in maps]
        return tf.cast(head(highest, training=False)[0], tf.float32)
    size, length = trunk.input_shape[1], tf.cast(_length(walk), tf.float64)
    starts, window = (np.arange(count)[:, None] + 0.5) / count, tf.minimum(length, CYCLE)
    within = (np.arange(size) + np.random.default_rng(0).random((count, size))) * window / size
    middles = tf.cast(starts * (length - window) + within, tf.int32)
    batch = tf.reshape(snippets(tf.reshape(middles, [-1])), (count, *trunk.input_shape[1:]))
    return _mean(trunk, batch)


def _of_gei(energy: Tensor, modality: str, settings: Settings, shape: Shape) -> Tensor:
    def part(box: gei.Box, width: int) -> Tensor:
        rows, columns = (gei.crop(grid, box) for grid in np.indices(energy.shape[1:]))
        crop = energy[:, rows[0, 0] : rows[-1, 0] + 1, columns[0, 0] : columns[0, -1] + 1]
        return _resized(crop, shape[0], width)

    if modality == "gei":
        return _fitted(energy, shape)
    if modality == "hconl":
        half = shape[1] // 2
        return tf.concat(
            [part(settings.leg_box, half), part(settings.head_box, shape[1] - half)], 2
        )
    return part(getattr(settings, f"{modality}_box"), shape[1])


def _fitted(squares: Tensor, shape: Shape) -> Tensor:
    height, width = shape
    left = (height - width) // 2
    return _resized(squares, height, height)[:, :, left : left + width]


def _resized(images: Tensor, height: int, width: int) -> Tensor:
    """OpenCV's resizing is a matrix on each side, which single rows and columns of ones reveal."""
    if (shape := tuple(images.shape[1:])) == (height, width):
        return images
    rows, columns = np.indices(shape)
    down = [gei.resize((rows == n).astype("f4"), height, width)[:, 0] for n in range(shape[0])]
    across = [gei.resize((columns == n).astype("f4"), height, width)[0] for n in range(shape[1])]
    return tf.floor(tf.matmul(np.transpose(down), images) @ np.array(across) + 0.5)


def _timing(walk: Tensor, any_rate: bool) -> Tensor:
    """The first frame of the whole cycles, their length, and the stride for a fast camera."""
    length = tf.cast(_length(walk), tf.float32)
    cycle = _cycle(_leg_spreads(walk), any_rate)
    whole = tf.round(tf.floor(length / tf.maximum(cycle, 1)) * cycle)
    count = tf.where(whole > 0, whole, length)
    stride = tf.where(cycle / CYCLE > 1.75, tf.round(cycle / CYCLE), 1)
    return tf.cast(tf.stack([tf.floor((length - count) / 2), count, stride]), tf.int32)


def _leg_spreads(walk: Tensor) -> Tensor:
    size = walk.shape[1]
    columns = tf.range(size, dtype=tf.float32)
    mass = tf.reduce_sum(walk[:, int(0.72 * size) :: max(size // 24, 1)], axis=1)
    mass /= tf.maximum(tf.reduce_sum(mass, axis=1, keepdims=True), 1)
    middle = tf.reduce_sum(mass * columns, axis=1, keepdims=True)
    return tf.sqrt(tf.reduce_sum(mass * tf.square(columns - middle), axis=1)) / size


def _cycle(spreads: Tensor, any_rate: bool) -> Tensor:
    """As `cycles.cycle_length`, for all lags at once. It is 0 where no period can be measured."""
    shortest, longest = (
        cycles.ANY_PERIOD if any_rate else (cycles.SHORTEST_STEP, cycles.LONGEST_CYCLE)
    )
    length, times = tf.cast(_length(spreads), tf.float32), tf.range(_length(spreads))
    clock = tf.cast(times, tf.float32)
    swing, drift = spreads - tf.reduce_mean(spreads), clock - tf.reduce_mean(clock)
    slope = tf.reduce_sum(swing * drift) / tf.maximum(tf.reduce_sum(drift * drift), 1)
    signal = swing - slope * drift

    lags = np.arange(longest + 2, dtype=np.int32)
    later = tf.gather(tf.concat([signal, tf.zeros(len(lags))], 0), lags[:, None] + times)
    products = tf.reduce_sum(later * signal, axis=1) / tf.maximum(length - lags, 1)
    correlation = products / tf.maximum(products[0], 1e-12)
    before, peak, after = (correlation[shortest + n : longest + n + 1] for n in (-1, 0, 1))
    lag, last = lags[shortest:-1].astype("f4"), tf.floor(2 * length / 3)
    dipped = tf.reduce_min(tf.where(lags < lag[:, None], correlation, 1), axis=1) < 0
    found = (before < peak) & (peak >= after) & (peak > cycles.MIN_CORRELATION) & dipped
    found &= (lag <= last) & (_deviation(swing) >= cycles.MIN_SWING)
    if any_rate:
        ahead = (lags >= lag[:, None]) & (lags <= (lag + lag // 8)[:, None])
        ahead = tf.logical_and(ahead, lags.astype("f4") <= last + 1)
        found &= peak >= tf.reduce_max(tf.where(ahead, correlation, -1), axis=1)
    tops = lag + 0.5 * (before - after) / tf.minimum(before - 2 * peak + after, -1e-12)
    period = tf.reduce_min(tf.where(found, tops, 2 * longest))

    is_step = period < cycles.SHORTEST_CYCLE
    if any_rate:
        turns = 2 * np.pi * clock / period
        overtone = _amplitude(signal, 2 * turns) / _amplitude(signal, turns)
        wide = _deviation(signal) > tf.where(is_step, 0.023, 0.027)
        is_step = wide & (overtone < tf.where(is_step, 0.45, 0.3))
    return tf.where(period < 2 * longest, tf.where(is_step, 2 * period, period), 0)


def _deviation(centred: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_mean(centred * centred))


def _amplitude(signal: Tensor, turns: Tensor) -> Tensor:
    return tf.norm([tf.reduce_sum(signal * wave(turns)) for wave in (tf.cos, tf.sin)])
