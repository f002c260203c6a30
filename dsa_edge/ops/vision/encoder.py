"""The vision encoder's nodes. They come last in the graph, and run once for each frame."""

from collections.abc import Callable

from dsa_edge.description.tensors import TensorSpecs, floats
from dsa_edge.description.vision import AXIS_FREQUENCIES, VISION, DenseSpec, Vision
from dsa_edge.ops.operator import Attributes, Names
from dsa_edge.ops.vision.dense_linear import dense_attributes
from dsa_edge.ops.vision.frame_io import FRAME_TOKENS, PATCHES, PIXELS, PLACES, feature_names


def encoder_inputs(vision: Vision) -> TensorSpecs:
    return {PIXELS: floats(PATCHES, vision.patch_values), PLACES: floats(PATCHES, 4)}


def largest_sizes(vision: Vision) -> dict[str, int]:
    return {PATCHES: vision.most_patches, FRAME_TOKENS: vision.most_tokens}


def add_encoder(add: Callable[[str, str, Names, Attributes], Names], vision: Vision, outputs: int) -> None:
    """`add` takes a node's operator, name, wiring and attributes, and returns its tensors' names."""

    def product(spec: DenseSpec, x: str, **wiring: str) -> str:
        attributes = dense_attributes(spec, vision.norm_epsilon)
        return add("DenseLinear", f"{VISION}.{spec.name}", {"x": x, **wiring}, attributes)["y"]

    positions = add("Positions", f"{VISION}.positions", {"places": PLACES}, {})["y"]
    stream = product(vision.patch_projection, PIXELS, residual=positions)
    heads = {"heads": vision.heads, "head_size": vision.head_size, "rope": int(vision.rope)}
    for index in range(vision.layers):
        qkv, out, up, down = vision.layer(index)
        wiring = {"qkv": product(qkv, stream), "places": PLACES, "frequencies": f"{VISION}.{AXIS_FREQUENCIES}"}
        mixed = add("FullAttention", f"{VISION}.layers.{index}.attention", wiring, heads)["y"]
        stream = product(out, mixed, residual=stream)
        stream = product(down, product(up, stream), residual=stream)
        for name, (layer, (*first, last)) in zip(feature_names(vision), vision.connectors(outputs), strict=True):
            if layer == index:
                product(last, product(first[0], stream) if first else stream, y=name)
