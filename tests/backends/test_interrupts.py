import signal
from contextlib import suppress

import pytest

from dsa_edge.backends.interrupts import signals_deferred


def test_a_signal_outlasts_code_that_drops_every_exception():
    before, finished = signal.signal(signal.SIGTERM, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), signals_deferred(), suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
            finished.append(True)
        assert finished and signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGTERM, before)
