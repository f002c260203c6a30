"""The vision encoder's inputs and outputs in the graph."""

import numpy as np

from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import VISION, Vision
from dsa_edge.errors import DsaEdgeError

PATCHES, FRAME_TOKENS = "patches", "frame_tokens"  # symbolic sizes. The model's metadata has the largest of each
PIXELS, PLACES = f"{VISION}.pixels", f"{VISION}.places"


def feature_names(vision: Vision) -> list[str]:
    """The outputs. Side by side, they are the rows of the graph's `embeddings`."""
    return [f"{VISION}.features.{part}" for part in range(1 + len(vision.taps))]


def frame_inputs(vision: Vision, frame: Array) -> Tensors:
    """From uint8 [height, width, 3]: each patch's values, and its row and column in the frame and in the table."""
    side, patch, merge = vision.token_side, vision.patch, vision.merge
    is_rgb = frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3
    if (
        not is_rgb
        or any(size % side for size in frame.shape[:2])
        or not 0 < frame.size <= 3 * side**2 * vision.most_tokens
    ):
        raise DsaEdgeError(
            f"A frame is {frame.dtype} {list(frame.shape)}. It must be uint8 [height, width, 3], with sides in "
            f"multiples of {side} and 1 to {vision.most_tokens:,} squares of that size."
        )

    def by_token(grid: Array, span: int) -> Array:
        blocks = grid.reshape(len(grid) // (merge * span), merge, span, -1, merge, span * grid.shape[2])
        return blocks.transpose(0, 3, 1, 4, 2, 5).reshape(-1, span**2 * grid.shape[2])

    levels = by_token(frame, patch)
    pixels = np.zeros((len(levels), vision.patch_values), np.float32)
    values = pixels[:, : levels.shape[1]]
    np.multiply(levels, np.tile(np.array(vision.pixel_scale, np.float32), patch**2), out=values)
    values += np.tile(np.array(vision.pixel_offset, np.float32), patch**2)
    sizes = np.array(frame.shape[:2]) // patch
    places = by_token(np.indices(sizes).transpose(1, 2, 0), 1)
    in_table = places * (vision.table_side - 1) / np.maximum(sizes - 1, 1)
    return {PIXELS: pixels, PLACES: np.concatenate([places, in_table], axis=1).astype(np.float32)}
