"""Pruning and quantization, one projection at a time.

Two streams of activations run side by side: the source model's, and the compressed model's. Each
projection is refitted to give the source's outputs from the compressed stream's inputs, and is then
rounded. So it makes up for pruned neurons, and for the rounding of everything before it.
"""

import os
from collections.abc import Iterator, Sequence
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.description.tensors import Tensors, ceil_div, prefixed, round_up
from dsa_edge.description.weights import GROUP, Head, Projection, WeightFormat, pack_table
from dsa_edge.export.compression.experts import FEW_TOKENS, RARE, compress_experts
from dsa_edge.export.compression.gptq import Moments, Rounding, gptq, refit, relative_weights
from dsa_edge.export.compression.importance import choose_neurons, expert_gradients, recover
from dsa_edge.export.compression.planes import fine_first, plane_saliency, share_out_fine
from dsa_edge.export.device import to_numpy
from dsa_edge.export.journal import Journal
from dsa_edge.export.model.block import BlockModule
from dsa_edge.export.model.blocks.experts import Experts
from dsa_edge.export.model.layer_table import SourceTable
from dsa_edge.export.model.linear import Linear, PackedLinear
from dsa_edge.export.model.network import Network, is_large
from dsa_edge.export.model.packed import embed_packed, unpack_block, unpack_table
from dsa_edge.export.recipe import Recipe
from dsa_edge.files import cache_folder
from dsa_edge.progress import Progress

TABLE_PIECE = 1 << 25  # weights


class _Stream:
    """A run of the model that pauses after each projection: the residual stream and its outputs, for each window."""

    def __init__(self, embedded: Tensor, multimodal: Sequence[Tensor]) -> None:
        self.hidden = self.outputs = [*embedded.split(1), *multimodal]
        self.texts = len(embedded)

    def feed(self, module: BlockModule, projection: Projection) -> list[Tensor]:
        inputs = [module.inputs(projection, hidden, y) for hidden, y in zip(self.hidden, self.outputs, strict=True)]
        self.outputs = []
        return inputs

    def project(self, module: BlockModule, projection: Projection, linear: Linear, inputs: list[Tensor]) -> None:
        self.outputs = [linear(x) for x in inputs]
        self.hidden = [module.join(projection, hidden, y) for hidden, y in zip(self.hidden, self.outputs, strict=True)]

    def run(self, module: BlockModule) -> None:
        self.hidden = self.outputs = [module(hidden) for hidden in self.hidden]

    def advance(self, module: BlockModule, *projections: Projection) -> None:
        for projection in projections:
            self.project(module, projection, module.linears[projection.name], self.feed(module, projection))


def compress(
    network: Network,
    windows: Tensor,
    multimodal: Sequence[Tensor],
    scores: Tensors,
    groups: int,
    recipe: Recipe,
    journal: Journal,
    progress: Progress,
) -> tuple[Architecture, Tensors]:
    """Returns the compressed model, with so many `groups` of neurons, but without its router and its vision encoder.

    `multimodal` are further windows, which have images, as [1, rows, hidden] embeddings.
    """
    mlps = network.architecture.blocks_of(Mlp)
    neurons = choose_neurons([scores[f"{block.prefix}.neurons"] for block in mlps], groups)
    kept = dict[Block, Tensor](zip(mlps, neurons, strict=True))
    architecture = recipe.in_format(network.architecture.with_neurons(list(map(len, neurons))))
    architecture = share_out_fine(architecture, {name: scores[f"{name}.noise"] for name in architecture.projections})
    tensors = _table("embedding", network.embedding)
    if isinstance(network.layer_table, SourceTable):
        tensors |= network.layer_table.packed(network.embedding, architecture)
    source = _Stream(network.embed(windows), multimodal)
    compressed = _Stream(embed_packed(tensors, architecture, windows), multimodal)
    is_pruned = architecture.neurons != network.architecture.neurons
    label = "Pruning and quantizing the layers" if is_pruned else "Quantizing the layers"
    rare = 0
    for index in progress.track(range(architecture.layers), label):
        for module, block in zip(network.layers[index].blocks, architecture.layer(index), strict=True):
            stage = f"{block.prefix}.{block.kind}"
            done = journal.recall(stage)
            if isinstance(module, Experts):
                done = done or journal.keep(stage, _experts_work(module, block, scores, source, compressed))
                rare += int(done.pop(f"{block.prefix}.{RARE}")[0])
                tensors |= _on_disk(done) if is_large(architecture) else done
                source.run(module)
                compressed.run(unpack_block(tensors, architecture, block))
            elif done:
                tensors |= done
                source.advance(module, *block.projections)
                compressed.advance(unpack_block(tensors, architecture, block), *block.projections)
            else:
                work = _BlockWork(module, block, scores, source, compressed)
                tensors |= journal.keep(stage, work.run(kept.get(module.block), recipe.recovery_steps))
    if rare:
        progress.note(
            f"{rare:,} experts met fewer than {FEW_TOKENS} calibration tokens. They were also fitted to the tokens "
            "that came nearest to choosing them."
        )
    head = architecture.head
    if not architecture.tied:
        tensors |= _table(head.table, network.head)
    for _ in progress.track(range(1), "Quantizing the head"):
        moments = Moments.of([network.head_inputs(hidden) for hidden in compressed.hidden[: compressed.texts]])
        runs = _token_runs(head.vocabulary, head.hidden) if is_large(network.architecture) else [slice(None)]
        tensors |= prefixed(head.name, _quantize_scan(tensors, head, moments, runs))
    return architecture, tensors | {f"{head.name}.norm": to_numpy(network.norm)}


def _experts_work(module: Experts, block: Block, scores: Tensors, source: _Stream, compressed: _Stream) -> Tensors:
    gradients = {name: expert_gradients(scores, f"{block.prefix}.{name}") for name in module.linears}
    tensors = compress_experts(module, block, source.hidden, compressed.hidden, gradients, _rounded)
    specs = block.tensors()
    for name, weight in module.weights.items():
        tensors[name] = to_numpy(weight).astype(specs[f"{block.prefix}.{name}"].dtype)
    return prefixed(block.prefix, tensors)


def _on_disk(tensors: Tensors) -> Tensors:
    """Moves the matrices into a file that has no name, so that the system can take their memory back."""
    moved = dict(tensors)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=cache_folder()) as file:
        for name, array in tensors.items():
            if array.ndim > 2:
                offset = file.seek(0, os.SEEK_END)
                file.write(array.data)
                file.flush()
                moved[name] = np.memmap(file, array.dtype, "r", offset, array.shape)
    return moved


def _rounded(
    projection: Projection, fits: Sequence[tuple[Linear, Moments]], gradients: Tensor
) -> Iterator[tuple[Tensors, Linear]]:
    """Yields the tensors of each matrix, and the product that they make. `gradients` has a row for each."""
    quantized = _quantize_together(fits, projection.format, projection.fine)
    for (linear, _), tensors, squares in zip(fits, quantized, gradients, strict=True):
        packed = PackedLinear(prefixed("matrix", tensors), "matrix", projection.format)
        weight = linear.weight if packed.order is None else linear.weight[:, packed.order]
        yield tensors | {"saliency": to_numpy(plane_saliency(projection, weight, packed.planes, squares))}, packed


class _BlockWork:
    """Takes both streams through one module of the source, and on the way packs it as `block` describes."""

    def __init__(
        self, module: BlockModule, block: Block, scores: Tensors, source: _Stream, compressed: _Stream
    ) -> None:
        self._module = module
        self._block = block
        self._gradients = {name: torch.tensor(scores[f"{block.prefix}.{name}.gradients"]) for name in module.linears}
        self._source = source
        self._compressed = compressed
        self._tensors = {name: to_numpy(weight) for name, weight in module.weights.items()}

    def run(self, kept: Tensor | None, recovery_steps: int) -> Tensors:
        """Returns the block's tensors by their names in a bundle. `kept` are its neurons, if it has any."""
        if kept is not None and len(kept) < self._module.projections[-1].inputs:
            self._prune(kept, recovery_steps)
        else:
            for projection in self._block.projections:
                self._round(projection, *self._fit_whole(projection))
        shared = {name: self._tensors.pop(name) for name in self._block.shared_tensors()}
        return shared | prefixed(self._block.prefix, self._tensors)

    def _prune(self, kept: Tensor, recovery_steps: int) -> None:
        """Packs a feed-forward block with only these neurons' rows of `gate_up` and columns of `down`."""
        module = self._module
        source = self._source
        gate_up, down = self._block.projections
        rows = (2 * kept[:, None] + torch.arange(2)).flatten()
        down_weight = module.linears[down.name].weight[:, kept]
        self._gradients[gate_up.name] = self._gradients[gate_up.name][rows]
        source.advance(module, gate_up)
        targets = [y[..., rows] for y in source.outputs]
        first, moments, inputs = self._fit(gate_up, module.linears[gate_up.name].weight[rows], targets)
        del targets
        source.advance(module, down)
        if recovery_steps:
            neurons = [module.mix(first(x), None) for x in inputs]
            second = refit(down_weight, self._moments(down, neurons), neurons, self._targets(down))
            held = self._compressed.hidden
            first, second = recover(module, [first, second], inputs, held, source.hidden, recovery_steps)
            down_weight = second.weight
        self._round(gate_up, first, moments, inputs)
        self._round(down, *self._fit(down, down_weight, self._targets(down)))

    def _targets(self, projection: Projection) -> list[Tensor]:
        """Returns the outputs to fit. A projection that joins the residual stream also mends the error already in it.

        Behind a norm of its own it cannot, since what it adds is then not linear in its weights.
        """
        if not projection.residual or projection.post_norm:
            return self._source.outputs
        return [
            self._module.stream(wanted - held)
            for wanted, held in zip(self._source.hidden, self._compressed.hidden, strict=True)
        ]

    def _moments(self, projection: Projection, inputs: list[Tensor]) -> Moments:
        source = self._source
        if not projection.residual:
            return Moments.of(inputs, source.texts)
        normed_next = source.outputs if projection.post_norm else source.hidden
        return Moments.of(inputs, source.texts, relative_weights(normed_next))

    def _fit_whole(self, projection: Projection) -> tuple[Linear, Moments, list[Tensor]]:
        """Takes the source through a projection that loses no neuron, and fits it."""
        linear = self._module.linears[projection.name]
        theirs = self._source.feed(self._module, projection)
        self._source.project(self._module, projection, linear, theirs)
        if not projection.residual and projection.outputs > 2 * projection.inputs:
            return self._fit(projection, linear.weight, theirs, linear)
        del theirs
        return self._fit(projection, linear.weight, self._targets(projection))

    def _fit(
        self, projection: Projection, weight: Tensor, targets: list[Tensor], through: Linear | None = None
    ) -> tuple[Linear, Moments, list[Tensor]]:
        inputs = self._compressed.feed(self._module, projection)
        moments = self._moments(projection, inputs)
        return refit(weight, moments, inputs, targets, through), moments, inputs

    def _round(self, projection: Projection, linear: Linear, moments: Moments, inputs: list[Tensor]) -> None:
        [(tensors, packed)] = _rounded(projection, [(linear, moments)], self._gradients[projection.name][None])
        self._tensors |= prefixed(projection.name, tensors)
        self._compressed.project(self._module, projection, packed, inputs)


def quantize_linear(linear: Linear, moments: Moments, form: WeightFormat, fine: int = 0) -> Tensors:
    """Returns a projection's tensors, but for its saliency. The `fine` inputs that vary most get a third plane."""
    return _quantize_together([(linear, moments)], form, fine)[0]


def _quantize_together(fits: Sequence[tuple[Linear, Moments]], form: WeightFormat, fine: int) -> list[Tensors]:
    results = []
    roundings = []
    for linear, moments in fits:
        tensors = {"mean": to_numpy(moments.input_mean), "bias": to_numpy(linear(moments.input_mean))}
        weight = linear.weight
        order = None
        if fine:
            order = fine_first(moments.hessian.diagonal(), fine)
            tensors |= {"mean": to_numpy(moments.input_mean[order]), "order": to_numpy(order.int())}
            weight = weight[:, order]
        roundings.append(Rounding.of(weight, moments.damped(order), form, fine))
        results.append(tensors | form.pack_scales(to_numpy(roundings[-1].scales)))
    codes = gptq(roundings, form, fine)
    return [
        tensors | form.pack_planes(list(map(to_numpy, planes))) for tensors, planes in zip(results, codes, strict=True)
    ]


def _quantize_scan(tensors: Tensors, head: Head, moments: Moments, runs: list[slice]) -> Tensors:
    """Rounds the head in runs of tokens. GPTQ treats each output alone, so they join to what the whole would give."""
    pieces = []
    for tokens in runs:
        rows = unpack_table(tensors, head.table, tokens)
        rows = functional.pad(rows, (0, 0, 0, -len(rows) % GROUP))
        pieces.append(quantize_linear(Linear(rows), moments, head.format))
    joined = {name: np.concatenate([piece[name] for piece in pieces], axis=-1) for name in pieces[0]}
    return joined | {"mean": pieces[0]["mean"]}


def _table(name: str, matrix: Tensor) -> Tensors:
    pieces = [pack_table(to_numpy(matrix[tokens])) for tokens in _token_runs(*matrix.shape)]
    rows, scales = map(np.concatenate, zip(*pieces, strict=True))
    return prefixed(name, {"rows": rows, "row_scales": scales})


def _token_runs(vocabulary: int, hidden: int) -> list[slice]:
    """Cuts a large table into pieces, since each step copies what it is given."""
    size = round_up(ceil_div(TABLE_PIECE, hidden), GROUP)
    return [slice(start, start + size) for start in range(0, vocabulary, size)]
