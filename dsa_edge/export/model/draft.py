"""The draft layer in torch. It predicts several tokens from every position of a window at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.attention import FREQUENCIES
from dsa_edge.export.model.block import Hook, State, rms_norm
from dsa_edge.export.model.blocks.attention import Attention
from dsa_edge.export.model.blocks.mlp import Mlp
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Layer


@dataclass
class _Chains(State):
    """Keys and values by depth. Row i of each depth belongs to one chain of draft tokens."""

    depths: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class _ChainedAttention(Attention):
    """Lets a chain see the first depth up to its own row, and then only its own later rows."""

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        assert isinstance(state, _Chains) and self.block.window
        queries, keys, values = self.split_heads(y)
        depth = len(state.depths)
        rows = torch.arange(y.shape[1], device=y.device)
        queries, keys = (self.rotate(x, rows + depth).to(values.dtype) for x in (queries, keys))
        group = self.block.state.group  # no fused kernel takes both a mask and grouped heads
        state.depths.append((keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)))
        behind = rows[:, None] - rows
        first = (behind >= 0) & (behind + depth < self.block.window)
        mask = torch.cat([first, (behind == 0).repeat(1, depth)], dim=1)
        keys, values = (torch.cat(parts, dim=2) for parts in zip(*state.depths, strict=True))
        return functional.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)


class DraftNetwork(nn.Module):
    """`linears` are the fusion's and the layer's. `norms` are the layer's by projection, "input" and "head"."""

    def __init__(
        self,
        architecture: Architecture,
        frequencies: Tensor,
        norms: dict[str, Tensor],
        linears: dict[str, Linear],
        head: Linear,
    ) -> None:
        super().__init__()
        model = architecture.draft_model
        attention, mlp = model.blocks
        self.norms = {name: nn.Parameter(norm, norm.requires_grad) for name, norm in norms.items()}
        weights = {f"{name}.norm": norm for name, norm in self.norms.items()} | {FREQUENCIES: frequencies}
        self.layer = Layer([_ChainedAttention(attention, model, linears, weights), Mlp(mlp, model, linears, weights)])
        self.frequencies = frequencies
        self.linears = linears
        self.head = head
        self._epsilon = model.norm_epsilon

    def guesses(
        self, embedded: Tensor, states: Sequence[Tensor], depths: int, hook: Hook | None = None
    ) -> Iterator[Tensor]:
        """Yields the logits at each depth d, as [batch, rows - depths, choices]. Row i predicts token i + d + 2.

        `embedded` are a window's tokens, and `states` the model's two taps and its final state there.
        """
        rows = embedded.shape[1] - depths
        fusion = self.linears["fusion"]
        parts = [self._unit(x[:, :rows]) for x in states]
        embedded = self._unit(embedded)
        norm = self.norms["input"].to(parts[0].dtype)
        layer_states = _Chains(), State()
        for depth in range(1, depths + 1):
            x = fusion.centre(torch.cat([embedded[:, depth : depth + rows], *parts], dim=-1) * norm)
            hidden = self.layer(fusion.product(hook("fusion", x) if hook else x), layer_states, hook=hook)
            yield self.head(rms_norm(hidden, self.norms["head"], self._epsilon))
            no_tap = torch.zeros_like(parts[0])
            parts = [no_tap, no_tap, self._unit(hidden)]

    def _unit(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self._epsilon)
