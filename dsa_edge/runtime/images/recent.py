"""A cache of the latest things that were used, up to a number of bytes."""

import threading
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=_Sized)


class Recent(Generic[Value]):
    """The latest one stays, however large it is. Any thread may use it."""

    def __init__(self, most_bytes: int) -> None:
        self._most, self._values, self._lock = most_bytes, dict[Hashable, Value](), threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values[key] = self._values.pop(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._values.pop(key, None)
            while self._values and sum(held.nbytes for held in self._values.values()) + value.nbytes > self._most:
                del self._values[next(iter(self._values))]
            self._values[key] = value
        return value
