"""`eval`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import click

from dsa_edge.bundle.adapters import open_adapter
from dsa_edge.bundle.profiles import choose_sparsity
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import ConsoleProgress, print_json, print_table
from dsa_edge.cli.options import PATH, POSITIVE, adapter_option, as_json, image_options, model_options, speculate_option
from dsa_edge.cli.plan import device_option, modelled, setup_options
from dsa_edge.cli.task_report import TaskReport
from dsa_edge.errors import require
from dsa_edge.evaluate.planning import BoardSetup, ModelOutline, check_fit, forecast_answer
from dsa_edge.evaluate.quality import Quality, measure_quality, text_windows
from dsa_edge.evaluate.tasks import read_tasks, score_tasks
from dsa_edge.ops.step import Sparsity
from dsa_edge.runtime.model import start
from dsa_edge.runtime.prompts import Prompts, check_context

_RECALL_WINDOWS = 8


@click.command("eval")
@click.argument("bundle", type=PATH)
@click.option("--text", type=PATH, help="A UTF-8 text, or .jsonl chats, to score against the source checkpoint.")
@click.option("--tasks", type=PATH, help="A JSONL file of prompts and expected answers, to score in each mode.")
@click.option("--window", type=int, help="Tokens in a window.  [default: 512; 4096 with --recall]")
@click.option("--windows", type=POSITIVE, help="Windows, spread evenly.  [default: 16; 8 with --recall]")
@click.option("--recall", is_flag=True, help="Also plant facts in each window, and ask for them at its end.")
@click.option("--reference", metavar="MODEL", help="The source checkpoint, if it has moved since export.")
@device_option("With --tasks: estimate an answer's seconds and joules on this board")
@setup_options
@speculate_option
@image_options
@model_options
@adapter_option
@click.option("--context", type=int, help="Tokens that the cache holds. With --text, it is sized to the window.")
@as_json
def evaluate(
    bundle: Path,
    text: Path | None,
    tasks: Path | None,
    window: int | None,
    windows: int | None,
    recall: bool,
    reference: str | None,
    device: str | None,
    nvpmodel: str | None,
    watts: float | None,
    memory_mhz: float | Literal["auto"] | None,
    plain: bool,
    speculate: str | None,
    reserve: int,
    backend: str,
    mode: str | None,
    rate: float | None,
    attention_budget: int | None,
    profile: str | None,
    adapter: str | None,
    context: int | None,
    as_json: bool,
    cache: str | None = None,
    **of_images: Any,
) -> None:
    """Compare BUNDLE with its source checkpoint on a --text, or find the mode to ship for your own --tasks."""
    if (text is None) == (tasks is None):
        raise click.UsageError("Give either --text FILE or --tasks FILE.jsonl.")
    if device is None and (nvpmodel or watts or memory_mhz or plain):
        raise click.UsageError("--nvpmodel, --watts, --memory-mhz and --no-super describe a board. Add --device.")
    opened = open_bundle(bundle, cache)
    manifest = opened.manifest
    limit = manifest.architecture.max_context
    every_mode = mode is None and rate is None
    mode = mode or manifest.default_mode
    sparsity = choose_sparsity(opened, mode, rate, attention_budget, profile)
    if tasks:
        if recall or (window, windows, reference) != (None, None, None):
            raise click.UsageError("--window, --windows, --recall and --reference are for --text. Drop them.")
        names = manifest.modes if every_mode else [mode]
        modes = {name: choose_sparsity(opened, name, rate, attention_budget, profile) for name in names}
        setup = None
        if device is not None:
            setup = replace(BoardSetup.named(device, nvpmodel, plain), watts=watts, memory_mhz=memory_mhz)
        prompts = Prompts(opened, context)
        report = _report_tasks(opened, tasks, modes, prompts, backend, reserve, speculate, setup, of_images, adapter)
        if as_json:
            report.print_as_json()
        else:
            report.print()
    elif text:
        if (device, speculate, adapter) != (None, None, None):
            raise click.UsageError("--adapter, --device and --speculate are for --tasks. Drop them.")
        if of_images.get("image_rate") is not None or of_images.get("image_detail") == "low":
            raise click.UsageError("--image-rate and --image-detail are for --tasks. Drop them.")
        if recall:
            tokens = text_windows(opened, text, window or check_context(context, limit), windows, _RECALL_WINDOWS)
        else:
            tokens = text_windows(opened, text, window, windows)
        if context is not None and tokens.shape[1] > check_context(context, limit):
            raise click.UsageError(f"A window of {tokens.shape[1]} does not fit --context {context}. Lower --window.")
        if manifest.source.sha256 is None:
            require("export", "eval --text", "torch", "transformers")
            from dsa_edge.export.source.origin import check_source

            check_source(opened, reference)
        quality = measure_quality(opened, tokens, sparsity, backend, reference, ConsoleProgress(), reserve, recall)
        _print_quality(quality, {"mode": mode, "attention_budget": sparsity.budget_at(tokens.shape[1] - 1)}, as_json)


def _print_quality(quality: Quality, settings: dict[str, Any], as_json: bool) -> None:
    if as_json:
        report = asdict(quality)
        recall = report.pop("recall") or {}
        print_json({**report, **recall, **settings})
        return
    rows = [
        ("KL from the source", f"{quality.kl:.4f}"),
        ("Same top token", f"{quality.top1:.1%}"),
        ("Perplexity", f"{quality.perplexity:.2f} (the source: {quality.reference_perplexity:.2f})"),
        ("Activation rate", f"{quality.activation_rate:.3f}"),
        ("Bits a weight", f"{quality.bits_per_weight:.2f}"),
        ("Head rate", f"{quality.head_rate:.3f}"),
    ]
    if found := quality.recall:
        covered = "not measured without the 'cpu' extra"
        if found.attention_mass is not None:
            covered = f"{found.attention_mass:.1%}, by {found.keys_read:,.0f} keys a head"
        rows += [
            ("Recall", f"{found.recall:.1%} of {found.facts} facts (the source: {found.reference_recall:.1%})"),
            ("By depth", ", ".join(f"{share:.0%} at {depth}" for depth, share in found.recall_by_depth.items())),
            ("Attention covered", covered),
        ]
    scored = f"{quality.windows} windows of {quality.window} tokens, {settings['mode']}, on {quality.backend}"
    print_table([*rows, ("Scored", scored)])


def _report_tasks(
    bundle: Bundle,
    path: Path,
    modes: dict[str, Sparsity],
    prompts: Prompts,
    backend: str,
    reserve: int,
    speculate: str | None,
    setup: BoardSetup | None,
    of_images: dict[str, Any],
    adapter: str | None,
) -> TaskReport:
    outline = ModelOutline.of_bundle(bundle.manifest)
    if setup:
        check_fit(str(bundle.path), modelled(outline), setup.board, prompts.context, reserve)
    tasks = read_tasks(path, prompts, **of_images)
    adapters = [open_adapter(bundle, adapter)[1]] if adapter else []
    with start(bundle, prompts, Sparsity(), backend, reserve, speculate=speculate, adapters=adapters) as model:
        model.adapter = adapter
        scores = {
            name: score_tasks(model, tasks, mode, name, ConsoleProgress(), **of_images) for name, mode in modes.items()
        }
    if setup is None:
        return TaskReport(model.backend.name, scores, None, {})
    # A later mode finds the last task's prompt cached, which is no merit of its own.
    prefilled = next(iter(scores.values())).mean_answer.prefilled_tokens
    answers = {name: replace(score.mean_answer, prefilled_tokens=prefilled) for name, score in scores.items()}
    forecasts = {name: forecast_answer(outline, setup, modes[name], answer) for name, answer in answers.items()}
    return TaskReport(model.backend.name, scores, setup.board.name, forecasts)
