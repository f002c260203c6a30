"""The stages of `quantize`, `export` and `tune`, in order."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.adapters import ADAPTERS
from dsa_edge.bundle.manifest import Manifest, Provenance, Source
from dsa_edge.bundle.profiles import carry_profiles
from dsa_edge.bundle.store import BUNDLE, PROFILES_FOLDER, Bundle, open_bundle
from dsa_edge.checkpoint_weights import weights_digest
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, ceil_div
from dsa_edge.description.weights import MIN_BITS
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.windows import UserText, spread_windows
from dsa_edge.export.compression.compress import compress
from dsa_edge.export.compression.importance import measure_sensitivity
from dsa_edge.export.compression.int8_prefill import choose_int8_prefill, with_int8_encoder
from dsa_edge.export.device import computing, generator, to_numpy
from dsa_edge.export.journal import Journal
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.needs import check_tuning_fits, note_space, note_time
from dsa_edge.export.output import QUANTIZED, Quantized, check_room, finish_bundle, make_router, writing
from dsa_edge.export.preview import groups_to_keep, preview
from dsa_edge.export.recipe import Recipe, load_recipe, pick_modes
from dsa_edge.export.source.assembly import within_fp16
from dsa_edge.export.source.calibration import CalibrationSet, can_sample, read_calibration
from dsa_edge.export.source.checkpoint import Checkpoint, open_checkpoint
from dsa_edge.export.source.origin import open_source
from dsa_edge.export.source.parity import check_parity
from dsa_edge.export.sparsity.bypass import Trial, check_blocks, distil_gates
from dsa_edge.export.sparsity.ladder import (
    NEVER_SKIPPED,
    Quantiles,
    choose_cache,
    find_cliffs,
    fit_head,
    fit_thresholds,
    head_threshold,
    measure_rungs,
    with_checks,
)
from dsa_edge.export.tuning.stages import NO_BYPASS, TuningRequest, discard_tuning, tune_model
from dsa_edge.export.vision.chats import Pictures, embedded_chats
from dsa_edge.files import DEFAULT_RECIPE
from dsa_edge.ops.mapping import in_memory
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_FORMATS = ("bits", "scales", "cache", "max_cache_kl", "max_prefill_kl", "head")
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
    bits: float | None = None,
) -> Provenance:
    """Does the slow stages, and saves what `export` needs to finish without the checkpoint."""
    output = output.expanduser().resolve()
    load_recipe(recipe or DEFAULT_RECIPE, keep, bits)  # which refuses a bad one before any download
    with writing(output, QUANTIZED, max_kl) as folder, computing(progress):
        checkpoint = _open(model, base, progress)
        settings = load_recipe(recipe or DEFAULT_RECIPE, keep, bits, experts=checkpoint.architecture.has_experts)
        quantized = _quantize(checkpoint, settings, calibration, images, output, folder, progress)
        pick_modes(settings, quantized.provenance.rungs, max_kl, progress)
        replace(quantized, router=make_router(quantized, settings, progress)).save(folder)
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
    bits: float | None = None,
) -> Manifest:
    """Makes a bundle from a checkpoint, a LoRA adapter, or the folder that `quantize` wrote.

    `tokens` are those to `tune` on. `base` replaces the base that an adapter names. `images` is a folder of
    pictures like those that a vision-language model will see.
    """
    output = output.expanduser().resolve()
    settings = load_recipe(recipe or DEFAULT_RECIPE, keep, bits)
    request = TuningRequest(output, calibration, tokens, images=images, max_kl=max_kl)
    if tune and settings.bypass.use != "never":
        raise DsaEdgeError(NO_BYPASS)
    with writing(output, BUNDLE, max_kl) as folder:
        with computing(progress):
            if (Path(model) / QUANTIZED.index).exists():
                if base:
                    raise _needs_no_base(model)
                quantized = Quantized.load(Path(model))
                done = quantized.provenance
                settings = _recipe_for_folder(model, done, recipe, keep, bits, progress)
                tokenizer = Tokenizer(quantized.text, done.template_tokens)
                text = read_calibration(calibration, tokenizer, settings.calibration, done.architecture.max_context)
                _check_settled(model, done, settings, text if calibration else None, None if tune else images)
                _note_kernel_limits(done.architecture, progress)
                if not tune:  # which checks the source itself, and has its own text for the router
                    quantized = _with_router_text(_with_digest(quantized), settings, text, tokenizer, progress)
            else:
                checkpoint = _open(model, base, progress)
                has_experts = checkpoint.architecture.has_experts
                settings = load_recipe(recipe or DEFAULT_RECIPE, keep, bits, experts=has_experts)
                quantized = _quantize(checkpoint, settings, calibration, images, output, folder, progress, tune)
        if tune:
            check_tuning_fits(quantized.provenance.architecture)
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
    """Tunes a bundle, and carries its profiles and adapters over. `output` may be the same folder."""
    output = output.expanduser().resolve()
    request = TuningRequest(output, text, tokens, reference, images, max_kl)
    opened = open_bundle(bundle)
    check_tuning_fits(opened.manifest.architecture)
    provenance = Provenance(**{name: getattr(opened.manifest, name) for name in Provenance.model_fields})
    tensors = {name: in_memory(array) for name, array in opened.graph.weights.items()}
    settings = Recipe.model_validate(provenance.recipe)
    with writing(output, BUNDLE, max_kl, opened) as folder:
        untuned = Quantized(provenance, tensors, opened.text, np.array([opened.expected().tokens]))
        tuned = tune_model(untuned, settings, request, progress)
        with computing(SILENT):
            manifest = finish_bundle(tuned, settings, folder, max_kl, progress)
        if (opened.path / PROFILES_FOLDER).is_dir():
            _carry_profiles(opened, open_bundle(folder), tuned.windows, progress)
        ADAPTERS.copy_all(opened.path, folder)
    discard_tuning(output)
    return manifest


def _carry_profiles(old: Bundle, tuned: Bundle, windows: Array | None, progress: Progress) -> None:
    """Carries profiles over by how the gate's scores changed on `windows`, since their own texts are not kept."""

    def thresholds(bundle: Bundle) -> dict[float, float]:
        manifest = bundle.manifest
        rates = [rung.rate for rung in manifest.ladder[1:]]
        with computing(SILENT):
            simulation = Simulation(bundle.graph.weights, manifest.architecture, SILENT)
            quantiles = Quantiles(simulation, torch.tensor(windows))
            return fit_thresholds(simulation, quantiles, rates, manifest.ungated)

    before, after = map(thresholds, progress.track([old, tuned], "Carrying the profiles"))
    if names := carry_profiles(old, tuned, before, after):
        progress.note(
            f"These profiles were carried over to the tuned weights: {', '.join(names)}. "
            "`dsa-edge profile add --replace` measures one again."
        )


def _open(model: str, base: str | None, progress: Progress) -> Checkpoint:
    checkpoint = open_checkpoint(model, progress, base=Source(model=base, revision=None) if base else None)
    if base and not checkpoint.adapter:
        raise _needs_no_base(model)
    return checkpoint


def _quantize(
    checkpoint: Checkpoint,
    recipe: Recipe,
    calibration: Path | None,
    images: Path | None,
    output: Path,
    folder: Path,
    progress: Progress,
    to_tune: bool = False,
) -> Quantized:
    architecture = checkpoint.architecture
    _note_kernel_limits(architecture, progress)
    groups = groups_to_keep(architecture, recipe.keep)
    check_blocks(recipe.bypass, architecture, max(recipe.ladder))
    planned = preview(architecture, recipe).architecture
    check_room(folder, planned)
    if to_tune:
        check_tuning_fits(planned)
    tokenizer = Tokenizer(checkpoint.text, checkpoint.template_tokens)
    text = read_calibration(calibration, tokenizer, recipe.calibration, architecture.max_context)
    data = CalibrationSet(text, tokenizer, recipe.calibration, architecture)
    if images and not can_sample(architecture):
        raise DsaEdgeError("This model is too large to write chats about pictures during its export. Drop --images.")
    pictures = Pictures.for_model(architecture, images, recipe.pictures if can_sample(architecture) else 0, progress)
    record = data.record.model_copy(update={"images_sha256": pictures.sha256 if pictures else None})
    sampling = data.sampling_plan(architecture)
    note_space(architecture, planned, recipe, sampling, progress)
    network = checkpoint.load(progress)
    for _ in progress.track(range(1), "Comparing with transformers"):
        check_parity(checkpoint, network)
    source = checkpoint.source.relative_to_home().model_copy(update={"sha256": weights_digest(checkpoint.files)})
    note_time(network, data.held_out[0], recipe, sampling, progress)
    network = within_fp16(network, data.held_out[0])
    settled = [getattr(recipe, key) for key in _SETTLED_BY_QUANTIZE]
    inputs = checkpoint.fingerprint(), settled, text.sha256, record.images_sha256
    journal = Journal(output, inputs, progress, text.key if calibration else None)

    def calibrate() -> Tensors:
        random = generator(recipe.seed)
        windows = data.fitting_windows(network, random, progress)
        scores = measure_sensitivity(network, windows[: recipe.calibration.gradient_windows], random, progress)
        return {"windows": to_numpy(windows), **scores}

    scores = journal.once("calibration", calibrate)
    windows = torch.tensor(scores["windows"])
    encoder = checkpoint.vision_tensors()
    multimodal = list[Tensor]()
    if pictures:
        stops = checkpoint.stop_tokens
        show = partial(embedded_chats, network, encoder, pictures, tokenizer, stops, recipe.seed, progress)
        multimodal += torch.tensor(journal.once("pictures", show)["embedded"]).split(1)
    architecture, tensors = compress(network, windows, multimodal, scores, groups, recipe, journal, progress)
    tensors |= encoder
    if architecture.vision and recipe.max_prefill_kl:
        (frame,) = (pictures or Pictures(architecture.vision, None, 1, progress)).frames(1, recipe.seed)
        architecture = with_int8_encoder(encoder, architecture, frame, progress)

    simulation = Simulation(tensors, architecture, progress)
    rates = sorted(set(recipe.ladder), reverse=True)
    quantiles = Quantiles(simulation, windows)
    # A cliff shows only at low rates, so the probe is at the lowest but one.
    ungated = find_cliffs(simulation, windows, quantiles.thresholds(rates[-2:])[0])
    for name in ungated:
        progress.note(f"{name} breaks when it is gated, so it never will be.")
        tensors[f"{name}.saliency"] = np.full_like(tensors[f"{name}.saliency"], NEVER_SKIPPED)
    thresholds = fit_thresholds(simulation, quantiles, rates, ungated)
    architecture = choose_cache(simulation, windows, recipe)
    del simulation  # it holds the tables in FP32
    architecture, tensors = fit_head(tensors, architecture, quantiles.hidden[0][0], recipe.head)
    simulation = Simulation(tensors, architecture, progress)
    in_int8 = choose_int8_prefill(simulation, windows, recipe.max_prefill_kl)
    gates = [(1.0, Gate(0.0))]
    for rate, threshold in thresholds.items():
        head = head_threshold(simulation, quantiles, recipe.head.rate_at(rate))
        gates.append((rate, Gate(threshold, head_threshold=head)))
    ladder = with_checks(measure_rungs(simulation, gates, data.held_out, network), quantiles, ungated)
    bypass = None
    if recipe.bypass.use != "never":
        gated, costs = distil_gates(simulation, windows, len(quantiles.windows), recipe)
        bypass = Trial(gated, quantiles, ungated, ladder, costs).judge(recipe.bypass, data.held_out, network)
        if bypass:
            architecture = gated.architecture
            tensors = gated.tensors
    provenance = Provenance(
        source=source,
        architecture=architecture.with_int8_prefill(in_int8),
        recipe=recipe.model_dump(),
        calibration=record,
        stop_tokens=checkpoint.stop_tokens,
        template_tokens=checkpoint.template_tokens,
        sampling=checkpoint.sampling,
        ungated=ungated,
        ladder=ladder,
        bypass=bypass,
    )
    return Quantized(provenance, tensors, checkpoint.text, scores["windows"])


def _needs_no_base(model: str) -> DsaEdgeError:
    return DsaEdgeError(f"--base is for a LoRA adapter alone, and {model} holds a whole model. Drop the option.")


def _recipe_for_folder(
    model: str, done: Provenance, name: str | None, keep: float | None, bits: float | None, progress: Progress
) -> Recipe:
    """Returns the recipe that finishes a quantized folder, by default its own.

    A folder from before a format's key existed keeps the format of that time, not today's default.
    """
    then = Recipe.model_validate(done.recipe)
    if bits and bits != (then.bits or MIN_BITS):
        raise _already_quantized(model, f"bits {then.bits or MIN_BITS:g}")
    if name is None:
        return then.model_copy(update={"keep": float(keep or then.keep)})
    has_experts = done.architecture.has_experts
    recipe = load_recipe(name, keep, bits if then.bits else MIN_BITS, None if then.bits else then, has_experts)
    older = {key: getattr(then, key) for key in _FORMATS if done.recipe.get(key) is None}
    if any(getattr(recipe, key) != value for key, value in older.items()):
        progress.note(f"{model} is from an earlier release, so the bundle keeps that release's formats.")
    return recipe.model_copy(update=older)


def _already_quantized(model: str, settings: str) -> DsaEdgeError:
    return DsaEdgeError(
        f"{model} was already quantized with {settings}. "
        "Drop the option that differs, or start again from the checkpoint."
    )


def _with_digest(model: Quantized) -> Quantized:
    """Adds the source's digest to a folder that has none, if the source is still in its own folder.

    Without one, `tune` and `eval` need the calibration text to tell the source, and a bundle does not hold that.
    """
    source = model.provenance.source
    if source.sha256 or source.revision or (source.base and source.base.revision):  # nothing is downloaded for this
        return model
    try:
        source = open_source(model, None, None, SILENT)[0]
    except DsaEdgeError:
        return model
    return replace(model, provenance=model.provenance.model_copy(update={"source": source}))


def _with_router_text(
    model: Quantized, recipe: Recipe, text: UserText, tokenizer: Tokenizer, progress: Progress
) -> Quantized:
    """Swaps a quantized folder's router for windows of `text`, if the recipe asks for another router."""
    done = model.provenance
    if model.router is None or recipe.router == Recipe.model_validate(done.recipe).router:
        return model
    if text.sha256 != done.calibration.sha256:
        progress.note(
            "A quantized folder does not hold its calibration text, so the new router is distilled on the built-in "
            f"one. To use {done.calibration.name}, give it as --calibration."
        )
    window = min(recipe.calibration.window, done.architecture.max_context, len(text.tokens))
    count = ceil_div(recipe.router.length_for(done.architecture), window)
    windows = spread_windows(text.tokens, window, count, tokenizer.opening)
    return replace(model, windows=windows, router=None)


def _check_settled(model: str, done: Provenance, recipe: Recipe, text: UserText | None, images: Path | None) -> None:
    """Refuses an option that comes too late to take effect, unless it repeats what was done."""
    asked = recipe.model_dump()
    then = Recipe.model_validate(done.recipe).model_dump()
    if set(then["ladder"]) >= set(asked["ladder"]):  # every rate that is asked for has its threshold
        asked["ladder"] = then["ladder"]
    conflicts = [f"{key} {then[key]}" for key in (*_SETTLED_BY_QUANTIZE, "bypass") if asked[key] != then[key]]
    if text and text.sha256 != done.calibration.sha256:
        conflicts.append(f"the calibration text {done.calibration.name}")
    pictures = Pictures.for_model(done.architecture, images, recipe.pictures, SILENT) if images else None
    if pictures and pictures.sha256 != done.calibration.images_sha256:
        conflicts.append("other images")
    if conflicts:
        raise _already_quantized(model, " and ".join(conflicts))


def _note_kernel_limits(architecture: Architecture, progress: Progress) -> None:
    if reason := architecture.why_no_kernels():
        progress.note(
            f"Warning: this bundle will not run on the cuda or tensorrt back end, only with --backend onnxruntime. "
            f"{reason}"
        )
