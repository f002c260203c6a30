"""The packed model run under several gates at once, a layer at a time, so that each layer is unpacked only once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Tensors
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.packed import PackedNetwork
from dsa_edge.progress import Progress


class Simulation:
    """A change to a layer's entries in `tensors` holds from the next run on."""

    def __init__(self, tensors: Tensors, architecture: Architecture, progress: Progress) -> None:
        self.tensors, self.architecture, self._progress = tensors, architecture, progress
        self._network = PackedNetwork(tensors, architecture)

    def run(self, windows: Tensor, gates: Sequence[Gate], label: str) -> None:
        """Each gate gets a run of its own over the windows. Position 0 is not gated, and not counted."""
        for gate in gates:
            gate.reset()
            gate.hidden = list(self._network.embedding[windows].split(1))
        for layer in self._progress.track(self._network.layers, label):
            for gate in gates:
                gate.hidden = [layer(hidden, gate=gate) for hidden in gate.hidden]
        for gate in gates:
            gate.rate, gate.bypassed = round(float(gate.activation_rate()), 9), gate.bypassed_shares()

    def fine_logits(self, hidden: Tensor) -> Tensor:
        """From the INT8 rows alone."""
        return self._network.logits(hidden)

    def logits(self, hidden: Tensor, head_threshold: float = 0.0) -> Tensor:
        """As the Head operator gives them."""
        return self._network.two_stage_logits(hidden, head_threshold)

    def head_scores(self, gate: Gate) -> Tensor:
        """Those of the final states of a gate's latest run."""
        return self._network.head_scores(torch.cat(gate.hidden))
