"""What an export will take of memory, disk and time, worked out before its slow stages."""

import time
from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from dsa_edge.backends.memory import available_host_bytes
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import ceil_div, total_bytes
from dsa_edge.description.weights import GROUP
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export import device
from dsa_edge.export.model.block import carried
from dsa_edge.export.model.network import Network, is_large
from dsa_edge.export.recipe import Recipe
from dsa_edge.export.source.calibration import SamplingPlan
from dsa_edge.export.sparsity.recall import check_flops
from dsa_edge.export.sparsity.router import routed_blocks
from dsa_edge.export.vision.chats import CHAT_TOKENS
from dsa_edge.export.vision.encoder import frame_tokens
from dsa_edge.progress import Progress

_PROCESS_BYTES = 830 * 10**6  # Python, torch, transformers, the tokenizer, and what the allocator keeps back
# These were fitted to exports on a CPU. Work that is not a large FP32 product is counted in such a product's FLOPs.
_SAMPLING_SLOWDOWN = 2.5
_FP64_SLOWDOWN = 2
_ROUNDING_FLOPS = 1500
_SCORE_FLOPS = 1000
_LOGIT_FLOPS = 1000
_ROUNDING_CALLS = 12  # of torch, for an input
_ROUTER_CALLS = 100  # for a step
_LAYER_CALLS = 50
_TRAINED_COPIES = 5  # of each group's scale, in FP32: its start, its gain, its gradient and Adam's two moments
_GATED_WINDOWS = 20  # that finding cliffs and fitting the ladder run between them


def peak_memory(source: Architecture, output: Architecture, recipe: Recipe, sampling: SamplingPlan) -> int:
    """Returns the bytes that the largest stage holds."""
    settings = recipe.calibration
    widest = max(projection.inputs for projection in source.projections.values())
    window = min(settings.window, source.max_context)
    windows = settings.windows + ceil_div(_multimodal_rows(source, recipe), window)
    encoder = _encoder_weights(source)
    table = 4 * source.vocabulary * source.hidden
    logits = 4 * source.vocabulary * window
    tables = table * (1 if source.tied else 2)
    packed = total_bytes(output.tensors()) - (_experts_bytes(output) if is_large(source) else 0)  # those are on disk
    layer = 4 * source.stored_weights // source.layers
    states = 4 * window * carried(source)[1]
    stages = (
        sampling.nbytes,
        4 * encoder + sampling.weight_bytes if encoder else 0,  # the chats about pictures
        (source.layers + 1) * settings.gradient_windows * states + 4 * logits,  # ranking by gradient
        packed + windows * (5 * states + 4 * window * widest) + 24 * widest**2 + layer,  # the widest Hessian
        packed + windows * 5 * states + (2 * layer if source.has_experts else 0),  # reading a layer's experts
        packed + windows * (5 * states + 12 * window * widest),  # the neurons of both streams
        packed + windows * 5 * states + (0 if is_large(source) else table * 7 // 2),  # rounding the head
        packed + tables + table * 3 // 2 + 3 * logits,  # the packed model's tables and scan, in FP32
    )
    return _PROCESS_BYTES + tables + layer + max(stages)


def check_tuning_fits(architecture: Architecture) -> None:
    """Refuses a model whose weights alone do not fit. Tuning holds the source, the codes and all that it trains."""
    on_gpu = torch.cuda.is_available()
    each = (2 if on_gpu else 4) + architecture.bits / 8 + _TRAINED_COPIES * 4 / GROUP
    needed = round(each * architecture.stored_weights)
    free = torch.cuda.mem_get_info()[1] if on_gpu else psutil.virtual_memory().total
    if needed > free:
        raise DsaEdgeError(
            f"Tuning this model needs more than {_gigabytes(needed)} of {'GPU ' if on_gpu else ''}memory, and this "
            f"machine has {_gigabytes(free)}. Use it untuned, or tune it on a larger GPU."
        )


def note_space(
    source: Architecture, output: Architecture, recipe: Recipe, sampling: SamplingPlan, progress: Progress
) -> None:
    memory = peak_memory(source, output, recipe, sampling)
    on_cpu = device.current().type == "cpu"
    again = "twice as much" if source.has_experts and is_large(source) else "as much again"
    size = _gigabytes(total_bytes(output.tensors()))
    progress.note(
        f"This needs about {_gigabytes(memory)} of {'' if on_cpu else 'GPU '}memory. Beside the checkpoint, it needs "
        f"{size} of disk for the output, and until it ends at most {again} in the cache folder."
    )
    free = available_host_bytes()
    if on_cpu and memory > free:
        progress.note(f"Warning: only {_gigabytes(free)} of memory is free, so the system may end this export.")


def note_time(network: Network, window: Tensor, recipe: Recipe, sampling: SamplingPlan, progress: Progress) -> None:
    """Estimates the export's time from one layer on one window, and a few of torch's smallest calls."""
    layer = network.layers[0]
    hidden = network.embed(window[None])
    small = torch.ones(100, 64)
    layer_flops = 2 * len(window) * sum(one.active_weights for module in layer.blocks for one in module.projections)
    flop_s = _seconds(lambda: layer(hidden)) / layer_flops
    call_s = _seconds(lambda: [row.round() for row in small][-1]) / len(small)
    flops, calls = count_work(network.architecture, recipe, sampling)
    minutes = (flops * flop_s + calls * call_s) / 60
    rounded = f"{minutes:.0f} minutes" if minutes > 1.5 else "a minute"
    if minutes > 90:
        rounded = f"{minutes / 60:.1f} hours"
    progress.note(f"At this machine's present speed, a whole export takes about {rounded}, before any tuning.")


def count_work(architecture: Architecture, recipe: Recipe, sampling: SamplingPlan) -> tuple[float, float]:
    """Returns the FLOPs of all the stages, and their calls of torch that are too small for FLOPs to tell."""
    settings = recipe.calibration
    router = recipe.router
    window = min(settings.window, architecture.max_context)
    head = architecture.vocabulary * architecture.hidden
    multimodal = _multimodal_rows(architecture, recipe)
    rows = settings.windows * window + multimodal
    row_flops = 2 * (architecture.layer_weights + head)
    scored = (len(recipe.ladder) + 2) * settings.held_out * window
    passes = (
        _SAMPLING_SLOWDOWN * sampling.samples * sampling.length + 3 * settings.gradient_windows * window + 2 * scored
    )
    flops = passes * row_flops + scored * architecture.vocabulary * _LOGIT_FLOPS
    flops += 2 * architecture.layer_weights * (3 * rows + _GATED_WINDOWS * window + router.length_for(architecture))
    flops += check_flops(architecture, recipe.modes)
    if architecture.vision:
        patches = frame_tokens(architecture.vision) * architecture.vision.merge**2
        flops += (
            2 * _encoder_weights(architecture) * recipe.pictures * patches + _SAMPLING_SLOWDOWN * multimodal * row_flops
        )
    projections = architecture.projections.values()
    matrices = [(one.inputs, one.outputs) for one in projections for _ in range(one.experts or 1)]
    flops += 2 * rows * (architecture.hidden**2 + sum(one.chosen * one.inputs**2 for one in projections))
    for inputs, outputs in (*matrices, (architecture.hidden, architecture.vocabulary)):
        flops += inputs**2 * (outputs + _FP64_SLOWDOWN * 5 / 3 * inputs) + _ROUNDING_FLOPS * inputs * outputs
    flops += sum(_FP64_SLOWDOWN * 2 * inputs**2 * outputs for inputs, outputs in matrices)
    routed = routed_blocks(architecture)
    steps = router.steps * len(routed)
    flops += router.steps * sum(block.heads for block in routed) * 64 * router.length_for(architecture) * _SCORE_FLOPS
    sampled = ceil_div(sampling.samples, sampling.batch) * sampling.length * architecture.layers
    return flops, _ROUNDING_CALLS * sum(size[0] for size in matrices) + _ROUTER_CALLS * steps + _LAYER_CALLS * sampled


def _experts_bytes(architecture: Architecture) -> int:
    return sum(one.experts * total_bytes(one.matrix_tensors()) for one in architecture.projections.values())


def _multimodal_rows(architecture: Architecture, recipe: Recipe) -> int:
    return recipe.pictures * (frame_tokens(architecture.vision) + CHAT_TOKENS) if architecture.vision else 0


def _encoder_weights(architecture: Architecture) -> int:
    return (
        sum(spec.inputs * spec.outputs for spec in architecture.vision.products(architecture.hidden))
        if architecture.vision
        else 0
    )


def _seconds(work: Callable[[], Tensor]) -> float:
    """Times the second of two runs. Reading a result waits for a GPU."""
    for _ in range(2):
        started = time.perf_counter()
        float(work().flatten()[0])
    return time.perf_counter() - started


def _gigabytes(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"
