"""A client of a running daemon, for the commands that use one in place of a bundle."""

import base64
import http.client
import json
from contextlib import closing
from dataclasses import dataclass, field

from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.options import Json

CHAT = "/v1/chat/completions"


class RefusedError(DsaEdgeError):
    """The daemon answered with an error."""

    def __init__(self, status: int, error: Json) -> None:
        super().__init__(f"It answered with status {status}: {error.get('message')}")
        self.status = status
        self.code = error.get("code")


class NoAnswerError(DsaEdgeError):
    """The daemon could not be reached, or fell silent."""


@dataclass(frozen=True)
class DaemonClient:
    host: str
    port: int
    api_key: str | None = field(repr=False)

    def request(self, path: str, body: Json | None, timeout_s: float) -> Json:
        """Posts a body, or gets a path if there is none."""
        headers: dict[str, str | bytes] = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}".encode()
        try:
            with closing(http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)) as connection:
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                reply: Json = json.loads(response.read())
        except TimeoutError as error:
            raise NoAnswerError(f"It did not answer within {timeout_s:g} s.") from error
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise NoAnswerError(f"It did not answer: {error}.") from error
        if response.status != 200:
            raise RefusedError(response.status, reply.get("error", {}))
        return reply


def image_part(data: bytes, detail: str = "auto") -> Json:
    """Returns an image file as a part of a message. The daemon tells its format from its bytes."""
    url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}
