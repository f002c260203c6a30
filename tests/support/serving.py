"""The daemon on a free loopback port, in a thread of the test's own process."""

import http.client
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import httpx
import openai

from dsa_edge.errors import DsaEdgeError
from dsa_edge.serve import intake
from dsa_edge.serve.daemon import Daemon, ServerSettings
from dsa_edge.serve.workers.pool import WorkerPool
from tests.support.jetson import eventually
from tests.support.sharing import spy

CHAT = "/v1/chat/completions"
PLAIN = {"trust_env": False, "verify": False}  # no proxy, and no certificates to load for plain HTTP


def hello(text="Hello", **changes):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 12} | changes


_spare_servers = []


class _ThriftyPool(WorkerPool):
    """A fork server takes over a second to start, so it outlives its daemon, and builds the next one's state."""

    def close(self):
        server, self._server = self._server, None
        super().close()
        if server and self._leased:
            server.close()
        elif server:
            _spare_servers.append(server)

    def _running(self):
        with self._loading, suppress(IndexError):
            if not (self._server or self._closed):
                self._server = _spare_servers.pop()
                self._server.ask("start", self._make_state)
        return super()._running()


class Served:
    def __init__(self, daemon):
        self.daemon, self.manager, self.url = daemon, daemon.manager, daemon.url
        self.address = "127.0.0.1", httpx.URL(self.url).port
        self.http = httpx.Client(base_url=self.url, timeout=60, **PLAIN)
        client = openai.DefaultHttpxClient(**PLAIN)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=client)

    def chat(self, *text, **changes):
        return self.openai.chat.completions.create(**hello(*text, **changes))

    def post(self, *text, headers=None, **changes):
        return self.http.post(CHAT, json=hello(*text, **changes), headers=headers)

    def send(self, body):
        """A request whose answer nobody reads. Closing what is returned hangs up."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        connection.request("POST", CHAT, json.dumps(body), {"Content-Type": "application/json"})
        return connection

    @contextmanager
    def stepping(self, kind):
        """Each "encode", "prefill" or "decode" waits for a `release()` of the semaphore that is given."""
        model, steps = self.manager.model, threading.Semaphore(0)
        step, encode = model.backend.step, model.backend.encode
        try:
            if kind == "encode":
                model.backend.encode = mock.Mock(side_effect=lambda *given: steps.acquire() and encode(*given))
                yield steps, model.backend.encode.call_args_list
            else:
                yield steps, spy(model, kind, lambda _: steps.acquire())
        finally:
            model.backend.step, model.backend.encode = step, encode
            steps.release(10_000)


@contextmanager
def daemon_process(bundle, *options, **popen):
    """`dsa-edge serve` as a process, and a client of it. What it logs after its first line is left to be read."""
    words = [sys.executable, "-m", "dsa_edge", "serve", bundle.path, "--port", "0", "--backend", "onnxruntime"]
    with subprocess.Popen([*words, *options], stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving on")).split()[-1]
            with httpx.Client(base_url=url, timeout=60, **PLAIN) as client:
                yield process, client
        finally:
            process.kill()


@contextmanager
def serving(bundle, ready=True, **settings):
    usual = {"port": 0, "backend": "onnxruntime", "drain_s": 0}
    with mock.patch.object(intake, "WorkerPool", _ThriftyPool):
        daemon = Daemon(bundle, ServerSettings(**usual | settings))

    def run():
        with suppress(DsaEdgeError):  # the engine keeps it
            daemon.run()

    thread, served = threading.Thread(target=run, daemon=True), Served(daemon)
    thread.start()
    try:
        eventually(lambda: daemon.manager.ready or daemon.manager.fault or not ready)
        yield served
    finally:
        served.http.close()
        served.openai.close()
        daemon.drain()
        thread.join(60)
