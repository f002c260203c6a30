"""The last stages of a bundle, and the safe writing of any output."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dsa_edge.bundle.atomic import staged_folder
from dsa_edge.bundle.manifest import Manifest
from dsa_edge.bundle.sealed import FolderFormat
from dsa_edge.bundle.store import write_bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import total_bytes
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import generator
from dsa_edge.export.journal import discard_journal
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.quantized import Quantized
from dsa_edge.export.recipe import Recipe
from dsa_edge.export.sparsity.ladder import expected_outputs
from dsa_edge.export.sparsity.modes import pick_modes
from dsa_edge.export.sparsity.router import distil_router
from dsa_edge.export.vision.encoder import expected_frame
from dsa_edge.ops.builder import make_graph
from dsa_edge.progress import Progress


def finish_bundle(model: Quantized, recipe: Recipe, folder: Path, max_kl: float | None, progress: Progress) -> Manifest:
    """Picks the modes, distils the router on the weights as they will ship, and fills the folder."""
    tuning = model.provenance.tuning
    aims = recipe.once_tuned(tuning.default_rate) if tuning else recipe
    modes = pick_modes(aims, model.provenance.rungs, max_kl, progress)
    tensors, windows = model.tensors, torch.tensor(model.windows)
    shape = with_router(model.provenance.architecture, recipe)
    router, report = distil_router(tensors, shape, windows, recipe.router, generator(recipe.seed), progress)
    facts: dict[str, Any] = {**dict(model.provenance), "architecture": shape, "recipe": recipe.model_dump()}
    del facts["format_version"]  # what it was made from may be older
    manifest = Manifest(**facts, modes=modes, router=report)
    expected = expected_outputs(Simulation(tensors, shape, progress), windows[0], manifest.sparsity().threshold)
    expected = expected.model_copy(update={"frame": expected_frame(tensors, shape)})
    for _ in progress.track(range(1), "Writing the bundle"):
        write_bundle(folder, manifest, make_graph(shape, tensors | router), model.text, expected)
    return manifest


def with_router(shape: Architecture, recipe: Recipe) -> Architecture:
    """Until this stage, a model is described with the default router."""
    return shape.model_copy(update={"router": "pooled"}) if recipe.router.kind == "pooled" else shape


def check_room(folder: Path, shape: Architecture) -> None:
    """Fail now, not after the slow stages, on a disk that cannot hold even the weights."""
    needed = total_bytes(shape.tensors())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise DsaEdgeError(
            f"The output needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Free some space, or give -o a folder on another disk."
        )


@contextmanager
def writing(output: Path, kind: FolderFormat[Any], max_kl: float | None) -> Iterator[Path]:
    if max_kl is not None and not max_kl >= 0:
        raise DsaEdgeError(f"--max-kl {max_kl} is out of range. It must be 0 or more.")
    kind.check_replaceable(output)
    try:
        with staged_folder(output) as folder:
            yield folder
            kind.check_replaceable(output)  # minutes have passed
    except OSError as error:
        raise DsaEdgeError(
            f"{output} was not written: {error}. Check the disk's free space and permissions, and run this again."
        ) from error
    discard_journal(output)
