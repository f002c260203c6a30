"""Measures a bundle's default mode in a long context, beside the same gate with other attention.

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
from dsa_edge.backends.running import advance, prefill
from dsa_edge.backends.select import open_backend
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.options import PATH, together
from dsa_edge.description.cache import PROMPT_TILE
from dsa_edge.description.tensors import Array
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.quality import ask, attention_reads, state_before_questions, text_windows
from dsa_edge.evaluate.quiz import Quiz, make_quizzes
from dsa_edge.ops.step import NO_SPARSITY, Span, Sparsity, routed_rows
from dsa_edge.runtime.tokenizer import Tokenizer

SCORED = 256  # tokens

long_text = together(
    click.argument("path", type=PATH),
    click.option("--text", type=PATH, required=True),
    click.option("--window", default=8192),
)
budget_option = click.option("--budget", "budgets", type=int, multiple=True, help="A fixed budget to compare with.")
prefill_option = click.option(
    "--prefill-coverage", "prefills", type=float, multiple=True, help="Another coverage of prefill to compare with."
)


def quizzes_of(bundle: Bundle, text: Path, window: int, count: int) -> list[Quiz]:
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    return make_quizzes(text_windows(bundle, text, window, count), tokenizer)


def routed_settings(bundle: Bundle, window: int, budgets: tuple[int, ...]) -> dict[str, Sparsity]:
    default = bundle.manifest.sparsity()
    fixed = {f"budget {keys}": bundle.manifest.sparsity(attention_budget=keys) for keys in budgets}
    return {**fixed, "default": default if routed_rows(window) else replace(default, prefill_coverage=0.0)}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@long_text
@click.option("--windows", default=16, help="Each holds five facts.")
@budget_option
@prefill_option
def facts(
    path: Path, text: Path, window: int, windows: int, budgets: tuple[int, ...], prefills: tuple[float, ...]
) -> None:
    """Count the planted facts that each setting recalls."""
    bundle = open_bundle(path)
    routed = routed_settings(bundle, window, budgets)
    settings = {"every key": routed["default"].routed_as(NO_SPARSITY), **routed}
    settings |= {f"prefill at {share}": replace(routed["default"], prefill_coverage=share) for share in prefills}
    recalled = Counter[str]()
    with closing(open_backend("auto", bundle.graph, window, bundle=bundle)) as backend:
        for done, quiz in enumerate(quizzes_of(bundle, text, window, windows), 1):
            held = None
            for name, sparsity in sorted(settings.items(), key=lambda item: item[1].prefill_coverage):
                recalled[name] += sum(ask(backend, quiz, sparsity, cached=held == sparsity.prefill_coverage))
                held = sparsity.prefill_coverage
            click.echo(json.dumps({"facts": done * len(quiz.answers), **recalled}))


@main.command()
@long_text
@budget_option
def keys(path: Path, text: Path, window: int, budgets: tuple[int, ...]) -> None:
    """Count the keys that a head reads on one window's questions, and their share of the true attention."""
    bundle = open_bundle(path)
    (quiz,) = quizzes_of(bundle, text, window, 1)
    for name, sparsity in routed_settings(bundle, window, budgets).items():
        with closing(open_backend("auto", bundle.graph, window, bundle=bundle)) as backend:
            ask(backend, quiz, sparsity)
            state = state_before_questions(backend, quiz, sparsity)
        covered, read = attention_reads(bundle, quiz, sparsity, DEFAULT_RESERVE, state)
        click.echo(json.dumps({"setting": name, "keys": read, "covered": covered}))


@main.command()
@long_text
@prefill_option
@click.option("--sms", type=int)
def speed(path: Path, text: Path, window: int, prefills: tuple[float, ...], sms: int | None) -> None:
    """Time one window's prefill with every key, and as the default mode takes it."""
    bundle = open_bundle(path)
    tokens = text_windows(bundle, text, window, 1)[0].tolist()
    coverages = sorted({0.0, bundle.manifest.sparsity().prefill_coverage, *prefills})
    with closing(open_backend("auto", bundle.graph, window, bundle=bundle, sms=sms)) as backend:
        prefill(backend, tokens[:PROMPT_TILE])  # which loads the kernels
        for coverage in coverages:
            started = time.perf_counter()
            prefill(backend, tokens, coverage=coverage)
            click.echo(json.dumps({"prefill_coverage": coverage, "seconds": time.perf_counter() - started}))


@main.command()
@long_text
@click.option("--windows", default=4)
@prefill_option
def quality(path: Path, text: Path, window: int, windows: int, prefills: tuple[float, ...]) -> None:
    """Score each window's last tokens after a sparse prefill of the rest, against a prefill with every key."""
    bundle = open_bundle(path)
    coverages = {bundle.manifest.sparsity().prefill_coverage, *prefills} - {0.0}
    found = {coverage: Divergence() for coverage in sorted(coverages)}
    first = window - SCORED
    with closing(open_backend("auto", bundle.graph, window, bundle=bundle)) as backend:

        def logits(tokens: list[int], coverage: float) -> Array:
            prefill(backend, tokens[:first], coverage=coverage)
            return advance(backend, Span(tokens[first:], first, logits=range(SCORED))).logits

        for tokens in text_windows(bundle, text, window, windows).tolist():
            expected = logits(tokens, 0.0)
            for coverage, divergence in found.items():
                divergence.add(expected, logits(tokens, coverage), expected.argmax(axis=1))
    for coverage, divergence in found.items():
        click.echo(json.dumps({"prefill_coverage": coverage, "kl": divergence.kl}))


if __name__ == "__main__":
    main()
