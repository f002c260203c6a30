"""From an image, as a camera or a program gives it, to upright RGB pixels."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.images.parts import FORMAT_NAMES
from dsa_edge.runtime.options import Channels

_MAX_PIXELS = 50 << 20  # a phone's "50 megapixels" are a little over 50 million
_SEARCHED_BYTES = 32 << 20  # for a second frame
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = "and the limit is 50 megapixels. Scale it down."
_TO_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def measure(source: object, name: str) -> tuple[int, int]:
    """Reads the width and height of a file's bytes, an array or a Pillow image. No pixel is decoded."""
    with _blaming(name):
        opened = _opened(source, name)
    return _size(opened)


def upright_rgb(source: object, name: str, bits: int | None = None, channels: Channels = "RGB") -> Image.Image:
    """Decodes an image. What is transparent becomes white, as in transformers' processors.

    `bits` is the depth of samples that are stored in 16 bits, and `channels` is the order of an array's.
    """
    with _blaming(name):
        opened = _opened(source, name)
        if isinstance(opened, np.ndarray):
            return _as_rgb(_of_array(opened, name, bits, channels))
        samples = _deep_samples(opened, name)
        if samples is None:
            opened.load()
            image = _as_rgb(opened)
        else:
            if _tiff_tag(opened, ExifTags.Base.BitsPerSample) == (12,):  # no other file states a camera's depth
                bits = 12
            samples = _in_8_bits(samples, name, bits)  # which frees the deep ones
            image = _as_rgb(Image.fromarray(samples))
        transpose = _to_upright(opened)
        return image if transpose is None else image.transpose(transpose)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Turns Pillow's errors into ours. It warns only of metadata, or of a size that our own limit covers."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    except (DsaEdgeError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise DsaEdgeError(f"{name} has far too many pixels, {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise DsaEdgeError(
            f"{name} is not a {FORMAT_NAMES} image, or is cut short or of a rare kind. Save it as a JPEG or PNG."
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise DsaEdgeError(f"{name} is cut short or damaged ({error!s:.200}). Save or copy it again.") from error


def _opened(source: object, name: str) -> Image.Image | Array:
    """Opens an image, and refuses whatever can be refused without decoding."""
    opened: Image.Image | Array
    if isinstance(source, np.ndarray):
        opened = _checked_array(source, name)
    elif isinstance(source, bytes):
        opened = Image.open(io.BytesIO(source), formats=_FORMATS)
    elif isinstance(source, Image.Image):
        opened = source
    else:
        raise DsaEdgeError(f"{name} is a {type(source).__name__}. Give a path, bytes, a PIL image or a NumPy array.")
    width, height = _size(opened)
    if width * height > _MAX_PIXELS:
        raise DsaEdgeError(f"{name} has {width:,} x {height:,} pixels, {_TOO_LARGE}")
    if width * height == 0:
        raise DsaEdgeError(f"{name} has no pixels.")
    if isinstance(opened, np.ndarray):
        return opened
    if opened.mode == "F":
        raise DsaEdgeError(f"{name} holds floats, whose range is not known. Convert it to 8 bits.")
    if _is_preview(opened):
        raise DsaEdgeError(f"{name} opens as a preview alone, as a camera's raw file does. Save it as a JPEG or PNG.")
    if _has_several_frames(opened, source if isinstance(source, bytes) else _jpeg_file(opened)):
        how = "" if isinstance(source, bytes) else ", such as the copy() of one"
        raise DsaEdgeError(f"{name} has several frames or pages. Give each as an image of its own{how}.")
    return opened


def _jpeg_file(image: Image.Image) -> bytes | None:
    """Reads the start of a JPEG that a program has opened and not loaded. Pillow opens MJPEG as a plain JPEG."""
    if image.format != "JPEG" or (file := getattr(image, "fp", None)) is None:
        return None
    file.seek(0)  # Pillow seeks again before it decodes
    return bytes(file.read(_SEARCHED_BYTES))


def _size(opened: Image.Image | Array) -> tuple[int, int]:
    return (opened.shape[1], opened.shape[0]) if isinstance(opened, np.ndarray) else opened.size


def _checked_array(array: Array, name: str) -> Array:
    if array.shape[2:] == (1,):
        array = array[..., 0]
    unsigned = array.dtype.kind == "u" and array.itemsize <= 2  # in either byte order
    if not unsigned or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise DsaEdgeError(
            f"{name} is an array of {array.dtype} {list(array.shape)}. "
            "Give uint8 or uint16 [height, width], with 3 channels after those for RGB or 4 for RGBA."
        )
    return array


def _of_array(array: Array, name: str, bits: int | None, channels: Channels) -> Image.Image:
    if array.ndim == 3 and channels.endswith("X"):
        array = array[..., :3]
    if array.ndim == 3 and channels.startswith("BGR"):
        array = array[..., [2, 1, 0, 3][: array.shape[2]]]
    return Image.fromarray(array if array.itemsize == 1 else _in_8_bits(array, name, bits))


def _as_rgb(image: Image.Image) -> Image.Image:
    """Puts an image on white. An alpha that is 0 everywhere is taken for the padding of RGBx."""
    if image.mode == "La":  # Pillow converts it to nothing else
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    if image.getchannel("A").getbbox() is None:
        return image.convert("RGB")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _to_upright(image: Image.Image) -> Image.Transpose | None:
    """Reads EXIF's orientation alone. Pillow's exif_transpose writes every tag again, and fails on a bad one."""
    if image.format == "TIFF":  # Pillow turns it as it decodes
        return None
    try:
        exif = Image.Image.getexif(image)  # a PNG's own method would load a caller's 16-bit colours as 8
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        if isinstance(orientation, bytes):  # the tag is mistyped. It may be text too
            orientation = orientation[0]
        return _TO_UPRIGHT.get(int(orientation))
    except Exception:  # a viewer shows a photograph whose EXIF data cannot be read, as it is stored
        return None


_CAMERA_DEPTHS = (8, 10, 12, 14)
# For each of Pillow's raw modes that keeps a sample's high byte, the one that keeps its low byte.
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def _in_8_bits(samples: Array, name: str, bits: int | None) -> Array:
    """Keeps the top 8 of `bits` bits.

    Cameras store 10, 12 or 14 bits in 16, and seldom say so. Without `bits`, samples that could be theirs are refused.
    """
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


def _deep_samples(image: Image.Image, name: str) -> Array | None:
    """Decodes the grey, RGB or RGBA samples of an image, if they have more than 8 bits."""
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
    """Reads how a file lays out a pixel, which is a PNG decoder's one argument and a TIFF decoder's first."""
    arguments = image.tile[0][3]
    return str(arguments if image.format == "PNG" else arguments[0])


def _decoded_as(image: Any, raw_mode: str) -> Array:
    """Decodes an image's file by another raw mode of the same width. `image` stays unloaded."""
    again: Any = Image.open(image.fp, formats=[image.format])
    again.seek(image.tell())
    for index, tile in enumerate(again.tile):
        arguments = raw_mode if image.format == "PNG" else (raw_mode, *tile[3][1:])
        make_tile = getattr(tile, "_make", tuple)  # it is a named tuple from Pillow 11 on
        again.tile[index] = make_tile((*tile[:3], arguments))
    return np.asarray(again)


_JPEG_START = b"\xff\xd8\xff"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # but for those that a scan's own data may hold
_JPEG_START_OR_END = (0xD8, 0xD9)
_REDUCED_OR_MASK = 0b101  # in a TIFF page's NewSubfileType


def _has_several_frames(image: Any, data: bytes | None) -> bool:
    """Whether decoding `image` would leave out other frames. `data` is its file, where that is at hand.

    A preview, a gain map or a depth map is no frame. Nor are those that a program has passed over with `seek`.
    """
    if image.tell() > 0:
        return False
    if image.format == "MPO":  # a stereo pair and a panorama's parts are frames
        return any(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in image.mpinfo[0xB002])
    if image.format == "TIFF":
        return bool(image.is_animated) and _has_another_page(image)
    if getattr(image, "is_animated", False):
        return True
    if data is None:
        return False
    return _is_mjpeg(image, data) if image.format == "JPEG" else _is_followed_by_another(image.format, data)


def _is_preview(image: Any) -> bool:
    """Whether a TIFF's page only accompanies the picture. The first page of a camera's raw file is such a one."""
    return image.format == "TIFF" and bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK)


def _has_another_page(image: Any) -> bool:
    try:
        return not all(map(_is_preview, islice(ImageSequence.Iterator(image), 1, None)))
    finally:
        image.seek(0)


def _is_mjpeg(image: Image.Image, data: bytes) -> bool:
    """Whether a second JPEG follows that is no smaller than the first, and that no camera's index accounts for."""
    if "mp" in image.info or b"Container:Directory" in data or data.endswith(b"SEFT"):  # CIPA's, Google's, Samsung's
        return False
    start = data.find(_JPEG_START, _jpeg_end(data))
    if start < 0:
        return False
    try:
        second = Image.open(io.BytesIO(data[start:]), formats=["JPEG"])
    except OSError:  # other data had those three bytes, as a motion photo's video may
        return False
    return second.width * second.height >= image.width * image.height


def _jpeg_end(data: bytes) -> int:
    """Finds the first JPEG's end. It steps over segments, since EXIF's holds a thumbnail with its own markers."""
    position = 2
    while marker := _JPEG_MARKER.search(data, position):
        if marker[0][1] in _JPEG_START_OR_END:
            return marker.start()
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
    return len(data)


def _is_followed_by_another(kind: str, data: bytes) -> bool:
    """Whether files were written one after another, as ffmpeg writes frames to a pipe."""
    if kind == "PNG":
        return b"IEND\xaeB`\x82\x89PNG" in data
    if kind == "WEBP":
        return data.startswith(b"RIFF", 8 + int.from_bytes(data[4:8], "little"))
    if kind == "BMP":
        length = int.from_bytes(data[2:6], "little")  # which some programs leave at 0
        return length > 0 and data.startswith(data[:6], length)
    return False
