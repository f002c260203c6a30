"""Scaling an image and cutting it into frames, with the same pixels as the checkpoint's processor gives.

A split image takes about as long to scale as a GPU takes to encode it. So its frames are made while the encoder runs.
"""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import pairwise
from threading import Lock, Thread

import numpy as np
from PIL import Image

from dsa_edge.description.tensors import Array
from dsa_edge.description.vision import Vision
from dsa_edge.runtime.images.decoding import upright_rgb
from dsa_edge.runtime.images.framing import Frame, Framing, Picture, Size, framing_of
from dsa_edge.runtime.images.parts import ImageInput

_MOST_THREADS = 8
_CUTTING = Lock()  # one image at a time has all the cores, which also bounds the memory


def read_pixels(vision: Vision, given: ImageInput) -> tuple[Array, Framing]:
    """Decodes an image, and scales it to its one frame. One that will be split is only made small enough."""
    image = upright_rgb(given.source, given.name, given.bits, given.channels)
    framing = framing_of(vision, image.size, given.detail)
    first = framing.steps[0]
    shrinks = image.width > first[0] or image.height > first[1]
    with ThreadPoolExecutor(_threads()) as pool:
        for size in framing.steps[: int(shrinks)] if framing.overview else framing.steps:
            image = _scaled(image, size, Image.Resampling(vision.resample), pool)
    return np.asarray(image), framing


def make_picture(vision: Vision, pixels: Array, framing: Framing) -> Picture:
    """Cuts what `read_pixels` gave into frames. Those of a split image come later, from a thread."""
    frame_count, tokens = framing.tokens(vision)
    frames = [Future[Frame]() for _ in range(frame_count)]

    def cut() -> None:
        try:
            with _CUTTING, ThreadPoolExecutor(_threads()) as pool:
                for index, frame in _split(pixels, framing, Image.Resampling(vision.resample), pool):
                    frames[index].set_result(frame)
        except Exception as error:
            for waiting in (frame for frame in frames if not frame.done()):
                waiting.set_exception(error)

    if framing.overview:
        Thread(target=cut, name="scaling").start()
    else:
        frames[0].set_result(keyed(pixels))
    return Picture(frames, tokens, framing.columns, 3 * frame_count * tokens * vision.token_side**2)


def _split(pixels: Array, framing: Framing, resample: Image.Resampling, pool: Executor) -> Iterator[tuple[int, Frame]]:
    """Yields each tile with its index, column by column, and then the overview. The pool scales the columns ahead."""
    assert framing.overview
    side = framing.overview[0]
    width, height = framing.steps[-1]
    image = Image.fromarray(pixels)
    for size in (size for size in framing.steps if size[0] != width):
        image = _scaled(image, size, resample, pool)
    image = _scaled(image, (width, image.height), resample, pool)
    whole = Image.new("RGB", (width, height), None)

    def scale_height(left: int, right: int) -> None:
        strip = image.crop((left, 0, right, image.height))
        for size in (size for size in framing.steps if size[0] == width):
            strip = strip.resize((strip.width, size[1]), resample)
        whole.paste(strip, (left, 0))

    columns = [[pool.submit(scale_height, *ends) for ends in _strips(left, side)] for left in range(0, width, side)]
    for column, strips in enumerate(columns):
        for strip in strips:
            strip.result()
        for row in range(height // side):
            tile = whole.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
            yield row * framing.columns + column, keyed(np.asarray(tile))
    yield -1, keyed(np.asarray(_scaled(whole, framing.overview, resample, pool)))


def _threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def _strips(start: int, breadth: int) -> Iterator[tuple[int, int]]:
    """Divides a range of rows or columns among the threads."""
    count = _threads()
    return pairwise(sorted({start + breadth * index // count for index in range(count + 1)}))


def keyed(pixels: Array) -> Frame:
    return Frame(pixels, hashlib.sha256(pixels.data).digest() + repr(pixels.shape).encode())


def _scaled(image: Image.Image, size: Size, resample: Image.Resampling, pool: Executor) -> Image.Image:
    """Scales an image in strips of rows, and then of columns, which gives the pixels that Pillow does.

    Where the height shrinks by far more than the width, the order depends on Pillow's version, so it is left to Pillow.
    """
    if image.height - size[1] > 2 * max(image.width - size[0], 0):
        return image.resize(size, resample)

    def along(axis: int, source: Image.Image) -> Image.Image:
        if source.size[axis] == size[axis]:
            return source
        breadth = source.size[1 - axis]

        def oriented(length: int, across: int) -> Size:
            return (across, length) if axis else (length, across)

        def scale(start: int, stop: int) -> None:
            strip = source.crop((*oriented(0, start), *oriented(source.size[axis], stop)))
            result.paste(strip.resize(oriented(size[axis], stop - start), resample), oriented(0, start))

        result = Image.new("RGB", oriented(size[axis], breadth), None)
        list(pool.map(scale, *zip(*_strips(0, breadth), strict=True)))
        return result

    return along(1, along(0, image))
