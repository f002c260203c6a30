"""Opening the source of a model that is already quantized, and making sure that it is the right one."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from dsa_edge.bundle.manifest import Source
from dsa_edge.checkpoint_weights import check_weights
from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.source_check import check_recorded_kl
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.packed import unpack_table
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.quantized import Quantized
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.sparsity.ladder import measure_rungs
from dsa_edge.hub import find_again
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_SIZES = {"hidden", "heads", "kv_heads", "head_size", "vocabulary", "tied", "norm_epsilon"}
_SAMPLE_WINDOWS = 4


def open_source(
    model: Quantized, reference: str | None, text: Path | None, progress: Progress
) -> tuple[Source, Network]:
    """Returns the source's place and digest, and its weights. `text` may be the model's calibration text."""
    facts = model.provenance
    wanted = find_again(facts.source, reference)
    try:
        checkpoint = open_checkpoint(wanted.model, progress, wanted.revision, wanted.base)
    except DsaEdgeError as error:
        hint = "" if reference else " If the source checkpoint has moved, name it with `tune --reference`."
        raise DsaEdgeError(f"{error}{hint}") from error
    digest = check_weights(facts.source, checkpoint.files)
    source = checkpoint.load(progress)
    if not _is_alike(model, source):
        raise DsaEdgeError(f"{wanted.model} is not this bundle's source. Name the right one with --reference.")
    if facts.source.sha256 is None:
        assert model.windows is not None
        tokenizer = Tokenizer(model.text, facts.template_tokens)
        dense_kl = partial(_dense_kl, model, source)
        check_recorded_kl(facts, tokenizer, model.windows[:_SAMPLE_WINDOWS], dense_kl, wanted.model, text)
    return checkpoint.source.model_copy(update={"sha256": digest}), source


def _is_alike(model: Quantized, source: Network) -> bool:
    """Whether they have the same sizes and RoPE, and the model's embedding is the source's, rounded."""
    ours = model.provenance.architecture
    theirs = source.shape
    if ours.layers != theirs.layers or ours.model_dump(include=_SIZES) != theirs.model_dump(include=_SIZES):
        return False
    layer_of_table = {spec.attention.frequencies: spec.index for spec in ours.layer_specs}
    for table, index in layer_of_table.items():
        if not np.allclose(model.tensors[table], to_numpy(source.layers[index].frequencies), rtol=1e-4, atol=0):
            return False
    errors = unpack_table(model.tensors, "embedding").sub_(source.embedding).abs_().amax(dim=1)
    return bool((errors <= torch.tensor(model.tensors["embedding.row_scales"])).all())


def _dense_kl(model: Quantized, source: Network, windows: Array) -> float:
    simulation = Simulation(model.tensors, model.provenance.architecture, SILENT)
    return measure_rungs(simulation, {1.0: 0.0}, torch.tensor(windows), source, SILENT)[0].kl
