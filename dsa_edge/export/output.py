"""What `quantize` and `export` write: a quantized folder or a bundle, which safely replaces the last one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import save_file
from safetensors.torch import load_file

from dsa_edge.bundle.adapters import ADAPTERS
from dsa_edge.bundle.added import content_of
from dsa_edge.bundle.atomic import staged_folder
from dsa_edge.bundle.lift import lift
from dsa_edge.bundle.manifest import FORMAT_VERSION, Manifest, Provenance, RouterReport
from dsa_edge.bundle.profiles import holds_only_profiles_of
from dsa_edge.bundle.sealed import FolderFormat
from dsa_edge.bundle.store import (
    PROFILES_FOLDER,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    TOOL_TEMPLATE_FILE,
    Bundle,
    TextAssets,
    write_bundle,
)
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors, total_bytes
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import generator
from dsa_edge.export.journal import discard_journal
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.recipe import Recipe, pick_modes
from dsa_edge.export.source.text import names_a_token, turn_ends
from dsa_edge.export.sparsity.ladder import expected_outputs
from dsa_edge.export.sparsity.recall import with_coverages
from dsa_edge.export.sparsity.router import distil_router
from dsa_edge.export.vision.encoder import expected_frame
from dsa_edge.ops.graph import make_graph
from dsa_edge.progress import Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_TENSORS_FILE = "quantized.safetensors"
_WINDOWS = "calibration.windows"  # which version 0.1.0 stored in place of the router
_ROUTER_KLS = "calibration.router_kls"

QUANTIZED = FolderFormat(
    noun="quantized model",
    command="quantize",
    index="quantized.json",
    version=FORMAT_VERSION,
    content=Provenance,
    members=frozenset({_TENSORS_FILE, TOKENIZER_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE}),
)


@dataclass(frozen=True)
class Router:
    tensors: Tensors
    report: RouterReport

    def described_in(self, provenance: Provenance) -> Provenance:
        """Returns a copy whose blocks have dense heads where this router does."""
        return provenance.model_copy(update={"architecture": provenance.architecture.with_dense_heads(self.tensors)})


@dataclass(frozen=True)
class Quantized:
    provenance: Provenance
    tensors: Tensors
    text: TextAssets
    windows: Array | None = None  # of the text that it was fitted to. That may be private, so they are never saved
    router: Router | None = None  # as the provenance's recipe describes it

    def save(self, folder: Path) -> None:
        assert self.router
        kls = np.array([self.router.report.initial_kl, self.router.report.distilled_kl])
        self.text.save(folder)
        try:
            save_file({**self.tensors, **self.router.tensors, _ROUTER_KLS: kls}, folder / _TENSORS_FILE)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        shutil.copymode(folder / TOKENIZER_FILE, folder / _TENSORS_FILE)  # which safetensors makes private
        QUANTIZED.seal(folder, self.router.described_in(self.provenance))

    @classmethod
    def load(cls, folder: Path) -> "Quantized":
        provenance, files = QUANTIZED.open(folder)
        with torch.device("cpu"):
            mapped = {name: tensor.numpy() for name, tensor in load_file(folder / _TENSORS_FILE).items()}
        # The experts' stacks stay in the file, since a mixture may be larger than memory.
        tensors = {name: array if array.ndim > 2 else array.copy() for name, array in mapped.items()}
        windows = tensors.pop(_WINDOWS, None)
        router = _pop_router(tensors, provenance.architecture) if _ROUTER_KLS in tensors else None
        provenance = lift(provenance, tensors)
        return cls(provenance, tensors, TextAssets.load(folder, files), windows, router)


def _pop_router(tensors: Tensors, architecture: Architecture) -> Router:
    own = {name: tensors.pop(name) for name, spec in architecture.tensors().items() if spec.role == "router"}
    initial, distilled = tensors.pop(_ROUTER_KLS).tolist()
    parameters = sum(tensor.size for tensor in own.values())
    return Router(own, RouterReport(parameters=parameters, initial_kl=initial, distilled_kl=distilled))


def finish_bundle(model: Quantized, recipe: Recipe, folder: Path, max_kl: float | None, progress: Progress) -> Manifest:
    """Picks the modes, distils the router unless the model has one, checks recall, and fills the folder."""
    before = model.provenance  # which an earlier release may have written
    changes = {
        "source": before.source.relative_to_home(),
        "architecture": before.architecture.with_options(router=recipe.router.kind),
        "recipe": recipe.model_dump(),
        "stop_tokens": sorted({*before.stop_tokens, *turn_ends(model.text, before.template_tokens)}),
        "template_tokens": {key: text for key, text in before.template_tokens.items() if names_a_token(key)},
        "format_version": FORMAT_VERSION,
    }
    provenance = before.model_copy(update=changes)
    aims = recipe.once_tuned(provenance.tuning.default_rate) if provenance.tuning else recipe
    modes = pick_modes(aims, provenance.rungs, max_kl, progress, provenance.default_mode)
    router = model.router or make_router(model, recipe, progress)
    provenance = router.described_in(provenance)
    tensors = model.tensors | router.tensors
    architecture = provenance.architecture
    tokenizer = Tokenizer(model.text, provenance.template_tokens)
    simulation = Simulation(tensors, architecture, progress)
    modes = with_coverages(modes, aims.modes, simulation, tokenizer)
    manifest = Manifest(**dict(provenance), modes=modes, router=router.report)
    expected = expected_outputs(simulation, tokenizer, manifest.sparsity().threshold)
    del simulation  # it holds the tables in FP32
    expected = expected.model_copy(update={"frame": expected_frame(tensors, architecture)})
    for _ in progress.track(range(1), "Writing the bundle"):
        write_bundle(folder, manifest, make_graph(architecture, tensors), model.text, expected)
    return manifest


def make_router(model: Quantized, recipe: Recipe, progress: Progress) -> Router:
    """Distils the router on the model's windows, with the weights as they will ship."""
    architecture = model.provenance.architecture.with_options(router=recipe.router.kind)
    windows = torch.tensor(model.windows)
    return Router(*distil_router(model.tensors, architecture, windows, recipe.router, generator(recipe.seed), progress))


def check_room(folder: Path, architecture: Architecture) -> None:
    """Fails before the slow stages on a disk that cannot hold even the weights."""
    needed = total_bytes(architecture.tensors())
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise DsaEdgeError(
            f"The output needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Free some space, or give -o a folder on another disk."
        )


@contextmanager
def writing(output: Path, kind: FolderFormat[Any], max_kl: float | None, tuned: Bundle | None = None) -> Iterator[Path]:
    """Yields a folder that replaces `output`, an absolute path. The caller carries over what `tuned` has gained."""
    if max_kl is not None and not max_kl >= 0:
        raise DsaEdgeError(f"--max-kl {max_kl} is out of range. It must be 0 or more.")

    def check_replaceable() -> None:
        kept = [PROFILES_FOLDER] if tuned and holds_only_profiles_of(output, tuned) else []
        if tuned and ADAPTERS.are_all_from(output, tuned.path, content_of):
            kept.append(ADAPTERS.folder)
        kind.check_replaceable(output, kept)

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
