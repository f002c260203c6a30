"""Where export computes: on a CUDA GPU if torch has one, and otherwise on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.progress import Progress


@contextmanager
def computing(progress: Progress, by_default: bool = True) -> Iterator[None]:
    """Turns gradients off, and makes new tensors on the GPU if there is one.

    Making it the default slows each call of torch, so a loop that names its tensors' devices can do without.
    """
    with torch.no_grad():
        if not torch.cuda.is_available():
            yield
            return
        progress.note(f"Computing on {torch.cuda.get_device_name()}.")
        try:
            place = torch.device("cuda") if by_default else nullcontext()
            with place, sdpa_kernel(SDPBackend.MATH):  # the fused gradients do not repeat exactly
                yield
        except torch.OutOfMemoryError as error:
            raise DsaEdgeError("The GPU ran out of memory. Set CUDA_VISIBLE_DEVICES= to use the CPU.") from error


@contextmanager
def half_precision(device: torch.device) -> Iterator[None]:
    """Runs a forward pass of tuning with BF16 products and fused attention, on a GPU only.

    cuDNN's attention is left out, since it plans again for each new length.
    """
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    dtype = product_type(device)
    with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False), sdpa_kernel(fused):
        yield


def product_type(device: torch.device) -> torch.dtype:
    on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if on_gpu else torch.float32


def current() -> torch.device:
    return torch.empty(0).device


def generator(seed: int) -> torch.Generator:
    return torch.Generator(current()).manual_seed(seed)


def to_numpy(tensor: Tensor) -> Array:
    return tensor.contiguous().numpy(force=True)
