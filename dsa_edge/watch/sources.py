"""The frames to judge: those of a file at a fixed rate, or the newest of a camera or a stream.

A stream's address may hold a password in any part, so no message quotes it.
"""

import logging
import math
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError

_TIMEOUT_S = 5.0  # for a stream to open, and for its next packet
_RETRY_S = 0.5
_MISSING_S = 1.0  # by which a whole file's frames may fall short of its stated length
_ROUNDING_S = 1e-3  # of a container's timestamps
_STREAM_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "500000"}
_FILE_OPTIONS = {"protocol_whitelist": "file"}  # or a playlist could name any address

logger = logging.getLogger(__name__)


class Frame(NamedTuple):
    pixels: Array  # upright RGB
    time_s: float  # in a file, or else since the watch began
    arrived: float | None = None  # by the monotonic clock, if it is live


def open_source(source: str) -> "VideoFile | LiveSource":
    """Opens a path or an address. It raises at once if that gives no video."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]*://", source):
        return LiveSource(source, "The stream")
    path = Path(source).expanduser()
    if path.is_char_device() or re.match(r"/dev/(video|v4l/)", source):
        return LiveSource(str(path), f"The camera {path}", "v4l2")
    if not path.is_file():
        name = "SOURCE" if re.search("[:@=]", source) else source  # it may be a mistyped address
        raise DsaEdgeError(f"{name} is no file. Give a video, a camera such as /dev/video0, or an rtsp:// address.")
    return VideoFile(path)


def _reason(error: Exception) -> str:
    """Words an error without its file's name."""
    if isinstance(error, av.ExitError):
        return f"nothing came for {_TIMEOUT_S:g} s"
    return str(getattr(error, "strerror", None) or type(error).__name__)


def _upright(frame: av.VideoFrame) -> Array:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def _with_video(container: InputContainer, name: str) -> InputContainer:
    if not container.streams.video:
        container.close()
        raise DsaEdgeError(f"{name} has no video. Give another source.")
    return container


class VideoFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            container = av.open(str(path.absolute()), options=_FILE_OPTIONS, metadata_errors="replace")
        except av.FFmpegError as error:
            raise DsaEdgeError(f"{path} is damaged, or is no video: {_reason(error)}. Copy it again.") from error
        self._container = _with_video(container, str(path))

    def frames(self, fps: float) -> Iterator[Frame]:
        """Yields the first frame of each period of 1 / `fps` seconds."""
        latest_period = -1
        for frame, time_s in self._decoded():
            period = math.floor((time_s + _ROUNDING_S) * fps)
            if period > latest_period:
                latest_period = period
                yield Frame(_upright(frame), time_s)

    def close(self) -> None:
        self._container.close()

    def _decoded(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yields every frame with its time. A file that is damaged or cut short raises after its last good one."""
        stream = self._container.streams.video[0]
        rate = float(stream.guessed_rate or 1)
        first = None
        time_s = 0.0
        end_s = 0.0  # of the latest packet, of any stream
        count = 0
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                for frame in stream.decode(packet) if packet.stream is stream else ():
                    if frame.is_corrupt:
                        raise self._damaged(time_s, "a frame is corrupt")
                    stamp = count / rate if frame.time is None else frame.time  # a raw stream has no timestamps
                    first = stamp if first is None else first
                    time_s = stamp - first
                    count += 1
                    yield frame, time_s
        except av.FFmpegError as error:
            raise self._damaged(time_s, _reason(error)) from error
        stated_s = (self._container.duration or 0) / av.time_base
        if count == 0 or 0 < end_s < stated_s - _MISSING_S:
            raise self._damaged(time_s, "it is cut short")

    def _damaged(self, time_s: float, reason: str) -> DsaEdgeError:
        return DsaEdgeError(f"{self._path} is damaged after {time_s:.1f} s: {reason}. Copy it again.")


class LiveSource:
    """Decodes on a thread, keeps only the newest frame, and connects again whenever the source is lost."""

    def __init__(self, address: str, name: str, form: Literal["v4l2"] | None = None) -> None:
        self._address = address
        self._name = name
        self._form = form
        self._began = time.monotonic()
        self._changed = threading.Condition()
        self._newest: tuple[av.VideoFrame, float] | None = None
        self._failure: Exception | None = None
        self._closed = threading.Event()
        try:
            container = self._connect()
        except (av.FFmpegError, ValueError) as error:
            raise DsaEdgeError(f"{name} cannot be opened: {_reason(error)}. Check that it is there, and on.") from None
        if container.duration and container.format.name != "rtsp":  # it would be rushed through, again and again
            container.close()
            raise DsaEdgeError("That address is a recording, and not a live stream. Download it, and give its path.")
        threading.Thread(target=self._read, args=[container], name="frames", daemon=True).start()

    def frames(self, fps: float) -> Iterator[Frame]:
        """Yields the newest frame whenever it is asked, at most `fps` times a second."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._newest or self._failure)
                newest = self._newest
                self._newest = None
            if newest is None:
                assert self._failure
                raise self._failure
            frame, arrived = newest
            due = time.monotonic() + 1 / fps
            yield Frame(_upright(frame), arrived - self._began, arrived)
            time.sleep(max(due - time.monotonic(), 0))

    def close(self) -> None:
        self._closed.set()

    def _connect(self) -> InputContainer:
        options = {} if self._form else _STREAM_OPTIONS
        container = av.open(self._address, "r", self._form, options, timeout=_TIMEOUT_S, metadata_errors="replace")
        return _with_video(container, self._name)

    def _read(self, first: InputContainer) -> None:
        container: InputContainer | None = first
        try:
            while container:
                with container:
                    reason = self._keep_newest(container)
                container = self._reconnect(reason)
        except Exception as error:  # for the thread that waits for a frame
            with self._changed:
                self._failure = error
                self._changed.notify()

    def _keep_newest(self, container: InputContainer) -> str:
        """Decodes until the source is lost, and returns why. A packet that does not decode costs only its frame."""
        stream = container.streams.video[0]
        try:
            for packet in container.demux(stream):
                if self._closed.is_set():
                    break
                try:
                    frames = [frame for frame in stream.decode(packet) if not frame.is_corrupt]
                except av.InvalidDataError:
                    continue
                if frames:
                    self._keep((frames[-1], time.monotonic()))
        except av.FFmpegError as error:
            return _reason(error)
        return "it ended"

    def _keep(self, newest: tuple[av.VideoFrame, float] | None) -> None:
        with self._changed:
            self._newest = newest
            self._changed.notify()

    def _reconnect(self, reason: str) -> InputContainer | None:
        """Returns a new connection, or None once it is closed."""
        if not self._closed.is_set():
            logger.warning("%s was lost: %s. Trying again.", self._name, reason)
        while not self._closed.wait(_RETRY_S):
            try:
                container = self._connect()
            except (av.FFmpegError, DsaEdgeError):
                continue
            logger.info("%s is back.", self._name)
            return container
        return None
