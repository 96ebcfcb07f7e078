"""Split a set network where it pools over frames, so that it can take any number of them."""

from functools import lru_cache

from gaitlib.networks.backend import keras


@lru_cache(4)  # a new model would be traced again
def split_at_pooling(trunk: keras.Model) -> tuple[keras.Model, keras.Model] | None:
    """Return the network for one frame, and the network from the pooled maps to the vector.

    Returns:
        None unless all of `trunk` passes through one call of notebook 03's `over_the_set`.
    """
    layers = {layer.name: layer for layer in trunk.layers}
    pooled = [layer.output for name, layer in layers.items() if name.startswith("pooled")]
    if "each_frame" not in layers or not pooled:
        return None
    try:
        head = keras.Model(pooled, trunk.output)
    except ValueError:  # another path leads from the frames to the vector
        return None
    reads_frames = any(layer is trunk.layers[0] for layer in head.layers)
    return None if reads_frames else (layers["each_frame"], head)
