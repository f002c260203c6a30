"""Measures the daemon through HTTP. Each command starts `dsa-edge serve` as a process of its own."""

import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile
from typing import Any

import click
import httpx
import jsonschema
import numpy as np
import openai
import psutil

import dsa_edge
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.files import RECIPES, read_text

CHAT = "/v1/chat/completions"
TEXT = read_text(RECIPES / "calibration.txt")
STORY = "Write a long story about a robot that repairs a lighthouse."
STORY_TOKENS = 200
RUNS = 7
PROBES = 40
MOVE = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "maxLength": 30},
        "speed": {"type": "number", "minimum": 0, "maximum": 2},
        "carry": {"type": "array", "items": {"enum": ["box", "tool", "sample"]}, "maxItems": 3},
    },
    "required": ["place", "speed", "carry"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "move", "description": "Drive somewhere.", "parameters": MOVE}}]
ORDER = "Take the box to the loading dock, slowly."

Json = dict[str, Any]
TableRow = tuple[str, ...]


class Daemon:
    """A running daemon, with OpenAI's client for it."""

    def __init__(self, address: str, pid: int) -> None:
        self.address = address
        self.process = psutil.Process(pid)
        self.http = httpx.Client(base_url=f"http://{address}", timeout=600, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", http_client=self.http)

    def chat(self, messages: list[Any], temperature: float = 0, max_tokens: int = 24, **options: Any) -> Any:
        return self.openai.chat.completions.create(
            model="m", messages=messages, temperature=temperature, max_tokens=max_tokens, **options
        )

    def send(self, method: str, path: str, body: str | None = None, disconnect: bool = False) -> int | str:
        """Sends a raw request on a new connection, and returns its status. A stream that fails counts as 500."""
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            if disconnect:
                time.sleep(random.uniform(0, 0.03))
                return "disconnected"
            response = connection.getresponse()
            return 500 if b'"server_error"' in response.read() else response.status


@contextmanager
def serving(bundle: Path, *options: str) -> Iterator[Daemon]:
    words = [sys.executable, "-m", "dsa_edge", "serve", bundle, "--port", "0", *options]
    with NamedTemporaryFile() as log, subprocess.Popen(words, stderr=log) as process:
        try:
            yield Daemon(wait_for_address(process, Path(log.name)), process.pid)
        finally:
            process.terminate()


def wait_for_address(process: "subprocess.Popen[bytes]", log: Path) -> str:
    while process.poll() is None:
        found = re.search(r"Serving on http://(\S+)\n", log.read_text())
        if found:
            return found[1]
        time.sleep(0.1)
    raise click.ClickException(f"The daemon did not start: {log.read_text()}")


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def tool_result(message: Any, text: str) -> Json:
    return {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": text}


def summary(message: Any) -> str:
    """Returns the end of a message's text and tool calls, on one line."""
    calls = [f"{call.function.name} {call.function.arguments}" for call in message.tool_calls or ()]
    words = (message.content or "").split()
    return " ".join(words + calls)[-160:]


@click.group(help=__doc__)
def main() -> None:
    pass


def sample_answers(daemon: Daemon) -> Iterator[TableRow]:
    yield "Chat", summary(daemon.chat([user("What is the capital of Italy?")]).choices[0].message)
    yield "Completion", daemon.openai.completions.create(model="m", prompt="Paris is", temperature=0).choices[0].text
    call = daemon.chat([user(ORDER)], tools=TOOLS, tool_choice="required", max_tokens=200).choices[0].message
    yield "Call", summary(call)
    history = [user(ORDER), call, tool_result(call, "The box is at the dock.")]
    yield "After it", summary(daemon.chat(history, tools=TOOLS, max_tokens=40).choices[0].message)


def schema_figures(daemon: Daemon, count: int) -> TableRow:
    response_format = {"type": "json_schema", "json_schema": {"name": "move", "schema": MOVE}}
    replies = [
        daemon.chat([user(ORDER)], response_format=response_format, temperature=1, seed=seed, max_tokens=200)
        for seed in range(count)
    ]
    finished = [reply.choices[0].message.content for reply in replies if reply.choices[0].finish_reason == "stop"]
    validator = jsonschema.Draft202012Validator(MOVE)
    valid = [text for text in finished if validator.is_valid(json.loads(text))]
    speed = median(reply.dsa_edge["tokens_per_s"] for reply in replies)
    return "Schema answers", f"{len(valid)} valid of {len(finished)} finished of {count}, at {speed:.0f} tokens/s"


def prefill_figures(daemon: Daemon, prefix: str) -> Iterator[TableRow]:
    def first_token_ms(system: str, question: str) -> float:
        began = time.perf_counter()
        daemon.chat([{"role": "system", "content": system}, user(question)], max_tokens=1)
        return 1e3 * (time.perf_counter() - began)

    new = []
    cached = []
    for run in range(3):
        new.append(first_token_ms(f"{run}. {prefix}", "What is this about?"))
        cached.append(first_token_ms(f"{run}. {prefix}", "Who wrote it?"))
    yield "First token, new; cached", f"{median(new):.1f} ms; {median(cached):.1f} ms"

    waits = []
    with ThreadPoolExecutor(1) as pool:
        prefill = pool.submit(first_token_ms, f"Twice. {prefix}{prefix}", "Why?")
        while not prefill.done():
            began = time.perf_counter()
            assert daemon.send("GET", "/health") == 200
            waits.append(time.perf_counter() - began)
            time.sleep(0.002)
    yield "/health during a prefill", f"at most {1e3 * max(waits):.1f} ms in {len(waits)} tries"


def decode_figures(daemon: Daemon, model: dsa_edge.Model) -> TableRow:
    """Times the same greedy answer through Python and through HTTP, in turns."""
    direct = []
    served = []
    for _ in range(RUNS):
        times = [time.perf_counter() for _ in model.stream(STORY, max_tokens=STORY_TOKENS)]
        tokens = len(model.usage.rates)
        direct.append(tokens / (times[-1] - times[0]))
        times = [time.perf_counter() for _ in daemon.chat([user(STORY)], max_tokens=STORY_TOKENS, stream=True)]
        served.append(tokens / (times[-1] - times[1]))  # the first chunk holds only the role
    return "Tokens/s, Python; HTTP", f"{median(direct):.1f}; {median(served):.1f} on {model.backend.device}"


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--answers", "count", default=200, help="Answers to sample under a schema.")
def real(bundle: Path, backend: str, count: int) -> None:
    """Send each kind of request to a real model, and time prefill and decoding."""
    with serving(bundle, "--backend", backend) as daemon, dsa_edge.load(bundle, backend=backend) as model:
        tokenizer = model.prompts.tokenizer
        prefix = "".join(tokenizer.decode_stream(tokenizer.encode_plain(TEXT)[:2000]))
        rows = list(sample_answers(daemon))
        rows.append(schema_figures(daemon, count))
        rows.extend(prefill_figures(daemon, prefix))
        rows.append(decode_figures(daemon, model))
    print_table(rows)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--mode", "modes", multiple=True, default=["dense", "adaptive"])
@click.option("--max-tokens", default=2000)
def reasoning(bundle: Path, backend: str, modes: Sequence[str], max_tokens: int) -> None:
    """Ask for a product with and without reasoning, and then for a tool call that the model must choose to make."""
    question = user("A robot carries 17 crates of 23 kg each. How many kilograms is that in all?")
    order = user("Drive to the loading dock at 0.5 m/s, and carry the box.")
    rows = []
    with serving(bundle, "--backend", backend) as daemon:

        def ask(label: str, mode: str, messages: list[Any], **options: Any) -> Any:
            reply = daemon.chat(messages, max_tokens=max_tokens, extra_body={"mode": mode}, **options)
            choice = reply.choices[0]
            reasoning_tokens = reply.usage.completion_tokens_details.reasoning_tokens
            rows.append((mode, label, str(reasoning_tokens), choice.finish_reason, summary(choice.message)))
            return choice.message

        for mode in modes:
            ask("A product", mode, [question])
            ask("The same, without reasoning", mode, [question], reasoning_effort="none")
            call = ask("An order", mode, [order], tools=TOOLS)
            if call.tool_calls:
                ask("Its result", mode, [order, call, tool_result(call, "Arrived after 42 seconds.")], tools=TOOLS)
    print_table(rows, ("Mode", "Request", "Reasoning tokens", "Finish", "The end of the answer"))


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--turns", default=6)
def conversations(bundle: Path, backend: str, turns: int) -> None:
    """Measure prefix reuse when four chats take turns in five slots, with a stranger's request after each turn."""
    chats = [[{"role": "system", "content": TEXT[1000 * index :][: 300 + 200 * index]}] for index in range(4)]
    previous_tokens = {}
    reused = []
    with serving(bundle, "--backend", backend, "--conversations", "5") as daemon:
        for turn in range(len(chats) * turns):
            index = turn % len(chats)
            chats[index].append(user(f"Tell me fact number {turn}."))
            reply = daemon.chat(chats[index], max_tokens=16)
            chats[index].append(reply.choices[0].message)
            if index in previous_tokens:
                reused.append(reply.usage.prompt_tokens_details.cached_tokens / previous_tokens[index])
            previous_tokens[index] = reply.usage.prompt_tokens
            daemon.chat([user(f"Hi, I am visitor {turn}. {TEXT[6000 + 50 * turn :][:80]}")], max_tokens=1)
    click.echo(f"Each of {len(reused)} turns reused at least {min(reused):.1%} of its previous prompt.")


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--turns", default=200)
@click.option("--context", default=1024)
def overflow(bundle: Path, backend: str, turns: int, context: int) -> None:
    """Measure prefix reuse in one chat that far outgrows the context, and is sent whole each time."""
    chat = [{"role": "system", "content": TEXT[:400]}]
    questions = re.split(r"(?<=[.?!])\s+", TEXT)
    usages = []
    dropped = []
    with serving(bundle, "--backend", backend, "--context", str(context), "--on-overflow", "drop-oldest") as daemon:
        for turn in range(turns):
            chat.append(user(f"Explain this: {questions[turn % len(questions)][:120]}"))
            reply = daemon.chat(chat)
            chat.append(reply.choices[0].message)
            usages.append(reply.usage)
            dropped.append(reply.dsa_edge["dropped_messages"])
    sent = sum(usage.prompt_tokens for usage in usages)
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    drops = len(set(dropped) - {0})
    click.echo(f"Prompts had {sent / turns:.0f} tokens on average, and {cached / sent:.1%} were cached.")
    click.echo(f"Messages were dropped {drops} times.")


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("embedder", type=PATH)
@click.option("--backend", default="auto")
@click.option("--reference", default="sentence-transformers/all-MiniLM-L6-v2")
def embeddings(bundle: Path, embedder: Path, backend: str, reference: str) -> None:
    """Compare embeddings with those of sentence-transformers, which must be installed, and time chats beside them."""
    from sentence_transformers import SentenceTransformer

    texts = [TEXT[40 * index :][: 5 + 4 * index] for index in range(150)]
    expected = SentenceTransformer(reference, device="cpu").encode(texts)

    def embed() -> list[list[float]]:
        return [item.embedding for item in daemon.openai.embeddings.create(model="m", input=texts).data]

    def tokens_per_s() -> float:
        speeds = [daemon.chat([user(STORY)], max_tokens=40).dsa_edge["tokens_per_s"] for _ in range(3)]
        return median(speeds)

    with serving(bundle, "--backend", backend, "--embedder", str(embedder)) as daemon, ThreadPoolExecutor(1) as pool:
        alone = tokens_per_s()
        began = time.perf_counter()
        found = np.array(embed())
        seconds = time.perf_counter() - began
        nicer = [child for child in daemon.process.children(recursive=True) if child.nice() > daemon.process.nice()]
        memory = sum(child.memory_full_info().pss for child in nicer)
        timing = pool.submit(tokens_per_s)
        while not timing.done():
            embed()
    cosines = (found * expected).sum(axis=1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    click.echo(
        f"The least cosine of {len(texts)} is {cosines.min():.7f}, at {len(texts) / seconds:.0f} texts a second."
    )
    click.echo(f"The embedder's processes hold {memory / 1e6:.0f} MB.")
    click.echo(f"A chat has {alone:.1f} tokens/s alone, and {timing.result():.1f} beside embeddings.")


def probe(number: int, priority: int = 0) -> Json:
    """Returns a request whose logprobs under load are compared with those that it gets alone."""
    text = "Hi. " * (number % 7 * 4) + f"Probe {number}."
    options = {"temperature": 0, "max_tokens": 6, "mode": "dense", "logprobs": True}
    return {"messages": [user(text)], "priority": priority, **options}


def logprob_gap(reply: Json, reference: Json) -> float:
    """Returns the largest difference of logprobs, up to the first token in which the answers differ."""
    tokens = reply["choices"][0]["logprobs"]["content"]
    expected_tokens = reference["choices"][0]["logprobs"]["content"]
    gap = 0.0
    for token, expected in zip(tokens, expected_tokens, strict=False):
        gap = max(gap, abs(token["logprob"] - expected["logprob"]))
        if token["bytes"] != expected["bytes"]:
            break
    return gap


def random_body(rng: random.Random, seed: int, priority: int) -> str:
    """Returns a chat request of a random kind. Some are invalid, and a tenth are cut short."""
    kinds = [
        {},
        {},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {**MOVE, "title": str(seed)}}}},
        {"logprobs": True, "top_logprobs": 5},
        {"stop": "e"},
        {"tools": [{"type": "function", "function": {"name": f"f{seed}"}}], "tool_choice": "required"},
        {"n": 3},
        {"messages": [user("x" * 5000)]},
        {"rate": rng.uniform(0.3, 1)},
    ]
    request = {
        "messages": [user("Hi. " * rng.randint(1, 30))],
        "max_tokens": rng.randint(1, 12),
        "stream": rng.random() < 0.5,
        "priority": priority,
    }
    body = json.dumps(request | rng.choice(kinds))
    return body[: rng.randrange(len(body))] if rng.random() < 0.1 else body


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--requests", default=50_000)
def soak(bundle: Path, requests: int) -> None:
    """Send mixed requests from twelve clients to a tiny model, after a tenth as many to warm up."""
    outcomes = Counter[int | str]()
    resident_mb = []
    gaps = []

    def send_one(seed: int) -> int | str:
        rng = random.Random(seed)
        priority = rng.choice([-2, -1, 0, 0, 0, 1, 5])
        number = rng.randrange(PROBES)
        if rng.random() < 0.15:
            reply = daemon.http.post(CHAT, json=probe(number, priority), timeout=60)
            if reply.is_success:
                gaps.append(logprob_gap(reply.json(), references[number]))
            return reply.status_code
        body = random_body(rng, seed, priority)
        if rng.random() < 0.05:
            return daemon.send("GET", rng.choice(["/metrics", "/status", "/health", "/", "/absent"]))
        status = daemon.send("POST", CHAT, body, disconnect=rng.random() < 0.15)
        if status == 429:
            time.sleep(0.1)
        return status

    with serving(bundle, "--queue", "6", "--parallel", "4", "--conversations", "5") as daemon:
        references = [daemon.http.post(CHAT, json=probe(number)).json() for number in range(PROBES)]
        tenth = requests // 10
        with ThreadPoolExecutor(12) as pool:
            for first in range(-tenth, requests, tenth):
                statuses = list(pool.map(send_one, range(first, first + tenth)))
                if first >= 0:
                    outcomes.update(statuses)
                resident_mb.append(daemon.process.memory_info().rss / 1e6)
        metrics = daemon.http.get("/metrics").text.splitlines()
    counters = ("dsa_edge_preemptions_total", "dsa_edge_batch_size_sum", "dsa_edge_batch_size_count")
    rows = [line.split() for line in metrics if line.startswith(counters)]
    rows.append(["Outcomes", str(dict(outcomes))])
    rows.append(["Resident MB", " ".join(f"{size:.1f}" for size in resident_mb)])
    rows.append(["Probes", f"{len(gaps)}, whose logprobs moved by at most {max(gaps):.2g}"])
    print_table(rows)


if __name__ == "__main__":
    main()
