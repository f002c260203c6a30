"""Measures tuning, and the quality of bundles. Any but a tiny bundle needs a CUDA GPU.

Each result is one line of JSON. The scoring is that of `dsa-edge eval`, with the source in FP32 on the GPU.
"""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import torch

from dsa_edge.backends.memory import DEFAULT_RESERVE
from dsa_edge.backends.running import advance, prefill
from dsa_edge.backends.select import open_backend, open_on_bundle
from dsa_edge.bundle.manifest import MODES, Source
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import ConsoleProgress
from dsa_edge.cli.options import PATH
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.quality import DEFAULT_WINDOW, score_windows, text_windows
from dsa_edge.evaluate.reference import Reference
from dsa_edge.evaluate.shapes import as_exported, random_tensors, transformer, with_default_draft
from dsa_edge.evaluate.tasks import read_tasks, score_tasks
from dsa_edge.export import pipeline
from dsa_edge.export.device import computing
from dsa_edge.export.journal import Journal
from dsa_edge.export.model.block import BlockModule
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Layer, Network, OnDemand
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.tuning.corpus import Continuation, Corpus, write
from dsa_edge.export.tuning.draft import DraftTrainer
from dsa_edge.export.tuning.student import Student, as_teacher
from dsa_edge.export.tuning.trainer import Trainer
from dsa_edge.ops.step import CHECK_CHANCES, Span, Sparsity
from dsa_edge.progress import SILENT
from dsa_edge.runtime.model import start
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.runtime.tokenizer import Tokenizer

TASKS = Path(__file__).with_name("tasks.jsonl")
CHATS = 64
CHAT_SEED = 1001  # unlike the recipe's, which tuning uses
LLAMA_3B = transformer(3072, (24, 8, 128), [8192] * 28, 128256)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Figures = dict[str, Any]


class RememberingReference(Reference):
    """A reference that keeps its hidden states, since many settings are scored on the same windows."""

    def __init__(self, source: Source, architecture: Architecture) -> None:
        super().__init__(source, architecture)
        self.use_gpu(DEFAULT_WINDOW)
        self._remembered = cache(super().hidden)

    def hidden(self, tokens: Sequence[int]) -> Array:
        return self._remembered(tuple(tokens))


def score_setting(path: Path, source: Reference, text: Path, setting: str) -> Figures:
    """Scores a bundle in a mode or at a rate. "/fp16" or "/int8" after either names a type of cache.

    "/check" after a mode scores the rows that verify a draft.
    """
    name, _, cache_name = setting.partition("/")
    if cache_name == "check":
        return score_checks(path, source, text, name)
    bundle = open_bundle(path, cache_name or None)
    manifest = bundle.manifest
    windows = text_windows(bundle, text)
    sparsity = manifest.sparsity(name) if name in MODES else manifest.sparsity(rate=float(name))
    with closing(open_on_bundle("auto", bundle, windows.shape[1])) as backend:
        found = score_windows(backend, source, windows, sparsity)
    counted = {"asked_rate": sparsity.rate, "rate": found.activation_rate, "head_rate": found.head_rate}
    read = manifest.architecture.weight_bytes_read(found.activation_rate, found.head_rate)
    measured = {"kl": found.kl, "top1": found.top1, "perplexity": found.perplexity, "weight_bytes": read}
    ran = {"cache": manifest.architecture.cache_type, "backend": found.backend, "windows": found.windows}
    return {"bundle": path.name, "text": text.name, "setting": setting, **counted, **measured, **ran}


def score_checks(path: Path, source: Reference, text: Path, mode: str) -> Figures:
    """Scores successive tokens in steps that share a choice of planes, as a draft's do. Each counts by its chance."""
    bundle = open_bundle(path)
    windows = text_windows(bundle, text)
    sparsity = bundle.manifest.sparsity(mode).for_draft(CHECK_CHANCES)
    size = len(CHECK_CHANCES)
    by_row = [Divergence() for _ in CHECK_CHANCES]
    rates = []
    with closing(open_on_bundle("auto", bundle, windows.shape[1])) as backend:
        for window in windows:
            inputs = window[:-1].tolist()
            first = len(inputs) % size or size
            advance(backend, Span(inputs[:first], 0))
            starts = range(first, len(inputs), size)
            steps = [advance(backend, Span(inputs[at : at + size], at, sparsity, logits=range(size))) for at in starts]
            rates += [step.rates[0] for step in steps]
            for row, total in enumerate(by_row):
                expected = source.logits(source.hidden(inputs)[first + row :: size])
                total.add(expected, np.array([step.logits[row] for step in steps]), window[1 + first + row :: size])
    kls = [total.kl for total in by_row]
    rate = float(np.mean(rates))
    measured = {"kl": float(np.average(kls, weights=CHECK_CHANCES)), "kl_by_row": kls}
    read = {
        "asked_rate": sparsity.rate,
        "rate": rate,
        "weight_bytes": bundle.graph.architecture.weight_bytes_read(rate),
    }
    return {"bundle": path.name, "text": text.name, "setting": f"{mode}/check", **read, **measured}


def score_after_prefill(bundle: Bundle, source: Reference, text: Path, in_int8: bool) -> float:
    """Returns the KL of each window's second half in `dense`, after its first half as a prompt."""
    graph = bundle.graph
    graph = graph if in_int8 else replace(graph, architecture=graph.architecture.with_int8_prefill(()))
    windows = text_windows(bundle, text)
    total = Divergence()
    with closing(open_backend("auto", graph, windows.shape[1])) as backend:
        for window in windows:
            inputs = window[:-1].tolist()
            half = len(window) // 2
            prefill(backend, inputs[:half])
            found = advance(backend, Span(inputs[half:], half, logits=range(len(inputs) - half))).logits
            total.add(source.logits(source.hidden(inputs)[half:]), found, window[half + 1 :])
    return total.kl


def score_modes(bundle: Bundle, modes: Iterable[str]) -> Iterator[Figures]:
    prompts = Prompts(bundle, None)
    tasks = read_tasks(TASKS, prompts)
    with start(bundle, prompts, Sparsity(), "auto", DEFAULT_RESERVE, speculate="off") as model:
        for mode in modes:
            score = score_tasks(model, tasks, bundle.manifest.sparsity(mode), mode)
            counts = {"correct": score.correct, "tasks": score.total, "rate": score.activation_rate}
            yield {"bundle": bundle.path.name, "mode": mode, **counts, "missed": [miss.id for miss in score.misses]}


def report(figures: Figures) -> None:
    click.echo(json.dumps(figures))


def peak_memory() -> Figures:
    sizes = {"allocated_gb": torch.cuda.max_memory_allocated, "reserved_gb": torch.cuda.max_memory_reserved}
    return {name: size() / 1e9 for name, size in sizes.items()} if DEVICE == "cuda" else {}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model")
@click.option("-o", "--output", type=PATH, required=True, help="A .jsonl file.")
@click.option("--length", default=512)
def chats(model: str, output: Path, length: int) -> None:
    """Have the source write conversations, from another seed than tuning's."""
    with computing(SILENT):
        checkpoint = open_checkpoint(model)
        teacher = as_teacher(checkpoint.load())
    tokenizer = Tokenizer(checkpoint.text, checkpoint.template_tokens)
    corpus = Corpus(tokenizer, checkpoint.stop_tokens, None, length, CHAT_SEED)
    written = [corpus.conversation() for _ in range(CHATS)]
    write(teacher, written, length, CHAT_SEED, SILENT)
    with output.open("w", encoding="utf-8") as file:
        for chat in written:
            texts = ["".join(tokenizer.decode_stream(turn)) for turn in chat.turns]
            messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
            print(json.dumps({"messages": messages}), file=file)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("-o", "--output", type=PATH, required=True)
@click.option("--text", type=PATH)
@click.option("--tokens", type=int)
def tune(bundle: Path, output: Path, text: Path | None, tokens: int | None) -> None:
    """Run `dsa-edge tune`, and report its time and its peak of GPU memory."""
    started = time.monotonic()
    manifest = pipeline.tune(bundle, output, text, tokens, progress=ConsoleProgress())
    report({"seconds": time.monotonic() - started, **peak_memory(), **manifest.model_dump(include={"tuning", "modes"})})


@main.command()
@click.argument("bundles", type=PATH, nargs=-1, required=True)
@click.option("--text", "texts", type=PATH, multiple=True, required=True)
@click.option("--setting", "settings", multiple=True, default=MODES, help="A mode or a rate, as in dense/fp16.")
def quality(bundles: Sequence[Path], texts: Sequence[Path], settings: Sequence[str]) -> None:
    """Report the KL, rates and bytes of each setting, on each text. The bundles must have one source."""
    manifest = open_bundle(bundles[0]).manifest
    source = RememberingReference(manifest.source, manifest.architecture)
    for bundle in bundles:
        for text in texts:
            for setting in settings:
                report(score_setting(bundle, source, text, setting))


@main.command()
@click.argument("path", type=PATH)
@click.option("--text", type=PATH, required=True)
def prompts(path: Path, text: Path) -> None:
    """Report what a prompt's products in INT8 add to the KL of the tokens after it. Only a GPU takes them."""
    bundle = open_bundle(path)
    architecture = bundle.manifest.architecture
    source = RememberingReference(bundle.manifest.source, architecture)
    kls = {f"kl_{name}": score_after_prefill(bundle, source, text, name == "int8") for name in ("fp16", "int8")}
    report({"bundle": path.name, "int8_share": architecture.int8_share, **kls})


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--mode", "modes", multiple=True, default=MODES)
def tasks(bundle: Path, modes: Sequence[str]) -> None:
    """Count the right answers to the model-labelled tasks in tasks.jsonl."""
    for figures in score_modes(open_bundle(bundle), modes):
        report(figures)


@main.command()
@click.option("--limit-gb", default=22.0, help="For torch. A card of 24 GB also holds the CUDA context.")
def memory(limit_gb: float) -> None:
    """Report the peak memory of a few steps of each stage of tuning, on random weights in Llama 3.2 3B's shape."""
    limit = int(limit_gb * 1e9)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    torch.cuda.mem_get_info = lambda: (limit - torch.cuda.memory_reserved(), limit)  # tuning sizes its batches by this
    architecture = as_exported("llama-3.2-1b").with_options(hidden=LLAMA_3B.hidden, blocks=LLAMA_3B.blocks)
    architecture = with_default_draft(architecture.with_options(format=architecture.head_format))
    tensors = random_tensors(architecture)
    with computing(SILENT):
        teacher = as_teacher(_unpacked(PackedNetwork(tensors, architecture)))
    with computing(SILENT, by_default=False), TemporaryDirectory() as folder:
        samples = [Continuation([1], list, ()) for _ in range(384)]
        windows = write(teacher, samples, 256, 0, SILENT).view(-1, 512).repeat(6, 1).numpy()
        student = Student(tensors, architecture, teacher, compiled=True)
        trainer = Trainer(student, windows, [1, 0.61], [0, 0.5])
        trainer.steps = 3
        trainer.train(Journal(Path(folder), None, SILENT), SILENT)
        batch = trainer.batch
        student.drop_teacher()
        del trainer, teacher
        draft = DraftTrainer(student, architecture, tensors["draft.head.choices"], batch, 0)
        draft.train(windows[:224], SILENT)
        draft.tensors(windows)
    report({"windows_in_a_step": batch, **peak_memory()})


def _unpacked(packed: PackedNetwork) -> Network:
    def unpacked(module: BlockModule) -> BlockModule:
        return module.replace(linears={name: Linear(one.weight.contiguous()) for name, one in module.linears.items()})

    layers = OnDemand(len(packed.layers), lambda index: Layer(map(unpacked, packed.layers[index].blocks)))
    return Network(packed.architecture, packed.embedding, layers, packed.norm, packed.head)


if __name__ == "__main__":
    main()
