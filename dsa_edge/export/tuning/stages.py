"""The stages of tuning, in order, and the verdict: on held-out text `dense` must hold, and `adaptive` must gain."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dsa_edge.bundle.manifest import DEFAULT_MODE, Comparison, Provenance, Tuning, default_mode_of
from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import computing
from dsa_edge.export.journal import Journal, discard_journal
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.output import Quantized
from dsa_edge.export.recipe import MAX_TUNING_TOKENS, Recipe
from dsa_edge.export.source.origin import open_source
from dsa_edge.export.sparsity.ladder import Quantiles, head_threshold, measure_rungs, with_checks
from dsa_edge.export.tuning.corpus import CHATS, DRAFTING, TRAINING, Corpus, read_tuning_text
from dsa_edge.export.tuning.draft import DraftTrainer, commonest
from dsa_edge.export.tuning.student import Student, as_teacher
from dsa_edge.export.tuning.trainer import CHANGE_DENSE, TURNS, Schedule, Trainer
from dsa_edge.export.vision.chats import PICTURES, Pictures, write_chats
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

NO_BYPASS = (
    "A model with bypass gates cannot be tuned, since they were fitted to its untuned blocks. "
    "Export it with a recipe that has `bypass: {use: never}`."
)
_SLOW_ON_A_CPU = 200_000  # tokens
_WORTH_COMPILING = 500_000
_LADDER_WINDOWS = 2  # of each kind of text
_MULTIMODAL_SHARE = 0.2  # of the windows, for a vision-language model
_MOST_PICTURES = 256
_FITTING_WINDOWS = 8  # for the head's thresholds and the router
TOLERANCE = 0.003  # of KL, on each kind of text
SHARES_KEPT = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)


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
    """Deletes tuning's journal, which is its own so that it outlasts an export to the same place."""
    discard_journal(output / "tuning")


def tune_model(model: Quantized, recipe: Recipe, request: TuningRequest, progress: Progress) -> Quantized:
    """Returns the tuned model, with a new ladder, a new draft layer, and windows of the text it was tuned on."""
    provenance = model.provenance
    architecture = provenance.architecture.with_draft(recipe.tuning.draft_vocabulary)
    old_draft = provenance.architecture.draft_tensors()
    model = replace(model, tensors={name: array for name, array in model.tensors.items() if name not in old_draft})
    if provenance.bypass:
        raise DsaEdgeError(NO_BYPASS)
    window = min(recipe.calibration.window, architecture.max_context)
    tokenizer = Tokenizer(model.text, provenance.template_tokens)
    schedule = Schedule.of(architecture)
    count = ceil_div(request.tokens or recipe.tuning.tokens or schedule.tokens, window)
    count -= count % schedule.batch_for(count)
    text = read_tuning_text(request.text, tokenizer, window, count) if request.text else None
    corpus = Corpus(tokenizer, provenance.stop_tokens, text, window, recipe.seed)
    for_draft = round(count * schedule.draft_text) if architecture.draft else 0
    shown = int(count * _MULTIMODAL_SHARE) if architecture.vision else 0  # of the windows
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
    judged_rates = 1.0, recipe.tuning.modes[default_mode_of(architecture, tuned=True)].rate
    journal = Journal(request.output / "tuning", inputs, progress, text.key if text else None)
    embeddings = None
    if pictures:
        with computing(SILENT):
            embeddings = pictures.encode(model.tensors, architecture, recipe.seed, progress)
    with computing(SILENT, by_default=False):
        texts = journal.once("text", partial(corpus.windows, teacher, count - shown, progress, for_draft))
        more = texts.pop(DRAFTING)
        mixed = dict(texts)
        if embeddings is not None:
            held = len(texts["prose"])
            write = partial(write_chats, teacher, tokenizer, provenance.stop_tokens, embeddings, (shown + held, window))
            chats = journal.once(PICTURES, lambda: {PICTURES: write(recipe.seed, progress)})[PICTURES]
            together = np.random.default_rng(recipe.seed).permutation(np.concatenate([texts[TRAINING], chats[held:]]))
            mixed |= {TRAINING: together, PICTURES: chats[:held]}
            del write
        trained, student, batch = _train(model, teacher, mixed, embeddings, recipe, journal, progress)
        refuse_harm(trained.comparisons, judged_rates, recipe.kl_limit(request.max_kl))
        student.drop_teacher()
        del teacher
        draft = Tensors()
        quality = None
        if architecture.draft:
            own = np.random.default_rng(recipe.seed).permutation(np.concatenate([texts[TRAINING], more]))
            choices = commonest(own, corpus.users_tokens, architecture.vocabulary, architecture.draft.vocabulary)
            trainer = DraftTrainer(student, architecture, choices, batch, recipe.seed)
            trainer.train(own, progress)
            in_answers = corpus.in_answers(texts[CHATS]) if CHATS in texts else None
            quality = trainer.measure(texts.get(CHATS, texts["prose"]), in_answers)
            progress.note(
                f"On held-out text, {quality.acceptance:.0%} of the draft layer's first tokens are the likeliest, "
                f"and a step gives {quality.tokens_per_step:.2f} tokens."
            )
            draft = trainer.tensors(own)
            del trainer
    del student
    windows = texts.pop(TRAINING)[:_FITTING_WINDOWS]
    scored = np.concatenate([texts[kind][:_LADDER_WINDOWS] for kind in sorted(texts)])
    with computing(SILENT):
        simulation = Simulation(trained.tensors, architecture, progress)
        gates = [(rate, Gate(threshold)) for rate, threshold in trained.thresholds.items()]
        if architecture.gated_head:
            simulation.run(torch.tensor(windows), [gate for _, gate in gates[1:]], "Fitting the head's gate")
            for rate, gate in gates[1:]:
                gate.head_threshold = head_threshold(simulation, gate, recipe.head.rate_at(rate))
        ladder = measure_rungs(simulation, gates, torch.tensor(scored), source)
        if architecture.graded:
            ladder = with_checks(ladder, Quantiles(simulation, torch.tensor(windows)), provenance.ungated)
    record = Tuning(
        tokens=count * window,
        text=text.name if text else None,
        share_kept=trained.share_kept,
        held_out_tokens=scored.size,
        comparisons=trained.comparisons,
        default_rate=trained.default_rate,
        draft_acceptance=quality.acceptance if quality else None,
        tokens_per_step=quality.tokens_per_step if quality else None,
    )
    changes = {"ladder": ladder, "tuning": record, "source": origin, "architecture": architecture}
    return Quantized(provenance.model_copy(update=changes), trained.tensors | draft, model.text, windows)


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
    provenance = model.provenance
    architecture = provenance.architecture
    windows = texts[TRAINING]
    untuned_rate = (provenance.tuning and provenance.tuning.default_rate) or recipe.modes[DEFAULT_MODE].rate
    recipe = recipe.once_tuned()
    # Compiling takes about a minute for each size of layer, and pays only in a long run on a GPU.
    compiled = (
        teacher.head.is_cuda
        and len(set(architecture.neurons)) == 1
        and not (architecture.layer_width or architecture.has_experts)
        and windows.size >= _WORTH_COMPILING
    )
    rates = [1.0 if mode == "dense" else recipe.modes[mode].rate for mode in TURNS]
    student = Student(model.tensors, architecture, teacher, compiled)
    if embeddings is not None:
        student.show(embeddings)
    trainer = Trainer(student, windows, rates, [_first_threshold(provenance, rate) for rate in rates])
    held_out = {kind: texts[kind] for kind in texts if kind != TRAINING}
    judged = recipe.modes[DEFAULT_MODE].rate
    usual = recipe.modes[default_mode_of(architecture, tuned=True)].rate
    verdict = Verdict(trainer, held_out, judged, untuned_rate, usual, progress)
    trainer.train(journal, progress)
    share_kept = verdict.protect_dense()
    ladder = progress.track(sorted({1.0, *recipe.ladder}, reverse=True), "Fitting the ladder")
    thresholds = {rate: trainer.threshold_for(rate) for rate in ladder}
    verdicts = verdict.compare(thresholds), verdict.default_rate(thresholds)
    return _Trained(student.network.tensors(), thresholds, share_kept, *verdicts), student, trainer.batch


def _digest(tensors: Tensors) -> str:
    """Hashes the biases, which are fitted last, and so differ between any two exports that differ."""
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors) if ".bias" in name)).hexdigest()


def _first_threshold(provenance: Provenance, rate: float) -> float:
    """Interpolates a threshold from the ladder that the model came with."""
    rungs = provenance.ladder[::-1]
    return float(np.interp(rate, [rung.rate for rung in rungs], [rung.threshold for rung in rungs]))


def refuse_harm(comparisons: list[Comparison], rates: Collection[float], max_kl: float | None) -> None:
    """Refuses a tuning that made any kind of text worse at one of `rates`, unless its KL is within a stated limit."""
    for found in comparisons:
        if found.rate in rates and not found.after <= max(found.before + TOLERANCE, max_kl or 0):
            where = "dense" if found.rate == 1 else f"the rate {found.rate}"
            raise DsaEdgeError(
                f"Nothing was written, since tuning made {where} worse: on held-out text ({found.text}), its KL went "
                f"from {found.before:.3f} to {found.after:.3f}. Give more --tokens, or use the model untuned. To "
                "accept the loss, run this again with a --max-kl above that. It resumes from the end of the training."
            )


@dataclass
class Verdict:
    """Measures the model before training, when it is made, and again afterwards."""

    trainer: Trainer
    held_out: Tensors
    tuned_rate: float  # this and the next are those of `adaptive`
    untuned_rate: float
    usual_rate: float  # of the tuned default mode
    progress: Progress

    def __post_init__(self) -> None:
        self._starts = {kind: self.trainer.optimizers[kind].values.to("cpu", copy=True) for kind in CHANGE_DENSE}
        self._before = self._kls_by_rate({})

    def protect_dense(self) -> float:
        """Takes back a tenth of the change at a time, while `dense` is worse on any kind of text. Returns the rest.

        The first tenths are cheap: near its best, the gated model's loss is flat.
        """
        kept = 1.0
        for share in SHARES_KEPT:
            for kind, start in self._starts.items():
                values = self.trainer.optimizers[kind].values
                values.lerp_(start.to(values.device), 1 - share / kept)
            kept = share
            if all(kl <= self._before[1.0][kind] + TOLERANCE for kind, kl in self._kls(1.0, 0.0).items()):
                break
        if kept < 1:
            self.progress.note(f"To protect dense, {kept:.0%} of the change to the weights is kept.")
        return kept

    def compare(self, ladder: dict[float, float]) -> list[Comparison]:
        """Compares the KL before and after, by text and rate. Refuses a model that is no better at the tuned rate."""
        after = self._kls_by_rate(ladder)
        rate = self.tuned_rate
        old, new = (sum(kls[rate].values()) / len(self.held_out) for kls in (self._before, after))
        if not new < old:
            raise DsaEdgeError(
                f"Nothing was written, since tuning did not help: on held-out text, the KL at the rate {rate} went "
                f"from {old:.3f} to {new:.3f}. Give more --tokens, or use the model untuned."
            )
        return [
            Comparison(text=kind, rate=at, before=self._before[at][kind], after=kl)
            for at, kls in after.items()
            for kind, kl in kls.items()
        ]

    def default_rate(self, ladder: dict[float, float]) -> float:
        """Finds the lowest rung, from the tuned rate up, where held-out chats are no worse than in the untuned mode."""
        if CHATS not in self.held_out:
            return self.tuned_rate
        chats = self.held_out[CHATS]
        usual = self._before[self.untuned_rate][CHATS]
        rungs = sorted(rate for rate in ladder if rate >= self.tuned_rate)
        enough = (r for r in rungs if r >= self.untuned_rate or self.trainer.kl(chats, ladder[r]) <= usual)
        rate = next(enough)
        if rate > self.tuned_rate:
            self.progress.note(
                f"The mode adaptive gets the rate {rate}: at {self.tuned_rate}, held-out chats are further from the "
                f"source than they were at {self.untuned_rate}. --rate {self.tuned_rate} takes that trade."
            )
        return rate

    def _kls_by_rate(self, ladder: dict[float, float]) -> dict[float, dict[str, float]]:
        rates = dict.fromkeys((1.0, self.usual_rate, self.untuned_rate, self.tuned_rate))
        return {rate: self._kls(rate, ladder.get(rate) or self.trainer.threshold_for(rate)) for rate in rates}

    def _kls(self, rate: float, threshold: float) -> dict[str, float]:
        kinds = self.progress.track(sorted(self.held_out), f"Scoring the rate {rate}")
        return {kind: self.trainer.kl(self.held_out[kind], threshold) for kind in kinds}
