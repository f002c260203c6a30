"""The draft layer in torch. It makes several guesses from every position of a window at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.layers import AttentionSpec
from dsa_edge.export.model.attention import KVCache
from dsa_edge.export.model.layer import Layer, Tap, rms_norm
from dsa_edge.export.model.linear import Linear


@dataclass
class _Chains(KVCache):
    """Row i of each depth is one chain of guesses. It sees the first depth up to row i, and its own later rows."""

    depths: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class _ChainedLayer(Layer):
    def _attend(self, stage: AttentionSpec, qkv: Tensor, cache: KVCache | None) -> Tensor:
        assert isinstance(cache, _Chains) and stage.cache.window
        queries, keys, values = self.split_heads(qkv)
        depth, rows = len(cache.depths), torch.arange(qkv.shape[1], device=qkv.device)
        queries, keys = (self.rotate(x, rows + depth).to(values.dtype) for x in (queries, keys))
        group = stage.heads // stage.cache.kv_heads  # no fused kernel takes both a mask and grouped heads
        cache.depths.append((keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)))
        behind = rows[:, None] - rows
        mask = torch.cat([(behind >= 0) & (behind + depth < stage.cache.window), *[behind == 0] * depth], dim=1)
        keys, values = (torch.cat(parts, dim=2) for parts in zip(*cache.depths, strict=True))
        return functional.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)


class DraftNetwork(nn.Module):
    """`projections` are the fusion's and the layer's, and `norms` are the layer's, "input" and "head"."""

    def __init__(
        self,
        shape: Architecture,
        frequencies: Tensor,
        norms: dict[str, Tensor],
        projections: dict[str, Linear],
        head: Linear,
    ) -> None:
        super().__init__()
        model, self._epsilon = shape.draft_model, shape.norm_epsilon
        stages = model.layer(0).projections
        own_norms = {name: norms[name] for name, stage in stages.items() if stage.norm}
        self.layer = _ChainedLayer(model, frequencies, own_norms, {name: projections[name] for name in stages})
        self.norms, self.projections, self.head = norms | dict(self.layer.norms.items()), projections, head

    def guesses(
        self, embedded: Tensor, states: Sequence[Tensor], depths: int, tap: Tap | None = None
    ) -> Iterator[Tensor]:
        """The logits at each depth d, as [batch, rows - depths, choices]. Row i guesses the token at i + d + 2.

        `embedded` are a window's tokens, and `states` the model's two taps and its final state there.
        """
        rows, fusion = embedded.shape[1] - depths, self.projections["fusion"]
        parts, chains = [self._unit(x[:, :rows]) for x in states], _Chains(embedded, embedded)
        embedded, norm = self._unit(embedded), self.norms["input"].to(parts[0].dtype)
        for depth in range(1, depths + 1):
            x = fusion.centre(torch.cat([embedded[:, depth : depth + rows], *parts], dim=-1) * norm)
            hidden = self.layer(fusion.product(tap("fusion", x) if tap else x), tap, chains)
            yield self.head(rms_norm(hidden, self.norms["head"], self._epsilon))
            parts = [torch.zeros_like(parts[0])] * 2 + [self._unit(hidden)]

    def _unit(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self._epsilon)
