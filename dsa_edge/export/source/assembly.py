"""From a checkpoint's tensors to the torch model.

What a family does with constants is folded into its weights here, so that no operator needs to know of it.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.attention import ROPE_AXES, Attention
from dsa_edge.description.blocks.experts import GAIN, ROUTER, Experts
from dsa_edge.description.blocks.layer_embedding import LayerEmbedding
from dsa_edge.description.weights import Projection
from dsa_edge.export.families.llama import LlamaConfig, Take
from dsa_edge.export.families.rope import Rotation
from dsa_edge.export.model.block import BlockModule
from dsa_edge.export.model.blocks.attention import HEAD_NORMS
from dsa_edge.export.model.layer_table import SourceTable
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Layer, Network, OnDemand, module_type
from dsa_edge.export.model.stack import Stack

LAYER_ROWS = "model.embed_tokens_per_layer.weight"


def assemble(config: LlamaConfig, take: Take) -> Network:
    """Builds the FP32 model, whose layers are read when they are used."""
    architecture = config.architecture()
    table = architecture.vocabulary, architecture.hidden
    embedding = take("model.embed_tokens.weight", table).mul_(config.embedding_scale())
    norm = take(f"{config.final_norm}.weight", (architecture.hidden,)) + config.norm_offset
    norm *= config.logit_scale()
    if architecture.tied:  # the head shares the scaled embedding, so the last norm divides by that scale again
        norm /= config.embedding_scale()
    head = embedding if architecture.tied else take("lm_head.weight", table)

    def layer(index: int) -> Layer:
        return Layer(BlockReader(config, take, block).module(architecture) for block in architecture.layer(index))

    return Network(
        architecture, embedding, OnDemand(architecture.layers, layer), norm, head, read_layer_table(config, take)
    )


def read_layer_table(config: LlamaConfig, take: Take) -> SourceTable | None:
    """Returns the per-layer embeddings, if the model has any. Each is the sum of two parts, over the root of 2."""
    architecture = config.architecture()
    blocks = architecture.blocks_of(LayerEmbedding)
    if not blocks:
        return None
    width = blocks[0].width
    rows = take(LAYER_ROWS, (architecture.vocabulary, architecture.layer_width), mapped=True)
    matrix = take("model.per_layer_model_projection.weight", (architecture.layer_width, architecture.hidden))
    norm = take("model.per_layer_projection_norm.weight", (width,))
    padding = getattr(config, "pad_token_id", None) or 0
    return SourceTable(
        rows, (width / 2) ** 0.5, matrix / architecture.hidden**0.5, norm / 2**0.5, padding, architecture.norm_epsilon
    )


def within_fp16(network: Network, window: Tensor) -> Network:
    """Returns the same model, with every block's state well within FP16 on this window. BF16's range is far wider.

    The projections need no such care, since their kernels scale each run of inputs themselves.
    """
    hidden = network.embed(window[None])
    factors = {}
    for layer in network.layers:
        for module in layer.blocks:
            factors[module.block] = module.fp16_factors(hidden)
            hidden = module(hidden)

    def rescaled(index: int) -> Layer:
        return Layer(module.rescaled(factors[module.block]) for module in network.layers[index].blocks)

    return replace(network, layers=OnDemand(len(network.layers), rescaled))


class BlockReader:
    """Reads one block from a checkpoint."""

    def __init__(self, config: LlamaConfig, take: Take, block: Block) -> None:
        self._config = config
        self._block = block
        self._modules = config.modules_of(block)
        self._take_any = take

    def _take(self, name: str, shape: tuple[int, ...], mapped: bool = False) -> Tensor:
        return self._take_any(f"model.layers.{self._block.layer}.{name}", shape, mapped)

    def module(self, architecture: Architecture) -> BlockModule:
        block = self._block
        weights = self._config.own_weights(block, self._take)
        if isinstance(block, Attention):
            weights |= self._attention_weights(block)
        if isinstance(block, Experts):
            return self._experts(block, architecture, weights)
        linears = {}
        for projection in block.projections:
            read = partial(self.read, projection)
            bias = read("bias") if projection.name in self._config.biased() else None
            linears[projection.name] = Linear(read("weight", projection.inputs), bias=bias)
            for name, spec in projection.tensors().items():
                if name == f"{projection.name}.gain":
                    weights[name] = self._take("layer_scalar", spec.shape)
                elif spec.role == "norm":
                    weights[name] = self._norm(name, *spec.shape)
        return module_type(block)(block, architecture, linears, weights)

    def _experts(self, block: Experts, architecture: Architecture, weights: dict[str, Tensor]) -> BlockModule:
        gate_up, down = block.projections
        modules = self._modules
        gates, ups = self._take(
            f"{modules['experts']}.gate_up_proj", (block.routed, gate_up.outputs, block.hidden)
        ).chunk(2, 1)
        downs = self._take(f"{modules['experts']}.down_proj", (block.routed, block.hidden, block.neurons))
        if scales := modules.get("experts.scales"):
            downs *= self._take(str(scales), (block.routed,))[:, None, None]
        matrices = [list(gates), list(ups), list(downs)]
        router = self._take(f"{modules[ROUTER]}.weight", (block.routed, block.hidden))
        if width := block.shared * block.neurons:
            shapes = {"gate": (width, block.hidden), "up": (width, block.hidden), "down": (block.hidden, width)}
            for found, (part, shape) in zip(matrices, shapes.items(), strict=True):
                found += self._take(f"{modules['experts.shared']}.{part}_proj.weight", shape).chunk(
                    block.shared, int(part == "down")
                )
            scores = self._take(f"{modules['experts.shared_gate']}.weight", (1, block.hidden))
            router = torch.cat([router, scores.expand(block.shared, -1)])
        norms = [name for name, spec in (block.own_tensors() | gate_up.tensors()).items() if spec.role == "norm"]
        for name in (name for name in norms if name not in weights):
            weights[name] = self._take("layer_scalar", (1,)) if name == GAIN else self._norm(name, block.hidden)
        pairs = zip(*matrices[:2], strict=True)
        linears = {
            gate_up.name: Stack(Linear(torch.stack(pair, dim=1).flatten(0, 1)) for pair in pairs),
            down.name: Stack(Linear(matrix.mul_(self._config.residual_scale())) for matrix in matrices[2]),
        }
        return module_type(block)(block, architecture, linears, weights | {ROUTER: router})

    def _norm(self, name: str, size: int) -> Tensor:
        return self._take(f"{self._modules[name]}.weight", (size,)) + self._config.norm_offset

    def read(self, projection: Projection, kind: str, *columns: int) -> Tensor:
        """Returns a projection's "weight" or "bias". Before an activation, a neuron's two rows are neighbours."""
        block = self._block
        if projection.activation != "none":
            halves = self._pieces(projection, kind, [projection.outputs // 2] * 2, columns)
            return torch.stack(halves, dim=1).flatten(0, 1)
        if isinstance(block, Attention) and projection.name == "qkv":
            return self._read_qkv(block, projection, kind, columns)
        whole = torch.cat(self._pieces(projection, kind, block.output_parts(projection), columns))
        return whole.mul_(self._config.residual_scale()) if projection.residual else whole

    def _read_qkv(self, block: Attention, projection: Projection, kind: str, columns: tuple[int, ...]) -> Tensor:
        """A checkpoint has each head's output gate right after its query. Here the gates follow the values."""
        for_queries, for_keys, for_values, for_gates = block.qkv_sizes
        both, keys, values = self._pieces(projection, kind, [for_queries + for_gates, for_keys, for_values], columns)
        both = both.view(block.heads, -1, both[0].numel())
        queries, gates = both.tensor_split([block.head_size], dim=1)
        keys = keys.view(len(keys) // block.head_size, block.head_size, both.shape[2])
        gains, order = self._rope_folds(block)
        if not block.head_norms:
            queries.mul_(gains[:, None])
        return torch.cat([x.reshape(-1, *columns) for x in (queries[:, order], keys[:, order], values, gates)])

    def _pieces(self, projection: Projection, kind: str, sizes: list[int], columns: tuple[int, ...]) -> list[Tensor]:
        """Reads runs of rows of these sizes, from one fused module of the checkpoint or from one module for each."""
        names = self._modules[projection.name]
        if isinstance(names, str):
            return list(self._take(f"{names}.{kind}", (projection.outputs, *columns)).split(sizes))
        shapes = zip(names, ((size, *columns) for size in sizes), strict=True)
        return [self._take(f"{name}.{kind}", shape) if shape[0] else torch.empty(shape) for name, shape in shapes]

    def _attention_weights(self, block: Attention) -> dict[str, Tensor]:
        weights = {block.frequencies: _frequencies(self._config.rotation(block.rope_table), block.head_size)}
        if block.rope_axes:
            weights[ROPE_AXES] = torch.tensor(self._config.rope_axes()).float()
        if block.head_norms:
            gains, order = self._rope_folds(block)
            of_keys = self._norm("key_norm", block.head_size) if block.writes_cache else torch.ones(block.head_size)
            norms = [self._norm("query_norm", block.head_size) * gains, of_keys]
            weights[HEAD_NORMS] = torch.stack(norms)[:, order]
        return weights

    def _rope_folds(self, block: Attention) -> tuple[Tensor, Tensor]:
        """Returns a factor for each channel of a query, and the order of a head's channels.

        The queries take the keys' share of RoPE's gain too, which gives the same scores.
        """
        rotation = self._config.rotation(block.rope_table)
        gains = torch.full((block.head_size,), self._config.query_scale(block.head_size))
        gains[: rotation.channels] *= rotation.gain**2
        return gains, torch.tensor(rotation.channel_order(block.head_size))


def _frequencies(rotation: Rotation, head_size: int) -> Tensor:
    """Returns radians per position for each pair of channels, in FP32 as transformers has them, or 0 without RoPE."""
    plain: Tensor = 1 / rotation.theta ** (torch.arange(0, rotation.channels, 2).float() / rotation.channels)
    slowed = plain / (torch.tensor(rotation.slowdown) if isinstance(rotation.slowdown, list) else rotation.slowdown)
    if rotation.kept:
        slowed = torch.lerp(slowed, plain, torch.as_tensor(rotation.kept(plain)).float().clamp(0, 1))
    return functional.pad(slowed, (0, head_size // 2 - len(slowed)))
