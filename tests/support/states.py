"""A tiny model for each kind of state."""

from dsa_edge.description.blocks.short_conv import ShortConv
from dsa_edge.evaluate.shapes import like_gemma_4, transformer, with_delta_layers, with_experts

CONTEXT = 128
TREE = -1, 0, 0, 1, 0, 2, 3, 1, 5, 6, 4, 8, 3, 11, 0, 13  # each row's parent
_SIZES = 64, (2, 1, 16), [32, 32], 45


def _with_convolutions(architecture, taps):
    """`taps` are by the layer whose attention a convolution replaces."""
    blocks = [
        ShortConv(layer=block.layer, hidden=block.hidden, taps=taps[block.layer])
        if block.kind == "attention" and block.layer in taps
        else block
        for block in architecture.blocks
    ]
    return architecture.with_options(blocks=tuple(blocks))


MODELS = {
    "cache": transformer(*_SIZES),
    "int8-pooled": transformer(*_SIZES, cache_type="int8", router="pooled"),
    "ring": transformer(*_SIZES, windows={1: 6}, window_margin=64),
    "convolution": _with_convolutions(transformer(*_SIZES), {0: 3, 1: 4}),
    "hybrid": _with_convolutions(transformer(*_SIZES), {0: 3}),
    "delta": with_delta_layers(transformer(*_SIZES), (1, 2), (16, 32), every=2),
    "experts": with_experts(transformer(*_SIZES), 5, 2, shared=1).with_bits(5),
    "shared": like_gemma_4(transformer(*_SIZES[:2], [32] * 4, 45, {0: 6, 2: 6}, window_margin=64), 32, 2, 32),
}
