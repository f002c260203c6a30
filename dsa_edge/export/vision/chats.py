"""Pictures for calibration and tuning, and the chats that the source model writes about them.

In a window, a token past the vocabulary stands for a row of `embeddings`. Only the statistics of these windows matter,
so DeepStack's features are added to the embeddings at once, RoPE takes every row's plain position, and attention is
causal even in a bidirectional image.
"""

import hashlib
import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import Vision
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.network import Network
from dsa_edge.export.source.calibration import with_all_layers
from dsa_edge.export.tuning.corpus import CHAT_TEMPERATURE, OPENINGS, ChatFrame, Continuation, write
from dsa_edge.export.vision.encoder import Encoder, frame_side
from dsa_edge.files import read_text
from dsa_edge.progress import Progress
from dsa_edge.runtime.images.framing import layout
from dsa_edge.runtime.images.parts import FORMAT_NAMES, read_image_file
from dsa_edge.runtime.tokenizer import IMAGE, Spliced, Tokenizer

CHAT_TOKENS = 128  # of text, in a window of calibration that has a picture
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
PICTURES = "pictures"  # this kind of text, and its questions in OPENINGS


class Pictures:
    """Refuses a bad folder when it is made, which is before any weight is loaded."""

    def __init__(self, vision: Vision, folder: Path | None, count: int, progress: Progress) -> None:
        require("export", "A vision-language model", "PIL")
        from dsa_edge.runtime.images.decoding import upright_rgb

        self._count = count
        self._images = []
        self._side = frame_side(vision)
        digest = hashlib.sha256()
        files = _image_files(folder) if folder else []
        spread = np.unique(np.linspace(0, len(files) - 1, min(count, len(files))).astype(int))
        for path in progress.track([files[index] for index in spread], "Reading images") if files else ():
            data = read_image_file(path)
            digest.update(data)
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

    def frames(self, count: int, seed: int) -> Iterator[Array]:
        """Yields each image whole, and then parts of them, as tiles would be."""
        from dsa_edge.export.vision.drawing import draw_picture

        random = np.random.default_rng(seed)
        for index in range(count):
            image = self._images[index % len(self._images)] if self._images else draw_picture(random)
            share = random.uniform(0.25, 0.8) if 0 < len(self._images) <= index else 1
            corner = random.uniform(0, 1 - share, 2) * image.size
            box = np.concatenate([corner, corner + share * np.array(image.size)]).tolist()
            yield np.asarray(image.resize((self._side, self._side), box=tuple(box)))

    def encode(self, tensors: Tensors, architecture: Architecture, seed: int, progress: Progress) -> Array:
        """Returns [pictures, tokens, hidden]."""
        encoder = Encoder.of_bundle(tensors, architecture)
        frames = self.frames(self._count, seed)
        rounds = progress.track(range(self._count), "Encoding pictures")
        return np.stack([to_numpy(encoder(next(frames)).sum(dim=1)) for _ in rounds])


def _image_files(folder: Path) -> list[Path]:
    """Lists a folder's images, except hidden files, which macOS writes beside each image that it copies."""
    if not folder.is_dir():
        raise DsaEdgeError(f"{folder} is not a folder. Give --images a folder of {FORMAT_NAMES} files.")
    found = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    files = sorted(path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts))
    if not files:
        raise DsaEdgeError(f"{folder} holds no {FORMAT_NAMES} file. Give another folder, or omit --images.")
    return files


def with_rows(table: Tensor, embeddings: Array) -> Tensor:
    return torch.cat([table, torch.as_tensor(embeddings).flatten(0, 1).to(table)])


def embedded_chats(
    source: Network,
    encoder: Tensors,
    pictures: Pictures,
    tokenizer: Tokenizer,
    stops: Collection[int],
    seed: int,
    progress: Progress,
) -> Tensors:
    """Writes a window of calibration for each picture: `embedded` is [pictures, length, hidden]."""
    embeddings = pictures.encode(encoder, source.architecture, seed, progress)
    size = len(embeddings), min(embeddings.shape[1] + CHAT_TOKENS, source.architecture.max_context)
    chats = write_chats(with_all_layers(source), tokenizer, stops, embeddings, size, seed, progress)
    multimodal = replace(source, embedding=with_rows(source.embedding, embeddings))
    return {"embedded": to_numpy(multimodal.embed(torch.as_tensor(chats)))}


def write_chats(
    source: Network,
    tokenizer: Tokenizer,
    stops: Collection[int],
    embeddings: Array,
    size: tuple[int, int],
    seed: int,
    progress: Progress,
) -> Array:
    """Writes int64 [chats, length], as `size` has them. The source's layers must be in memory."""
    vision = source.architecture.vision
    random = np.random.default_rng(seed)
    frame = ChatFrame.of(tokenizer)
    assert vision
    questions = json.loads(read_text(OPENINGS))[PICTURES]
    around = layout(vision, tokenizer)

    def question() -> str:
        return str(random.choice(questions))

    def following() -> list[int]:
        asked = tokenizer.encode_plain(question())
        return [*frame.to_user, *asked, *frame.to_assistant] if frame else asked

    def replaced(tokens: list[int], others: Collection[int]) -> list[int]:
        return [new for token in tokens for new in (others if token == vision.token else [token])]

    def chat(number: int) -> Continuation:
        first = source.architecture.vocabulary + number % len(embeddings) * embeddings.shape[1]
        prompt = tokenizer.encode_chat([{"role": "user", "content": Spliced([IMAGE, question()])}])
        image = replaced(around, range(first, first + embeddings.shape[1]))
        return Continuation(replaced(prompt, image), following, stops, CHAT_TEMPERATURE)

    multimodal = replace(source, embedding=with_rows(source.embedding, embeddings))
    return to_numpy(write(multimodal, [chat(number) for number in range(size[0])], size[1], seed, progress))
