"""A frame as the vision encoder's inputs."""

from typing import NamedTuple

import numpy as np

from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import VISION, Vision
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.launching import Arguments, Buffer, Kernel, Launch

PATCHES = "patches"  # this and the next are symbolic sizes of the graph
FRAME_TOKENS = "frame_tokens"
PIXELS = f"{VISION}.pixels"
PLACES = f"{VISION}.places"


class Patches(NamedTuple):
    levels: Array  # uint8, with each patch's pixels in a row
    places: Array  # each one's row and column in the frame, and then in the table of positions

    def as_inputs(self, vision: Vision) -> Tensors:
        """Returns the encoder's inputs, whose pixels are normalised."""
        pixels = np.zeros((len(self.levels), vision.patch_values), np.float32)
        values = pixels[:, : self.levels.shape[1]]
        np.multiply(self.levels, np.tile(np.array(vision.pixel_scale, np.float32), vision.patch**2), out=values)
        values += np.tile(np.array(vision.pixel_offset, np.float32), vision.patch**2)
        return {PIXELS: pixels, PLACES: self.places}


def normalise_launch(vision: Vision, levels: Buffer, pixels: Buffer, patches: int) -> Launch:
    """Returns the launch that does on a GPU what `as_inputs` does to the pixels."""
    numbers = map(float, (*vision.pixel_scale, *vision.pixel_offset))
    arguments: Arguments = levels, pixels, *numbers, 3 * vision.patch**2, vision.patch_values
    return Launch(Kernel("normalise.cu", "normalise"), (patches, 1), 256, arguments)


def cut_patches(vision: Vision, frame: Array) -> Patches:
    """Cuts uint8 [height, width, 3] into patches, in the order of their tokens."""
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

    sizes = np.array(frame.shape[:2]) // patch
    places = by_token(np.indices(sizes).transpose(1, 2, 0), 1)
    in_table = places * (vision.table_side - 1) / np.maximum(sizes - 1, 1)
    return Patches(by_token(frame, patch), np.concatenate([places, in_table], axis=1).astype(np.float32))
