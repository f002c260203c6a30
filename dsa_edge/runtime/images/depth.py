"""Samples of more than 8 bits. Cameras store 10, 12 or 14 bits in 16, and the array or file seldom says so."""

import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError

_CAMERA_DEPTHS = (8, 10, 12, 14)
# For each of Pillow's raw modes that keeps a sample's high byte, the one that keeps its low byte.
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def in_8_bits(samples: Array, name: str, bits: int | None) -> Array:
    """The top 8 of `bits` bits. Without `bits`, samples that a camera's depth could hold are refused as ambiguous."""
    colours = samples[..., :3] if samples.ndim == 3 else samples
    largest = int(colours.max())
    if samples.min() < 0 or largest > 0xFFFF:
        raise DsaEdgeError(f"{name} has values outside 0 to 65,535, so its range is not known. Convert it to 8 bits.")
    if bits is None and 0 < largest < 1 << _CAMERA_DEPTHS[-1]:
        fitting = next(depth for depth in _CAMERA_DEPTHS if largest < 1 << depth)
        raise DsaEdgeError(
            f"{name} is stored in 16 bits, but its largest value, {largest:,}, fits in {fitting} bits. "
            "State its depth with image_bits or --image-bits, which is 16 if it is that dark, or convert it to 8 bits."
        )
    bits = bits or 16
    if largest >= 1 << bits:
        raise DsaEdgeError(
            f"{name} has values up to {largest:,}, which need {largest.bit_length()} bits, and image_bits is {bits}. "
            "Raise it."
        )
    levels = np.empty(samples.shape, np.uint8)
    np.right_shift(samples, bits - 8, out=levels, casting="unsafe")  # with no copy of the samples in between
    if samples.shape[2:] == (4,):
        np.putmask(levels[..., 3], samples[..., 3] >= 1 << bits, 255)  # an opaque alpha may fill all 16 bits
    return levels


def recorded_bits(image: Image.Image) -> int | None:
    """The depth that the file itself states, which only a TIFF that packs 12 bits does."""
    return 12 if _tiff_tag(image, ExifTags.Base.BitsPerSample) == (12,) else None


def deep_samples(image: Image.Image, name: str) -> Array | None:
    """The grey, RGB or RGBA samples of an image that has more than 8 bits, or else None."""
    if image.mode.startswith("I"):
        samples = np.asarray(image)
        white_is_zero = _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0
        return 0xFFFF - samples if white_is_zero else samples
    if image.format not in ("PNG", "TIFF") or not getattr(image, "tile", None):  # a loaded image has no tiles left
        return None
    layout, _, packing = _raw_mode(image).partition(";")
    planar = _tiff_tag(image, ExifTags.Base.PlanarConfiguration) == 2
    if planar and 16 in (_tiff_tag(image, ExifTags.Base.BitsPerSample) or ()):
        raise DsaEdgeError(f"{name} keeps its 16-bit colours in separate planes. Save it interleaved, or as a PNG.")
    if packing not in _OTHER_BYTE or layout not in ("LA", "RGB", "RGBA", "RGBX"):
        return None
    if layout == "LA":
        grey_and_alpha = _decoded_as(image, "RGBA").view(">u2")
        return grey_and_alpha[..., [0, 0, 0, 1]]
    # Pillow keeps one byte of a 16-bit colour, so the file is decoded once for each.
    high = _decoded_as(image, f"{layout};{packing}")
    low = _decoded_as(image, f"{layout};{_OTHER_BYTE[packing]}")
    samples = np.left_shift(high, 8, dtype=np.uint16)
    samples |= low
    return samples


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def _raw_mode(image: Any) -> str:
    """How the file lays out a pixel. It is a PNG decoder's one argument, and a TIFF decoder's first."""
    arguments = image.tile[0][3]
    return str(arguments if image.format == "PNG" else arguments[0])


def _decoded_as(image: Any, raw_mode: str) -> Array:
    """The pixels of the image's file, unpacked by another raw mode of the same width. `image` stays unloaded."""
    again: Any = Image.open(image.fp, formats=[image.format])
    again.seek(image.tell())
    for index, tile in enumerate(again.tile):
        arguments = raw_mode if image.format == "PNG" else (raw_mode, *tile[3][1:])
        make_tile = getattr(tile, "_make", tuple)  # it is a named tuple from Pillow 11 on
        again.tile[index] = make_tile((*tile[:3], arguments))
    return np.asarray(again)
