"""A mixture of experts in torch. Each expert's matrices run only on the rows that chose it."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.blocks import experts
from dsa_edge.description.blocks.experts import GAIN, MLP_NORM, OWN_NORM, ROUTER, ROUTER_NORM, SUM_NORM
from dsa_edge.description.weights import Projection
from dsa_edge.export.model.block import BlockModule, Hook, State
from dsa_edge.export.model.blocks.mlp import glu
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.stack import PackedStack, Routing, Stack


class Experts(BlockModule):
    block: experts.Experts

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        return glu(y, self.block.activation)

    def route(self, hidden: Tensor) -> Routing:
        """Chooses as RouteExperts does, and always in FP32."""
        block = self.block
        with torch.autocast(hidden.device.type, enabled=False):
            scores = functional.linear(
                self.normed(ROUTER_NORM, self.stream(hidden).float()), self.weights[ROUTER].float()
            )
        of_routed, of_shared = scores.tensor_split([block.routed], dim=-1)
        chosen = of_routed.argsort(dim=-1, descending=True, stable=True)[..., : block.chosen]
        if block.renormalized:
            weights = of_routed.gather(-1, chosen).softmax(dim=-1)
        else:
            weights = of_routed.softmax(dim=-1).gather(-1, chosen)
        always = torch.arange(block.routed, scores.shape[-1], device=scores.device).expand_as(of_shared)
        return Routing(torch.cat([chosen, always], dim=-1), torch.cat([weights, of_shared.sigmoid()], dim=-1), scores)

    def forward(
        self, hidden: Tensor, state: State | None = None, gate: Gate | None = None, hook: Hook | None = None
    ) -> Tensor:
        """A hook sees [batch, rows, chosen, inputs]."""
        first = 0 if state and state.length else 1
        routing = self.route(hidden)
        gate_up, down = self.projections
        x = self.inputs(gate_up, hidden, hidden)[:, :, None].expand(-1, -1, gate_up.chosen, -1)
        y = self._project(gate_up, x, routing, first, gate, hook)
        y = self._project(down, self.mix(y, state), routing, first, gate, hook)
        if state:
            state.length += hidden.shape[1]
        return self._join(hidden, (y * routing.weights[..., None]).sum(dim=2))

    def _project(
        self, projection: Projection, x: Tensor, routing: Routing, first: int, gate: Gate | None, hook: Hook | None
    ) -> Tensor:
        stack = cast(Stack | PackedStack, self.linears[projection.name])
        if isinstance(stack, PackedStack):
            x = stack.centre_pairs(x, routing)
        if hook:
            x = hook(projection.name, x)
        if not (gate and isinstance(stack, PackedStack) and stack.saliency):
            return stack.pairs_product(x, routing)
        name = f"{self.block.prefix}.{projection.name}"
        # Not through the weights' gradient, or the router would learn to save bytes by weakening its choices.
        worth = routing.rows_of(stack.saliency())[:, first:] * routing.weights[:, first:, :, None].detach()
        gate.see_inputs(name, x, worth, projection.row_bytes)
        if name in gate.in_int8:
            return stack.pairs_int8_product(x, routing)
        spread = stack.spread(x)
        kept = gate.apply(name, spread.flatten(2), worth.flatten(2), projection.row_bytes, first, None, shares=False)
        if gate.passes_whole(name):
            return stack.pairs_product(x, routing)
        return stack.pairs_planes_product(kept.view(spread.shape), routing)

    def _join(self, hidden: Tensor, y: Tensor) -> Tensor:
        block = self.block
        if block.beside_mlp:
            of_mlp = self.normed(MLP_NORM, hidden[..., -block.hidden :])
            y = self.normed(SUM_NORM, of_mlp + self.normed(OWN_NORM, y.to(hidden.dtype)))
        stream = self.stream(hidden) + y
        return self.with_stream(hidden, stream * self.weights[GAIN] if block.gain else stream)
