"""Random weights in the shapes of real models, for timing without a checkpoint."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dsa_edge.bundle.manifest import DENSE, HeadSettings, Mode, rate_for
from dsa_edge.description.architecture import DRAFT, Architecture
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.blocks.experts import ROUTER, Experts
from dsa_edge.description.blocks.gated_delta import GatedDelta
from dsa_edge.description.blocks.layer_embedding import LAYER_TABLE, LayerEmbedding
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.description.cache import cache_type
from dsa_edge.description.tensors import Array, Tensors, TensorSpec, TensorSpecs, prefixed
from dsa_edge.description.weights import GROUP, MIN_BITS, Projection, WeightFormat
from dsa_edge.files import DEFAULT_RECIPE, RECIPES, read_yaml
from dsa_edge.ops.graph import Graph, make_graph

_RECIPE = RECIPES / f"{DEFAULT_RECIPE}.yaml"
_CODE_SPREAD = 4.64  # the root mean square of a uniform code, less the zero point
# Queries and keys are made large enough that attention is peaked, as a trained model's is.
# Averaged over all keys alike, every token would soon look the same to the gate and the router.
_GAINS = {"qkv": 1.7, "out": 0.2, "delta_out": 0.2, "down": 0.7, "expert_down": 2.0}
# The reciprocal of each projection's typical input, so that one threshold thins them all.
_SALIENCY = {"out": 1.6, "down": 3.0, "expert_gate_up": 8.0, "expert_down": 24.0}
_WORTH = 1.0, 0.35, 0.12  # of each plane. An input that has the third is usually a large one


def transformer(
    hidden: int,
    heads: tuple[int, int, int],
    neurons: list[int],
    vocabulary: int,
    windows: Mapping[int, int] | None = None,
    **options: Any,
) -> Architecture:
    """Returns a model of attention and MLPs. `heads` are the query heads, the KV heads and their size."""
    sizes: dict[str, Any] = dict(zip(("heads", "kv_heads", "head_size"), heads, strict=True))
    blocks = list[Block]()
    for layer, width in enumerate(neurons):
        window = windows.get(layer) if windows else None
        table: Any = "sliding" if window else "frequencies"
        blocks.append(Attention(layer=layer, hidden=hidden, window=window, rope_table=table, **sizes))
        blocks.append(Mlp(layer=layer, hidden=hidden, neurons=width))
    usual = Architecture(
        hidden=hidden, vocabulary=vocabulary, max_context=131072, norm_epsilon=1e-5, tied=True, blocks=tuple(blocks)
    )
    return usual.with_options(**options)


def with_delta_layers(
    architecture: Architecture, heads: tuple[int, int], sizes: tuple[int, int], every: int = 4
) -> Architecture:
    """Returns a model like Qwen3.5, which keeps attention only in the last of `every` so many layers, and gates it.

    `heads` and `sizes` are those of the keys and of the values.
    """
    names = "key_heads", "value_heads", "key_size", "value_size"
    delta: dict[str, Any] = dict(zip(names, (*heads, *sizes), strict=True), hidden=architecture.hidden, taps=4)
    blocks = [
        GatedDelta(layer=block.layer, **delta) if isinstance(block, Attention) and (block.layer + 1) % every else block
        for block in architecture.blocks
    ]
    return architecture.with_options(blocks=tuple(blocks)).with_options(output_gate=True, head_norms=True)


def with_experts(architecture: Architecture, routed: int, chosen: int, **options: Any) -> Architecture:
    """Returns a model in which each MLP has become a mixture of experts of its size."""
    sizes: dict[str, Any] = {"hidden": architecture.hidden, "routed": routed, "chosen": chosen, **options}
    blocks = [
        Experts(layer=block.layer, neurons=block.neurons, **sizes) if isinstance(block, Mlp) else block
        for block in architecture.blocks
    ]
    return architecture.with_options(blocks=tuple(blocks)).with_bits(MIN_BITS)


def like_gemma_4(architecture: Architecture, full_head_size: int, own_caches: int, width: int) -> Architecture:
    """Returns a model with per-layer embeddings of this `width`, in which only the first layers have caches."""
    attention = architecture.blocks_of(Attention)
    owners = {block.window: block.layer for block in attention[:own_caches]}
    blocks = list[Block]()
    for block, mlp in zip(attention, architecture.blocks_of(Mlp), strict=True):
        changes: dict[str, Any] = {} if block.window else {"head_size": full_head_size}
        if block.layer >= owners[block.window]:
            changes |= {"shared_cache": owners[block.window], "writes_cache": block.layer < own_caches}
        embedding = LayerEmbedding(layer=block.layer, hidden=block.hidden, width=width, index=block.layer, gain=True)
        blocks += [block.model_copy(update=changes), mlp, embedding]
    options = {"head_norms": True, "value_norm": True, "post_norm": True, "activation": "geglu", "soft_cap": 30.0}
    return architecture.with_options(blocks=tuple(blocks)).with_options(norm_epsilon=1e-6, **options)


SHAPES = {
    "llama-3.2-1b": transformer(2048, (32, 8, 64), [8192] * 16, 128256),
    "smollm2-1.7b": transformer(2048, (32, 32, 64), [8192] * 24, 49152),
    "qwen3-1.7b": transformer(
        2048, (16, 8, 128), [6144] * 28, 151936, max_context=40960, norm_epsilon=1e-6, head_norms=True
    ),
    "qwen3.5-2b": with_delta_layers(
        transformer(2048, (8, 2, 256), [6144] * 24, 248320, max_context=262144, norm_epsilon=1e-6), (16, 16), (128, 128)
    ),
    "qwen3-30b-a3b": with_experts(
        transformer(
            2048, (32, 4, 128), [768] * 48, 151936, max_context=40960, norm_epsilon=1e-6, head_norms=True, tied=False
        ),
        128,
        8,
    ),
    "gemma-3-1b": transformer(
        1152, (4, 1, 256), [6912] * 26, 262144, windows={layer: 512 for layer in range(26) if (layer + 1) % 6}
    ).with_options(max_context=32768, norm_epsilon=1e-6, head_norms=True, post_norm=True, activation="geglu"),
    "gemma-4-e2b": like_gemma_4(
        transformer(
            1536,
            (8, 1, 256),
            [6144] * 15 + [12288] * 20,
            262144,
            windows={layer: 512 for layer in range(35) if (layer + 1) % 5},
        ),
        full_head_size=512,
        own_caches=15,
        width=256,
    ),
}


def as_exported(name: str, cache: str | None = None) -> Architecture:
    """Returns one of the shapes, in the formats of the default recipe. `cache` replaces the type of its KV cache."""
    recipe = read_yaml(_RECIPE)
    head = HeadSettings.model_validate(recipe["head"])
    weight_format = WeightFormat(scale_type=recipe["scales"])
    plain = SHAPES[name].with_options(
        format=weight_format,
        head_format=weight_format,
        cache_type=cache_type(cache or recipe["cache"]),
        gated_head=head.gated,
        head_buckets=head.buckets,
    )
    return plain.with_bits(recipe["bits"])


def with_default_draft(architecture: Architecture) -> Architecture:
    return architecture.with_draft(read_yaml(_RECIPE)["tuning"]["draft_vocabulary"])


def default_bits() -> float:
    return float(read_yaml(_RECIPE)["bits"])


def default_modes(tuned: bool = False, experts: bool = False) -> dict[str, Mode]:
    """Returns the default recipe's modes, at which random weights are timed. Their budgets are fixed."""
    recipe = read_yaml(_RECIPE)
    changes = recipe["tuning"]["modes"] if tuned else {}
    modes = {name: mode | changes.get(name, {}) for name, mode in recipe["modes"].items()}
    key = "with_experts" if experts else "bits_per_weight"
    read = {name: mode.get(key, mode["bits_per_weight"]) for name, mode in modes.items()}
    rates = {name: {"rate": rate_for(bits, recipe["bits"])} for name, bits in read.items()}
    covering = {name: Mode.model_validate(modes[name] | rates[name], extra="ignore") for name in modes}
    return {"dense": DENSE, **{name: mode.without_coverage() for name, mode in covering.items()}}


def default_ladder(tuned: bool = False) -> list[float]:
    recipe = read_yaml(_RECIPE)
    listed = (recipe["tuning"] if tuned else recipe)["ladder"]
    return sorted({*listed, *(mode.rate for mode in default_modes(tuned).values())}, reverse=True)


def default_head_rate(rate: float) -> float:
    """Returns the share of the head's scan that the default recipe reads at an activation rate, tuned or not."""
    return HeadSettings.model_validate(read_yaml(_RECIPE)["head"]).rate_at(rate)


def random_graph(architecture: Architecture, seed: int = 0) -> Graph:
    return make_graph(architecture, random_tensors(architecture, seed))


def random_tensors(architecture: Architecture, seed: int = 0) -> Tensors:
    """Returns every tensor of the decoder and the draft layer."""
    random = np.random.default_rng(seed)
    specs = architecture.decoder_tensors()
    head = architecture.head
    tensors = _ones(head.tensors())
    for table in dict.fromkeys(("embedding", head.table)):
        tensors[f"{table}.rows"] = _bits(random, specs[f"{table}.rows"])
        tensors[f"{table}.row_scales"] = np.full(head.vocabulary, 2 / 74 / head.hidden**0.5, np.float32)
    tensors |= prefixed(head.name, random_projection(random, head.hidden, head.outputs, 2.0, head.format))
    if host := architecture.host_tensors():
        rows, scales = host.values()
        tensors |= prefixed(
            LAYER_TABLE, {"rows": _bits(random, rows), "row_scales": np.full(scales.shape, 1 / 74, "f")}
        )
    return tensors | _random_blocks(random, architecture) | random_draft(architecture)


def random_draft(architecture: Architecture) -> Tensors:
    """Returns the tensors of the draft layer, if there is one."""
    if not architecture.draft:
        return {}
    random = np.random.default_rng(1)
    fusion = architecture.draft_fusion
    choices = architecture.draft.vocabulary
    tensors = _random_blocks(random, architecture.draft_model)
    tensors |= prefixed("fusion", random_projection(random, fusion.inputs, fusion.outputs, 1.0, fusion.format))
    rank = architecture.hidden
    if bottleneck := architecture.draft_bottleneck:
        rank = bottleneck.outputs
        tensors |= prefixed("bottleneck", random_projection(random, bottleneck.inputs, rank, 1.0, fusion.format))
    tensors |= prefixed("head", random_projection(random, rank, choices, 2.0, fusion.format))
    tensors["fusion.mean"][:] = 0
    tensors["head.choices"] = random.permutation(architecture.vocabulary)[:choices].astype(np.int32)
    return _ones(architecture.draft_tensors()) | prefixed(DRAFT, tensors)


def random_projection(
    random: np.random.Generator,
    inputs: int,
    outputs: int,
    gain: float,
    weight_format: WeightFormat | None = None,
    fine: int = 0,
) -> Tensors:
    """Returns a matrix with scales of either sign, as GPTQ's are. That cancels the codes' mean of -0.5."""
    weight_format = weight_format or WeightFormat()
    specs = weight_format.tensors(inputs, outputs, fine)
    size = inputs // GROUP, outputs
    scales = random.uniform(0.75, 1.25, size) * random.choice([-gain, gain], size) / (_CODE_SPREAD * inputs**0.5)
    tensors = {
        "codes": _bits(random, specs["codes"]),
        **weight_format.pack_scales(scales),
        "mean": 0.02 * random.standard_normal(inputs, np.float32),
        "bias": 0.001 * random.standard_normal(outputs, np.float32),
    }
    if fine:
        first, others = np.split(random.permutation(inputs).astype(np.int32), [fine])
        tensors["order"] = np.concatenate([np.sort(first), np.sort(others)])
        tensors["fine_codes"] = _bits(random, specs["fine_codes"])
    return tensors


def random_saliency(random: np.random.Generator, projection: Projection) -> Array:
    """Returns saliencies near 1 for the first plane, and lower for each further one, as a real model's are."""
    of_inputs = random.uniform(0.8, 1.25, projection.inputs).astype(np.float32)
    return np.concatenate(
        [of_inputs[:size] * worth for size, worth in zip(projection.plane_sizes, _WORTH, strict=False)]
    )


def _random_blocks(random: np.random.Generator, architecture: Architecture) -> Tensors:
    """Returns the blocks' tensors. A norm's weights are ones, unless it follows a projection."""
    specs = architecture.block_tensors()
    tensors = _ones({name: spec for name, spec in specs.items() if spec.role not in ("codes", "scales")})
    others = np.random.default_rng(0)  # apart, so that an option such as bypass changes no other weight
    for block in architecture.blocks:
        own = Tensors()
        for name, (dtype, shape, role) in block.own_tensors().items():
            if role == "other":
                own[name] = others.standard_normal(shape).astype(dtype)
        if isinstance(block, GatedDelta):  # so that a head remembers some tens of positions
            own["gated_delta.gates"] /= block.hidden**0.5
            own["gated_delta.decays"][0] -= 4
        if isinstance(block, Experts):
            own[ROUTER] *= block.hidden**-0.5
        if isinstance(block, Attention):
            exponents = np.arange(0, block.head_size, 2, dtype=np.float32) / block.head_size
            tensors[block.frequencies] = np.float32(500000) ** -exponents
            own |= _router(random, block)
        for projection in block.projections:
            gain = _GAINS.get(projection.name, 1.0)
            weight = _SALIENCY.get(projection.name, 1.0)
            saliency = weight * random_saliency(random, projection)
            sizes = projection.inputs, projection.outputs
            matrix = random_projection(random, *sizes, gain, projection.format, projection.fine)
            if projection.post_norm:  # so that a block adds about as much to the stream as it does without one
                matrix["post_norm"] = np.full(projection.outputs, gain / weight, np.float32)
            matrix["saliency"] = saliency
            own |= prefixed(projection.name, _stacked(matrix, projection.experts) if projection.experts else matrix)
        tensors |= prefixed(block.prefix, own)
    return tensors


def _stacked(matrix: Tensors, experts: int) -> Tensors:
    """Returns a stack of experts, each of which has this matrix's tensors, rolled by another amount."""

    def rolled(name: str, expert: int) -> Array:
        return matrix[name] if name in ("saliency", "scales", "scale_units") else np.roll(matrix[name], expert, axis=0)

    return {name: np.stack([rolled(name, expert) for expert in range(experts)]) for name in matrix}


def _router(random: np.random.Generator, block: Attention) -> Tensors:
    """Returns a router whose queries and keys share a random projection, so that its scores follow the true ones."""
    specs = block.router_tensors()
    if not specs:
        return {}
    root = np.float32(block.head_size**0.5)
    shape = block.kv_heads, *specs["router.query"].shape[1:]
    axes = random.standard_normal(shape, np.float32) / (root if block.router == "projected" else 1)
    tensors = {
        "router.query": axes.repeat(block.read_state.group, axis=0) / (16 * root),
        "router.key": 16 * axes,
        "router.bias": random.standard_normal((block.kv_heads, block.read_state.sketch_width), np.float32),
        "router.dense": (np.arange(block.kv_heads) == 0).astype(np.int32),
    }
    return {name: tensors[name] for name in specs}


def _ones(specs: TensorSpecs) -> Tensors:
    return {name: np.ones(spec.shape, spec.dtype) for name, spec in specs.items()}


def _bits(random: np.random.Generator, spec: TensorSpec) -> Array:
    return random.integers(1 << 32, size=spec.shape, dtype=np.uint32).view(spec.dtype)
