"""From a request's images to a prompt that is ready to be encoded. Their headers are checked before any is decoded."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dsa_edge.bundle.store import Bundle
from dsa_edge.description.tensors import Array
from dsa_edge.description.vision import Vision
from dsa_edge.description.weights import unpack_table
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.ops.mapping import read_rows
from dsa_edge.runtime.chat.overflow import context_exceeded
from dsa_edge.runtime.errors import RequestError
from dsa_edge.runtime.images.framing import Framing, Picture, Size, framing_of
from dsa_edge.runtime.images.parts import ImageInput
from dsa_edge.runtime.images.prompt import ImagePrompt, most_tokens
from dsa_edge.runtime.images.selection import kept_counts
from dsa_edge.runtime.options import Detail
from dsa_edge.runtime.recent import Recent
from dsa_edge.runtime.tokenizer import Tokenizer

PICTURE_BYTES = 32 << 20
MAX_REQUEST_PIXELS = 500 << 20  # of a client's images together, which bounds the time to decode them
MAX_FRAME_PIXELS = 64 << 20  # of their frames, which bounds the memory. It is 256 frames of 512 x 512
NO_IMAGES = "This model reads text only, and was given an image. Export a vision-language model, such as SmolVLM."
_QUESTION_CHARACTERS = 1024  # at the end of a long question, which are compared with an image


class ImageWork(NamedTuple):
    """Work on one image. A server runs `decode` in another process, and `finish` on its result in its own."""

    decode: Callable[[Vision, ImageInput], Any]
    image: ImageInput
    pixels: int = 0  # that are decoded
    finish: Callable[[Any], Any] = lambda result: result


Run: TypeAlias = Callable[[ImageWork], Any]


class Shown(NamedTuple):
    """A conversation's images, and the text that is asked of them."""

    images: Sequence[ImageInput]
    question: str
    can_drop: bool = False  # whether the conversation has messages that could make room


def size_of(_: Vision, image: ImageInput) -> Size:
    from dsa_edge.runtime.images.decoding import measure

    return measure(image.source, image.name)


def pixels_of(vision: Vision, image: ImageInput) -> tuple[Array, Framing]:
    from dsa_edge.runtime.images.scaling import read_pixels

    return read_pixels(vision, image)


class ImageReader:
    """Reads images, and keeps the latest ones as frames, since a conversation sends them again with each question."""

    def __init__(self, bundle: Bundle, tokenizer: Tokenizer, context: int) -> None:
        self._architecture = bundle.manifest.architecture
        assert self._architecture.vision
        self._vision = self._architecture.vision
        self._tokenizer = tokenizer
        self._context = context
        self._weights = bundle.graph.weights
        self._pictures = Recent[Picture](PICTURE_BYTES, lambda held: held.nbytes)
        self.auto_detail: Detail = "auto"  # what "auto" stands for, which a server may choose for its clients

    def prompt(
        self, tokens: list[int], shown: Shown, rate: float, tolerance: float, run: Run | None = None
    ) -> ImagePrompt:
        """Joins images to the template's `tokens`. A server gives `run`, which decodes them in another process."""
        vision = self._vision
        if (marks := tokens.count(vision.token)) != len(shown.images):
            raise DsaEdgeError(f"The chat template shows {marks} of the {len(shown.images)} images. Correct it.")
        from_client = run is not None
        run = run or self._run_here
        images, sizes = self._measured(shown, run)
        least = len(tokens) - marks
        frame_tokens = 0  # before any is dropped
        for image, size in zip(images, sizes, strict=True):
            frames, each = framing_of(vision, size, image.detail).tokens(vision)
            tiles, of_last = kept_counts(frames, each, rate)
            least += tiles * each + of_last
            frame_tokens += frames * each
        self._check_length(least, shown.can_drop, "at least ")
        if from_client:
            self._check_pixels(sum(map(math.prod, sizes)), frame_tokens, vision.token_side**2)
        pictures = [self._picture(image, size, rate, run) for image, size in zip(images, sizes, strict=True)]
        words = self._tokenizer.encode_plain(shown.question[-_QUESTION_CHARACTERS:]) if rate < 1 else []
        question = np.zeros((0, self._architecture.hidden), np.float32)
        if words:
            rows = self._weights["embedding.rows"]
            scales = self._weights["embedding.row_scales"]
            question = unpack_table(read_rows(rows, np.array(words)), scales[words])
        prompt = ImagePrompt(self._architecture, self._tokenizer, tokens, pictures, question, rate, tolerance)
        self._check_length(len(prompt.longest), shown.can_drop)
        return prompt

    def added_tokens(self, shown: Shown, rate: float, run: Run | None = None) -> dict[int, int]:
        """Counts the most tokens that images can add to each message, by its index. It reads only their headers."""
        added = Counter[int]()
        for image, size in zip(*self._measured(shown, run or self._run_here), strict=True):
            counts = []
            for turned in (size, size[::-1]):  # EXIF may turn it
                framing = framing_of(self._vision, turned, image.detail)
                frames, each = framing.tokens(self._vision)
                counts.append(most_tokens(self._vision, self._tokenizer, frames, each, framing.columns, rate))
            added[image.message] += max(counts) - 1
        return dict(added)

    def _run_here(self, work: ImageWork) -> Any:
        return work.finish(work.decode(self._vision, work.image))

    def _measured(self, shown: Shown, run: Run) -> tuple[list[ImageInput], list[Size]]:
        require("vision", "Reading an image", "PIL")
        images = [one._replace(detail=self.auto_detail) if one.detail == "auto" else one for one in shown.images]
        return images, [run(ImageWork(size_of, image)) for image in images]

    def _picture(self, image: ImageInput, size: Size, rate: float, run: Run) -> Picture:
        """Decodes an image, unless it is a known file, and cuts it, unless its pixels are known.

        An array or a Pillow image may have changed in place, so only its pixels tell.
        """
        from dsa_edge.runtime.images.scaling import keyed, make_picture

        def finish(decoded: tuple[Array, Framing]) -> Picture:
            """Waits for the frame that is encoded first, so that the engine need not."""
            pixels, framing = decoded
            cut = partial(make_picture, self._vision, pixels, framing)
            if framing.overview and not is_file:
                picture = self._kept((keyed(pixels).key, *framing.steps), cut)
            else:
                picture = cut()
            picture.frames[-1 if rate < 1 else 0].result()
            return picture

        is_file = isinstance(image.source, bytes)
        read = partial(run, ImageWork(pixels_of, image, math.prod(size), finish))
        if is_file:
            return self._kept((hashlib.sha256(image.source).digest(), image.detail, image.bits), read)
        picture: Picture = read()
        return picture

    def _kept(self, key: Hashable, make: Callable[[], Picture]) -> Picture:
        picture = self._pictures.get(key)
        return picture if picture and not picture.failed else self._pictures.put(key, make())

    def _check_pixels(self, given: int, frame_tokens: int, token_pixels: int) -> None:
        """Bounds a client's pixels. A small file may hold many, and at a low image rate the context does not."""
        most_tokens = max(MAX_FRAME_PIXELS // token_pixels, self._context)
        if given > MAX_REQUEST_PIXELS:
            message = (
                f"The images have {given >> 20:,} megapixels together, and the limit is {MAX_REQUEST_PIXELS >> 20}. "
                "Send fewer, or scale them down."
            )
            raise RequestError(message, "messages", "too_many_images")
        if frame_tokens > most_tokens:
            message = (
                f"Scaled for the encoder, the images have {frame_tokens * token_pixels >> 20:,} megapixels together, "
                f'and the limit is {most_tokens * token_pixels >> 20:,}. Send fewer, or give the detail "low".'
            )
            raise RequestError(message, "messages", "too_many_images")

    def _check_length(self, count: int, can_drop: bool, bound: str = "") -> None:
        if count > self._context:
            raise context_exceeded(
                f"With its images the prompt has {bound}{count:,} tokens, and the context holds {self._context:,}. "
                'Give fewer images, the detail "low" (--image-detail low) or a lower image rate, or raise --context.',
                "messages",
                can_drop,
            )
