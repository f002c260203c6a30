"""Running TensorRT in a child process, where a crash is only an error and all memory comes back."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from dsa_edge.errors import DsaEdgeError


def run_child(
    title: str,
    function: Callable[[], None],
    arguments: Sequence[str],
    stdin: bytes,
    environment: Mapping[str, str] = os.environ,
    timeout_s: float | None = None,
) -> None:
    """Calls a module's function in a new interpreter, since CUDA does not survive a fork."""
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "  # so that it imports what this process would
    code += f"from {function.__module__} import {function.__name__} as main; main()"
    words = [sys.executable, "-c", code, *arguments]
    try:
        done = subprocess.run(words, input=stdin, env=environment, capture_output=True, timeout=timeout_s)
    except subprocess.TimeoutExpired as error:
        raise DsaEdgeError(f"{title} was stopped, since it had not ended after {timeout_s:g} s.") from error
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode == -signal.SIGKILL:
        raise DsaEdgeError(f"{title} was killed, so it may have run out of memory. Free some, or use --backend cuda.")
    if done.returncode < 0:
        raise DsaEdgeError(f"{title} crashed ({signal.strsignal(-done.returncode)}). {last}".strip())
    if done.returncode:
        raise DsaEdgeError(f"{title} ended with status {done.returncode}. {last}".strip())
