"""The stages of tuning, in order: from a quantized model to a tuned one with a new ladder."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dsa_edge.bundle.manifest import DEFAULT_MODE, TUNED_DEFAULT_MODE, Comparison, HeadSettings, Provenance, Tuning
from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import computing
from dsa_edge.export.journal import Journal, discard_journal
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.quantized import Quantized
from dsa_edge.export.recipe import MAX_TUNING_TOKENS, Recipe
from dsa_edge.export.source.origin import open_source
from dsa_edge.export.sparsity.formats import head_threshold
from dsa_edge.export.sparsity.ladder import measure_rungs
from dsa_edge.export.tuning.corpus import CHATS, DRAFTING, TRAINING, Corpus, read_tuning_text
from dsa_edge.export.tuning.draft import DraftTrainer, commonest
from dsa_edge.export.tuning.student import Student, as_teacher
from dsa_edge.export.tuning.trainer import TURNS, Schedule, Trainer
from dsa_edge.export.tuning.verdict import Verdict, refuse_harm
from dsa_edge.export.vision.chats import PICTURES, encode_pictures, write_chats
from dsa_edge.export.vision.pictures import Pictures
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

NO_BYPASS = (
    "A model with bypass gates cannot be tuned, since they were fitted to its untuned blocks. "
    "Export it with a recipe that has `bypass: {use: never}`."
)
_SLOW_ON_A_CPU, _WORTH_COMPILING = 200_000, 500_000  # tokens
_LADDER_WINDOWS = 2  # of each kind of text
_PICTURED_SHARE, _MOST_PICTURES = 0.2, 256  # of the windows, for a vision-language model
_FITTING_WINDOWS = 8  # for the head's thresholds and the router


@dataclass(frozen=True)
class TuningRequest:
    output: Path
    text: Path | None = None
    tokens: int | None = None  # None is the recipe's
    reference: str | None = None  # the source checkpoint, if it has moved
    images: Path | None = None  # a folder, for a vision-language model
    max_kl: float | None = None  # None is the recipe's

    def __post_init__(self) -> None:
        if self.tokens is not None and not 1 <= self.tokens <= MAX_TUNING_TOKENS:
            raise DsaEdgeError(f"--tokens {self.tokens} is out of range. Choose from 1 to {MAX_TUNING_TOKENS:,}.")


def discard_tuning(output: Path) -> None:
    """Tuning has a journal of its own, so that it outlasts an export to the same place."""
    discard_journal(output / "tuning")


def tune_model(model: Quantized, recipe: Recipe, request: TuningRequest, progress: Progress) -> Quantized:
    """The result has tuned tensors, a new ladder, a new draft layer, and windows of the text that it was tuned on."""
    facts, architecture = model.provenance, model.provenance.architecture.with_draft(recipe.tuning.draft_vocabulary)
    old_draft = facts.architecture.draft_tensors()
    model = replace(model, tensors={name: array for name, array in model.tensors.items() if name not in old_draft})
    if facts.bypass:
        raise DsaEdgeError(NO_BYPASS)
    window = min(recipe.calibration.window, architecture.max_context)
    tokenizer = Tokenizer(model.text, facts.template_tokens)
    schedule = Schedule.of(architecture)
    count = ceil_div(request.tokens or recipe.tuning.tokens or schedule.tokens, window)
    count -= count % schedule.batch_for(count)
    text = read_tuning_text(request.text, tokenizer, window, count) if request.text else None
    corpus = Corpus(tokenizer, facts.stop_tokens, text, window, recipe.seed)
    for_draft = round(count * schedule.draft_text) if architecture.draft else 0
    shown = int(count * _PICTURED_SHARE) if architecture.vision else 0  # of the windows
    pictures = Pictures.for_model(architecture, request.images, min(shown + 1, _MOST_PICTURES), progress)
    if not torch.cuda.is_available() and count * window > _SLOW_ON_A_CPU:
        progress.note(f"Without a GPU, {count * window:,} tokens take hours or days. Consider a smaller --tokens.")
    with computing(progress):
        origin, source = open_source(model, request.reference, request.text, progress)
        teacher = as_teacher(source)
    inputs = (
        origin.sha256,
        _digest(model.tensors),
        recipe.model_dump(exclude={"max_kl"}),  # so that a refused run resumes under a higher limit
        text and text.sha256,
        count,
        pictures and pictures.sha256,
    )
    judged_rates = 1.0, recipe.tuning.modes[TUNED_DEFAULT_MODE].rate
    journal = Journal(request.output / "tuning", inputs, progress, text.key if text else None)
    embeddings = None
    if pictures:
        with computing(SILENT):
            embeddings = encode_pictures(pictures, model.tensors, architecture, recipe.seed, progress)
    with computing(SILENT, by_default=False):
        texts = journal.once("text", partial(corpus.windows, teacher, count - shown, progress, for_draft))
        more, mixed = texts.pop(DRAFTING), dict(texts)
        if embeddings is not None:
            held = len(texts["prose"])
            write = partial(write_chats, teacher, tokenizer, facts.stop_tokens, embeddings, (shown + held, window))
            chats = journal.once(PICTURES, lambda: {PICTURES: write(recipe.seed, progress)})[PICTURES]
            together = np.random.default_rng(recipe.seed).permutation(np.concatenate([texts[TRAINING], chats[held:]]))
            mixed |= {TRAINING: together, PICTURES: chats[:held]}
            del write
        trained, student, batch = _train(model, teacher, mixed, embeddings, recipe, journal, progress)
        refuse_harm(trained.comparisons, judged_rates, recipe.kl_limit(request.max_kl))
        student.drop_teacher()
        del teacher
        draft, acceptance = Tensors(), None
        if architecture.draft:
            own = np.random.default_rng(recipe.seed).permutation(np.concatenate([texts[TRAINING], more]))
            choices = commonest(own, corpus.users_tokens, architecture.vocabulary, architecture.draft.vocabulary)
            trainer = DraftTrainer(student, architecture, trained.tensors, choices, batch, recipe.seed)
            draft, acceptance = _train_draft(trainer, own, texts.get(CHATS, texts["prose"]), progress)
            del trainer
    del student
    windows = texts.pop(TRAINING)[:_FITTING_WINDOWS]
    scored = np.concatenate([texts[kind][:_LADDER_WINDOWS] for kind in sorted(texts)])
    with computing(SILENT):
        simulation = Simulation(trained.tensors, architecture, progress)
        heads = (
            _head_thresholds(simulation, trained.thresholds, windows, recipe.head) if architecture.gated_head else {}
        )
        ladder = measure_rungs(simulation, trained.thresholds, torch.tensor(scored), source, progress, heads)
    record = Tuning(
        tokens=count * window,
        text=text.name if text else None,
        share_kept=trained.share_kept,
        held_out_tokens=scored.size,
        comparisons=trained.comparisons,
        default_rate=trained.default_rate,
        draft_acceptance=acceptance,
    )
    changes = {"ladder": ladder, "tuning": record, "source": origin, "architecture": architecture}
    return Quantized(facts.model_copy(update=changes), trained.tensors | draft, model.text, windows)


class _Trained(NamedTuple):
    tensors: Tensors
    thresholds: dict[float, float]  # by rate, from 1 downwards
    share_kept: float
    comparisons: list[Comparison]
    default_rate: float


def _train(
    model: Quantized,
    teacher: Network,
    texts: Tensors,
    embeddings: Array | None,
    recipe: Recipe,
    journal: Journal,
    progress: Progress,
) -> tuple[_Trained, Student, int]:
    """Returns the tuned model too, with the number of windows that it takes at once."""
    facts, architecture, windows = model.provenance, model.provenance.architecture, texts[TRAINING]
    untuned_rate = (facts.tuning and facts.tuning.default_rate) or recipe.modes[DEFAULT_MODE].rate
    recipe = recipe.once_tuned()
    # Compiling takes about a minute for each size of layer, and pays only in a long run on a GPU.
    compiled = teacher.head.is_cuda and len(set(architecture.neurons)) == 1 and windows.size >= _WORTH_COMPILING
    rates = [1.0 if mode == "dense" else recipe.modes[mode].rate for mode in TURNS]
    student = Student(model.tensors, architecture, teacher, compiled)
    if embeddings is not None:
        student.show(embeddings)
    trainer = Trainer(student, windows, rates, [_guess(facts, rate) for rate in rates])
    held_out, judged = {kind: texts[kind] for kind in texts if kind != TRAINING}, recipe.modes[DEFAULT_MODE].rate
    verdict = Verdict(trainer, held_out, judged, untuned_rate, recipe.modes[TUNED_DEFAULT_MODE].rate, progress)
    trainer.train(journal, progress)
    share_kept = verdict.protect_dense()
    ladder = progress.track(sorted({1.0, *recipe.ladder}, reverse=True), "Fitting the ladder")
    thresholds = {rate: trainer.threshold_for(rate) for rate in ladder}
    verdicts = verdict.compare(thresholds), verdict.default_rate(thresholds)
    return _Trained(student.network.tensors(), thresholds, share_kept, *verdicts), student, trainer.batch


def _train_draft(trainer: DraftTrainer, windows: Array, held_out: Array, progress: Progress) -> tuple[Tensors, float]:
    trainer.train(windows, progress)
    acceptance = trainer.acceptance(held_out)
    progress.note(f"On held-out text, the draft layer guesses the likeliest next token {acceptance:.0%} of the time.")
    return trainer.tensors(windows), acceptance


def _head_thresholds(
    model: Simulation, thresholds: dict[float, float], windows: Array, head: HeadSettings
) -> dict[float, float]:
    runs = {rate: Gate(threshold) for rate, threshold in thresholds.items() if rate < 1}
    model.run(torch.tensor(windows), list(runs.values()), "Fitting the head's gate")
    return {rate: head_threshold(model, run, head.rate_at(rate)) for rate, run in runs.items()}


def _digest(tensors: Tensors) -> str:
    """The biases are fitted last, so they differ between any two exports that differ."""
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors) if ".bias" in name)).hexdigest()


def _guess(facts: Provenance, rate: float) -> float:
    """A threshold from the ladder that the model came with."""
    rungs = facts.ladder[::-1]
    return float(np.interp(rate, [rung.rate for rung in rungs], [rung.threshold for rung in rungs]))
