"""The stages of `quantize`, `export` and `tune`, in order."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.manifest import Manifest, Provenance, Source
from dsa_edge.bundle.profiles import profile_names
from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.compression.compress import compress
from dsa_edge.export.compression.prune import choose_neurons
from dsa_edge.export.compression.sensitivity import measure_sensitivity
from dsa_edge.export.device import computing, generator, to_numpy
from dsa_edge.export.journal import Journal
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.needs import note_space, note_time
from dsa_edge.export.output import check_room, finish_bundle, writing
from dsa_edge.export.preview import groups_to_keep, preview
from dsa_edge.export.quantized import QUANTIZED, Quantized
from dsa_edge.export.recipe import Recipe, load_recipe
from dsa_edge.export.source.calibration import CalibrationSet, CalibrationText
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.source.ranges import within_fp16
from dsa_edge.export.sparsity.block_gates import distil_gates
from dsa_edge.export.sparsity.bypass import Trial, check_blocks, level_gates
from dsa_edge.export.sparsity.cliffs import NEVER_SKIPPED, find_cliffs
from dsa_edge.export.sparsity.formats import choose_cache, fit_head, head_threshold
from dsa_edge.export.sparsity.ladder import Quantiles, fit_thresholds, measure_rungs
from dsa_edge.export.sparsity.modes import pick_modes
from dsa_edge.export.tuning.stages import NO_BYPASS, TuningRequest, discard_tuning, tune_model
from dsa_edge.export.vision.chats import embedded_chats
from dsa_edge.export.vision.pictures import Pictures
from dsa_edge.files import DEFAULT_RECIPE
from dsa_edge.ops.limits import why_no_kernels
from dsa_edge.ops.mapping import in_memory
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_FORMATS = ("scales", "cache", "max_cache_kl", "head")
_SETTLED_BY_QUANTIZE = ("seed", "keep", "recovery_steps", "calibration", "pictures", "ladder", *_FORMATS)


def quantize(
    model: str,
    output: Path,
    recipe: str | None = None,
    calibration: Path | None = None,
    keep: float | None = None,
    progress: Progress = SILENT,
    max_kl: float | None = None,
    base: str | None = None,
    images: Path | None = None,
) -> Provenance:
    """Do the slow stages, and save what `export` needs to finish without the checkpoint."""
    settings = load_recipe(recipe or DEFAULT_RECIPE, keep)
    with writing(output, QUANTIZED, max_kl) as folder, computing(progress):
        quantized = _quantize(model, base, settings, calibration, images, output, folder, progress)
        pick_modes(settings, quantized.provenance.rungs, max_kl, progress)
        quantized.save(folder)
    return quantized.provenance


def export(
    model: str,
    output: Path,
    recipe: str | None = None,
    calibration: Path | None = None,
    keep: float | None = None,
    progress: Progress = SILENT,
    max_kl: float | None = None,
    tune: bool = False,
    tokens: int | None = None,
    base: str | None = None,
    images: Path | None = None,
) -> Manifest:
    """Make a bundle from a checkpoint, a LoRA adapter, or the folder that `quantize` wrote.

    `tokens` are those to `tune` on. `base` replaces the base that an adapter names. `images` is a folder of
    pictures like those that a vision-language model will see.
    """
    settings, request = (
        load_recipe(recipe or DEFAULT_RECIPE, keep),
        TuningRequest(output, calibration, tokens, images=images),
    )
    if tune and settings.bypass.use != "never":
        raise DsaEdgeError(NO_BYPASS)
    with writing(output, BUNDLE, max_kl) as folder:
        with computing(progress):
            if (Path(model) / QUANTIZED.index).exists():
                if base:
                    raise _needs_no_base(model)
                quantized = Quantized.load(Path(model))
                if recipe is None:
                    settings = Recipe.model_validate(quantized.provenance.recipe | ({"keep": keep} if keep else {}))
                settings = _with_older_formats(model, quantized.provenance, settings, progress)
                _check_settled(model, quantized.provenance, settings, calibration, None if tune else images)
                _note_kernel_limits(quantized.provenance.architecture, progress)
            else:
                quantized = _quantize(model, base, settings, calibration, images, output, folder, progress)
        if tune:
            quantized = tune_model(quantized, settings, request, progress)
        with computing(SILENT):
            manifest = finish_bundle(quantized, settings, folder, max_kl, progress)
    if tune:
        discard_tuning(output)
    return manifest


def tune(
    bundle: Path,
    output: Path,
    text: Path | None = None,
    tokens: int | None = None,
    reference: str | None = None,
    progress: Progress = SILENT,
    max_kl: float | None = None,
    images: Path | None = None,
) -> Manifest:
    """Make a tuned bundle of a bundle. `output` may be the same folder."""
    opened = open_bundle(bundle)
    if names := profile_names(opened.path):
        progress.note(f"A profile fits one set of weights. Add these to the tuned bundle again: {', '.join(names)}.")
    provenance = Provenance(**{name: getattr(opened.manifest, name) for name in Provenance.model_fields})
    tensors = {name: in_memory(array) for name, array in opened.graph.weights.items()}
    settings = Recipe.model_validate(provenance.recipe)
    with writing(output, BUNDLE, max_kl) as folder:
        untuned = Quantized(provenance, tensors, np.zeros((0, 0), np.int64), opened.text)
        tuned = tune_model(untuned, settings, TuningRequest(output, text, tokens, reference, images), progress)
        with computing(SILENT):
            manifest = finish_bundle(tuned, settings, folder, max_kl, progress)
    discard_tuning(output)
    return manifest


def _quantize(
    model: str,
    base: str | None,
    recipe: Recipe,
    calibration: Path | None,
    images: Path | None,
    output: Path,
    folder: Path,
    progress: Progress,
) -> Quantized:
    text = CalibrationText.read(calibration)
    checkpoint = open_checkpoint(model, progress, base=Source(model=base, revision=None) if base else None)
    if base and (checkpoint.source.base or checkpoint.source).model == checkpoint.source.model:
        raise _needs_no_base(model)
    _note_kernel_limits(checkpoint.architecture, progress)
    groups = groups_to_keep(checkpoint.architecture, recipe.keep)
    check_blocks(recipe.bypass, checkpoint.architecture, max(recipe.ladder))
    planned = preview(checkpoint.architecture, recipe).shape
    check_room(folder, planned)
    tokenizer = Tokenizer(checkpoint.text, checkpoint.template_tokens)
    data = CalibrationSet(text, tokenizer, recipe.calibration, checkpoint.architecture.max_context)
    pictures = Pictures.for_model(checkpoint.architecture, images, recipe.pictures, progress)
    record = data.record.model_copy(update={"images_sha256": pictures.sha256 if pictures else None})
    form, sampling = planned.weight_format, data.sampling_plan(checkpoint.architecture)
    note_space(checkpoint.architecture, planned, recipe, sampling, progress)
    network = checkpoint.load(progress)
    note_time(network, data.held_out[0], recipe, sampling, progress)
    network = within_fp16(network, data.held_out[0])
    settled = [getattr(recipe, key) for key in _SETTLED_BY_QUANTIZE]
    journal = Journal(output, (checkpoint.fingerprint(), settled, text.sha256, record.images_sha256), progress)

    def calibrate() -> Tensors:
        random = generator(recipe.seed)
        windows = data.fitting_windows(network, random, progress)
        scores = measure_sensitivity(network, windows[: recipe.calibration.gradient_windows], random, progress)
        return {"windows": to_numpy(windows), **scores}

    scores = journal.once("calibration", calibrate)
    windows, neurons = torch.tensor(scores["windows"]), choose_neurons(scores, network.shape.layers, groups)
    encoder, pictured = checkpoint.vision_tensors(), list[Tensor]()

    if pictures:
        stops = checkpoint.stop_tokens
        show = partial(embedded_chats, network, encoder, pictures, tokenizer, stops, recipe.seed, progress)
        pictured += torch.tensor(journal.once("pictures", show)["embedded"]).split(1)
    shape, tensors = compress(
        network, windows, scores, neurons, recipe.recovery_steps, journal, progress, form, pictured
    )
    tensors |= encoder

    simulation, rates = Simulation(tensors, shape, progress), sorted(set(recipe.ladder), reverse=True)
    quantiles = Quantiles(simulation, windows)
    # A cliff shows only at low rates, so the probe is at the lowest but one.
    ungated = find_cliffs(simulation, windows, quantiles.thresholds(rates[-2:])[0])
    for name in ungated:
        progress.note(f"{name} breaks when it is gated, so it never will be.")
        tensors[f"{name}.saliency"] = np.full_like(tensors[f"{name}.saliency"], NEVER_SKIPPED)
    thresholds = dict(zip(rates, fit_thresholds(simulation, quantiles, rates, ungated), strict=True))
    shape = choose_cache(simulation, windows, recipe, progress)
    del simulation  # it holds the tables in FP32
    shape, tensors = fit_head(tensors, shape, quantiles.hidden[0][0], recipe.head)
    simulation = Simulation(tensors, shape, progress)
    heads = {rate: head_threshold(simulation, quantiles, recipe.head.rate_at(rate)) for rate in rates}
    ladder = measure_rungs(simulation, {1.0: 0.0, **thresholds}, data.held_out, network, progress, heads)
    bypass = None
    if recipe.bypass.use != "never":
        gates, costs = distil_gates(
            tensors, shape, windows, len(quantiles.windows), recipe.bypass.steps, generator(recipe.seed), progress
        )
        gated = Simulation(tensors | gates, shape.model_copy(update={"bypass": True}), progress)
        trial = Trial(gated, quantiles, ungated, ladder, level_gates(gated, windows, costs))
        bypass = trial.judge(recipe.bypass, data.held_out, network, progress)
        if bypass:
            shape, tensors = gated.shape, gated.tensors
    provenance = Provenance(
        source=checkpoint.source,
        architecture=shape,
        recipe=recipe.model_dump(),
        calibration=record,
        stop_tokens=checkpoint.stop_tokens,
        template_tokens=checkpoint.template_tokens,
        sampling=checkpoint.sampling,
        ungated=ungated,
        ladder=ladder,
        bypass=bypass,
    )
    return Quantized(provenance, tensors, scores["windows"], checkpoint.text)


def _needs_no_base(model: str) -> DsaEdgeError:
    return DsaEdgeError(f"--base is for a LoRA adapter alone, and {model} holds a whole model. Drop the option.")


def _with_older_formats(model: str, done: Provenance, recipe: Recipe, progress: Progress) -> Recipe:
    """A folder from before a format's key existed has the format of that time, whatever today's default is."""
    then = Recipe.model_validate(done.recipe)
    older = {key: getattr(then, key) for key in _FORMATS if key not in done.recipe}
    if any(getattr(recipe, key) != value for key, value in older.items()):
        progress.note(f"{model} is from an earlier release, so the bundle keeps that release's formats.")
    return recipe.model_copy(update=older)


def _check_settled(
    model: str, done: Provenance, recipe: Recipe, calibration: Path | None, images: Path | None = None
) -> None:
    """An option that comes too late to take effect is refused, unless it repeats what was done."""
    asked, then = recipe.model_dump(), Recipe.model_validate(done.recipe).model_dump()
    conflicts = [f"{key} {then[key]}" for key in (*_SETTLED_BY_QUANTIZE, "bypass") if asked[key] != then[key]]
    if calibration and CalibrationText.read(calibration).sha256 != done.calibration.sha256:
        conflicts.append(f"the calibration text {done.calibration.name}")
    pictures = Pictures.for_model(done.architecture, images, recipe.pictures, SILENT) if images else None
    if pictures and pictures.sha256 != done.calibration.images_sha256:
        conflicts.append("other images")
    if conflicts:
        raise DsaEdgeError(
            f"{model} was already quantized with {' and '.join(conflicts)}. "
            "Drop the option that differs, or start again from the checkpoint."
        )


def _note_kernel_limits(shape: Architecture, progress: Progress) -> None:
    if reason := why_no_kernels(shape.heads, shape.kv_heads, shape.head_size):
        progress.note(
            f"Warning: this bundle will not run on the cuda or tensorrt back end, only with --backend onnxruntime. "
            f"{reason}"
        )
