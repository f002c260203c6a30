"""The pictures that calibration and tuning see: parts of those in a user's folder, or else drawn ones."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array
from dsa_edge.description.vision import Tiles, Vision
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.progress import Progress
from dsa_edge.runtime.images.parts import FORMAT_NAMES

CHAT_TOKENS = 128  # of text, in a window of calibration that has a picture
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
_TOKENS_ACROSS = 8  # of a frame, where the model leaves that open


def frame_tokens(vision: Vision) -> int:
    """Of one picture, which is square."""
    across = math.isqrt(vision.most_tokens)
    return (across if isinstance(vision.framing, Tiles) else min(across, _TOKENS_ACROSS)) ** 2


def frame_side(vision: Vision) -> int:
    return math.isqrt(frame_tokens(vision)) * vision.token_side


class Pictures:
    """Refuses a bad folder when it is made, which is before any weight is loaded."""

    def __init__(self, vision: Vision, folder: Path | None, count: int, progress: Progress) -> None:
        require("export", "A vision-language model", "PIL")
        from dsa_edge.runtime.images.decoding import upright_rgb
        from dsa_edge.runtime.images.parts import read_image_file

        self.count, self._images = count, []
        self._side = frame_side(vision)
        digest, files = hashlib.sha256(), _image_files(folder) if folder else []
        spread = np.unique(np.linspace(0, len(files) - 1, min(count, len(files))).astype(int))
        for path in progress.track([files[index] for index in spread], "Reading images") if files else ():
            digest.update(data := read_image_file(path))
            image = upright_rgb(data, str(path))
            image.thumbnail((2 * self._side, 2 * self._side))
            self._images.append(image)
        self.sha256 = digest.hexdigest() if folder else None

    @classmethod
    def for_model(
        cls, architecture: Architecture, folder: Path | None, count: int, progress: Progress
    ) -> "Pictures | None":
        if folder and not architecture.vision:
            raise DsaEdgeError("--images is for a vision-language model, and this one reads text only. Drop it.")
        return cls(architecture.vision, folder, count, progress) if architecture.vision and count else None

    def frames(self, random: np.random.Generator) -> Iterator[Array]:
        """Each image whole, and then parts of them, as tiles would be."""
        from dsa_edge.export.vision.drawing import draw_picture

        for index in range(self.count):
            image = self._images[index % len(self._images)] if self._images else draw_picture(random)
            share = random.uniform(0.25, 0.8) if 0 < len(self._images) <= index else 1
            corner = random.uniform(0, 1 - share, 2) * image.size
            box = np.concatenate([corner, corner + share * np.array(image.size)]).tolist()
            yield np.asarray(image.resize((self._side, self._side), box=tuple(box)))


def _image_files(folder: Path) -> list[Path]:
    """Hidden files are left out, since macOS writes one beside each image that it copies."""
    if not folder.is_dir():
        raise DsaEdgeError(f"{folder} is not a folder. Give --images a folder of {FORMAT_NAMES} files.")
    found = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    if not (files := sorted(p for p in found if not any(part[0] == "." for part in p.relative_to(folder).parts))):
        raise DsaEdgeError(f"{folder} holds no {FORMAT_NAMES} file. Give another folder, or omit --images.")
    return files
