"""Accepting connections, and closing those that a client holds without using them.

uvicorn has no hook for that, so its protocols are subclassed here, and pyproject.toml bounds its version.
"""

import asyncio
import ipaddress
import resource
import socket
import time
from contextlib import suppress
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.wsproto_impl import WSProtocol
from uvicorn.server import ServerState

from dsa_edge.errors import DsaEdgeError
from dsa_edge.serve.frontend import streaming
from dsa_edge.serve.frontend.middleware import MAX_HELD_BYTES, SocketState
from dsa_edge.serve.monitoring.log import RequestLog

HEADER_TIMEOUT_S = 10.0  # from the connection's start, or from the end of its latest reply
IDLE_TIMEOUT_S = 8  # of silence after a reply. httpx reuses a connection for 5, and must not meet it closing
MAX_HEADER_BYTES = 32 << 10
MAX_CONNECTIONS = 256  # beside those of the queue
_OWN_DESCRIPTORS = 128  # kept for the workers, the GPU and the board's files
_SPARE_DESCRIPTORS = 16  # freed when there turn out to be none
_SHORTAGE_S = 10.0  # for how long
_BACKLOG = 2048
_BATCH = 32
_RETRY_S = 0.05
_READ_BYTES = 8 << 10  # at a time, since parsing takes the event loop for as long as the bytes last
_KEEPALIVE = {socket.TCP_KEEPIDLE: 15, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}  # a lost peer goes in 30 s


def listen(host: str, port: int, beyond_loopback: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or beyond_loopback):
            raise DsaEdgeError(
                f"On {host}, anyone on the network could use the model. Give --api-key, or --no-api-key."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise DsaEdgeError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error


class _Connection(H11Protocol, asyncio.BufferedProtocol):
    def __init__(self, server: uvicorn.Server, log: RequestLog) -> None:
        super().__init__(server.config, server.server_state, {})
        self._log = log
        self._buffer = bytearray(_READ_BYTES)
        self.since = time.monotonic()

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))

    def on_response_complete(self) -> None:
        self.since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self.since = time.monotonic()
        super().pause_writing()

    def send_400_response(self, msg: str) -> None:
        self._log.write("bad HTTP", "A connection sent what is not HTTP, or headers past the limit, and was closed.")
        with suppress(h11.LocalProtocolError):  # a reply had begun
            super().send_400_response(msg)
        self.transport.close()

    @property
    def answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def unread(self) -> bool:
        """Whether a reply waits for the client to read it."""
        return self.flow.write_paused or (not self.answering and self.transport.get_write_buffer_size() > 0)

    @property
    def waits_for_client(self) -> bool:
        return self.unread or not self.answering or self.cycle.more_body


class WebSocketConnection(WSProtocol):
    """What a connection becomes once it is upgraded. It may stay idle until another needs its place."""

    def __init__(self, config: uvicorn.Config, server_state: ServerState, app_state: dict[str, Any]) -> None:
        self.state = SocketState()
        super().__init__(config, server_state, {"socket": self.state})

    def data_received(self, data: bytes) -> None:
        self.state.held_bytes += len(data)
        super().data_received(data)

    def pause_writing(self) -> None:
        self.state.since = time.monotonic()
        super().pause_writing()

    def shutdown(self) -> None:
        self.state.draining = True
        if not self.state.answering:
            super().shutdown()

    @property
    def since(self) -> float:
        return self.state.since

    @property
    def unread(self) -> bool:
        return not self.writable.is_set()

    @property
    def waits_for_client(self) -> bool:
        return self.unread or not self.state.answering


class Listener:
    """Accepts connections. At the cap, a new one takes the place of the one that has kept it waiting longest."""

    def __init__(self, listening: socket.socket, server: uvicorn.Server, queue: int, log: RequestLog) -> None:
        self._socket = listening
        self._server = server
        self._log = log
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.cap = min(MAX_CONNECTIONS + queue, max(descriptors - _OWN_DESCRIPTORS, descriptors // 2))
        self._shortage = self.cap, 0.0  # a lower cap, and when it ends
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # its connections inherit all of these
        for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
            listening.setsockopt(socket.IPPROTO_TCP, option, value)
        listening.setblocking(False)
        listening.listen(_BACKLOG)

    async def accept(self) -> None:
        """Accepts until it is cancelled, which closes the port."""
        loop = asyncio.get_running_loop()
        knock = asyncio.Event()
        try:
            while True:
                knock.clear()
                loop.add_reader(self._socket, knock.set)
                await knock.wait()
                loop.remove_reader(self._socket)
                if not await self._accept_some():
                    await asyncio.sleep(_RETRY_S)
        finally:
            loop.remove_reader(self._socket)
            self._socket.close()

    def sweep(self) -> None:
        """Closes late connections, so call it often. The guard times a body, and uvicorn an idle connection."""
        now = time.monotonic()
        sockets: list[WebSocketConnection] = []
        for connection in self._open():
            if connection.unread:
                if now - connection.since > streaming.SEND_TIMEOUT_S:
                    self._drop(connection, "unread replies", "it did not read its reply")
            elif isinstance(connection, WebSocketConnection):
                sockets.append(connection)
            elif not connection.answering and now - connection.since > HEADER_TIMEOUT_S:
                self._drop(connection, "late headers", f"no request's headers came within {HEADER_TIMEOUT_S:g} s")
        sockets.sort(key=lambda one: one.state.held_bytes)
        while sum(one.state.held_bytes for one in sockets) > MAX_HELD_BYTES:
            self._drop(sockets.pop(), "large messages", "too many large messages were arriving")

    def drop_all(self) -> None:
        for connection in self._open():
            connection.transport.abort()

    async def _accept_some(self) -> bool:
        """Accepts a batch, and returns whether more can be accepted at once."""
        present = self._open()
        accepted: list[socket.socket] = []
        lower, until = self._shortage
        cap = lower if time.monotonic() < until else self.cap
        waiting = sorted((one for one in present if one.waits_for_client), key=lambda one: one.since)
        room = min(cap - len(present) + len(waiting), _BATCH, cap // 8 + 1)  # so each is read before its turn to go
        try:
            while len(accepted) < room:
                accepted.append(self._socket.accept()[0])
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:  # as when the process or the system has no descriptor left
            self._log.write("accept", f"A connection could not be accepted: {error.strerror}.")
            cap = max(len(present) + len(accepted) - _SPARE_DESCRIPTORS, 1)
            room = 0
            self._shortage = cap, time.monotonic() + _SHORTAGE_S
        if len(present) - len(waiting) >= cap:
            self._log.write("full", f"All {cap} connections are in use, so new ones wait.")
        for connection in waiting[: max(len(present) + len(accepted) - cap, 0)]:
            self._drop(connection, "evictions", "it was idle, and another needed its place")
        connect = asyncio.get_running_loop().connect_accepted_socket
        await asyncio.gather(*(connect(self._connection, one) for one in accepted), return_exceptions=True)
        return room > 0

    def _connection(self) -> _Connection:
        return _Connection(self._server, self._log)

    def _open(self) -> list[_Connection | WebSocketConnection]:
        connections: set[Any] = self._server.server_state.connections
        return list(connections)

    def _drop(self, connection: _Connection | WebSocketConnection, kind: str, why: str) -> None:
        self._log.write(kind, f"A connection from {(connection.client or ['?'])[0]} was closed: {why}.")
        connection.transport.abort()
