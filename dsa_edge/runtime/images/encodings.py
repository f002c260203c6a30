"""The encoder's results, kept so that unchanged work is not done again."""

from typing import NamedTuple

import numpy as np

from dsa_edge.backends.backend import Backend
from dsa_edge.description.tensors import Array
from dsa_edge.runtime.recent import Recent

ENCODED_BYTES, LATEST_BYTES = 48 << 20, 32 << 20
SQUARE = 8  # pixels along the side of the squares in which a change is measured


class _Encoded(NamedTuple):
    frame: Array
    key: bytes
    tolerance: float  # that its own request gave

    @property
    def nbytes(self) -> int:
        return self.frame.nbytes


class Encodings:
    """It belongs to the thread that takes the turns."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._by_key = Recent[Array](ENCODED_BYTES, lambda held: held.nbytes)
        self._latest = Recent[_Encoded](LATEST_BYTES, lambda held: held.nbytes)

    def encode(self, frame: Array, key: bytes, place: tuple[int, int], tolerance: float) -> tuple[Array, bytes, bool]:
        """The embeddings, the key of the pixels that they are of, and whether the encoder ran.

        `place` is that of the image in its prompt and of the frame in its image. A frame is compared with the last one
        that was encoded for that place, not the last one that was given, so a slow change cannot creep past. The
        lower of the two requests' tolerances holds, or a client could give 255 and be told of another's picture.
        """
        if tolerance:
            given = _Encoded(frame, key, tolerance)
            latest = self._latest.get(place) if self._by_key.get(key) is None else None
            frame, key, _ = self._latest.put(place, latest if latest and _alike(latest, given) else given)
        if (known := self._by_key.get(key)) is not None:
            return known, key, False
        return self._by_key.put(key, self._backend.encode(frame)), key, True


def _alike(before: _Encoded, after: _Encoded) -> bool:
    if before.frame.shape != after.frame.shape:
        return False
    return largest_change(before.frame, after.frame) <= min(before.tolerance, after.tolerance)


def largest_change(before: Array, after: Array) -> float:
    """In levels of 255: the mean absolute difference in the small square where that is largest."""
    differences = np.maximum(before, after) - np.minimum(before, after)
    by_rows = np.add.reduceat(differences.reshape(len(before), -1), np.arange(0, len(before), SQUARE), dtype=np.uint16)
    sums = np.add.reduceat(by_rows, np.arange(0, by_rows.shape[1], 3 * SQUARE), axis=1, dtype=np.uint16)
    return float(sums.max()) / (3 * SQUARE**2)
