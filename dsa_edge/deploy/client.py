"""Talking to the running daemon, wherever its options have put it."""

import http.client
import ipaddress
import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import psutil

from dsa_edge.errors import DsaEdgeError

DEFAULT_QUESTION = "What is the capital of Italy?"
DEFAULT_TIMEOUT_S = 600.0
_ANSWER_TOKENS = 32
_STATUS_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class SmokeTest:
    """What a version must do to be accepted."""

    question: str = DEFAULT_QUESTION
    expect: str = ""  # text that the answer must hold, in any case
    timeout_s: float = DEFAULT_TIMEOUT_S  # for each of the check of outputs, the start and the answer


@dataclass(frozen=True)
class Client:
    host: str
    port: int
    api_key: str | None = field(repr=False)
    words: Sequence[str] = field(default=(), repr=False)  # the daemon's command line

    @classmethod
    def of_process(cls, pid: int) -> "Client":
        """The address and the key are read from the process, so no file of settings has to be understood here."""
        if pid == 0:
            raise DsaEdgeError("It is not running.")
        try:
            process = psutil.Process(pid)
            # psutil 6 renamed this method, and both names may be met.
            connections = getattr(process, "net_connections", None) or process.connections
            addresses = [one.laddr for one in connections("tcp") if one.status == psutil.CONN_LISTEN]
            words, key = process.cmdline(), process.environ().get("DSA_EDGE_API_KEY")
        except psutil.AccessDenied as error:
            raise PermissionError("Only root can ask the service. Run it with sudo.") from error
        except psutil.Error as error:
            raise DsaEdgeError("It has exited.") from error
        if not addresses:
            raise DsaEdgeError("It listens on no port.")
        key = _last_value(words, "--api-key") or key
        address = ipaddress.ip_address(addresses[0].ip)
        loopback = "127.0.0.1" if address.version == 4 else "::1"
        return cls(loopback if address.is_unspecified else str(address), addresses[0].port, key, words)

    def option(self, name: str) -> str | None:
        """The value that the daemon's command line gives an option."""
        return _last_value(self.words, name)

    def status(self) -> dict[str, Any]:
        return self._request("/status", None, _STATUS_TIMEOUT_S)

    def ask(self, test: SmokeTest, chat: bool) -> str:
        """The answer, if it passes. A model with no chat template continues the question instead."""
        body: dict[str, Any] = {"model": "any", "temperature": 0, "max_tokens": _ANSWER_TOKENS}
        if chat:  # A thought would use up the tokens. Every release takes this way of turning it off.
            body["messages"] = [{"role": "user", "content": test.question}]
            body["chat_template_kwargs"] = {"enable_thinking": False}
        else:
            body["prompt"] = test.question
        [choice] = self._request("/v1/chat/completions" if chat else "/v1/completions", body, test.timeout_s)["choices"]
        parts = [choice["message"].get(key) for key in ("reasoning_content", "content")] if chat else [choice["text"]]
        answer = " ".join(filter(None, parts)).strip()
        if not answer:
            raise DsaEdgeError("Its answer was empty.")
        if test.expect.casefold() not in answer.casefold():
            raise DsaEdgeError(f"Its answer, {answer!r}, does not hold {test.expect!r}.")
        return answer

    def _request(self, path: str, body: dict[str, Any] | None, timeout_s: float) -> dict[str, Any]:
        headers: dict[str, str | bytes] = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}".encode()
        try:
            with closing(http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)) as connection:
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                reply: dict[str, Any] = json.loads(response.read())
        except TimeoutError as error:
            raise DsaEdgeError(f"It did not answer within {timeout_s:g} s.") from error
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise DsaEdgeError(f"It did not answer: {error}.") from error
        if response.status != 200:
            raise DsaEdgeError(f"It answered with status {response.status}: {reply.get('error', {}).get('message')}")
        return reply


def _last_value(words: Sequence[str], option: str) -> str | None:
    found = None
    for word, following in pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        if name == option:
            found = value if equals else following
    return found
