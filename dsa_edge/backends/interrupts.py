"""Holding back the signals that end a program, while a native module is imported."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Such a module turns a handler's exception into an ImportError or drops it, and the program would run on."""
    arrived: list[int] = []
    try:
        with ExitStack() as stack:
            for kind in _ENDING if threading.current_thread() is threading.main_thread() else ():
                if callable(handler := signal.getsignal(kind)):
                    stack.callback(signal.signal, kind, handler)
                    signal.signal(kind, lambda number, _: arrived.append(number))
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)
