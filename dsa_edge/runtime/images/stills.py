"""Telling one picture from an animation, a stream of frames or a document of several pages."""

import io
import re
from itertools import islice
from typing import Any

from PIL import ExifTags, Image, ImageSequence

_JPEG_START = b"\xff\xd8\xff"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # but for those that a scan's own data may hold
_JPEG_START_OR_END = (0xD8, 0xD9)
_REDUCED_OR_MASK = 0b101  # in a TIFF page's NewSubfileType


def has_several_frames(image: Any, data: bytes | None) -> bool:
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


def is_preview(image: Any) -> bool:
    """Whether a TIFF's page only accompanies the picture. The first page of a camera's raw file is such a one."""
    return image.format == "TIFF" and bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK)


def _has_another_page(image: Any) -> bool:
    try:
        return not all(map(is_preview, islice(ImageSequence.Iterator(image), 1, None)))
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
    """Where the first JPEG ends. Its segments are stepped over, since EXIF's holds a thumbnail with its own markers."""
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
