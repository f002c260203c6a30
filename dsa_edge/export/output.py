"""The last stages of a bundle, and the safe writing of any output."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dsa_edge.bundle.atomic import staged_folder
from dsa_edge.bundle.manifest import FORMAT_VERSION, Manifest
from dsa_edge.bundle.profiles import holds_only_profiles_of
from dsa_edge.bundle.sealed import FolderFormat
from dsa_edge.bundle.store import PROFILES_FOLDER, Bundle, write_bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import total_bytes
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import generator
from dsa_edge.export.journal import discard_journal
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.quantized import Quantized, Router
from dsa_edge.export.recipe import Recipe
from dsa_edge.export.source.chat_settings import names_a_token
from dsa_edge.export.source.tokens import turn_ends
from dsa_edge.export.sparsity.ladder import expected_outputs
from dsa_edge.export.sparsity.modes import pick_modes
from dsa_edge.export.sparsity.router import distil_router
from dsa_edge.export.vision.encoder import expected_frame
from dsa_edge.ops.graph import make_graph
from dsa_edge.progress import Progress
from dsa_edge.runtime.tokenizer import Tokenizer


def finish_bundle(model: Quantized, recipe: Recipe, folder: Path, max_kl: float | None, progress: Progress) -> Manifest:
    """Picks the modes, distils the router unless the model has one, and fills the folder."""
    before = model.provenance  # which an earlier release may have written
    changes = {
        "source": before.source.relative_to_home(),
        "architecture": with_router(before.architecture, recipe),
        "recipe": recipe.model_dump(),
        "stop_tokens": sorted({*before.stop_tokens, *turn_ends(model.text, before.template_tokens)}),
        "template_tokens": {key: text for key, text in before.template_tokens.items() if names_a_token(key)},
        "format_version": FORMAT_VERSION,
    }
    facts = before.model_copy(update=changes)
    aims = recipe.once_tuned(facts.tuning.default_rate) if facts.tuning else recipe
    modes = pick_modes(aims, facts.rungs, max_kl, progress, facts.default_mode)
    router = model.router or make_router(model, recipe, progress)
    manifest = Manifest(**dict(facts), modes=modes, router=router.report)
    tensors = model.tensors
    architecture = facts.architecture
    tokenizer = Tokenizer(model.text, facts.template_tokens)
    expected = expected_outputs(Simulation(tensors, architecture, progress), tokenizer, manifest.sparsity().threshold)
    expected = expected.model_copy(update={"frame": expected_frame(tensors, architecture)})
    for _ in progress.track(range(1), "Writing the bundle"):
        write_bundle(folder, manifest, make_graph(architecture, tensors | router.tensors), model.text, expected)
    return manifest


def make_router(model: Quantized, recipe: Recipe, progress: Progress) -> Router:
    """Distils the router on the model's windows, with the weights as they will ship."""
    architecture = with_router(model.provenance.architecture, recipe)
    windows = torch.tensor(model.windows)
    return Router(*distil_router(model.tensors, architecture, windows, recipe.router, generator(recipe.seed), progress))


def with_router(architecture: Architecture, recipe: Recipe) -> Architecture:
    """Until this stage, a model is described with the default router."""
    return architecture.with_options(router="pooled") if recipe.router.kind == "pooled" else architecture


def check_room(folder: Path, architecture: Architecture) -> None:
    """Fail now, not after the slow stages, on a disk that cannot hold even the weights."""
    needed = total_bytes(architecture.tensors())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise DsaEdgeError(
            f"The output needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Free some space, or give -o a folder on another disk."
        )


@contextmanager
def writing(output: Path, kind: FolderFormat[Any], max_kl: float | None, tuned: Bundle | None = None) -> Iterator[Path]:
    """Yields a folder that replaces `output`, an absolute path. The caller carries over the profiles of `tuned`."""
    if max_kl is not None and not max_kl >= 0:
        raise DsaEdgeError(f"--max-kl {max_kl} is out of range. It must be 0 or more.")

    def check_replaceable() -> None:
        kind.check_replaceable(output, [PROFILES_FOLDER] if tuned and holds_only_profiles_of(output, tuned) else [])

    check_replaceable()
    is_current = output.is_dir() and output.samefile(os.curdir)
    try:
        with staged_folder(output) as folder:
            yield folder
            check_replaceable()  # minutes have passed
    except OSError as error:
        raise DsaEdgeError(
            f"{output} was not written: {error}. Check the disk's free space and permissions, and run this again."
        ) from error
    if is_current:  # the folder that the process was in is gone
        os.chdir(output)
    discard_journal(output)
