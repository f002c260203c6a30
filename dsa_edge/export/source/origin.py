"""Opening the source of a model that is already quantized, and making sure that it is the right one."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.manifest import Provenance, Source
from dsa_edge.bundle.store import Bundle
from dsa_edge.checkpoint_weights import check_weights, other_weights
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.windows import BUILT_IN_TEXT, UserText, calibration_windows, passage_tokens
from dsa_edge.export.device import computing, to_numpy
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Network
from dsa_edge.export.model.packed import Simulation, unpack_table
from dsa_edge.export.output import Quantized
from dsa_edge.export.source.checkpoint import Weights, open_weights
from dsa_edge.export.sparsity.ladder import measure_rungs
from dsa_edge.hub import find_again
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_SIZES = {"hidden", "vocabulary", "tied", "norm_epsilon"}
_BLOCK_SIZES = {"kind", "layer", "heads", "kv_heads", "head_size"}
_SAMPLE_WINDOWS = 4
MAX_MISFIT = 1e-3  # as a share of the bias. FP32 gives about 1e-7, and an export with TF32 products up to 3e-4
_SPARE_ROWS = 256  # that are used beyond the number of inputs

# The right source's KL is at most the recorded one times a factor, plus a margin. Both depend on the text.
_ON_THE_SAME_TEXT = 1.2, 0.003  # a back end's rounding is all that differs
_ON_TUNING_TEXT = 1.5, 0.003  # 64 tokens of one of the kinds of text on which tuning measured
_ON_CALIBRATION_TEXT = 4.0, 0.03  # 64 tokens that the model may have written, and far more varied than a user's logs
_ON_OTHER_TEXT = 4.0, 0.3  # the fixed passage, which may be quite unlike the calibration text


def open_source(
    model: Quantized, reference: str | None, text: Path | None, progress: Progress
) -> tuple[Source, Network]:
    """Returns the source's place and digest, and its weights. `text` may be the model's calibration text."""
    provenance = model.provenance
    weights = _find(provenance.source, reference, progress)
    digest = check_weights(provenance.source, weights.files)
    source = weights.load(progress)
    _check_tensors(provenance, model.tensors, source, weights.source.model)
    if provenance.source.sha256 is None:
        _check_recorded_kl(model, source, weights.source.model, text)
    return weights.source.model_copy(update={"sha256": digest}), source


def check_source(bundle: Bundle, reference: str | None) -> None:
    """Refuses a source that cannot have given this bundle. `eval` asks this of a bundle with no digest."""
    model = Quantized(bundle.manifest, bundle.graph.weights, bundle.text, np.array([bundle.expected().tokens]))
    with computing(SILENT):
        open_source(model, reference, None, SILENT)
    torch.cuda.empty_cache()  # the back end starts next


def _find(recorded: Source, reference: str | None, progress: Progress) -> Weights:
    try:
        return open_weights(find_again(recorded, reference), progress)
    except DsaEdgeError as error:
        hint = " If the source checkpoint has moved, name it with `tune --reference` or `eval --reference`."
        raise DsaEdgeError(f"{error}{'' if reference else hint}") from error


def _check_tensors(provenance: Provenance, tensors: Tensors, source: Network, name: str) -> None:
    if not _is_alike(provenance, tensors, source):
        raise DsaEdgeError(f"{name} is not this bundle's source. Name the right one with --reference.")
    if provenance.source.sha256 or provenance.tuning:  # tuning moves the biases
        return
    if not bias_misfit(tensors, source) <= MAX_MISFIT:
        raise other_weights(name)


def _is_alike(provenance: Provenance, tensors: Tensors, source: Network) -> bool:
    """Whether they have the same sizes and RoPE, and the model's embedding is the source's, rounded."""
    if _sizes(provenance.architecture) != _sizes(source.architecture):
        return False
    layer_of_table = {name: block.layer for block in source.architecture.blocks for name in block.shared_tensors()}
    for name, index in layer_of_table.items():
        table = next(module.weights[name] for module in source.layers[index].blocks if name in module.weights)
        if not np.allclose(tensors[name], to_numpy(table), rtol=1e-4, atol=0):
            return False
    errors = unpack_table(tensors, "embedding").sub_(source.embedding).abs_().amax(dim=1)
    return bool((errors <= torch.tensor(tensors["embedding.row_scales"])).all())


def _sizes(architecture: Architecture) -> object:
    """Returns what export does not change."""
    blocks = [(block.model_dump(include=_BLOCK_SIZES), block.shared_tensors()) for block in architecture.blocks]
    return architecture.model_dump(include=_SIZES), blocks


def _check_recorded_kl(model: Quantized, source: Network, name: str, text: Path | None) -> None:
    """Refuses a source from which the dense model is further than export measured."""
    assert model.windows is not None
    provenance = model.provenance
    tokenizer = Tokenizer(model.text, provenance.template_tokens)
    recorded = provenance.ladder[0].kl
    windows = _held_out_windows(provenance, tokenizer, text)
    if windows is not None:
        factor, margin = _ON_THE_SAME_TEXT
    else:
        windows = model.windows[:_SAMPLE_WINDOWS]
        is_passage = np.array_equal(windows, [passage_tokens(tokenizer, windows.shape[1])])
        own_text = _ON_TUNING_TEXT if provenance.tuning else _ON_CALIBRATION_TEXT
        factor, margin = _ON_OTHER_TEXT if is_passage else own_text
        comparisons = provenance.tuning.comparisons if provenance.tuning else []
        recorded = max([recorded, *(found.after for found in comparisons if found.rate == 1)])
    simulation = Simulation(model.tensors, provenance.architecture, SILENT)
    measured = measure_rungs(simulation, [(1.0, Gate(0.0))], torch.tensor(windows), source)[0].kl
    if not measured <= factor * recorded + margin:
        raise DsaEdgeError(
            f"{name} is not this bundle's source: the KL from it is {measured:.3f}, where {recorded:.3f} was "
            "recorded. Name the right one with --reference, or export it again."
        )


def _held_out_windows(provenance: Provenance, tokenizer: Tokenizer, path: Path | None) -> Array | None:
    """Returns the windows on which the ladder was measured, if their text is at hand. Tuning's text is not kept."""
    if provenance.tuning:
        return None
    settings = provenance.recipe["calibration"]
    size = min(settings["window"], provenance.architecture.max_context)
    fitted = settings["windows"]
    held_out = settings["held_out"]
    text = UserText.read(path if path and path.is_file() else BUILT_IN_TEXT, tokenizer, size, fitted + held_out)
    if text.sha256 != provenance.calibration.sha256:
        return _held_out_windows(provenance, tokenizer, None) if path else None
    return calibration_windows(text.tokens, size, fitted, held_out, tokenizer.opening)[1] if text.whole else None


def bias_misfit(tensors: Tensors, source: Network) -> float:
    """Returns the largest share of a bias that the source's matrix cannot give.

    Export sets the bias of a projection that does not join the residual stream to the mean of the source's outputs, so
    on any text it lies in the span of that matrix's columns. These have more outputs than inputs, so another matrix
    does not span it. Pruned ones are passed over.
    """
    misfits = []
    for layer in source.layers:
        for module in layer.blocks:
            for projection in module.projections:
                name = f"{module.block.prefix}.{projection.name}"
                linear = module.linears[projection.name]
                bias = torch.tensor(tensors[f"{name}.bias"])
                if projection.residual or projection.experts or len(bias) != projection.outputs:
                    continue
                if sizes := module.rescaled_outputs().get(projection.name):
                    mean = tensors[f"{name}.mean"]
                    if f"{name}.order" in tensors:
                        mean = mean[tensors[f"{name}.order"].argsort()]
                    bias = _unscaled(bias, linear(torch.tensor(mean).float()), sizes)
                misfits.append(_misfit(linear, bias))
    return max(misfits)


def _unscaled(bias: Tensor, estimate: Tensor, sizes: list[int]) -> Tensor:
    """Takes out the powers of two by which `within_fp16` may have scaled runs of outputs of these sizes."""
    parts = zip(bias.split(sizes), estimate.split(sizes), strict=True)
    return torch.cat([part * (like.norm() / part.norm()).log2().round().exp2().nan_to_num(1) for part, like in parts])


def _misfit(linear: Linear, bias: Tensor) -> float:
    outputs, inputs = linear.weight.shape
    if outputs <= inputs:
        return 0.0
    rows = torch.linspace(0, outputs - 1, min(outputs, inputs + _SPARE_ROWS)).round().long()
    product = bias if linear.bias is None else bias - linear.bias
    # Of a QR decomposition with the product as a last column, the last entry is the length of what the others leave.
    triangle = torch.linalg.qr(torch.column_stack([linear.weight[rows], product[rows]]).double(), mode="r").R
    left_per_row = triangle[-1, -1].abs() / (len(rows) - inputs) ** 0.5
    return float(left_per_row / bias.square().mean().sqrt().clamp_min(1e-30))
