"""Decoding the images of requests. A client controls the cost, so workers of their own do it, a few at a time."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from dsa_edge.description.vision import Vision
from dsa_edge.errors import DsaEdgeError, require
from dsa_edge.runtime.errors import AbortedError, RequestError
from dsa_edge.runtime.fork_server import no_worker
from dsa_edge.runtime.images.parts import ImageInput
from dsa_edge.runtime.worker import Deadline, WorkLimitError
from dsa_edge.runtime.worker_pool import WorkerPool
from dsa_edge.serve.protocol.errors import ApiError

MAX_MEMORY = 1 << 30  # a WebP file of 50 megapixels takes 16 bytes for each while it is decoded
SECONDS_PER_MEGAPIXEL = 0.4  # beside the deadline of any request. Half of it may be the processor's time
_AT_ONCE, _WAIT_S, _TICK_S = 2, 10.0, 0.05


def _with_pillow(vision: Vision) -> Vision:
    """The workers' state. They share the decoders that are loaded here."""
    from PIL import Image

    import dsa_edge.runtime.images.scaling  # noqa: F401

    Image.init()
    return vision


class ImageDecoder:
    def __init__(self, vision: Vision, prepare_s: float, allow: Callable[[float], None]) -> None:
        """`allow` is told of the seconds that the calling thread may now take."""
        require("vision", "Serving a model that reads images", "PIL")
        self.pool, self._turns = WorkerPool(partial(_with_pillow, vision), MAX_MEMORY), threading.Semaphore(_AT_ONCE)
        self._prepare_s, self._allow = prepare_s, allow

    def run(self, aborted: Callable[[], bool], function: Callable[..., Any], image: ImageInput, pixels: int) -> Any:
        seconds = self._prepare_s + SECONDS_PER_MEGAPIXEL * pixels / 1e6
        self._allow(_WAIT_S + seconds)
        latest = time.monotonic() + _WAIT_S
        while not self._turns.acquire(timeout=_TICK_S):
            if aborted():
                raise AbortedError("The request was abandoned.")
            if time.monotonic() > latest:
                raise no_worker("other images are being decoded")
        try:
            with self.pool.lease() as worker:
                return worker.call(Deadline.after(seconds, aborted), _blaming_the_image, function, image)
        except WorkLimitError as error:
            raise ApiError(f"Decoding {image.name.lower()} {error}. Scale it down.", "messages", error.code) from None
        finally:
            self._turns.release()


def _blaming_the_image(vision: Vision, function: Callable[[Vision, ImageInput], Any], image: ImageInput) -> Any:
    try:
        return function(vision, image)
    except DsaEdgeError as error:
        raise RequestError(str(error), "messages", "invalid_image") from None
