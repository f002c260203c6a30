"""The daemon's figures in docs/serve.md. Each command starts `dsa-edge serve` as a process of its own."""

import http.client
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import click
import jsonschema
import openai
import psutil

import dsa_edge
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.files import RECIPES, read_text

STORY, STEPS, RUNS = "Write a long story about a robot that repairs a lighthouse.", 200, 7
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
SHAPED = {"type": "json_schema", "json_schema": {"name": "move", "schema": MOVE}}
TOOLS = [{"type": "function", "function": {"name": "move", "description": "Drive somewhere.", "parameters": MOVE}}]


class Started(NamedTuple):
    address: str
    process: psutil.Process
    log: Path


@contextmanager
def started(bundle: Path, *options: str, before: Sequence[str] = (), **popen: Any) -> Iterator[Started]:
    """`before` is a command that runs the daemon, such as prlimit."""
    words = [*before, sys.executable, "-m", "dsa_edge", "serve", bundle.resolve(), "--port", "0", *options]
    with NamedTemporaryFile() as log, subprocess.Popen(words, stderr=log, start_new_session=True, **popen) as process:
        try:
            while not (found := re.search(r"Serving on http://(\S+)\n", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise click.ClickException(f"The daemon did not start: {text}")
                time.sleep(0.1)
            yield Started(found[1], psutil.Process(process.pid), Path(log.name))
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def speed_of(times: list[float], steps: int) -> float:
    return steps / (times[-1] - times[0])


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--answers", "count", default=200, help="To a schema.")
def real(bundle: Path, backend: str, count: int) -> None:
    """With the official client and a real model: every kind of request, and the timings."""
    with started(bundle, "--backend", backend) as (address, *_), dsa_edge.load(bundle, backend=backend) as model:
        client, rows = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none"), []

        def chat(messages: list[Any], **options: Any) -> Any:
            usual = {"temperature": 0, "max_tokens": 24}
            return client.chat.completions.create(model="m", messages=messages, **usual | options)

        def first_token_s(prefix: str, question: str) -> float:
            began = time.perf_counter()
            usage = chat([{"role": "system", "content": prefix}, *user(question)], max_tokens=1).usage
            counts.append(f"{usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens}")
            return time.perf_counter() - began

        order = user("Take the box to the loading dock, slowly.")
        call = chat(order, tools=TOOLS, tool_choice="required", max_tokens=200).choices[0].message
        result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "The box is at the dock."}
        rows += [
            ("Chat", chat(user("What is the capital of Italy?")).choices[0].message.content),
            ("Completion", client.completions.create(model="m", prompt="Paris is", temperature=0).choices[0].text),
            ("Call", "; ".join(f"{one.function.name} {one.function.arguments}" for one in call.tool_calls)),
            (
                "After it",
                chat([*order, call, result], tools=TOOLS, max_tokens=40).choices[0].message.content or "a call",
            ),
        ]

        answers = [chat(order, response_format=SHAPED, temperature=1, seed=n, max_tokens=200) for n in range(count)]
        finished = [a.choices[0].message.content for a in answers if a.choices[0].finish_reason == "stop"]
        valid = sum(jsonschema.Draft202012Validator(MOVE).is_valid(json.loads(text)) for text in finished)
        speed = median(answer.dsa_edge["tokens_per_s"] for answer in answers)
        rows.append(
            ("Schema answers", f"{valid} valid of {len(finished)} finished of {count}, at {speed:.0f} tokens/s")
        )

        with ThreadPoolExecutor(1) as pool:
            tokenizer = model.prompts.tokenizer
            text = "".join(
                tokenizer.decode_stream(tokenizer.encode_plain(read_text(RECIPES / "calibration.txt"))[:2000])
            )
            cold, warm, counts, waits = [], [], list[str](), []
            for run in range(3):
                cold.append(first_token_s(f"{run}. {text}", "What is this about?"))
                warm.append(first_token_s(f"{run}. {text}", "Who wrote it?"))
            prefill = pool.submit(first_token_s, f"Twice. {text}{text}", "Why?")
            while not prefill.done():
                began = time.perf_counter()
                assert fetch(address, "GET", "/health") == 200
                waits.append(time.perf_counter() - began)
                time.sleep(0.002)
        rows += [
            (
                "First token, cold; shared",
                f"{1e3 * median(cold):.1f} ms; {1e3 * median(warm):.1f} ms, {counts[1]} cached",
            ),
            ("/health during a prefill", f"at most {1e3 * max(waits):.1f} ms in {len(waits)} tries"),
        ]

        direct, served = [], []
        for _ in range(RUNS):
            times = [time.perf_counter() for _ in model.stream(STORY, max_tokens=STEPS)]
            direct.append(speed_of(times, len(model.usage.rates)))
            stream = chat(user(STORY), max_tokens=STEPS, stream=True)
            served.append(speed_of([time.perf_counter() for _ in stream][1:], len(model.usage.rates)))
        rows.append(("Tokens/s, Python; HTTP", f"{median(direct):.1f}; {median(served):.1f} on {model.backend.device}"))
    print_table(rows)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--mode", "modes", multiple=True, default=["dense", "adaptive"])
@click.option("--max-tokens", default=2000)
def reasoning(bundle: Path, backend: str, modes: Sequence[str], max_tokens: int) -> None:
    """A model that thinks: a sum with and without a thought, and a call that it chooses to make, with its result."""
    with started(bundle, "--backend", backend) as (address, *_):
        client, rows = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none"), []

        def chat(label: str, mode: str, messages: list[Any], **options: Any) -> Any:
            options |= {"temperature": 0, "max_tokens": max_tokens, "extra_body": {"mode": mode}}
            reply = client.chat.completions.create(model="m", messages=messages, **options)
            [choice], thought = reply.choices, reply.usage.completion_tokens_details.reasoning_tokens
            calls = [f"{call.function.name} {call.function.arguments}" for call in choice.message.tool_calls or ()]
            said = " ".join([*(choice.message.content or "").split(), *calls])
            rows.append((mode, label, str(thought), choice.finish_reason, said[-160:]))
            return choice.message

        question = user("A robot carries 17 crates of 23 kg each. How many kilograms is that in all?")
        order = user("Drive to the loading dock at 0.5 m/s, and carry the box.")
        for mode in modes:
            chat("A sum", mode, question)
            chat("The same, without a thought", mode, question, reasoning_effort="none")
            call = chat("An order", mode, order, tools=TOOLS)
            for made in (call.tool_calls or ())[:1]:
                result = {"role": "tool", "tool_call_id": made.id, "content": "Arrived after 42 seconds."}
                chat("Its result", mode, [*order, call, result], tools=TOOLS)
    print_table(rows, ("Mode", "Request", "Tokens of thought", "Finish", "The end of the answer"))


def fetch(address: str, method: str, path: str, body: str | None = None, leave: bool = False) -> int | str:
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        if leave:
            time.sleep(random.uniform(0, 0.03))
            return "left"
        response = connection.getresponse()
        return 500 if b'"server_error"' in response.read() else response.status


if __name__ == "__main__":
    main()
