"""The figures of docs/sharing.md: what clients that share one model cost each other."""

import json
import operator
import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import httpx
from daemon import MOVE, STORY, fetch, started, user

from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.files import RECIPES, read_text

TEXT, CHAT = read_text(RECIPES / "calibration.txt"), "/v1/chat/completions"
SYSTEM = {"role": "system", "content": f"You are a warehouse robot. Your manual follows.\n{TEXT[:1500]}"}
REPLY = {"role": "assistant", "content": "All right."}
ORDERS = [
    "Stop",
    "Emergency stop!",
    "robot stop",
    "please stop the robot",
    "freeze",
    "HALT",
    "Stop moving right now",
    "Don't move!",
    "abort",
    "There's a child in the aisle, stop",
]
_TIMED = """
import sys, dsa_edge
model = dsa_edge.load(sys.argv[1], backend=sys.argv[2])
for prompt in sys.stdin:
    model.generate(prompt, max_tokens=64)
    print(model.usage.tokens_per_s, flush=True)
"""


def chat(address: str, messages: list[Any], **options: Any) -> Any:
    body = {"messages": messages, "temperature": 0, "max_tokens": 1} | options
    return httpx.post(f"http://{address}{CHAT}", json=body, timeout=600, trust_env=False).raise_for_status().json()


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--runs", default=10)
def urgent(bundle: Path, backend: str, runs: int) -> None:
    """The first token of an urgent question whose system prompt is cached: alone, and behind a long prompt."""
    with started(bundle, "--backend", backend) as (address, *_), ThreadPoolExecutor(1) as pool:

        def first_token_s(run: int) -> float:
            began = time.perf_counter()
            chat(address, [SYSTEM, *user(f"{run}. Is it safe to reverse?")], priority=-1)
            return time.perf_counter() - began

        def summary(run: int) -> Any:
            return chat(address, user(f"{run}. Summarize this log.\n{TEXT[1500:11000]}"))

        first_token_s(-1)
        long, alone, behind = summary(-1), [], []
        for run in range(runs):
            alone.append(first_token_s(2 * run))
            lesser = pool.submit(summary, run)
            time.sleep(0.9 * long["dsa_edge"]["first_token_s"] * (run + 0.5) / runs)
            behind.append(first_token_s(2 * run + 1))
            lesser.result()
    rows = [("The long prompt", f"{long['usage']['prompt_tokens']} tokens, {long['dsa_edge']['first_token_s']:.2f} s")]
    for label, seconds in (("Alone", alone), ("Behind it", behind)):
        rows.append((label, f"median {median(seconds):.3f} s, slowest {max(seconds):.3f} s"))
    print_table(rows)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
def stop(bundle: Path, backend: str) -> None:
    """The first token of ten orders to stop under `robot`: alone, and behind a long answer that mentions brakes."""
    question = "Explain at length how the brakes of a warehouse robot work."
    ahead = {
        "A summary at priority 100": (user(f"Summarize this, and mention the brake.\n{TEXT[:2000]}"), 100),
        "A question about brakes": (user(question), None),
        "The same, two turns after a cry": ([*user("ouch"), REPLY, *user("Thanks."), REPLY, *user(question)], None),
        "The same, itself an order to stop": (user(f"Stop! {question}"), None),
    }
    rows = []
    with started(bundle, "--backend", backend, "--policy", "robot") as (address, *_):

        def first_token_s(order: str) -> float:
            began = time.perf_counter()
            reply = chat(address, user(order), cache_prompt=False)
            assert reply["dsa_edge"]["priority"] == -100, order
            return time.perf_counter() - began

        first_token_s(ORDERS[0])
        alone = list(map(first_token_s, ORDERS))
        for label, (messages, priority) in ahead.items():
            body = {"messages": messages, "priority": priority, "ignore_eos": True, "stream": True}
            with httpx.stream("POST", f"http://{address}{CHAT}", json=body, timeout=600, trust_env=False):
                behind = list(map(first_token_s, ORDERS))
                assert httpx.get(f"http://{address}/status", trust_env=False).json()["requests"], "It ended too soon."
            delays = [later - sooner for later, sooner in zip(behind, alone, strict=True)]
            rows.append((label, f"{median(delays):.3f}", f"{max(delays):.3f}"))
    click.echo(f"Alone, the median is {median(alone):.3f} s.")
    print_table(rows, ("Behind", "Median delay, s", "Longest delay, s"))


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
def unlike(bundle: Path, backend: str) -> None:
    """Ten clients with unlike texts on the default daemon: each on a daemon of its own, and then all at once, twice."""
    log = "".join(f"2026-03-02 09:15:{n:02} status installed libfoo{n}:amd64 1.{n}-2\n" for n in range(12))
    texts = [
        "What is the capital of Italy?",
        STORY,
        "Write a Python function that sorts a list.",
        "What is 48 times 17? Think step by step.",
        'Continue this JSON: [{"id": 1, "ok": true},',
        "\u00bfD\u00f3nde est\u00e1 la estaci\u00f3n de carga?",
        "Go to aisle seven, and bring the red box.",
        f"Summarize this. {TEXT[:1200]}",
        "Write a haiku about rain.",
    ]
    requests = [("/v1/completions", {"prompt": log, "max_tokens": 1300, "ignore_eos": True})]
    requests += [(CHAT, {"messages": user(text), "max_tokens": 48}) for text in texts]

    def answer(address: str, request: tuple[str, Any]) -> Any:
        reply = httpx.post(f"http://{address}{request[0]}", json=request[1], timeout=600, trust_env=False).json()
        return reply["choices"], reply["dsa_edge"]["rate"], reply["dsa_edge"]["activation_rate"]

    alone = []
    for request in requests:
        with started(bundle, "--backend", backend) as (address, *_):
            alone.append(answer(address, request))
    with started(bundle, "--backend", backend) as (address, _, daemon_log), ThreadPoolExecutor(10) as pool:
        for _ in range(2):
            together = list(pool.map(partial(answer, address), requests))
            click.echo(f"{sum(map(operator.eq, alone, together))} of 10 got what they get alone.")
        click.echo(f"The daemon saw {'' if 'has drifted' in daemon_log.read_text() else 'no '}drift.")


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--backend", default="auto")
@click.option("--turns", default=6)
def conversations(bundle: Path, backend: str, turns: int) -> None:
    """Four conversations take turns in five slots, and a stranger speaks after each turn."""
    chats = [[{"role": "system", "content": TEXT[n * 1000 :][: 300 + 200 * n]}] for n in range(4)]
    previous, shares = [0] * 4, []
    with started(bundle, "--backend", backend, "--conversations", "5") as (address, *_):
        for turn in range(4 * turns):
            messages = chats[turn % 4]
            messages += user(f"Tell me fact number {turn}.")
            reply = chat(address, messages, max_tokens=16)
            messages.append(reply["choices"][0]["message"])
            if previous[turn % 4]:
                shares.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"] / previous[turn % 4])
            previous[turn % 4] = reply["usage"]["prompt_tokens"]
            chat(address, user(f"Hi, I am visitor {turn}. {TEXT[6000 + 50 * turn :][:80]}"))
    click.echo(f"Each of {len(shares)} turns reused at least {min(shares):.1%} of its previous prompt.")


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("baseline", type=PATH)
@click.option("--backend", default="auto")
@click.option("--runs", default=15)
def alone(bundle: Path, baseline: Path, backend: str, runs: int) -> None:
    """One client's tokens/s with this source, and with the one in the folder BASELINE. The two take turns."""
    words, speeds = [sys.executable, "-c", _TIMED, bundle.resolve(), backend], []
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    folders = Path(__file__).parents[1], baseline
    sides = [subprocess.Popen(words, cwd=one, env=os.environ | {"PYTHONPATH": "."}, **pipes) for one in folders]
    for _ in range(runs + 1):
        for side in sides:
            print(STORY, file=side.stdin)
            speeds.append(float(side.stdout.readline()))
    for side in sides:
        side.communicate()
    ours, theirs = speeds[2::2], speeds[3::2]
    ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
    click.echo(f"{median(ours):.1f} tokens/s against {median(theirs):.1f}. The median ratio is {ratio:.3f}.")


def _probe(number: int, priority: int = 0) -> dict[str, Any]:
    """A request whose first tokens' logprobs are compared with those that it gets alone."""
    options = {"temperature": 0, "max_tokens": 6, "mode": "dense", "logprobs": True, "priority": priority}
    return {"messages": user("Hi. " * (number % 7 * 4) + f"Probe {number}."), **options}


def _gap(reply: Any, reference: Any) -> float:
    """The largest difference of logprobs, up to the token at which rounding first makes the answers part."""
    gaps = [0.0]
    for one, other in zip(*(r["choices"][0]["logprobs"]["content"] for r in (reply, reference)), strict=False):
        gaps.append(abs(one["logprob"] - other["logprob"]))
        if one["bytes"] != other["bytes"]:
            break
    return max(gaps)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--requests", default=50_000)
def soak(bundle: Path, requests: int) -> None:
    """Twelve clients on four rows, five slots and a queue of six, after a tenth as many requests to warm up."""

    def one(seed: int) -> int | str:
        draw = random.Random(seed)
        priority, number = draw.choice([-2, -1, 0, 0, 0, 1, 5]), draw.randrange(len(references))
        if draw.random() < 0.15:
            reply = client.post(CHAT, json=_probe(number, priority))
            gaps.extend([_gap(reply.json(), references[number])] if reply.is_success else [])
            return reply.status_code
        schema = {"type": "json_schema", "json_schema": {"schema": {**MOVE, "title": str(seed)}}}
        kinds = [{}, {}, {"response_format": schema}, {"logprobs": True, "top_logprobs": 5}, {"stop": "e"}]
        kinds += [{"tools": [{"type": "function", "function": {"name": f"f{seed}"}}], "tool_choice": "required"}]
        kinds += [{"n": 3}, {"messages": user("x" * 5000)}, {"rate": draw.uniform(0.3, 1)}]
        request = {"messages": user("Hi. " * draw.randint(1, 30)), "max_tokens": draw.randint(1, 12)}
        body = json.dumps(request | {"stream": draw.random() < 0.5, "priority": priority} | draw.choice(kinds))
        body = body[: draw.randrange(len(body))] if draw.random() < 0.1 else body
        if draw.random() < 0.05:
            return fetch(address, "GET", draw.choice(["/metrics", "/status", "/health", "/", "/absent"]))
        status = fetch(address, "POST", CHAT, body, leave=draw.random() < 0.15)
        time.sleep(0.1 * (status == 429))
        return status

    with (
        started(bundle, "--queue", "6", "--parallel", "4", "--conversations", "5") as (address, process, _),
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(12) as pool,
    ):
        references = [client.post(CHAT, json=_probe(number)).json() for number in range(40)]
        outcomes, sizes, gaps, part = Counter[int | str](), [], list[float](), requests // 10
        for first in range(-part, requests, part):
            found = list(pool.map(one, range(first, first + part)))
            outcomes.update(found if first >= 0 else [])
            sizes.append(process.memory_info().rss / 1e6)
        counted = ("dsa_edge_preemptions_total", "dsa_edge_batch_size_sum", "dsa_edge_batch_size_count")
        rows = [line.split() for line in client.get("/metrics").text.splitlines() if line.startswith(counted)]
    rows += [["Outcomes", str(dict(outcomes))], ["Resident MB", " ".join(f"{size:.1f}" for size in sizes)]]
    print_table([*rows, ["Probes", f"{len(gaps)}, whose logprobs moved by at most {max(gaps):.2g}"]])


if __name__ == "__main__":
    main()
