"""From an image, as a camera or a program gives it, to upright RGB pixels."""

import io
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from dsa_edge.errors import DsaEdgeError

MAX_PIXELS = 50 << 20  # a phone's "50 megapixels" are a little over 50 million
FORMATS = ("JPEG", "PNG", "WEBP")
_TOO_LARGE = "and the limit is 50 megapixels. Scale it down."


def opened(source: Any, name: str) -> Image.Image:
    """`source` is a file's bytes, an array or a Pillow image. Of a file, only the header is read."""
    if isinstance(source, np.ndarray):
        image = _of_array(source, name)
    elif isinstance(source, bytes):
        image = _of_file(source, name)
    elif isinstance(source, Image.Image):
        image = source
    else:
        raise DsaEdgeError(f"{name} is a {type(source).__name__}. Give a path, bytes, a PIL image or a NumPy array.")
    if image.width * image.height > MAX_PIXELS:
        raise DsaEdgeError(f"{name} has {image.width:,} x {image.height:,} pixels, {_TOO_LARGE}")
    if not image.width * image.height:
        raise DsaEdgeError(f"{name} has no pixels.")
    if image.mode == "F":
        raise DsaEdgeError(f"{name} holds floats, whose range is not known. Convert it to 8 bits.")
    return image


def upright_rgb(source: Any, name: str) -> Image.Image:
    """What is transparent becomes white, as in transformers' processors."""
    image = opened(source, name)
    try:
        image.load()
        # A viewer shows a photograph whose EXIF data is damaged, so that is no reason to refuse one.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if image.getexif().get(0x0112, 1) != 1:
                image = ImageOps.exif_transpose(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise _damaged(name, error) from error
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 255
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _of_file(data: bytes, name: str) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
            return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise DsaEdgeError(f"{name} has far too many pixels, {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise DsaEdgeError(f"{name} is not a JPEG, PNG or WebP image, or is cut short. Save it as one.") from error
    except Exception as error:
        raise _damaged(name, error) from error


def _of_array(array: Any, name: str) -> Image.Image:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype not in (np.uint8, np.uint16) or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise DsaEdgeError(
            f"{name} is an array of {array.dtype} {list(array.shape)}. "
            "Give uint8 or uint16 [height, width], with 3 channels after those for RGB or 4 for RGBA."
        )
    return Image.fromarray(array if array.dtype == np.uint8 else (array >> 8).astype(np.uint8))


def _damaged(name: str, error: Exception) -> DsaEdgeError:
    return DsaEdgeError(f"{name} is cut short or damaged ({error!s:.200}). Save or copy it again.")
