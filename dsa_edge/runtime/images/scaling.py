"""Scaling an image and cutting it into frames, with the same pixels as the checkpoint's processor gives."""

import hashlib
import os
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
from PIL import Image

from dsa_edge.description.tensors import Array
from dsa_edge.description.vision import Vision
from dsa_edge.runtime.images.decoding import upright_rgb
from dsa_edge.runtime.images.framing import Picture, Size, framing_of
from dsa_edge.runtime.images.parts import ImageInput

_MOST_THREADS = 8


def make_picture(vision: Vision, given: ImageInput) -> Picture:
    """Scales and cuts an image on all cores, since one would take longer than a GPU takes to encode the frames."""
    image = upright_rgb(given.source, given.name, given.bits, given.channels)
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    framing = framing_of(vision, image.size, given.detail)
    resample = Image.Resampling(vision.resample)
    with ThreadPoolExecutor(threads) as pool:
        for size in framing.steps:
            image = _scaled(image, size, resample, pool, threads)
        if not framing.overview:
            frame, key = _keyed(image)
            return Picture([frame], [key], 0)
        side = framing.overview[0]
        corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
        overview = _scaled(image, framing.overview, resample, pool, threads)
        tiles = pool.map(lambda at: _keyed(image.crop((*at, at[0] + side, at[1] + side))), corners)
        frames, keys = zip(*tiles, _keyed(overview), strict=True)
    return Picture(list(frames), list(keys), framing.columns)


def _keyed(image: Image.Image) -> tuple[Array, bytes]:
    frame = np.asarray(image)
    return frame, hashlib.sha256(frame.data).digest() + repr(frame.shape).encode()


def _scaled(image: Image.Image, size: Size, resample: Image.Resampling, pool: Executor, strips: int) -> Image.Image:
    """Scales an image in strips of rows, and then of columns, which gives the pixels that Pillow does.

    Where the height shrinks by far more than the width, the order depends on Pillow's version, so it is left to Pillow.
    """
    if image.height - size[1] > 2 * max(image.width - size[0], 0):
        return image.resize(size, resample)

    def along(axis: int, source: Image.Image) -> Image.Image:
        if source.size[axis] == size[axis]:
            return source
        breadth = source.size[1 - axis]
        edges = sorted({breadth * index // strips for index in range(strips + 1)})

        def oriented(length: int, across: int) -> Size:
            return (across, length) if axis else (length, across)

        def scale(start: int, stop: int) -> None:
            strip = source.crop((*oriented(0, start), *oriented(source.size[axis], stop)))
            result.paste(strip.resize(oriented(size[axis], stop - start), resample), oriented(0, start))

        result = Image.new("RGB", oriented(size[axis], breadth), None)
        list(pool.map(scale, edges, edges[1:]))
        return result

    return along(1, along(0, image))
