"""The two savings outside the layers' weights: the gate on the head's scan, and the INT8 cache."""

import numpy as np
from torch import Tensor

from dsa_edge.bundle.manifest import HeadSettings
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Tensors
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.gate import Gate
from dsa_edge.export.model.packed import PackedNetwork, best_of_buckets
from dsa_edge.export.model.simulation import Simulation
from dsa_edge.export.recipe import Recipe
from dsa_edge.export.sparsity.cliffs import divergences
from dsa_edge.progress import Progress

_HEAD_ROWS = 256
_CACHE_WINDOWS, _CACHE_TOKENS = 1, 256


def fit_head(
    tensors: Tensors, architecture: Architecture, states: Tensor, settings: HeadSettings
) -> tuple[Architecture, Tensors]:
    """The model with the recipe's head. `states` are [rows, hidden] final states of the dense model.

    The scan's error matters only for tokens that are not scored again. So an input's saliency is the size of its
    weights to those tokens, each counted by its probability.
    """
    architecture = architecture.with_options(head_buckets=settings.buckets, gated_head=settings.gated)
    if not settings.gated:
        return architecture, tensors
    network = PackedNetwork(tensors, architecture)
    chances = network.logits(states[-_HEAD_ROWS:]).softmax(dim=-1)
    missed = chances.scatter_(1, best_of_buckets(chances, architecture.head.buckets), 0).mean(dim=0)
    missed += 0.01 * missed.mean() + 1e-12  # other text has other tokens
    saliency = (missed / missed.sum() @ network.head.square_()).sqrt()
    return architecture, tensors | {f"{architecture.head.name}.saliency": to_numpy(saliency)}


def head_threshold(model: Simulation, run: Gate, head_rate: float) -> float:
    """The threshold at which the scan reads that share of its weights, for the final states of a gate's run."""
    return float(np.quantile(to_numpy(model.head_scores(run)), 1 - head_rate)) if head_rate < 1 else 0.0


def choose_cache(model: Simulation, windows: Tensor, recipe: Recipe, progress: Progress) -> Architecture:
    """INT8 has one scale for a whole key, which suits no model whose keys have a few huge channels."""
    if recipe.cache == "fp16":
        return model.architecture
    architecture, exact, rounded = model.architecture.with_options(cache_type="int8"), Gate(0.0), Gate(0.0)
    sample = windows[:_CACHE_WINDOWS, :_CACHE_TOKENS]
    model.run(sample, [exact], "Trying the FP16 cache")
    Simulation(model.tensors, architecture, progress).run(sample, [rounded], "Trying the INT8 cache")
    if (kl := divergences(model, exact, [rounded])[0]) > recipe.max_cache_kl:
        progress.note(f"The cache stays FP16, since INT8 moves this model by a KL of {kl:.4f}.")
        return model.architecture
    return architecture
