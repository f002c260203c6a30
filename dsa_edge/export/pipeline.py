"""The stages of `quantize` and `export`, in order."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dsa_edge.bundle.atomic import staged_folder
from dsa_edge.bundle.manifest import Architecture, Manifest, Provenance
from dsa_edge.bundle.sealed import FolderFormat
from dsa_edge.bundle.store import BUNDLE, write_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.calibration import CalibrationSet, CalibrationText
from dsa_edge.export.checkpoint import open_checkpoint
from dsa_edge.export.compress import compress
from dsa_edge.export.ladder import expected_outputs, fit_thresholds, measure_rungs
from dsa_edge.export.prune import choose_neurons, groups_to_keep
from dsa_edge.export.quantized import QUANTIZED, Quantized
from dsa_edge.export.recipe import Recipe, load_recipe
from dsa_edge.export.router import distil_router
from dsa_edge.export.sensitivity import measure_sensitivity
from dsa_edge.files import DEFAULT_RECIPE
from dsa_edge.ops.chain import build_graph
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_SETTLED_BY_QUANTIZE = ("seed", "keep", "calibration", "ladder")


@torch.no_grad()
def quantize(
    model: str,
    output: Path,
    recipe: str | None = None,
    calibration: Path | None = None,
    keep: float | None = None,
    progress: Progress = SILENT,
) -> Provenance:
    """Do the slow stages, and save what `export` needs to finish without the checkpoint."""
    settings = load_recipe(recipe or DEFAULT_RECIPE, keep)
    with _writing(output, QUANTIZED) as folder:
        quantized = _quantize(model, settings, calibration, folder, progress)
        quantized.save(folder)
    return quantized.provenance


@torch.no_grad()
def export(
    model: str,
    output: Path,
    recipe: str | None = None,
    calibration: Path | None = None,
    keep: float | None = None,
    progress: Progress = SILENT,
) -> Manifest:
    """Make a bundle from a checkpoint, or from the folder that `quantize` wrote."""
    settings = load_recipe(recipe or DEFAULT_RECIPE, keep)
    with _writing(output, BUNDLE) as folder:
        if (Path(model) / QUANTIZED.index).exists():
            quantized = Quantized.load(Path(model))
            if recipe is None:
                settings = Recipe.model_validate({**quantized.provenance.recipe, **({"keep": keep} if keep else {})})
            _check_settled(model, quantized.provenance, settings, calibration)
        else:
            quantized = _quantize(model, settings, calibration, folder, progress)
        shape, windows = quantized.provenance.architecture, torch.from_numpy(quantized.windows)
        random = torch.Generator().manual_seed(settings.seed)
        router, report = distil_router(quantized.tensors, shape, windows, settings.router, random, progress)
        facts: dict[str, Any] = {**dict(quantized.provenance), "recipe": settings.model_dump()}
        manifest = Manifest(**facts, modes=settings.all_modes, router=report)
        expected = expected_outputs(quantized.tensors, shape, windows[0], manifest.sparsity().threshold, progress)
        for _ in progress.track(range(1), "Writing the bundle"):
            write_bundle(folder, manifest, build_graph(shape, quantized.tensors | router), quantized.text, expected)
    return manifest


def _quantize(model: str, recipe: Recipe, calibration: Path | None, folder: Path, progress: Progress) -> Quantized:
    text = CalibrationText.read(calibration)
    checkpoint = open_checkpoint(model)
    groups = groups_to_keep(checkpoint.architecture, recipe.keep)
    _check_room(folder, checkpoint.architecture, recipe.keep)
    tokenizer = Tokenizer(checkpoint.text, checkpoint.template_tokens)
    data = CalibrationSet(text, tokenizer, recipe.calibration, checkpoint.architecture.max_context)

    network = checkpoint.load()
    random = torch.Generator().manual_seed(recipe.seed)
    windows = data.fitting_windows(network, random, progress)
    scores = measure_sensitivity(network, windows[: recipe.calibration.gradient_windows], random, progress)
    shape, tensors = compress(network, windows, scores, choose_neurons(scores, groups), progress)
    rates = sorted(set(recipe.ladder), reverse=True)
    thresholds = dict(zip(rates, fit_thresholds(tensors, shape, windows, rates, progress), strict=True))
    provenance = Provenance(
        source=checkpoint.source,
        architecture=shape,
        recipe=recipe.model_dump(),
        calibration=data.record,
        stop_tokens=checkpoint.stop_tokens,
        template_tokens=checkpoint.template_tokens,
        ladder=measure_rungs(tensors, shape, {1.0: 0.0, **thresholds}, data.held_out, network, progress),
    )
    return Quantized(provenance, tensors, windows.numpy(), checkpoint.text)


def _check_settled(model: str, done: Provenance, recipe: Recipe, calibration: Path | None) -> None:
    """An option that comes too late to take effect is refused, unless it repeats what was done."""
    asked = recipe.model_dump()
    conflicts = [f"{key} {done.recipe[key]}" for key in _SETTLED_BY_QUANTIZE if asked[key] != done.recipe[key]]
    if calibration and CalibrationText.read(calibration).sha256 != done.calibration.sha256:
        conflicts.append(f"the calibration text {done.calibration.name}")
    if conflicts:
        raise DsaEdgeError(
            f"{model} was already quantized with {' and '.join(conflicts)}. "
            "Drop the option that differs, or start again from the checkpoint."
        )


def _check_room(folder: Path, shape: Architecture, keep: float) -> None:
    """Fail now, not after the slow stages, on a disk that cannot hold even the weights."""
    weights = shape.layer_weights - (1 - keep) * 3 * shape.hidden * sum(shape.ffn)
    table = shape.vocabulary * shape.hidden
    needed = (weights + table) * 9 / 16 + table * (1 if shape.tied else 2)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise DsaEdgeError(
            f"The output needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Free some space, or give -o a folder on another disk."
        )


@contextmanager
def _writing(output: Path, kind: FolderFormat[Any]) -> Iterator[Path]:
    kind.check_replaceable(output)
    try:
        with staged_folder(output) as folder:
            yield folder
            kind.check_replaceable(output)  # minutes have passed
    except OSError as error:
        raise DsaEdgeError(
            f"{output} was not written: {error}. Check the disk's free space and permissions, and run this again."
        ) from error
