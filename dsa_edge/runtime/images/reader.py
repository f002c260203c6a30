"""From a request's images to a prompt that is ready to be encoded. Their headers are checked before any is decoded."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dsa_edge.bundle.store import Bundle
from dsa_edge.description.vision import Vision
from dsa_edge.description.weights import unpack_table
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.ops.mapping import read_rows
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.images.framing import Picture, Size, framing_of
from dsa_edge.runtime.images.parts import ImageInput
from dsa_edge.runtime.images.prompt import ImagePrompt
from dsa_edge.runtime.images.recent import Recent
from dsa_edge.runtime.images.selection import kept_counts
from dsa_edge.runtime.tokenizer import Tokenizer

PICTURE_BYTES = 32 << 20
NO_IMAGES = "This model reads text only, and was given an image. Export a vision-language model, such as SmolVLM."
_QUESTION_CHARACTERS = 1024  # at the end of a long question, which are compared with an image

Run: TypeAlias = Callable[[Callable[[Vision, ImageInput], Any], ImageInput, int], Any]  # the last is the image's pixels


class Shown(NamedTuple):
    """A conversation's images, and the text that is asked of them."""

    images: Sequence[ImageInput]
    question: str


def size_of(_: Vision, image: ImageInput) -> Size:
    from dsa_edge.runtime.images.decoding import opened

    return opened(image.source, image.name).size


def picture_of(vision: Vision, image: ImageInput) -> Picture:
    from dsa_edge.runtime.images.scaling import make_picture

    return make_picture(vision, *image)


class ImageReader:
    """The latest files stay decoded, since a conversation sends its images again with each question."""

    def __init__(self, bundle: Bundle, tokenizer: Tokenizer, context: int) -> None:
        self._shape, self._tokenizer, self._context = bundle.manifest.architecture, tokenizer, context
        self._weights, self._pictures = bundle.graph.weights, Recent[Picture](PICTURE_BYTES)

    def prompt(
        self, tokens: list[int], shown: Shown, rate: float, tolerance: float, run: Run | None = None
    ) -> ImagePrompt:
        """`tokens` are the template's. `run` may do the decoding in another process."""
        vision = self._shape.vision
        assert vision
        require("vision", "Reading an image", "PIL")
        if (marks := tokens.count(vision.token)) != len(shown.images):
            raise DsaEdgeError(f"The chat template shows {marks} of the {len(shown.images)} images. Correct it.")
        run = run or (lambda function, image, _: function(vision, image))
        sizes = [run(size_of, image, 0) for image in shown.images]
        least = len(tokens) - marks
        for image, size in zip(shown.images, sizes, strict=True):
            frames, each = framing_of(vision, size, image.detail).tokens(vision)
            tiles, of_last = kept_counts(frames, each, rate)
            least += tiles * each + of_last
        self._check_length(least, "at least ")
        pictures = [self._picture(image, size, run) for image, size in zip(shown.images, sizes, strict=True)]
        words = self._tokenizer.encode_plain(shown.question[-_QUESTION_CHARACTERS:]) if rate < 1 else []
        question = np.zeros((0, self._shape.hidden), np.float32)
        if words:
            rows, scales = self._weights["embedding.rows"], self._weights["embedding.row_scales"]
            question = unpack_table(read_rows(rows, np.array(words)), scales[words])
        prompt = ImagePrompt(self._shape, self._tokenizer, tokens, pictures, question, rate, tolerance)
        self._check_length(len(prompt.longest))
        return prompt

    def _picture(self, image: ImageInput, size: Size, run: Run) -> Picture:
        """An array or a Pillow image may have changed in place, so only a file is known again."""
        key = (hashlib.sha256(image.source).digest(), image.detail) if isinstance(image.source, bytes) else None
        picture: Picture = self._pictures.get(key) or run(picture_of, image, size[0] * size[1])
        return self._pictures.put(key, picture) if key else picture

    def _check_length(self, count: int, bound: str = "") -> None:
        if count > self._context:
            raise RequestError(
                f"With its images the prompt has {bound}{count:,} tokens, and the context holds {self._context:,}. "
                'Give fewer images, the detail "low" or a lower image rate, or raise --context.',
                "messages",
                "context_length_exceeded",
            )
