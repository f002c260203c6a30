"""Counts the planted facts that a bundle's default mode recalls, beside the same gate with other attention.

Each result is one line of JSON. The quizzes are those of `dsa-edge eval --recall`.
"""

import json
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.running import prefill
from dsa_edge.backends.select import open_backend
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.options import PATH
from dsa_edge.evaluate.quality import ask, attention_reads, state_before_questions, text_windows
from dsa_edge.evaluate.quiz import make_quizzes
from dsa_edge.ops.step import NO_SPARSITY, routed_rows
from dsa_edge.runtime.tokenizer import Tokenizer


@click.command(help=__doc__)
@click.argument("path", type=PATH)
@click.option("--text", type=PATH, required=True)
@click.option("--window", default=8192)
@click.option("--windows", default=16, help="Each holds five facts.")
@click.option("--budget", type=int, multiple=True, help="A fixed budget to compare with.")
@click.option("--coverage", "coverages", type=float, multiple=True, help="Another coverage to compare with.")
@click.option("--sms", type=int)
def main(
    path: Path,
    text: Path,
    window: int,
    windows: int,
    budget: tuple[int, ...],
    coverages: tuple[float, ...],
    sms: int | None,
) -> None:
    bundle = open_bundle(path)
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    quizzes = make_quizzes(text_windows(bundle, text, window, windows), tokenizer)
    default = bundle.manifest.sparsity()
    settings = {"every key": default.routed_as(NO_SPARSITY)}
    settings |= {f"budget {keys}": bundle.manifest.sparsity(attention_budget=keys) for keys in budget}
    settings["default"] = default if routed_rows(window) else replace(default, prefill_coverage=0.0)
    settings |= {f"coverage {share}": replace(settings["default"], attention_coverage=share) for share in coverages}
    recalled = Counter[str]()
    reads = {}
    with closing(open_backend("auto", bundle.graph, window, bundle=bundle, sms=sms)) as backend:
        for done, quiz in enumerate(quizzes, 1):
            seconds = {}
            for name, sparsity in settings.items():
                coverage = sparsity.prefill_coverage
                if coverage not in seconds:
                    started = time.perf_counter()
                    prefill(backend, quiz.tokens[: quiz.questions_from], coverage=coverage)
                    seconds[coverage] = time.perf_counter() - started
                recalled[name] += sum(ask(backend, quiz, sparsity, cached=True))
                if name not in reads:
                    state = state_before_questions(backend, quiz, sparsity)
                    reads[name] = attention_reads(bundle, quiz, sparsity, DEFAULT_RESERVE, state)
                found = {"setting": name, "recalled": recalled[name], "facts": done * len(quiz.answers)}
                covered, keys = reads[name]
                found |= {"covered": covered, "keys": keys, "prefill_s": seconds[coverage]}
                print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
