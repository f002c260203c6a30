"""Counts the right tool calls for tool_requests.yaml, in each mode of a bundle and in its source."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import click
import yaml

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.bundle.manifest import MODES
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.description.tensors import Array
from dsa_edge.evaluate.tasks import Task, TaskScore, score_tasks
from dsa_edge.hub import weights_folder
from dsa_edge.ops.step import NO_SPARSITY, Span, StepResult
from dsa_edge.runtime.model import Model, start
from dsa_edge.runtime.prefix import shared_length
from dsa_edge.runtime.prompts import Prompts

REQUESTS = Path(__file__).with_name("tool_requests.yaml")
CONTEXT = 1024


class SourceBackend:
    """Runs the source in transformers and FP32, so that it gets the same prompts, grammar and parser as the bundle."""

    name = "transformers"
    context = prefill_rows = CONTEXT
    slots = 1
    alignment = 1

    def __init__(self, bundle: Bundle) -> None:
        import torch
        import transformers

        folder = weights_folder(bundle.manifest.source)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._torch = torch
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
        self._cache = transformers.DynamicCache()
        self._prompt: list[int] = []

    def step(self, batch: Sequence[Span], *_: object, prefill: bool = False, **__: object) -> StepResult:
        """Runs one span. A prompt runs from where it leaves the last one, so the tools run once."""
        tokens = batch[0].tokens
        start = batch[0].position
        if prefill:
            prompt = [*self._prompt[:start], *tokens]
            start = shared_length(self._prompt, prompt[:-1])
            tokens = prompt[start:]
            self._prompt = prompt
        logits = self._run(tokens, start)[None]
        return StepResult(logits, logits[:0], [1.0])

    def commit(self, slot: int, path: Sequence[int]) -> None:
        pass

    def resume_point(self, slot: int, length: int) -> int:
        return length

    def _run(self, tokens: Sequence[int], start: int) -> Array:
        stale = self._cache.get_seq_length() - start
        if stale:
            self._cache.crop(-stale)
        # The cache's keyword depends on transformers' version.
        keyword = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"
        with self._torch.no_grad():
            given = self._torch.tensor([tokens], device=self._model.device)
            output = self._model(given, logits_to_keep=1, **{keyword: self._cache})
        return output.logits[0, -1].numpy(force=True)

    def close(self) -> None:
        del self._model


def read_requests() -> dict[int, Task]:
    listed = yaml.safe_load(REQUESTS.read_text())
    return {
        number: Task(
            prompt=text,
            tools=listed["tools"],
            expected_calls=[{"name": call[0], "arguments": call[1]}] if call else [],
            max_tokens=48,
        )
        for number, (text, *call) in enumerate(listed["requests"])
    }


def row_of(label: str, score: TaskScore, tasks: dict[int, Task]) -> list[str]:
    """Prints each miss, and returns the table's row."""
    for miss in score.misses:
        click.echo(f"{label}: {tasks[miss.line].prompt} -> {miss.calls or miss.answer!r}", err=True)
    unmade = len([miss for miss in score.misses if not miss.calls])
    unwanted = len([miss for miss in score.misses if not miss.expected_calls])
    wrong = len(score.misses) - unmade - unwanted
    return [
        label,
        f"{score.correct} of {score.total}",
        *map(str, (wrong, unmade, unwanted)),
        f"{score.activation_rate:.2f}",
    ]


@click.command(help=__doc__)
@click.argument("path", type=PATH)
@click.option("--backend", default="auto")
@click.option("--only", multiple=True, type=click.Choice(["source", *MODES]), help="By default, all of them.")
def main(path: Path, backend: str, only: tuple[str, ...]) -> None:
    bundle = open_bundle(path)
    tasks = read_requests()
    rows = []
    prompts = Prompts(bundle, CONTEXT)
    if "source" in only or not only:
        with Model(bundle, prompts, NO_SPARSITY, cast(Backend, SourceBackend(bundle)), speculate="off") as model:
            rows.append(row_of("source", score_tasks(model, tasks, NO_SPARSITY, "source"), tasks))
    modes = [mode for mode in MODES if mode in only or not only]
    if modes:
        with start(bundle, prompts, NO_SPARSITY, backend, DEFAULT_RESERVE, speculate="off") as model:
            for mode in modes:
                rows.append(row_of(mode, score_tasks(model, tasks, bundle.manifest.sparsity(mode), mode), tasks))
    print_table(rows, ["model", "right", "wrong call", "no call", "unwanted call", "counted rate"])


if __name__ == "__main__":
    main()
