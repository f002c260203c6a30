"""A frame as the vision encoder's inputs."""

import numpy as np

from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import VISION, Vision
from dsa_edge.errors import DsaEdgeError

PATCHES = "patches"  # this and the next are symbolic sizes of the graph
FRAME_TOKENS = "frame_tokens"
PIXELS = f"{VISION}.pixels"
PLACES = f"{VISION}.places"


def frame_inputs(vision: Vision, frame: Array) -> Tensors:
    """Cuts uint8 [height, width, 3] into patches, and gives each its row and column in the frame and in the table."""
    side = vision.token_side
    patch = vision.patch
    merge = vision.merge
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
