"""Video files, and a camera that serves RTSP on a free loopback port."""

import base64
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from fractions import Fraction
from itertools import count

import av
import numpy as np

_SESSION = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
_FRAGMENT = 1400  # bytes of a packet


def grey(level, width=64, height=48):
    return np.full((height, width, 3), level, np.uint8)


def save_video(path, pictures, rate=10, codec="libx264", rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width, _ = pictures[0].shape
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


class Camera:
    """Streams `pixels` as H.264 over TCP to one client at a time. While `on` is false it hangs up on everyone."""

    def __init__(self, pixels, rate=25, password="s3cret"):
        self.pixels, self.rate, self.on = pixels, rate, True
        self._credentials = base64.b64encode(f"admin:{password}".encode()).decode()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"rtsp://admin:{password}@127.0.0.1:{self._listener.getsockname()[1]}/live"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.on = False
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with client, suppress(OSError):
                    if self.on and self._handshake(client):
                        self._play(client)

    def _handshake(self, client):
        while request := client.recv(4096).decode():
            method, status, body = request.split()[0], "200 OK", ""
            headers = [re.search(r"CSeq: \d+", request)[0], "Session: 1"]
            if self._credentials not in request:
                method, status = None, "401 Unauthorized"
                headers.append('WWW-Authenticate: Basic realm="camera"')
            elif method == "DESCRIBE":
                body = _SESSION
                headers += ["Content-Type: application/sdp", f"Content-Length: {len(body)}"]
            elif method == "SETUP":
                headers.append("Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
            client.sendall("\r\n".join([f"RTSP/1.0 {status}", *headers, "", body]).encode())
            if method == "PLAY":
                return True
        return False

    def _play(self, client):
        encoder = av.CodecContext.create("libx264", "w")
        encoder.height, encoder.width, _ = self.pixels.shape
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, self.rate)
        encoder.options = {"tune": "zerolatency", "preset": "ultrafast", "g": str(self.rate)}
        numbers, began = count(), time.monotonic()
        for index in count():
            if not self.on:
                return
            frame = av.VideoFrame.from_ndarray(self.pixels, format="rgb24")
            frame.pts = index
            units = re.split(b"\0\0\0?\1", b"".join(map(bytes, encoder.encode(frame))))[1:]
            payloads = [payload for unit in units for payload in _fragments(unit)]
            for at, payload in enumerate(payloads, 1):
                kind = 96 | 0x80 * (at == len(payloads))
                header = struct.pack(">BBHII", 0x80, kind, next(numbers) % 65536, index * 90000 // self.rate, 1)
                client.sendall(struct.pack(">cBH", b"$", 0, len(header) + len(payload)) + header + payload)
            time.sleep(max(began + (index + 1) / self.rate - time.monotonic(), 0))


def _fragments(unit):
    """A unit of H.264 as RTP's payloads, by RFC 6184."""
    if len(unit) <= _FRAGMENT:
        return [unit]
    starts = range(1, len(unit), _FRAGMENT)
    flags = [0x80 * (start == starts[0]) | 0x40 * (start == starts[-1]) | unit[0] & 0x1F for start in starts]
    return [
        bytes([unit[0] & 0xE0 | 28, flag]) + unit[start : start + _FRAGMENT]
        for start, flag in zip(starts, flags, strict=True)
    ]
