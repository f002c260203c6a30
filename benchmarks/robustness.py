"""What hostile requests and idle connections cost the daemon's other clients: the figures in docs/serve.md.

Run it from the source folder, with PYTHONPATH=. for the tests' inputs. Each command starts a daemon of its own on the
loopback address, with 4 GB of address space and 1,024 descriptors, and sends it a fixed number of requests.
"""

import http.client
import json
import os
import re
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import psutil
from daemon import started, user

from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from tests.support import hostile

CAPPED = ["prlimit", "--as=4000000000", "--nofile=1024"]
CHAT = "/v1/chat/completions"


def encoded(changes: dict[str, Any]) -> bytes:
    usual = {"max_tokens": 1, "temperature": 0, "mode": "adaptive"} | (
        {} if "prompt" in changes else {"messages": user("Hi")}
    )
    return json.dumps(usual | changes, separators=(",", ":")).encode()


def ask(address: str, changes: dict[str, Any] | bytes | None, path: str = CHAT) -> tuple[float, int, Any]:
    """The seconds, the status and the reply. Without `changes` it is a GET. A hang raises."""
    body = encoded(changes) if isinstance(changes, dict) else changes
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        began = time.perf_counter()
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = response.read()
        return time.perf_counter() - began, response.status, json.loads(reply)


@contextmanager
def health_waits(address: str) -> Iterator[list[float]]:
    """Polls /health meanwhile. Any answer but 200 counts as an endless wait."""
    waits, stop = list[float](), threading.Event()

    def poll() -> None:
        while not (waits and stop.wait(0.02)):
            seconds, status, _ = ask(address, None, "/health")
            waits.append(seconds if status == 200 else float("inf"))

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll)
        try:
            yield waits
        finally:
            stop.set()
        polling.result()


def megabytes(daemon: psutil.Process) -> float:
    """Of it and its workers. A page that they share counts once, and a file's not at all (anonymous PSS)."""
    total = 0
    for process in [daemon, *daemon.children(recursive=True)]:
        with suppress(OSError):  # it has ended
            total += 1024 * sum(
                map(int, re.findall(r"Pss_Anon: +(\d+)", Path(f"/proc/{process.pid}/smaps_rollup").read_text()))
            )
    return total / 1e6


def outcome(status: int, reply: Any) -> str:
    return f"{status} {reply.get('error', {}).get('code') or ''}".strip()


@click.group(
    help=__doc__, result_callback=lambda _: click.echo(f"Load {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores")
)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("out", type=PATH)
def tiny(bundle: Path, out: Path) -> None:
    """Export a tiny random model with BUNDLE's tokenizer and template, on which a grammar's cost depends."""
    from dsa_edge.export.pipeline import export
    from tests.support.tiny import RECIPE, save_checkpoint

    real = open_bundle(bundle)
    sizes = {"vocab_size": real.manifest.architecture.vocabulary, "max_position_embeddings": 32_768}
    with TemporaryDirectory() as scratch:
        save_checkpoint(Path(scratch), **sizes, eos_token_id=real.manifest.stop_tokens[0])
        Path(scratch, "tokenizer.json").write_text(real.text.tokenizer)
        settings = {**real.manifest.template_tokens, "chat_template": real.text.template}
        Path(scratch, "tokenizer_config.json").write_text(json.dumps(settings))
        Path(scratch, "tiny.yaml").write_text(RECIPE)
        export(scratch, out, f"{scratch}/tiny.yaml")


@main.command()
@click.argument("bundle", type=PATH)
def inputs(bundle: Path) -> None:
    """Each hostile input, and a bystander's chat 50 ms behind it."""
    cases = {name: [hostile.shaped(schema)] for name, schema in hostile.SCHEMAS.items()}
    cases |= {name: [body] for name, body in hostile.BODIES.items()}
    cases["The same digits, as a completion"] = [{"prompt": "1234567890" * 60_000}]
    cases["Repeats that explode six characters in"] = [hostile.shaped(hostile.LATE) | {"max_tokens": 12}]
    cases["The three multiples again"] = cases["Three large multiples"]
    cases["Twelve other multiples at once"] = [
        hostile.shaped(hostile.multiples(*hostile.PRIMES) | {"minimum": number}) for number in range(12)
    ]
    rows = []
    with started(bundle, before=CAPPED) as (address, daemon, _), ThreadPoolExecutor(12) as pool:
        ask(address, {})
        for name, bodies in cases.items():
            ready = [(encoded(body), "/v1/completions" if "prompt" in body else CHAT) for body in bodies]
            with health_waits(address) as waits:
                sent = [pool.submit(ask, address, *request) for request in ready]
                time.sleep(0.05)
                bystander_s, status, _ = ask(address, {})
                replies = [future.result() for future in sent]
            got = ", ".join(sorted({outcome(*reply[1:]) for reply in replies}))
            figures = f"{max(reply[0] for reply in replies):.2f}", f"{bystander_s:.2f}", f"{1e3 * max(waits):.0f}"
            rows.append((name, got, *figures, str(status), f"{megabytes(daemon):.0f}"))
    print_table(rows, ("Input", "Got", "In, s", "Bystander, s", "/health, ms", "Bystander got", "MB after"))


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--count", default=2000)
@click.option("--clients", default=2)
def schemas(bundle: Path, count: int, clients: int) -> None:
    """Generated schemas and tools, after a full context and 50 of them to warm up. Give it a tiny bundle."""

    def one(seed: int) -> tuple[float, int, Any]:
        return ask(address, hostile.generated(seed) | {"max_tokens": 12, "temperature": 1, "seed": seed})

    with started(bundle, before=CAPPED) as (address, daemon, _), ThreadPoolExecutor(clients) as pool:
        context = ask(address, None, "/v1/models")[2]["data"][0]["max_model_len"]
        assert ask(address, {"prompt": [70] * (context - 12), "max_tokens": 12}, "/v1/completions")[1] == 200
        list(pool.map(one, range(-50, 0)))
        replies, sizes, own, part = [], [megabytes(daemon)], [daemon.memory_info().rss / 1e6], count // 10
        for first in range(0, count, part):
            replies += pool.map(one, range(first, first + part))
            sizes.append(megabytes(daemon))
            own.append(daemon.memory_info().rss / 1e6)
        rows = [(name, str(n)) for name, n in sorted(Counter(outcome(*reply[1:]) for reply in replies).items())]
        rows += [
            ("Slowest, s", f"{max(reply[0] for reply in replies):.2f}"),
            ("/health", str(ask(address, None, "/health")[1])),
        ]
    for name, series in (("The daemon", own), ("With its workers", sizes)):
        spread = f"(spread {max(series) / min(series) - 1:.1%})"
        rows.append((f"{name}, MB", f"{' '.join(f'{size:.0f}' for size in series)} {spread}"))
    print_table(rows)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--count", default=2000)
def idle(bundle: Path, count: int) -> None:
    """Connections that send nothing, or half a header, held for 15 s."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (count + 256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with started(bundle, before=CAPPED) as (address, daemon, log), ExitStack() as held:
        ask(address, {})
        size, port, descriptors = log.stat().st_size, int(address.rpartition(":")[2]), daemon.num_fds()
        with health_waits(address) as waits:
            began = time.monotonic()
            for number in range(count):
                client = held.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
                client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: loc" * (number % 2))
            _, status, _ = ask(address, {})
            served_s = time.monotonic() - began
            time.sleep(max(15 - served_s, 0))
        rows = [
            (f"From the first connection to a chat's {status}, s", f"{served_s:.2f}"),
            ("The slowest /health, ms", f"{1e3 * max(waits):.0f}"),
            ("The log's growth, KB", f"{(log.stat().st_size - size) / 1e3:.1f}"),
            ("Connections still open", str(max(daemon.num_fds() - descriptors, 0))),
        ]
    print_table(rows)


if __name__ == "__main__":
    main()
