"""The base of each block's torch module. It runs the projections, and a subclass computes what lies between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import torch
from torch import Tensor, nn

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.description.weights import Projection
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.linear import Linear, PackedLinear

# Sees a projection's name and its centred inputs, and returns the inputs to use in their place.
Hook: TypeAlias = Callable[[str, Tensor], Tensor]
Module = TypeVar("Module", bound="BlockModule")


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight


def carried(architecture: Architecture) -> tuple[dict[int, slice], int]:
    """Returns where `hidden` carries each shared cache's keys and values, by the layer that writes it, and its width.

    In torch, all that passes between blocks is that one tensor: the residual stream, then any per-layer embeddings,
    then those, and last the result of any Mlp beside experts. So a stage that runs one layer at a time needs to know of
    none of them, and gradients reach them.
    """
    width = architecture.hidden + architecture.layer_width
    places = {}
    for block in architecture.blocks_of(Attention):
        if block.shared_cache is not None and block.writes_cache:
            places[block.shared_cache] = slice(width, width + 2 * block.kv_heads * block.head_size)
            width = places[block.shared_cache].stop
    is_beside = any(block.beside_experts for block in architecture.blocks_of(Mlp))
    return places, width + (architecture.hidden if is_beside else 0)


@dataclass(kw_only=True)
class State:
    """What a block keeps between calls while it samples text. A subclass adds its tensors."""

    length: int = 0  # the rows that it has seen


class BlockModule(nn.Module, ABC):
    """Runs one block, with a checkpoint's float projections or with packed ones. Only packed ones can be gated."""

    def __init__(
        self, block: Block, architecture: Architecture, linears: Mapping[str, Linear], weights: Mapping[str, Tensor]
    ) -> None:
        """Takes the other tensors as `weights`: a shared one by its name in a bundle, the rest by their local names."""
        super().__init__()
        self.block = block
        self.architecture = architecture
        self.projections = block.projections
        self.linears = cast(dict[str, Linear], nn.ModuleDict({p.name: linears[p.name] for p in self.projections}))
        self._names = list(weights)
        self._weights = nn.ParameterList(map(_as_parameter, weights.values()))

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self._weights, strict=True))

    def replace(
        self: Module,
        block: Block | None = None,
        linears: Mapping[str, Linear] | None = None,
        weights: Mapping[str, Tensor] | None = None,
    ) -> Module:
        """Returns a module that shares every part with this one but those given."""
        linears = {**self.linears, **(linears or {})}
        weights = {**self.weights, **(weights or {})}
        return type(self)(block or self.block, self.architecture, linears, weights)

    @staticmethod
    def new_state(block: Block, batch: int, capacity: int, like: Tensor) -> State:
        """Returns the empty state for `batch` texts of up to `capacity` tokens, with the type and device of `like`."""
        return State()

    def forward(
        self, hidden: Tensor, state: State | None = None, gate: Gate | None = None, hook: Hook | None = None
    ) -> Tensor:
        """Maps [batch, rows, hidden] to the same. Position 0, the attention sink, is neither gated nor counted."""
        first = 0 if state and state.length else 1
        running = self.running_rows(hidden[:, first:], gate) if gate else None
        y = hidden
        for projection in self.projections:
            linear = self.linears[projection.name]
            x = linear.centre(self.inputs(projection, hidden, y, state))
            if hook:
                x = hook(projection.name, x)
            if gate and isinstance(linear, PackedLinear) and linear.saliency:
                y = self._gated_product(projection, linear, x, linear.saliency(), gate, first, running)
            else:
                y = linear.product(x)
            hidden = self.join(projection, hidden, y)
        if state:
            state.length += hidden.shape[1]
        return hidden

    def _gated_product(
        self,
        projection: Projection,
        linear: PackedLinear,
        x: Tensor,
        saliency: Tensor,
        gate: Gate,
        first: int,
        running: Tensor | None,
    ) -> Tensor:
        name = f"{self.block.prefix}.{projection.name}"
        gate.see_inputs(name, x, saliency, projection.row_bytes)
        is_whole = gate.passes_whole(name, running)
        if is_whole and not (gate.observes_whole or saliency.requires_grad or x.requires_grad):
            gate.count_whole(len(x) * (x.shape[1] - first) * len(saliency) * projection.row_bytes)
        else:
            kept = gate.apply(name, linear.spread(x), saliency, projection.row_bytes, first, running)
            if not is_whole:
                return linear.planes_product(kept)
        return linear.int8_product(x) if name in gate.in_int8 else linear.product(x)

    @abstractmethod
    def mix(self, y: Tensor, state: State | None) -> Tensor:
        """Turns one projection's outputs into the next one's inputs. The rows follow those that `state` has seen."""

    def inputs(self, projection: Projection, hidden: Tensor, previous: Tensor, state: State | None = None) -> Tensor:
        """Returns a projection's inputs: the residual stream for the first, and else the previous outputs, mixed."""
        x = self.stream(hidden) if projection.name == self.projections[0].name else self.mix(previous, state)
        return self.normed(f"{projection.name}.norm", x) if projection.norm else x

    def join(self, projection: Projection, hidden: Tensor, y: Tensor) -> Tensor:
        """Returns the residual stream after a projection whose outputs are `y`."""
        if projection.post_norm:
            y = self.normed(f"{projection.name}.post_norm", y.to(hidden.dtype))
        if not projection.residual:
            return hidden
        stream = self.stream(hidden) + y
        if projection.gain:
            stream = stream * self.weights[f"{projection.name}.gain"]
        return self.with_stream(hidden, stream)

    def with_stream(self, hidden: Tensor, stream: Tensor) -> Tensor:
        return stream if stream.shape == hidden.shape else hidden.slice_scatter(stream, -1, 0, self.block.hidden)

    def stream(self, hidden: Tensor) -> Tensor:
        return hidden[..., : self.block.hidden]

    def normed(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self.weights[name], self.architecture.norm_epsilon)

    def running_rows(self, hidden: Tensor, gate: Gate) -> Tensor | None:
        """Returns which rows run the block, as [batch, rows, 1], or None if all do."""
        return None

    def fp16_factors(self, hidden: Tensor) -> list[float]:
        """Returns the powers of two with which `rescaled` keeps the block's state within FP16 on these inputs."""
        return []

    def rescaled(self, factors: list[float]) -> "BlockModule":
        """Returns a module that gives the same outputs to the bit, from a scaled state."""
        return self

    def rescaled_outputs(self) -> dict[str, list[int]]:
        """Returns, by projection, the sizes of the runs of outputs that `rescaled` may scale."""
        return {}


def _as_parameter(weight: Tensor) -> nn.Parameter:
    return weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, weight.requires_grad)
