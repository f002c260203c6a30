"""The encoder's results, kept so that unchanged work is not done again."""

from typing import NamedTuple

import numpy as np

from dsa_edge.backends.protocol import Backend
from dsa_edge.description.tensors import Array
from dsa_edge.runtime.images.recent import Recent

ENCODED_BYTES, LATEST_BYTES = 48 << 20, 32 << 20
SQUARE = 8  # pixels along the side of the squares in which a change is measured


class _Encoded(NamedTuple):
    frame: Array
    key: bytes

    @property
    def nbytes(self) -> int:
        return self.frame.nbytes


class Encodings:
    """It belongs to the thread that takes the turns."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._by_key, self._latest = (
            backend,
            Recent[Array](ENCODED_BYTES),
            Recent[_Encoded](LATEST_BYTES),
        )

    def encode(self, frame: Array, key: bytes, place: tuple[int, int], tolerance: float) -> tuple[Array, bytes, bool]:
        """The embeddings, the key of the pixels that they are of, and whether the encoder ran.

        `place` is that of the image in its prompt and of the frame in its image. A frame is compared with the last one
        that was encoded for that place, not the last one that was given, so a slow change cannot creep past.
        """
        latest = self._latest.get(place) if tolerance and self._by_key.get(key) is None else None
        if latest and latest.frame.shape == frame.shape and largest_change(latest.frame, frame) <= tolerance:
            frame, key = latest
        self._latest.put(place, _Encoded(frame, key))
        if (known := self._by_key.get(key)) is not None:
            return known, key, False
        return self._by_key.put(key, self._backend.encode(frame)), key, True


def largest_change(before: Array, after: Array) -> float:
    """In levels of 255: the mean absolute difference in the small square where that is largest."""
    differences = np.maximum(before, after) - np.minimum(before, after)
    by_rows = np.add.reduceat(differences.reshape(len(before), -1), np.arange(0, len(before), SQUARE), dtype=np.uint16)
    sums = np.add.reduceat(by_rows, np.arange(0, by_rows.shape[1], 3 * SQUARE), axis=1, dtype=np.uint16)
    return float(sums.max()) / (3 * SQUARE**2)
