"""Scores a bundle's modes on GSM8K, and compares each with the source, problem by problem.

PROBLEMS is a JSONL file in the form of GSM8K's own (Cobbe and others, 2021; MIT licence). Answers are zero-shot and
greedy, and one is right if its last number is the solution's. Each answer is added to the output as it comes, and a
run that is started again does only what is missing.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from math import comb, sqrt
from pathlib import Path
from statistics import fmean, pstdev

import click
from pydantic import BaseModel, Field

import dsa_edge
from benchmarks.drafts import board_costs
from dsa_edge.backends.step_costs import BOUND_BY_MEMORY
from dsa_edge.bundle.manifest import MODES
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH, POSITIVE, backend_option
from dsa_edge.files import parse_jsonl, read_jsonl
from dsa_edge.hub import weights_folder
from dsa_edge.runtime.engine.drafting import SPECULATE
from dsa_edge.runtime.prompts import Prompts

INSTRUCTION = "Think step by step, and end with the final number."
MAX_TOKENS = 320
CONTEXT = 1024
SOURCE = "source"
NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}\b)*(?:\.\d+)?")


class Problem(BaseModel):
    question: str
    answer: str = Field(pattern=r"#### -?\d")


class Result(BaseModel):
    run: str
    question: str
    answer: str
    is_right: bool


def last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def prompt_of(problem: Problem) -> str:
    return f"{problem.question}\n{INSTRUCTION}"


def read_results(path: Path) -> dict[str, dict[str, bool]]:
    """Returns whether each run got each question right."""
    runs: dict[str, dict[str, bool]] = {}
    for _, result in parse_jsonl(path, path.read_text().split("\n"), Result, "those that `answers` writes"):
        runs.setdefault(result.run, {})[result.question] = result.is_right
    return runs


def unanswered(problems: Path, output: Path, run: str) -> list[Problem]:
    listed = read_jsonl(problems, Problem, '{"question": "What is 2 + 3?", "answer": "#### 5"}')
    output.touch()
    answered = read_results(output).get(run, {})
    return [problem for _, problem in listed if problem.question not in answered]


def record(output: Path, run: str, problems: Sequence[Problem], texts: Iterable[str]) -> None:
    for problem, text in zip(problems, texts, strict=True):
        is_right = last_number(text) == last_number(problem.answer)
        result = Result(run=run, question=problem.question, answer=text, is_right=is_right)
        with output.open("a") as file:
            file.write(result.model_dump_json() + "\n")


def source_answers(path: Path, problems: Sequence[Problem], batch_size: int) -> Iterator[str]:
    """Runs the source in transformers, on the bundle's own prompt tokens and with its stop tokens."""
    import torch
    import transformers

    bundle = open_bundle(path)
    prompts = Prompts(bundle, CONTEXT)
    stop_tokens = list(bundle.manifest.stop_tokens)
    folder = weights_folder(bundle.manifest.source)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    model.generation_config = transformers.GenerationConfig(eos_token_id=stop_tokens, pad_token_id=stop_tokens[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token_id = stop_tokens[0]
    for start in range(0, len(problems), batch_size):
        tokens = [prompts.encode(prompt_of(problem)) for problem in problems[start : start + batch_size]]
        batch = tokenizer.pad({"input_ids": tokens}, return_tensors="pt").to(device)
        written = model.generate(**batch, max_new_tokens=MAX_TOKENS)
        yield from tokenizer.batch_decode(written[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def mcnemar(won: int, lost: int) -> float:
    """Returns the two-sided p-value of McNemar's exact test."""
    tail = sum(comb(won + lost, count) for count in range(min(won, lost) + 1))
    return min(1.0, 2 * tail / 2 ** (won + lost))


def standard_error(values: Sequence[int]) -> float:
    return pstdev(values) / sqrt(len(values))


def comparison(rights: dict[str, bool], baseline: dict[str, bool]) -> list[str]:
    """Returns a table's cells for a run, over the questions that the baseline has answered too."""
    shared = rights.keys() & baseline.keys()
    if not shared:
        return ["0", "", "", "", "", ""]
    scores = [int(rights[question]) for question in shared]
    changes = [rights[question] - baseline[question] for question in shared]
    won = changes.count(1)
    lost = changes.count(-1)
    return [
        str(len(shared)),
        f"{100 * fmean(scores):.1f} ± {100 * standard_error(scores):.1f}",
        f"{100 * fmean(changes):+.1f} ± {100 * standard_error(changes):.1f}",
        str(won),
        str(lost),
        f"{mcnemar(won, lost):.3f}",
    ]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("problems", type=PATH)
@click.option("--batch-size", type=POSITIVE, default=128)
@click.option("-o", "--output", type=PATH, required=True)
def source(bundle: Path, problems: Path, batch_size: int, output: Path) -> None:
    """Answer with the bundle's source: in BF16 on a GPU, and otherwise in FP32."""
    missing = unanswered(problems, output, SOURCE)
    if missing:
        record(output, SOURCE, missing, source_answers(bundle, missing, batch_size))


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("problems", type=PATH)
@click.option("--mode", "modes", type=click.Choice(MODES), multiple=True, default=MODES)
@click.option("--speculate", type=click.Choice(SPECULATE), default="off")
@click.option("--parallel", type=POSITIVE, default=1, help="Answers at once. It changes rounding and drafts.")
@backend_option
@board_costs
@click.option("-o", "--output", type=PATH, required=True)
def answers(
    bundle: Path,
    problems: Path,
    modes: Sequence[str],
    speculate: str,
    parallel: int,
    backend: str,
    board_costs: bool,
    output: Path,
) -> None:
    """Answer with the bundle, in each mode."""
    name = f"{bundle.resolve().name} {open_bundle(bundle).id}"
    start = partial(dsa_edge.load, backend=backend, context=CONTEXT, parallel=parallel, speculate=speculate)
    for mode in modes:
        run = f"{name}, {mode}, drafts {speculate}"
        missing = unanswered(problems, output, run)
        if not missing:
            continue
        with ThreadPoolExecutor(parallel) as pool, start(bundle, mode=mode) as model:
            if board_costs:
                model.backend.step_costs = BOUND_BY_MEMORY
            generate = partial(model.generate, max_tokens=MAX_TOKENS, temperature=0)
            record(output, run, missing, pool.map(generate, map(prompt_of, missing)))


@main.command()
@click.argument("results", type=PATH)
def table(results: Path) -> None:
    """Print each run's accuracy, and its difference from the source, with their standard errors."""
    runs = read_results(results)
    if SOURCE not in runs:
        raise click.ClickException(f"{results} has no answers of the source. Run `source` with it as the output.")
    rows = [[run, *comparison(rights, runs[SOURCE])] for run, rights in runs.items()]
    print_table(rows, ("Run", "Problems", "Right, %", "Against the source", "Won", "Lost", "p"))


if __name__ == "__main__":
    main()
