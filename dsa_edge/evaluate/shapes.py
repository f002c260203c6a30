"""Random weights in the shapes of real models, for timing without a checkpoint."""

import numpy as np

from dsa_edge.bundle.manifest import DENSE, HeadSettings, Mode
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.cache import cache_type
from dsa_edge.description.draft import DRAFT, PARTS
from dsa_edge.description.layers import AttentionSpec
from dsa_edge.description.tensors import Array, Tensors, TensorSpec, prefixed
from dsa_edge.description.weights import GROUP, WeightFormat
from dsa_edge.files import DEFAULT_RECIPE, RECIPES, read_yaml
from dsa_edge.ops.builder import make_graph
from dsa_edge.ops.graph import Graph

_RECIPE = RECIPES / f"{DEFAULT_RECIPE}.yaml"
_COMMON = {"hidden": 2048, "heads": 32, "head_size": 64, "max_context": 131072, "norm_epsilon": 1e-5, "tied": True}
_SLIDING = [layer for layer in range(26) if (layer + 1) % 6]  # in Gemma 3 1B
SHAPES = {
    "llama-3.2-1b": Architecture.model_validate({**_COMMON, "ffn": [8192] * 16, "kv_heads": 8, "vocabulary": 128256}),
    "smollm2-1.7b": Architecture.model_validate({**_COMMON, "ffn": [8192] * 24, "kv_heads": 32, "vocabulary": 49152}),
    "qwen3-1.7b": Architecture.model_validate(
        {**_COMMON, "ffn": [6144] * 28, "heads": 16, "kv_heads": 8, "head_size": 128, "vocabulary": 151936}
        | {"max_context": 40960, "norm_epsilon": 1e-6, "head_norms": True}
    ),
    "gemma-3-1b": Architecture.model_validate(
        {**_COMMON, "hidden": 1152, "ffn": [6912] * 26, "heads": 4, "kv_heads": 1, "head_size": 256}
        | {"vocabulary": 262144, "max_context": 32768, "norm_epsilon": 1e-6, "head_norms": True, "post_norms": True}
        | {"activation": "geglu", "windows": dict.fromkeys(_SLIDING, 512)}
        | {"rope_tables": dict.fromkeys(_SLIDING, "sliding")}
    ),
}

_CODE_SPREAD = 4.64  # the root mean square of a uniform code, less the zero point
# Queries and keys are made large enough that attention is peaked, as a trained model's is.
# Averaged over all keys alike, every token would soon look the same to the gate and the router.
_GAINS = {"qkv": 1.7, "out": 0.2, "gate_up": 1.0, "down": 0.7}
# The reciprocal of each projection's typical input, so that one threshold thins all four.
_SALIENCY = {"qkv": 1.0, "out": 1.6, "gate_up": 1.0, "down": 3.0}


def as_exported(name: str, cache: str | None = None) -> Architecture:
    """One of the shapes, in the formats of the default recipe. `cache` replaces the type of its KV cache."""
    recipe = read_yaml(_RECIPE)
    head = HeadSettings.model_validate(recipe["head"])
    formats = {
        "weight_format": WeightFormat(scale_type=recipe["scales"]),
        "cache_type": cache_type(cache or recipe["cache"]),
        "gated_head": head.gated,
        "head_buckets": head.buckets,
    }
    return SHAPES[name].model_copy(update=formats)


def default_modes(tuned: bool = False) -> dict[str, Mode]:
    """Random weights are timed at the default recipe's own rates and budgets."""
    recipe = read_yaml(_RECIPE)
    changes = recipe["tuning"]["modes"] if tuned else {}
    modes = {name: mode | changes.get(name, {}) for name, mode in recipe["modes"].items()}
    return {"dense": DENSE, **{name: Mode.model_validate(mode, extra="ignore") for name, mode in modes.items()}}


def default_ladder(tuned: bool = False) -> list[float]:
    recipe = read_yaml(_RECIPE)
    return [1.0, *(recipe["tuning"] if tuned else recipe)["ladder"]]


def default_head_rate(rate: float) -> float:
    """The share of the head's scan that the default recipe reads at an activation rate, tuned or not."""
    return HeadSettings.model_validate(read_yaml(_RECIPE)["head"]).rate_at(rate)


def random_graph(shape: Architecture, seed: int = 0) -> Graph:
    return make_graph(shape, random_tensors(shape, seed))


def random_tensors(shape: Architecture, seed: int = 0) -> Tensors:
    """Every tensor that the description lists. A norm's weights are ones, unless it follows a projection."""
    random, specs, head = np.random.default_rng(seed), shape.tensors(), shape.head
    tensors = {
        name: np.ones(spec.shape, spec.dtype) for name, spec in specs.items() if name.endswith(("norm", "norms"))
    }
    for table in dict.fromkeys(("embedding", head.table)):
        tensors[f"{table}.rows"] = _bits(random, specs[f"{table}.rows"])
        tensors[f"{table}.row_scales"] = np.full(shape.vocabulary, 2 / 74 / shape.hidden**0.5, np.float32)
    tensors |= prefixed(head.name, random_projection(random, head.hidden, head.outputs, 2.0, head.format))
    if head.gated:
        tensors[f"{head.name}.saliency"] = np.ones(head.hidden, np.float32)
    tensors = _random_layers(random, shape, tensors)
    return tensors | (random_bypass_gates(shape) if shape.bypass else {}) | random_draft(shape)


def random_draft(shape: Architecture) -> Tensors:
    """The tensors of its draft layer, if it has one."""
    if not (draft := shape.draft):
        return {}
    random, hidden, form = np.random.default_rng(1), shape.hidden, shape.weight_format
    ones = {name: np.ones(spec.shape, spec.dtype) for name, spec in shape.draft_tensors().items()}
    tensors = _random_layers(random, shape.draft_model, {})
    tensors |= prefixed("fusion", random_projection(random, PARTS * hidden, hidden, 1.0, form))
    tensors |= prefixed("head", random_projection(random, hidden, draft.vocabulary, 2.0, form))
    tensors["fusion.mean"][:] = 0
    tensors["head.choices"] = random.permutation(shape.vocabulary)[: draft.vocabulary].astype(np.int32)
    return ones | prefixed(DRAFT, tensors)


def _random_layers(random: np.random.Generator, shape: Architecture, tensors: Tensors) -> Tensors:
    """`tensors` has any norms that follow a projection, and gains all but the other norms."""
    for layer in shape.layer_specs:
        exponents = np.arange(0, shape.head_size, 2, dtype=np.float32) / shape.head_size
        tensors[layer.attention.frequencies] = np.float32(500000) ** -exponents
        tensors |= prefixed(f"{layer.name}.router", _router(random, layer.attention))
        for name, spec in layer.projections.items():
            saliency = _SALIENCY[name] * random.uniform(0.8, 1.25, spec.inputs).astype(np.float32)
            matrix = random_projection(random, spec.inputs, spec.outputs, _GAINS[name], spec.format)
            tensors |= prefixed(f"{layer.name}.{name}", {**matrix, "saliency": saliency})
            if spec.post_norm:  # so that a block adds about as much to the stream as it does without one
                tensors[f"{layer.name}.{name}.post_norm"] *= _GAINS[name] / _SALIENCY[name]
    return tensors


def random_bypass_gates(shape: Architecture) -> Tensors:
    """The tensors that the model would gain by having bypass gates."""
    random, specs = np.random.default_rng(0), shape.model_copy(update={"bypass": True}).tensors()
    return {
        name: (random.standard_normal(dims) / (shape.hidden**0.5 if len(dims) == 2 else 1)).astype(dtype)
        for name, (dtype, dims) in specs.items()
        if ".bypass." in name
    }


def _bits(random: np.random.Generator, spec: TensorSpec) -> Array:
    return random.integers(1 << 32, size=spec.shape, dtype=np.uint32).view(spec.dtype)


def random_projection(
    random: np.random.Generator, inputs: int, outputs: int, gain: float, form: WeightFormat | None = None
) -> Tensors:
    """Scales of either sign, as GPTQ's are; that cancels the codes' mean of -0.5."""
    form, size = form or WeightFormat(), (inputs // GROUP, outputs)
    scales = random.uniform(0.75, 1.25, size) * random.choice([-gain, gain], size) / (_CODE_SPREAD * inputs**0.5)
    return {
        "codes": _bits(random, form.tensors(inputs, outputs)["codes"]),
        **form.pack_scales(scales),
        "mean": 0.02 * random.standard_normal(inputs, np.float32),
        "bias": 0.001 * random.standard_normal(outputs, np.float32),
    }


def _router(random: np.random.Generator, spec: AttentionSpec) -> Tensors:
    """Queries and keys share a random projection, so the router's scores follow the true ones."""
    if not (specs := spec.router_tensors()):
        return {}
    root = np.float32(spec.cache.head_size**0.5)
    axes = random.standard_normal(specs["key"].shape, np.float32) / (root if spec.cache.router == "projected" else 1)
    return {
        "query": axes.repeat(spec.heads // spec.cache.kv_heads, axis=0) / (16 * root),
        "key": 16 * axes,
        "bias": random.standard_normal(specs["bias"].shape, np.float32),
    }
