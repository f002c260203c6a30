"""A whole model in torch. The operators' lowerings and kernels run the same description."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.block import Block
from dsa_edge.discovery import import_submodules
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.model import blocks
from dsa_edge.export.model.block import BlockModule, Hook, State, carried, rms_norm
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.linear import Linear, linear_product

LARGE_WEIGHTS = 2 * 10**9
LayerTable: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # from tokens and their embeddings to the per-layer ones

import_submodules(blocks.__name__)
_MODULES = {module.__name__: module for module in BlockModule.__subclasses__()}


def module_type(block: Block) -> type[BlockModule]:
    name = type(block).__name__
    if name not in _MODULES:
        raise DsaEdgeError(f"The block {block.kind!r} has no torch module: {blocks.__name__} lacks a class {name}.")
    return _MODULES[name]


def state_bytes(architecture: Architecture, capacity: int, dtype: torch.dtype) -> int:
    """Returns the size of `Network.new_states` for one text."""
    like = torch.empty(0, dtype=dtype, device="meta")
    states = [module_type(block).new_state(block, 1, capacity, like) for block in architecture.blocks]
    return sum(part.nbytes for state in states for part in vars(state).values() if isinstance(part, Tensor))


def is_large(architecture: Architecture) -> bool:
    """Whether export must work on this model in ways that save memory, which round a little differently."""
    tables = 1 if architecture.tied else 2
    return architecture.stored_weights + tables * architecture.vocabulary * architecture.hidden > LARGE_WEIGHTS


def first_hidden(architecture: Architecture, tokens: Tensor, embedded: Tensor, table: LayerTable | None) -> Tensor:
    """Returns what the first layer takes, as `carried` lays it out."""
    hidden = torch.cat([embedded, table(tokens, embedded)], dim=-1) if table else embedded
    room = carried(architecture)[1] - hidden.shape[-1]
    return functional.pad(hidden, (0, room)) if room else hidden


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


class Layer(nn.Module):
    """Runs its blocks in order."""

    def __init__(self, modules: Iterable[BlockModule]) -> None:
        super().__init__()
        self.blocks = cast(Sequence[BlockModule], nn.ModuleList(modules))

    @property
    def linears(self) -> dict[str, Linear]:
        return {name: linear for module in self.blocks for name, linear in module.linears.items()}

    def forward(
        self, hidden: Tensor, states: Sequence[State] = (), gate: Gate | None = None, hook: Hook | None = None
    ) -> Tensor:
        for index, module in enumerate(self.blocks):
            hidden = module(hidden, states[index] if states else None, gate, hook)
        return hidden


class OnDemand(Sequence[Layer]):
    """Layers that are read each time they are asked for, so that only one need be in memory."""

    def __init__(self, count: int, read: Callable[[int], Layer]) -> None:
        self._indices = range(count)
        self._read = read

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._read(self._indices[index])


@dataclass(init=False, repr=False, eq=False)  # so that dataclasses.replace works
class Network(nn.Module):
    architecture: Architecture
    embedding: Tensor
    layers: Sequence[Layer]  # submodules, unless they are read on demand
    norm: Tensor
    head: Tensor
    layer_table: LayerTable | None

    def __init__(
        self,
        architecture: Architecture,
        embedding: Tensor,
        layers: Sequence[Layer],
        norm: Tensor,
        head: Tensor,
        layer_table: LayerTable | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.layer_table = layer_table
        self.layers = layers if isinstance(layers, OnDemand) else cast(Sequence[Layer], nn.ModuleList(layers))
        for name, tensor in {"embedding": embedding, "norm": norm, "head": head}.items():
            self.register_buffer(name, tensor)

    def new_states(self, batch: int, capacity: int) -> list[list[State]]:
        """Returns what `forward` needs to take `batch` texts of up to `capacity` tokens in pieces."""
        layers = map(self.architecture.layer, range(self.architecture.layers))
        return [[module_type(b).new_state(b, batch, capacity, self.head) for b in layer] for layer in layers]

    def embed(self, tokens: Tensor) -> Tensor:
        return first_hidden(self.architecture, tokens, self.embedding[tokens], self.layer_table)

    def forward(self, tokens: Tensor, gate: Gate | None = None, states: Sequence[list[State]] = ()) -> Tensor:
        """Maps [batch, rows] to the last layer's [batch, rows, hidden]. Logits, being far larger, are a second call."""
        hidden = self.embed(tokens)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, states[index] if states else (), gate)
        return hidden

    def head_inputs(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden[..., : self.architecture.hidden], self.norm, self.architecture.norm_epsilon)

    def logits(self, hidden: Tensor) -> Tensor:
        return capped(linear_product(self.head_inputs(hidden), self.head), self.architecture.soft_cap)
