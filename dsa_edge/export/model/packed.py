"""A bundle's tensors as torch modules and back, so that later stages see the model that will ship, and can train it."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Literal, TypeAlias, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description import weights
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.block import Block
from dsa_edge.description.tensors import Tensors, prefixed
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.block import BlockModule
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.layer_table import PackedTable
from dsa_edge.export.model.linear import Linear, PackedLinear
from dsa_edge.export.model.network import Layer, Network, OnDemand, capped, first_hidden, module_type
from dsa_edge.export.model.stack import PackedStack
from dsa_edge.progress import Progress

Trainable: TypeAlias = Literal["scales", "mean", "bias", "saliency", "norm"]


def unpack_table(tensors: Tensors, name: str, tokens: Tensor | slice = slice(None)) -> Tensor:
    at = to_numpy(tokens) if isinstance(tokens, Tensor) else tokens
    return torch.as_tensor(weights.unpack_table(tensors[f"{name}.rows"][at], tensors[f"{name}.row_scales"][at]))


def embed_packed(tensors: Tensors, architecture: Architecture, tokens: Tensor) -> Tensor:
    """Returns what `PackedNetwork.embed` does, from the tables alone."""
    return first_hidden(
        architecture, tokens, unpack_table(tensors, "embedding", tokens), _layer_table(tensors, architecture)
    )


def _layer_table(tensors: Tensors, architecture: Architecture) -> PackedTable | None:
    return PackedTable(tensors, architecture) if architecture.layer_width else None


def unpack_block(tensors: Tensors, architecture: Architecture, block: Block) -> BlockModule:
    """Makes the module of a block. It has no use for a router, so `tensors` need not have one."""
    names = {name: name for name in block.shared_tensors()}
    names |= {name: f"{block.prefix}.{name}" for name, spec in block.own_tensors().items() if spec.role != "router"}
    linears = dict[str, Linear]()
    for projection in block.projections:
        name = f"{block.prefix}.{projection.name}"
        if projection.experts:
            linears[projection.name] = PackedStack(tensors, name, projection)
        else:
            linears[projection.name] = PackedLinear(tensors, name, projection.format)
        names |= {name: f"{block.prefix}.{name}" for name, spec in projection.tensors().items() if spec.role == "norm"}
    others = {name: torch.tensor(tensors[stored]) for name, stored in names.items()}
    return module_type(block)(block, architecture, linears, others)


def unpack_layer(tensors: Tensors, architecture: Architecture, index: int) -> Layer:
    return Layer(unpack_block(tensors, architecture, block) for block in architecture.layer(index))


class PackedNetwork(Network):
    """The model that a bundle's tensors hold. `logits` come from the head's INT8 rows alone.

    Layers are unpacked as they are used, until `unfreeze` makes them submodules.
    """

    def __init__(self, tensors: Tensors, architecture: Architecture) -> None:
        embedding = unpack_table(tensors, "embedding")
        head = embedding if architecture.tied else unpack_table(tensors, architecture.head.table)
        layers = OnDemand(architecture.layers, partial(unpack_layer, tensors, architecture))
        super().__init__(
            architecture,
            embedding,
            layers,
            torch.tensor(tensors[f"{architecture.head.name}.norm"]),
            head,
            _layer_table(tensors, architecture),
        )
        self.scan = PackedLinear(tensors, architecture.head.name, architecture.head.format)  # the head's INT4 copy
        self._stored = tensors

    def head_scores(self, hidden: Tensor) -> Tensor:
        """Returns what the head's gate compares with its threshold. An ungated head passes any."""
        centred = self.scan.centre(self.head_inputs(hidden))
        return centred.abs() * self.scan.saliency() if self.scan.saliency else torch.full_like(centred, torch.inf)

    def two_stage_logits(self, hidden: Tensor, head_threshold: float = 0.0) -> Tensor:
        """Maps [rows, hidden] to logits as the Head operator does: the scan's, but each bucket's best in INT8."""
        centred = self.scan.centre(self.head_inputs(hidden)) * (self.head_scores(hidden) >= head_threshold)
        logits = self.scan.product(centred)[:, : self.architecture.vocabulary]
        best = best_of_buckets(logits.detach(), self.architecture.head.buckets)
        fine = functional.linear(self.head_inputs(hidden), self.head).gather(1, best)
        return capped(
            logits.scatter_(1, best, fine), self.architecture.soft_cap
        )  # no gradient needs the scan's product

    def unfreeze(
        self, kinds: Collection[Trainable] = get_args(Trainable), padded: bool = False
    ) -> dict[Trainable, list[nn.Parameter]]:
        """Makes these parts of every layer's projections trainable, and returns their parameters in order.

        Those of scales and saliencies are the logarithms of gains, and those of means are shifts. Both start at 0.
        The others are the values. With `padded`, layers that differ only in their third planes get equal shapes.
        """
        self.layers = cast(list[Layer], nn.ModuleList(self.layers))
        parameters: dict[Trainable, list[nn.Parameter]] = {kind: [] for kind in kinds}
        for _, linear, norm in self._projections():
            linear.drop_matrices()
            if padded:
                linear.pad_planes()
            for kind, found in parameters.items():
                if kind != "norm":
                    found.append(linear.unfreeze(kind))
                elif norm is not None:
                    found.append(cast(nn.Parameter, norm.requires_grad_()))
        return parameters

    def tensors(self) -> Tensors:
        """Returns the tensors that it was made from, with the projections' as they now are."""
        tensors = dict(self._stored)
        for name, linear, norm in self._projections():
            tensors |= prefixed(name, linear.tensors())
            if norm is not None:
                tensors[f"{name}.norm"] = to_numpy(norm.clone())
        return tensors

    def _projections(self) -> Iterator[tuple[str, PackedLinear, Tensor | None]]:
        """Yields each projection's name, its module, and the weights of the norm before it."""
        for layer in self.layers:
            for module in layer.blocks:
                for name, linear in module.linears.items():
                    yield (
                        f"{module.block.prefix}.{name}",
                        cast(PackedLinear, linear),
                        module.weights.get(f"{name}.norm"),
                    )


def best_of_buckets(logits: Tensor, buckets: int) -> Tensor:
    """Returns the [rows, buckets] tokens that the head rescores."""
    padded = functional.pad(logits, (0, -logits.shape[1] % buckets), value=-torch.inf)
    places = padded.view(len(logits), -1, buckets).max(dim=1).indices
    return places * buckets + torch.arange(buckets, device=logits.device)


class Simulation:
    """Runs a packed model under several gates, unpacking each layer once. It reads `tensors` anew for each run."""

    def __init__(self, tensors: Tensors, architecture: Architecture, progress: Progress) -> None:
        self.tensors = tensors
        self.architecture = architecture
        self.progress = progress
        self.network = PackedNetwork(tensors, architecture)

    def run(self, windows: Tensor, gates: Sequence[Gate], label: str) -> None:
        """Runs the windows under each gate, and leaves the results in it."""
        for gate in gates:
            gate.reset()
            gate.hidden = list(self.network.embed(windows).split(1))
        for layer in self.progress.track(self.network.layers, label):
            for gate in gates:
                gate.hidden = [layer(hidden, gate=gate) for hidden in gate.hidden]
        for gate in gates:
            gate.rate = round(float(gate.activation_rate()), 9)
            gate.bypassed = gate.bypassed_shares()
