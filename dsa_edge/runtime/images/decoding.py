"""From an image, as a camera or a program gives it, to upright RGB pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.images.depth import deep_samples, in_8_bits, recorded_bits
from dsa_edge.runtime.images.parts import FORMAT_NAMES
from dsa_edge.runtime.images.stills import has_several_frames, is_preview
from dsa_edge.runtime.options import Channels

MAX_PIXELS = 50 << 20  # a phone's "50 megapixels" are a little over 50 million
_SEARCHED_BYTES = 32 << 20  # for a second frame
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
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
    """The width and height of a file's bytes, an array or a Pillow image. No pixel is decoded."""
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
        samples = deep_samples(opened, name)
        if samples is None:
            opened.load()
            image = _as_rgb(opened)
        else:
            samples = in_8_bits(samples, name, recorded_bits(opened) or bits)  # which frees the deep ones
            image = _as_rgb(Image.fromarray(samples))
        turn = _turn_to_upright(opened)
        return image if turn is None else image.transpose(turn)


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
    """Refuses whatever can be refused without decoding."""
    opened: Image.Image | Array
    if isinstance(source, np.ndarray):
        opened = _checked_array(source, name)
    elif isinstance(source, bytes):
        opened = Image.open(io.BytesIO(source), formats=FORMATS)
    elif isinstance(source, Image.Image):
        opened = source
    else:
        raise DsaEdgeError(f"{name} is a {type(source).__name__}. Give a path, bytes, a PIL image or a NumPy array.")
    width, height = _size(opened)
    if width * height > MAX_PIXELS:
        raise DsaEdgeError(f"{name} has {width:,} x {height:,} pixels, {_TOO_LARGE}")
    if not width * height:
        raise DsaEdgeError(f"{name} has no pixels.")
    if isinstance(opened, np.ndarray):
        return opened
    if opened.mode == "F":
        raise DsaEdgeError(f"{name} holds floats, whose range is not known. Convert it to 8 bits.")
    if is_preview(opened):
        raise DsaEdgeError(f"{name} opens as a preview alone, as a camera's raw file does. Save it as a JPEG or PNG.")
    if has_several_frames(opened, source if isinstance(source, bytes) else _jpeg_file(opened)):
        how = "" if isinstance(source, bytes) else ", such as the copy() of one"
        raise DsaEdgeError(f"{name} has several frames or pages. Give each as an image of its own{how}.")
    return opened


def _jpeg_file(image: Image.Image) -> bytes | None:
    """The start of the file of a JPEG that a program has opened and not loaded. Pillow opens MJPEG as a plain JPEG."""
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
    return Image.fromarray(array if array.itemsize == 1 else in_8_bits(array, name, bits))


def _as_rgb(image: Image.Image) -> Image.Image:
    """An alpha that is 0 everywhere is the padding of RGBx, since nobody asks about a picture that cannot be seen."""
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


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    """It reads EXIF's orientation alone. Pillow's exif_transpose writes every tag again, and fails on a bad one."""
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
