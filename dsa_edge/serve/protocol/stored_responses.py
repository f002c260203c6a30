"""The recent responses' items, so that a request can go on from one by `previous_response_id`."""

import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_STORED_BYTES = 32 << 20
_ENTRY_BYTES = 512  # that Python's own objects add to each


class StoredResponse(NamedTuple):
    previous_id: str | None
    input: bytes  # a JSON list of the items that its request added
    output: bytes = b"[]"
    socket: object = None  # the WebSocket that it lasts as long as, if its request said `store: false`

    @property
    def size(self) -> int:
        return len(self.input) + len(self.output) + _ENTRY_BYTES


class ResponseStore:
    """Keeps responses in memory alone, and forgets the least recently used. Any thread may use it.

    Nothing lists or returns them, and an id cannot be guessed, so only the client that got one can go on from it.
    """

    def __init__(self) -> None:
        self._responses = OrderedDict[str, StoredResponse]()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, response_id: str, response: StoredResponse) -> None:
        with self._lock:
            self._responses[response_id] = response
            self._size += response.size
            while self._size > MAX_STORED_BYTES:
                self._size -= self._responses.popitem(last=False)[1].size

    def forget(self, socket: object) -> None:
        """Forgets the responses that were kept only while that WebSocket was open."""
        with self._lock:
            for response_id in [key for key, response in self._responses.items() if response.socket is socket]:
                self._size -= self._responses.pop(response_id).size

    def history(self, response_id: str) -> list[bytes] | None:
        """Returns the conversation up to that response's end, as JSON lists of items. None if any is forgotten."""
        latest_first: list[bytes] = []
        wanted: str | None = response_id
        with self._lock:
            while wanted is not None:
                if (response := self._responses.get(wanted)) is None:
                    return None
                self._responses.move_to_end(wanted)
                latest_first += [response.output, response.input]
                wanted = response.previous_id
        return latest_first[::-1]
