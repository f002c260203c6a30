"""The images among a conversation's messages."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.options import Channels, Detail, Json
from dsa_edge.runtime.template import Messages
from dsa_edge.runtime.tokenizer import IMAGE, Spliced

FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP or TIFF"
MAX_FILE_BYTES = 512 << 20
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class ImageFile:
    name: str
    data: bytes

    @classmethod
    def read(cls, path: Path) -> "ImageFile":
        return cls(str(path), read_image_file(path.expanduser()))


class ImageInput(NamedTuple):
    source: Any  # a file's bytes, an array or a Pillow image
    name: str  # for an error
    detail: Detail
    bits: int | None = None  # the depth of samples that are stored in 16 bits
    channels: Channels = "RGB"  # of an array
    message: int = 0  # the index of the one that has it


def with_images(prompt: str | Messages, images: Any) -> Messages:
    """Puts one image or a list of them before the text of the user's latest message."""
    messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    images = images if isinstance(images, list | tuple) else [images]
    if not images:
        return messages
    users = [at for at, turn in enumerate(messages) if isinstance(turn, Mapping) and turn.get("role") == "user"]
    if not users:
        raise DsaEdgeError("Images go with a message from the user, and there is none.")
    latest = messages[users[-1]]
    content = latest.get("content")
    rest = content if isinstance(content, list) else [{"type": "text", "text": content}]
    messages[users[-1]] = {**latest, "content": [{"type": "image", "image": image} for image in images] + rest}
    return messages


def take_images(
    messages: Messages, detail: Detail = "auto", bits: int | None = None, channels: Channels = "RGB"
) -> tuple[list[Any], list[ImageInput]]:
    """Takes the images out of messages, and leaves a mark in each one's place. Text parts are joined by line breaks.

    `detail` is that of an image whose part gives none.
    """
    turns = []
    images: list[ImageInput] = []
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
            turns.append(message)
            continue
        pieces = Spliced()
        for part in message["content"]:
            if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
                pieces += ["\n", part["text"]] if pieces and pieces[-1] is not IMAGE else [part["text"]]
                continue
            image = _image_of(part, f"Image {len(images) + 1}", detail)
            if message.get("role") not in ("user", "tool"):
                raise DsaEdgeError(f"{image.name} is not in a message from the user or a tool. Move it to one.")
            images.append(image._replace(bits=bits, channels=channels, message=index))
            pieces.append(IMAGE)
        turns.append({**message, "content": pieces if IMAGE in pieces else "".join(pieces)})
    return turns, images


def count_images(turn: Json) -> int:
    """Counts the marks that `take_images` left in a message."""
    content = turn.get("content")
    return content.count(IMAGE) if isinstance(content, Spliced) else 0


def question_of(turns: Sequence[Json]) -> str:
    """Finds the user's latest text, which is what images are searched for."""
    contents = (turn["content"] for turn in reversed(turns) if turn["role"] == "user" and turn.get("content"))
    texts = ("".join(piece for piece in content if piece is not IMAGE) for content in contents)
    return next(filter(str.strip, texts), "")


def _image_of(part: Any, name: str, usual: Detail) -> ImageInput:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("image", "image_url") or kind not in part:
        raise DsaEdgeError(
            'A part of a message is malformed. Give {"type": "text", "text": ...}, {"type": "image", "image": ...} '
            'or {"type": "image_url", "image_url": {"url": ...}}.'
        )
    holder = part[kind] if isinstance(part[kind], Mapping) else part
    source = holder.get("url", part[kind])
    detail = holder.get("detail") or usual
    if detail not in get_args(Detail):
        raise DsaEdgeError(f"{name} has the detail {detail!r}. Choose one of {', '.join(get_args(Detail))}.")
    if isinstance(source, str) and source[:5].lower() == "data:":
        return ImageInput(_of_data_url(source, name), name, detail)
    source = ImageFile.read(Path(source)) if isinstance(source, str | os.PathLike) else source
    if isinstance(source, ImageFile):
        return ImageInput(source.data, source.name, detail)
    return ImageInput(bytes(source) if isinstance(source, bytearray | memoryview) else source, name, detail)


def _of_data_url(url: str, name: str) -> bytes:
    if not (start := _DATA_URL.match(url)):
        raise DsaEdgeError(f"{name} is not in base64. Its URL must begin as data:image/jpeg;base64, does.")
    try:
        return base64.b64decode("".join(url[start.end() :].split()) + "==", altchars="-_")
    except ValueError as error:
        raise DsaEdgeError(f"{name} is not valid base64, or is cut short. Encode it again.") from error


def read_image_file(path: Path) -> bytes:
    try:
        if not path.is_file() and re.match(r"\w+:/", str(path)):
            raise DsaEdgeError("An image is never fetched from an address. Download it, and give the file.")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise DsaEdgeError(f"Cannot read {path!s:.200}: {reason}. Check the path.") from error
    if len(data) > MAX_FILE_BYTES:
        raise DsaEdgeError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for an image. Scale it down.")
    return data
