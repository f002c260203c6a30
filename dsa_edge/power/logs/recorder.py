"""The thread that writes a power log. A slow disk or a lost jtop holds up nothing else."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

from dsa_edge.power.hardware.jetson import Jetson
from dsa_edge.power.hardware.rails import total_watts
from dsa_edge.power.logs.log import CAP, DEFAULT_MAX_BYTES, MEMORY_CAP, RAIL_SUFFIX, START, LogFile, columns
from dsa_edge.power.logs.telemetry import Jtop, SensorSample

DEFAULT_INTERVAL_S = 0.5
_BACKLOG = 10_000  # notes kept while the disk does not answer
_CLOSE_S = 5.0

logger = logging.getLogger(__name__)

Row = dict[str, str | float | None]


class PowerRecorder:
    def __init__(
        self, jetson: Jetson, path: Path, interval_s: float = DEFAULT_INTERVAL_S, max_bytes: int = DEFAULT_MAX_BYTES
    ) -> None:
        self._jetson, self._interval_s = jetson, interval_s
        self._file = LogFile(path, columns(jetson.sensors.rails), max_bytes)
        self._jtop, self._source = Jtop(jetson.root, interval_s), "sysfs"
        self._events: deque[Row] = deque(maxlen=_BACKLOG)
        self._counted: deque[tuple[int, float]] = deque(maxlen=_BACKLOG)
        self._stop = threading.Event()
        self.samples = 0
        self.event(START, f"{jetson.title}; the total is {' + '.join(jetson.total_rails) or 'not known'}")
        self._thread = threading.Thread(target=self._run, name="power log", daemon=True)
        self._thread.start()

    def event(self, decision: str, reason: str) -> None:
        self._events.append({**_now(), "decision": decision, "reason": reason})

    def cap(self, watts: float, rails: Sequence[str]) -> None:
        self.event(CAP, f"{watts:g} W on {' + '.join(rails)}" if rails else f"{watts:g} W")

    def count(self, tokens: int, rate: float) -> None:
        self._counted.append((tokens, rate))

    def wait(self, seconds: float | None) -> bool:
        """Whether it is still logging afterwards."""
        self._thread.join(seconds)
        return self._thread.is_alive()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        try:
            with closing(self._file), closing(self._jtop):
                self._record()
                while not self._stop.wait(self._interval_s):
                    self._record()
                self._record()
        except Exception as error:  # the work that it logs goes on
            logger.error("The power log stopped: %s", error)

    def _record(self) -> None:
        jetson, sample = self._jetson, self._sample()
        counted = [self._counted.popleft() for _ in range(len(self._counted))]
        tokens, mode = sum(count for count, _ in counted), jetson.nvpmodel.current()
        row: Row = {
            **{name + RAIL_SUFFIX: watts for name, watts in sample.watts.items()},
            "total_w": total_watts(sample.watts, jetson.total_rails),
            "gpu_mhz": jetson.clock.mhz(),
            MEMORY_CAP: jetson.memory_cap_mhz(),
            "mode": mode.name if mode else None,
            "temperature_c": max(sample.temperatures.values(), default=None),
            "activation_rate": sum(count * rate for count, rate in counted) / tokens if tokens else None,
            "tokens": tokens,
            "source": self._source,
        }
        events, now = [self._events.popleft() for _ in range(len(self._events))], _now()
        for each in (*events, {**now, **row}):
            self._file.write(each)
        self.samples += 1

    def _sample(self) -> SensorSample:
        sensors, sample = self._jetson.sensors, self._jtop.poll(time.monotonic())
        trouble = self._jtop.trouble
        if sample and total_watts(sample.watts, self._jetson.total_rails) is None:
            sample, trouble = None, "it lacks the rails of the total"
        if (source := "jtop" if sample else "sysfs") != self._source:
            self._source = source
            self.event(f"reading {source}", "jtop answers" if sample else f"jtop was lost: {trouble}")
        if sample is None:
            return SensorSample(sensors.watts(), sensors.temperatures())
        return sample if sample.temperatures else SensorSample(sample.watts, sensors.temperatures())


def _now() -> Row:
    """A board without a battery jumps by years when it finds a time server, so only `time_s` is computed with."""
    return {"time_s": time.monotonic(), "utc": datetime.now(timezone.utc).isoformat(timespec="milliseconds")}
